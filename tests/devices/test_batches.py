"""foreach on several leaves at once, with scalars on the host and on the device."""

import pytest
import torch

import gradtx as gtx
from gradtx.backends.foreach import launch
from tests.backends.test_operations import OPERATIONS
from tests.catalogue import ROWS
from tests.devices.common import F32, agree, on
from tests.ways import InPlace, Pure, gradients, random_tree

SHAPES = {"visual.w": (9, 15), "visual.bias": (70,), "text.s": (), "text.w": (3, 1, 2)}
ANY_OPERANDS = {
    **{name: OPERATIONS[name] for name in ("add", "sub", "mul", "div", "maximum", "gt", "where")},
    "power": lambda a, b: a.abs() ** b,
    "lerp": lambda a, b: a.lerp(b, 0.3) + a.lerp(a * b, b),
    "addc": lambda a, b: a.addcmul(b, b) + b.addcmul(a, b) + a.addcdiv(b, a) + (a + b / a),
    "filled": lambda a, b: (a * b).masked_fill(a > b, 2.0),
}


def scalars_against_elements(place, source):
    """A rule that tries each operation on a leaf and a scalar, in both orders."""

    class Mixed(gtx.Rule):
        counts = True

        def slots(self, param):
            return {f"{name} {order}": 0.0 for name in ANY_OPERANDS for order in (1, -1)}

        def derive(self, x):
            number = x.length if source == "statistic" else x.count.sum()
            return {
                "s": 1 / number + (1 / x.size if place == "per leaf" else 0),
                "k": x.count.to(torch.int8),
            }

        def apply(self, g, x):
            pairs = {order: (g, x.s + x.k)[::order] for order in (1, -1)}
            done = {
                f"{k} {o}": f(*pair) for k, f in ANY_OPERANDS.items() for o, pair in pairs.items()
            }
            return g, {name: result.to(g.dtype) for name, result in done.items()}

    if source == "statistic":
        Mixed.measure = lambda self, g, x: {"length": gtx.Norm(g), "signed": gtx.Sum(g)}
    return Mixed()


def follows_update(tx, device, fused, tol=2e-5):
    params = random_tree(SHAPES, F32)
    reference, run = Pure(tx, params), InPlace(tx, on(device, params), fused)
    for grads in gradients(3, SHAPES, F32):
        agree(run.step(on(device, grads)), reference.step(grads), tol)
    torch.testing.assert_close(on("cpu", run.state), reference.state, rtol=tol, atol=tol)


every_scalar = pytest.mark.parametrize(
    "tx",
    [
        scalars_against_elements(p, s)
        for p in ("shared", "per leaf")
        for s in ("count", "statistic")
    ],
)
PIECED = ["lamb", "prodigy", "skip_nonfinite", "add_noise", "store_state", "cautious"]


@pytest.mark.cpu_only
@every_scalar
def test_scalars_on_the_cpu(tx):
    follows_update(tx, "cpu", False)


@every_scalar
def test_scalars_on_an_accelerator(tx, accelerator):
    follows_update(tx, accelerator, None)


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", PIECED)
@pytest.mark.parametrize("most", [5, 100])
def test_leaves_in_pieces(name, most, monkeypatch):
    monkeypatch.setattr(launch, "CPU_BATCH", most)
    follows_update(ROWS[name].make(0.1 + most / 1000), "cpu", False)


@pytest.mark.cpu_only
def test_a_scalar_that_is_nan_reaches_every_leaf():
    run = InPlace(gtx.chain(gtx.clip_by_global_norm(1.0), gtx.sgd(1.0)), random_tree(SHAPES), False)
    grads = {**random_tree(SHAPES), "text.s": torch.tensor(torch.nan, dtype=torch.float64)}
    assert all(leaf.isnan().all() for leaf in run.step(grads).values())
