"""The core stages, combinators and torch's most common optimizers."""

import torch

import gradtx as gtx
from tests.rows import Row, then_sgd
from tests.ways import TOWERS


def average_init(params):
    return {"mean": {k: torch.zeros_like(p) for k, p in params.items()}, "n": torch.zeros(())}


def average_update(grads, state, params, *, mix=0.5):
    mean = {k: state["mean"][k] * (1 - mix) + g * mix for k, g in grads.items()}
    return mean, {"mean": mean, "n": state["n"] + 1}


def decayed(updates, params):
    return {k: u + 0.1 * params[k] for k, u in updates.items()}


def by_rank(path, param):
    return 1 / (1 + param.ndim)


ROWS = {
    "sgd": Row(lambda h: gtx.sgd(h, 0.9, weight_decay=h, nesterov=True)),
    "adam": Row(lambda h: gtx.adam(0.1, betas=(h, 0.99), weight_decay=0.1, amsgrad=True)),
    "adamw": Row(lambda h: gtx.adamw(h, weight_decay=h, mask=gtx.weight_decay_mask())),
    "scale_by_adam": Row(lambda h: then_sgd(gtx.scale_by_adam((0.9, 1 - h), eps=h))),
    "trace": Row(lambda h: then_sgd(gtx.trace(h, dampening=h))),
    "scale": Row(lambda h: gtx.scale(-h)),
    "scale_by_lr": Row(lambda h: gtx.scale_by_lr({"visual": h, "fusion": 0.1, "text": h}, TOWERS)),
    "clip_by_global_norm": Row(lambda h: then_sgd(gtx.clip_by_global_norm(h, norm_type=3))),
    "clip_by_group_norm": Row(
        lambda h: then_sgd(
            gtx.clip_by_group_norm({"visual": h, "fusion": None, "text": 9}, TOWERS)
        ),
        compiled=True,
    ),
    "add_decayed_weights": Row(
        lambda h: gtx.chain(gtx.sgd(0.1), gtx.add_decayed_weights(h, "*.w", after_lr=True))
    ),
    "add_proximal_term": Row(
        lambda h: then_sgd(gtx.add_proximal_term(h)), events=lambda tree: {"anchor": tree}
    ),
    "chain": Row(
        lambda h: gtx.chain(gtx.chain(), gtx.trace(h), gtx.chain(gtx.trace(0.5), gtx.sgd(h)))
    ),
    "partition": Row(
        lambda h: gtx.partition(
            {"visual": gtx.adam(h), "fusion": gtx.freeze(), "text": gtx.sgd(h, 0.5)}, TOWERS
        )
    ),
    "masked": Row(lambda h: then_sgd(gtx.masked(gtx.clip_by_global_norm(h), "visual.*"))),
    "freeze": Row(
        lambda h: gtx.chain(gtx.clip_by_global_norm(h), gtx.freeze("*.bias"), gtx.adam(h))
    ),
    "accumulate": Row(
        lambda h: gtx.accumulate(gtx.chain(gtx.clip_by_global_norm(h), gtx.adamw(h)), 2),
        inputs={"weight": 3.0},
        compiled=True,
    ),
    "skip_nonfinite": Row(lambda h: gtx.skip_nonfinite(gtx.sgd(h, 0.9)), compiled=True),
    "transform": Row(
        lambda h: gtx.chain(gtx.trace(h), gtx.transform(average_init, average_update), gtx.adam(h)),
        inputs={"mix": 0.25},
        compiled=True,
    ),
    "identity": Row(lambda h: gtx.chain(gtx.identity(), gtx.sgd(h))),
    "set_to_zero": Row(lambda h: gtx.chain(gtx.sgd(h), gtx.masked(gtx.set_to_zero(), "visual.*"))),
    "stateless": Row(lambda h: gtx.chain(gtx.stateless(decayed), gtx.sgd(h))),
    "track_norm": Row(
        lambda h: gtx.chain(
            gtx.track_norm("weights", TOWERS, of="params"), gtx.sgd(h), gtx.track_norm("step")
        )
    ),
    "add_input": Row(
        lambda h: gtx.chain(gtx.add_input("shift"), gtx.sgd(h)), inputs={"shift": 0.5}
    ),
    "scale_by_input": Row(
        lambda h: gtx.chain(gtx.scale_by_input("gain", mask="*.w"), gtx.sgd(h)), inputs={"gain": 2}
    ),
    "scale_by_leaf": Row(lambda h: gtx.chain(gtx.sgd(h), gtx.scale_by_leaf(by_rank))),
    "radam": Row(lambda h: gtx.radam(h, (h, 0.9), weight_decay=0.1, decoupled_weight_decay=True)),
    "rmsprop": Row(lambda h: gtx.rmsprop(0.1, 1 - h, momentum=h, centered=True)),
    "adadelta": Row(lambda h: gtx.adadelta(rho=1 - h, eps=0.01)),
    "scale_by_radam": Row(lambda h: then_sgd(gtx.scale_by_radam((0.9, 1 - h), threshold=4.1))),
    "scale_by_rms": Row(lambda h: then_sgd(gtx.scale_by_rms(eps=h, eps_in_sqrt=True))),
    "scale_by_adadelta": Row(lambda h: then_sgd(gtx.scale_by_adadelta(eps=h))),
    "noam_schedule": Row(lambda h: gtx.sgd(gtx.noam_schedule(4, 2, h))),
    "reduce_on_plateau": Row(
        lambda h: gtx.sgd(gtx.reduce_on_plateau(h, factor=h, patience=0)),
        events=lambda tree: {"metric": 1.0},
    ),
    "linear_schedule": Row(lambda h: gtx.sgd(gtx.linear_schedule(h, 0.01, 3))),
    "cosine_decay_schedule": Row(lambda h: gtx.sgd(0.1, gtx.cosine_decay_schedule(h, 2))),
    "warmup_cosine_decay_schedule": Row(
        lambda h: gtx.adam(gtx.warmup_cosine_decay_schedule(0.0, h, 1, 3)), compiled=True
    ),
}
