"""The rules that use the shape of a leaf."""

import gradtx as gtx
from tests.rows import Row, then_sgd


def decomposing(make, **options):
    return Row(make, refuses=("grad",), **options)


# Muon iterates in the leaf's dtype here: bfloat16 is too coarse for finite differences.
ROWS = {
    "adafactor": Row(lambda h: gtx.adafactor(4.5 * h, -h, weight_decay=h), compiled=True),
    "scale_by_adafactor": Row(
        lambda h: then_sgd(
            gtx.scale_by_adafactor(0.1, eps=(h, h), d=1 + h, factored_axes="largest")
        )
    ),
    "muon": Row(lambda h: gtx.muon(h, momentum=1 - h, ns_dtype=None, adamw_lr_ratio=h)),
    "scale_by_muon": Row(
        lambda h: then_sgd(
            gtx.masked(gtx.scale_by_muon(h, False, (2, -1 - h, h), ns_dtype=None), "visual.w")
        )
    ),
    "normuon": Row(
        lambda h: gtx.normuon(h, beta2=1 - h, row_eps=h, ns_dtype=None, flattened="*.w")
    ),
    "scale_by_normuon": Row(
        lambda h: then_sgd(
            gtx.masked(
                gtx.scale_by_normuon(
                    h, False, "polar_express", h, 2, "original", ns_dtype=None, row_eps=h
                ),
                "visual.w",
            )
        )
    ),
    "adam_mini": Row(lambda h: gtx.adam_mini(h, (h, 0.9), 1e-3, weight_decay=h)),
    "scale_by_adam_mini": Row(
        lambda h: then_sgd(gtx.scale_by_adam_mini(eps=h, heads={"visual.w": 1}))
    ),
    "graft": Row(lambda h: then_sgd(gtx.graft(gtx.ema(h), gtx.scale_by_rss(h)))),
    "sm3": Row(lambda h: gtx.sm3(h, momentum=h, weight_decay=0.1)),
    "scale_by_sm3": Row(lambda h: then_sgd(gtx.scale_by_sm3(beta2=1 - h, eps=h))),
    "galore": decomposing(lambda h: gtx.galore(h, 1, 2, weight_decay=h)),
    "scale_by_galore": decomposing(lambda h: then_sgd(gtx.scale_by_galore(2, 2, h, eps=h))),
    "shampoo": decomposing(lambda h: gtx.shampoo(h, 0.5, eps=h, max_precond_dim=7)),
    "scale_by_shampoo": decomposing(
        lambda h: then_sgd(gtx.scale_by_shampoo(h, precondition_every=2, max_precond_dim=2))
    ),
    "soap": decomposing(lambda h: gtx.soap(h, (h, 0.9), precondition_every=2), compiled=True),
    "scale_by_soap": decomposing(lambda h: then_sgd(gtx.scale_by_soap(eps=h, max_precond_dim=2))),
    "adaptive_grad_clip": Row(lambda h: then_sgd(gtx.adaptive_grad_clip(h))),
    "centralize": Row(lambda h: gtx.chain(gtx.centralize(), gtx.sgd(h))),
}
