"""Debiased averages, under schedules and at the ends of their decays' ranges."""

import inspect

import pytest
import torch

import gradtx as gtx
from gradtx.transforms.moments import Debiasing
from tests.catalogue import every_row
from tests.ways import F64, Adapter, Pure, close, every_way, random_tree, tensors

SHAPES = {"w": (3, 4), "b": (3,)}


def jump(step):
    return torch.where(step < 10, 0.0, 0.999)


def wobble(step):
    return 0.6 + 0.35 * step.cos()


def constant_hessian(grads, params):
    return {path: torch.ones_like(g) for path, g in grads.items()}


#: On a constant gradient, each of these gives the same whatever its decay `d` does.
STEADY = {
    "ema": lambda d: gtx.ema(d),
    "scale_by_adam": lambda d: gtx.scale_by_adam((d, d), eps_root=0.1),
    "scale_by_sparse_adam": lambda d: gtx.scale_by_sparse_adam((d, d), eps=0.0),
    "scale_by_adamax": lambda d: gtx.scale_by_adamax((d, 0.9)),
    "scale_by_nadam": lambda d: gtx.scale_by_nadam((0.9, d)),
    "scale_by_radam": lambda d: gtx.scale_by_radam((d, 0.9)),
    "scale_by_rms": lambda d: gtx.scale_by_rms(d, bias_correction=True),
    "scale_by_belief": lambda d: gtx.scale_by_belief((0.0, d), eps=1.0, eps_root=0.0),
    "scale_by_acprop": lambda d: gtx.scale_by_acprop((1 - 1e-14, d), eps_root=0.0),
    "scale_by_yogi": lambda d: gtx.scale_by_yogi((d, 0.9)),
    "scale_by_adan": lambda d: gtx.scale_by_adan((d, d, d)),
    "scale_by_ademamix": lambda d: gtx.scale_by_ademamix((d, d, 0.9)),
    "scale_by_simplified_ademamix": lambda d: gtx.scale_by_simplified_ademamix((0.9, d)),
    "scale_by_stable_adamw": lambda d: gtx.scale_by_stable_adamw((d, d)),
    "scale_by_adam_mini": lambda d: gtx.scale_by_adam_mini((d, d)),
    "scale_by_galore": lambda d: gtx.scale_by_galore(3, betas=(d, d)),
    "scale_by_shampoo": lambda d: gtx.scale_by_shampoo(0.1, beta2=d),
    "scale_by_soap": lambda d: gtx.scale_by_soap((d, d), 1.0, precondition_every=99),
    "scale_by_sophia": lambda d: gtx.scale_by_sophia((d, 0.9), 0.5, 1.0, None, 2, constant_hessian),
    "scale_by_momo_adam": lambda d: gtx.scale_by_momo_adam(1e-3, (d, d)),
    "scale_by_prodigy": lambda d: gtx.scale_by_prodigy(1.0, (d, d), eps=0.0, estim_lr_coef=0.0),
}


def test_every_rule_that_debiases_is_tried():
    public = {name: getattr(gtx, name) for name in gtx.__all__}
    found = {k for k, v in public.items() if inspect.isclass(v) and issubclass(v, Debiasing)}
    # D-Adaptation averages the gradient times its correction, and shares Prodigy's weights.
    assert found == {*STEADY, "average_params", "scale_by_dadapt_adamw"}


@pytest.mark.parametrize("name", STEADY)
@pytest.mark.parametrize("schedule", [jump, wobble])
def test_the_average_of_a_constant_is_that_constant(name, schedule):
    runs = [Pure(STEADY[name](decay), random_tree(SHAPES)) for decay in (schedule, 0.0)]
    inputs = {"loss": 1e6} if "momo" in name else {}
    for _ in range(13):
        scheduled, plain = [run.step(random_tree(SHAPES, seed=1), **inputs) for run in runs]
        close(scheduled, plain, 1e-8)


