"""Stages that evaluate the loss themselves, and L-BFGS."""

import gradtx as gtx
from tests.rows import Row, then_sgd


def coupled_loss(params):
    """Convex, with a Hessian that varies and joins all the leaves."""
    device = next(iter(params.values())).device
    own = sum(((1 + p * p).sqrt() + p * p).sum().to(device) for p in params.values())
    return own + sum(p.mean().to(device) for p in params.values()) ** 2 / 20


def gradient_squared(grads, params):
    return {path: g * g + 1 for path, g in grads.items()}


LOSS = {"value_fn": coupled_loss}
ON_HOST = {"inputs": LOSS, "refuses": ("vmap", "grad", "compile"), "waits": True}

ROWS = {
    "scale_by_lbfgs": Row(lambda h: gtx.chain(gtx.scale_by_lbfgs(2), gtx.sgd(h)), compiled=True),
    "lbfgs": Row(lambda h: gtx.lbfgs(h, 3), **ON_HOST),
    "scale_by_backtracking_linesearch": Row(
        lambda h: gtx.chain(gtx.sgd(1.0), gtx.scale_by_backtracking_linesearch(4, h)), **ON_HOST
    ),
    "scale_by_zoom_linesearch": Row(
        lambda h: gtx.chain(gtx.adam(0.1), gtx.scale_by_zoom_linesearch(4, curv_rtol=h)), **ON_HOST
    ),
    "sophia": Row(
        lambda h: gtx.sophia(0.1, (0.9, h), gamma=1 + h, update_interval=2),
        LOSS,
        compiled=True,
    ),
    "scale_by_sophia": Row(
        lambda h: then_sgd(gtx.scale_by_sophia((h, 0.5), 0.5, 1.0, None, 2, gradient_squared)),
    ),
    "sam": Row(lambda h: gtx.sam(gtx.sgd(0.1, 0.9), rho=h), LOSS, compiled=True),
}
