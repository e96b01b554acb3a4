"""The further elementwise optimizers, stages and wrappers."""

import gradtx as gtx
from tests.rows import Row, then_sgd

LOSS = {"loss": 0.7}


def every_other(step):
    return step % 2 == 0


def stage(make, **options):
    return Row(lambda h: then_sgd(make(h)), **options)


ROWS = {
    "adagrad": Row(lambda h: gtx.adagrad(h, h, h, h)),
    "adamax": Row(lambda h: gtx.adamax(h, weight_decay=h)),
    "nadam": Row(lambda h: gtx.nadam(h, momentum_decay=h)),
    "asgd": Row(lambda h: gtx.asgd(h, lambd=h, t0=0.5)),
    "rprop": Row(lambda h: gtx.rprop(h)),
    "sparse_adam": Row(lambda h: gtx.sparse_adam(h)),
    "adabelief": Row(lambda h: gtx.adabelief(h, nesterov=True)),
    "adamaxw": Row(lambda h: gtx.adamaxw(h)),
    "adan": Row(lambda h: gtx.adan(h)),
    "fromage": Row(lambda h: gtx.fromage(h)),
    "lamb": Row(lambda h: gtx.lamb(h, weight_decay=h), compiled=True),
    "lars": Row(lambda h: gtx.lars(h, h, trust_coefficient=h, trust_ratio_mask="*.w")),
    "lion": Row(lambda h: gtx.lion(h)),
    "nadamw": Row(lambda h: gtx.nadamw(h, eps_root=h)),
    "noisy_sgd": Row(lambda h: gtx.noisy_sgd(h, eta=h, seed=3), compiled=True),
    "novograd": Row(lambda h: gtx.novograd(h, weight_decay=h, mask="*.w")),
    "optimistic_adam": Row(lambda h: gtx.optimistic_adam(h, beta=h)),
    "optimistic_gradient_descent": Row(lambda h: gtx.optimistic_gradient_descent(h)),
    "polyak_sgd": Row(lambda h: gtx.polyak_sgd(f_min=h), LOSS),
    "sign_sgd": Row(lambda h: gtx.sign_sgd(h)),
    "signum": Row(lambda h: gtx.signum(h)),
    "yogi": Row(lambda h: gtx.yogi(h)),
    "acprop": Row(lambda h: gtx.acprop(h, eps=0.1)),
    "ademamix": Row(lambda h: gtx.ademamix(h, alpha=h)),
    "simplified_ademamix": Row(lambda h: gtx.simplified_ademamix(0.01, alpha=h)),
    "adopt": Row(lambda h: gtx.adopt(h, nesterov=True)),
    "cocob": Row(lambda h: gtx.cocob(h, alpha=3.0, eps=0.01)),
    "dadapt_adamw": Row(lambda h: gtx.dadapt_adamw(estim_lr0=h, weight_decay=h)),
    "dog": Row(lambda h: gtx.dog(h, ("heuristic", 0.01))),
    "dowg": Row(lambda h: gtx.dowg(init_estim_sq_dist=h)),
    "dpsgd": Row(lambda h: gtx.dpsgd(0.1, h, h, 0, 0.9), batched=True, compiled=True),
    "madgrad": Row(lambda h: gtx.madgrad(h)),
    "momo": Row(lambda h: gtx.momo(weight_decay=h, adapt_lower_bound=True), LOSS),
    "momo_adam": Row(lambda h: gtx.momo_adam(h, weight_decay=h, mask="*.w"), LOSS),
    "prodigy": Row(lambda h: gtx.prodigy(estim_lr0=h, weight_decay=h, mask="*.w"), compiled=True),
    "schedule_free_adamw": Row(lambda h: gtx.schedule_free_adamw(h, warmup_steps=2)),
    "schedule_free_sgd": Row(lambda h: gtx.schedule_free_sgd(h, weight_decay=h)),
    "scale_by_acprop": stage(lambda h: gtx.scale_by_acprop(eps=h)),
    "scale_by_adamax": stage(lambda h: gtx.scale_by_adamax(eps=h)),
    "scale_by_adan": stage(lambda h: gtx.scale_by_adan((h, h, h))),
    "scale_by_ademamix": stage(lambda h: gtx.scale_by_ademamix((h, h, h))),
    "scale_by_adopt": stage(lambda h: gtx.scale_by_adopt((h, h), eps=h, use_clipping=False)),
    "scale_by_asgd": Row(lambda h: gtx.scale_by_asgd(h)),
    "scale_by_belief": stage(lambda h: gtx.scale_by_belief(eps_root=h)),
    "scale_by_cocob": Row(lambda h: gtx.scale_by_cocob(1.0, eps=h)),
    "scale_by_dadapt_adamw": Row(lambda h: gtx.scale_by_dadapt_adamw(h, estim_lr0=0.01)),
    "scale_by_dog": stage(lambda h: gtx.scale_by_dog(("learning_rate", 0.5), h)),
    "scale_by_dowg": stage(lambda h: gtx.scale_by_dowg(eps=h)),
    "scale_by_fromage": Row(lambda h: gtx.scale_by_fromage(h)),
    "scale_by_lion": stage(lambda h: gtx.scale_by_lion(mode="smooth", smooth_beta=h)),
    "scale_by_madgrad": Row(lambda h: gtx.scale_by_madgrad(0.1, h)),
    "scale_by_momo": Row(lambda h: gtx.scale_by_momo(1.0, h), LOSS),
    "scale_by_momo_adam": Row(lambda h: gtx.scale_by_momo_adam(h, adapt_lower_bound=True), LOSS),
    "scale_by_nadam": stage(lambda h: gtx.scale_by_nadam((h, h))),
    "scale_by_novograd": stage(lambda h: gtx.scale_by_novograd((h, h))),
    "scale_by_optimistic_gradient": stage(lambda h: gtx.scale_by_optimistic_gradient(h, h)),
    "scale_by_polyak": Row(lambda h: gtx.scale_by_polyak(h, variant="sps+"), LOSS),
    "scale_by_prodigy": Row(
        lambda h: gtx.scale_by_prodigy(h, beta3=h, estim_lr0=0.01, safeguard_warmup=True)
    ),
    "scale_by_rprop": Row(lambda h: gtx.scale_by_rprop(0.1, (h, 1 + h))),
    "scale_by_rss": stage(lambda h: gtx.scale_by_rss(h, eps_in_sqrt=True)),
    "scale_by_schedule": stage(lambda h: gtx.scale_by_schedule(gtx.linear_schedule(h, 1.0, 3))),
    "scale_by_sign": stage(lambda h: gtx.chain(gtx.scale_by_sign(), gtx.scale(h))),
    "scale_by_simplified_ademamix": stage(lambda h: gtx.scale_by_simplified_ademamix((h, h))),
    "scale_by_sparse_adam": stage(lambda h: gtx.scale_by_sparse_adam((h, h), amsgrad=True)),
    "scale_by_trust_ratio": stage(lambda h: gtx.scale_by_trust_ratio(h, h, h)),
    "scale_by_yogi": stage(lambda h: gtx.scale_by_yogi(initial_accumulator_value=h)),
    "add_noise": stage(lambda h: gtx.add_noise(h, h)),
    "clip": stage(gtx.clip),
    "clip_by_block_rms": stage(gtx.clip_by_block_rms),
    "clip_per_example": stage(gtx.clip_per_example, batched=True),
    "differentially_private_aggregate": stage(
        lambda h: gtx.differentially_private_aggregate(1.0, h, 5), batched=True
    ),
    "ema": stage(gtx.ema),
    "normalize_by_update_norm": stage(gtx.normalize_by_update_norm),
    "zero_nans": stage(lambda h: gtx.chain(gtx.zero_nans(), gtx.trace(h))),
    "layerwise_lr_decay": stage(lambda h: gtx.layerwise_lr_decay(h, ["*.bias", "visual.*"])),
    "keep_params_nonnegative": Row(lambda h: gtx.chain(gtx.sgd(h), gtx.keep_params_nonnegative())),
    "l1_proximal_step": Row(lambda h: gtx.chain(gtx.sgd(h), gtx.l1_proximal_step(h, "*.w"))),
    "skip_large_updates": Row(lambda h: gtx.skip_large_updates(gtx.adam(h), 80.0)),
    "conditionally_mask": Row(lambda h: gtx.conditionally_mask(gtx.adam(h), every_other)),
    "conditionally_transform": stage(
        lambda h: gtx.conditionally_transform(gtx.trace(h), every_other), compiled=True
    ),
    "cautious": Row(lambda h: gtx.cautious(gtx.adamw(h))),
    "lookahead": Row(lambda h: gtx.lookahead(gtx.adam(0.1), 2, h), compiled=True),
    "average_params": Row(lambda h: gtx.average_params(gtx.sgd(0.1), h)),
    "mechanize": Row(lambda h: gtx.mechanize(gtx.sgd(1.0), s_init=h, eps=1e-3)),
    "schedule_free": Row(lambda h: gtx.schedule_free(gtx.sgd(0.1), 0.1, b1=h)),
}