def as_schedules(value):
    """A transform with a constant schedule in place of each hyperparameter that is not 0."""
    if isinstance(value, gtx.chain):
        return gtx.chain(*map(as_schedules, value.txs))
    if isinstance(value, dict):
        return {key: as_schedules(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(map(as_schedules, value))
    if isinstance(value, float) and value:
        return lambda step: value
    if not isinstance(value, gtx.Transform) or type(value) in (gtx.transform, gtx.project_params):
        return value
    names = [*gtx.kit.hyperparameters_of(value), "tx", "txs", "direction", "magnitude", "optimizer"]
    given = {name: getattr(value, name) for name in names if hasattr(value, name)}
    return gtx.kit.replace(value, **as_schedules(given))


@every_row
def test_a_constant_schedule_is_the_constant(row):
    plain, scheduled = Pure(row.tx, random_tree()), Pure(as_schedules(row.tx), random_tree())
    for grads in row.gradients(3):
        close(scheduled.step(grads, **row.inputs), plain.step(grads, **row.inputs), 1e-9)
    close(scheduled.evaluated(), plain.evaluated(), 1e-9)


@every_way
def test_a_schedule_on_every_way_and_for_each_leaf_by_its_own_gradients(way):
    run = way(gtx.chain(gtx.ema(jump), gtx.sgd(1.0)), tensors(a=0, b=0))
    for step in range(14):
        if step == 11:
            run.resume()
        run.step(tensors(a=1, b=None if step < 12 else 1))
    close(dict(run.params), tensors(a=-14, b=-2))


@every_way
def test_a_scheduled_decay_can_make_the_plain_mean(way):
    run = way(gtx.average_params(gtx.sgd(1.0), lambda s: s / (s + 1)), tensors(p=0))
    for _ in range(20):
        run.step(tensors(p=1))
    close(run.evaluated()["p"], -10.5)


@pytest.mark.parametrize("decay", [0.0, 1e-9, 0.5, 1 - 1e-9])
@pytest.mark.parametrize("way", [Pure, Adapter])
def test_the_whole_range_of_a_decay_in_float32(way, decay):
    run = way(gtx.average_params(gtx.sgd(1.0), decay), tensors(torch.float32, p=0))
    smooth = way(gtx.chain(gtx.ema(decay), gtx.sgd(1.0)), tensors(torch.float32, p=0))
    for _ in range(5):
        run.step(tensors(torch.float32, p=1)), smooth.step(tensors(torch.float32, p=1))
    weights = decay ** torch.arange(4, -1, -1, dtype=F64)
    close(run.evaluated()["p"], -(weights * torch.arange(1, 6)).sum() / weights.sum(), 1e-6)
    close(smooth.params["p"], -5, 1e-6)


def test_while_a_schedule_is_1_an_average_takes_nothing_in():
    def late(step):
        return torch.where(step < 2, 1.0, 0.5)

    run = Pure(gtx.average_params(gtx.chain(gtx.ema(late), gtx.sgd(1.0)), late), tensors(p=0))
    assert [run.step(tensors(p=1))["p"].item() for _ in range(3)] == [0, 0, -1]
    assert run.evaluated()["p"] == -1


def test_a_constant_may_give_way_to_a_schedule_and_back():
    def chain(decay):
        return gtx.chain(gtx.ema(decay), gtx.sgd(1.0))

    run = Adapter(chain(0.5), tensors(p=0))
    for decay in (0.5, lambda step: 0.5 + step / 1e12, 0.5):
        assert not run.opt.set_chain(chain(decay))
        run.step(tensors(p=1)), run.step(tensors(p=1))
    close(run.params["p"], -6)


@every_way
@pytest.mark.parametrize("gated", [False, True])
def test_a_leaf_that_stops_getting_gradients_is_averaged_on(way, gated):
    tx = gtx.average_params(gtx.sgd(1.0), 0.9)
    run = way(gtx.skip_nonfinite(tx) if gated else tx, tensors(a=0, b=0))
    for step in range(30):
        run.step(tensors(a=1 if step < 10 else None, b=1))
    steps = torch.arange(1, 31, dtype=F64)
    weights = 0.9 ** (30 - steps) / (0.9 ** (30 - steps)).sum()
    close(run.evaluated(), {"a": -weights @ steps.clamp(max=10), "b": -weights @ steps})


def test_such_a_leaf_still_has_no_update():
    tx, params = gtx.average_params(gtx.sgd(1.0)), tensors(a=0, b=0)
    for _ in range(2):
        assert tx.update(tensors(a=None, b=1), tx.init(params), params)[0]["a"] is None


@every_way
def test_a_branch_that_is_not_stepped_is_not_averaged(way):
    parts = gtx.partition({"x": gtx.sgd(1.0), "y": gtx.sgd(1.0)}, gtx.label({"x": "a*"}, "y"))
    run = way(gtx.average_params(parts, None), tensors(a=0, a2=0, b=0))
    for step in range(3):
        for branch in "xy":
            run.step(tensors(a=1, a2=None if step else 1, b=1), only=branch)
    close(run.evaluated(), tensors(a=-2, a2=-1, b=-2))
