"""Schedules, each short enough that a few steps cross its boundaries."""

import gradtx as gtx
from tests.rows import Row


def cycle(peak, steps):
    return {"init_value": 0.01, "peak_value": peak, "warmup_steps": 1, "decay_steps": steps}


ROWS = {
    "constant_schedule": Row(lambda h: gtx.sgd(gtx.constant_schedule(h))),
    "polynomial_schedule": Row(lambda h: gtx.sgd(gtx.polynomial_schedule(h, 0.01, h, 2))),
    "exponential_decay": Row(lambda h: gtx.sgd(gtx.exponential_decay(h, 2, h, end_value=0.05))),
    "warmup_exponential_decay_schedule": Row(
        lambda h: gtx.sgd(gtx.warmup_exponential_decay_schedule(0.0, h, 1, 1, h, staircase=True))
    ),
    "piecewise_constant_schedule": Row(
        lambda h: gtx.sgd(gtx.piecewise_constant_schedule(h, {2: h, 1: 0.5}))
    ),
    "piecewise_interpolate_schedule": Row(
        lambda h: gtx.sgd(gtx.piecewise_interpolate_schedule("cosine", 0.1, {2: h, 5: 2.0})),
        compiled=True,
    ),
    "join_schedules": Row(
        lambda h: gtx.sgd(gtx.join_schedules([h, gtx.noam_schedule(4, 2, h)], [2]))
    ),
    "linear_onecycle_schedule": Row(
        lambda h: gtx.sgd(gtx.linear_onecycle_schedule(5, h, div_factor=1 + h))
    ),
    "cosine_onecycle_schedule": Row(
        lambda h: gtx.sgd(gtx.cosine_onecycle_schedule(4, h, final_div_factor=1 + h))
    ),
    "sgdr_schedule": Row(lambda h: gtx.sgd(gtx.sgdr_schedule([cycle(h, 2), cycle(h / 2, 4)]))),
    "warmup_constant_schedule": Row(lambda h: gtx.sgd(gtx.warmup_constant_schedule(0.0, h, 2))),
    "warmup_stable_decay_schedule": Row(
        lambda h: gtx.sgd(gtx.warmup_stable_decay_schedule(0.0, h, 1, 0, 3, h / 4, "1-sqrt"))
    ),
    "inverse_sqrt_schedule": Row(lambda h: gtx.sgd(gtx.inverse_sqrt_schedule(0.01, h, 1))),
}
