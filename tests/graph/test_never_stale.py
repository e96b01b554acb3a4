"""A user's rule does what its Python says at each step, on every way of running it."""

import random

import numpy
import pytest
import torch
from torch.func import grad, vmap

import gradtx as gtx
from gradtx.program import schedule
from tests.ways import F64, WAYS, Adapter, InPlace, Pure, close, every_way, over, tensors


def rule_with(**members):
    return type("Mine", (gtx.Rule,), members)()


def descending(way, rule, params):
    return way(gtx.chain(rule, gtx.sgd(1.0)), params)


def updates_under(transform, tx, grads):
    """Each leaf's update, which must not depend on the parameters, inside `grad` or `vmap`."""

    def update(grads):
        return tx.update(grads, tx.init(grads), grads)[0]

    if transform is vmap:
        return {k: u[0] for k, u in vmap(update)({k: g[None] for k, g in grads.items()}).items()}
    return grad(lambda g: (sum(map(torch.sum, g.values())), update(g)), has_aux=True)(grads)[1]


USES = {
    "factor": lambda g, gain: g * gain,
    "alpha": lambda g, gain: torch.add(0 * g, g, alpha=gain),
    "tensor": lambda g, gain: g * torch.tensor(gain, dtype=F64),
    "limit": lambda g, gain: (100 * g).clamp(max=gain),
    "loop": lambda g, gain: sum([g] * int(gain)),
    "branch": lambda g, gain: g if gain < 5 else g.sign() * 10,
    "whole leaves": lambda g, gain: g.mean() * gain + 0 * g,
}


@every_way
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_python_value_that_changes(way, use):
    knob = {}
    run = descending(
        way, rule_with(apply=lambda _, g, x: (use(g, knob["gain"]), {})), tensors(p=[0])
    )
    for knob["gain"], expected in (1.0, -1), (10.0, -11), (1.0, -12):
        close(run.step(tensors(p=[1]))["p"], [expected])


@every_way
@pytest.mark.parametrize("method", ["prepare", "derive"])
def test_scalar_work_may_read_one_too_and_return_plain_numbers(way, method):
    knob = {}
    members = {method: lambda _, x: {"gain": knob["gain"], "on": True}}
    rule = rule_with(**members, apply=lambda _, g, x: (torch.where(x.on, g * x.gain, 0.0), {}))
    run = descending(way, rule, tensors(p=0))
    for knob["gain"], expected in (1.0, -1), (10, -11), (0.5, -11.5):
        close(run.step(tensors(p=1))["p"], expected)


@every_way
def test_a_tensor_that_is_replaced_or_overwritten(way):
    knob = tensors(gain=1.0)
    run = descending(way, rule_with(apply=lambda _, g, x: (g * knob["gain"], {})), tensors(p=0))
    run.step(tensors(p=1))
    knob["gain"].fill_(10.0)
    run.step(tensors(p=1))
    knob.update(tensors(gain=100.0))
    close(run.step(tensors(p=1))["p"], -111)


@every_way
def test_pythons_random_numbers_are_drawn_once_a_step(way):
    ours, twin = random.Random(0), random.Random(0)
    run = descending(way, rule_with(apply=lambda _, g, x: (g * ours.random(), {})), tensors(p=0))
    for _ in range(6):
        run.step(tensors(p=1))
    close(run.params["p"], -sum(twin.random() for _ in range(6)))


def test_a_number_that_keeps_changing_needs_no_new_program(monkeypatch):
    made, original = [], schedule._scheduled
    monkeypatch.setattr(schedule, "_scheduled", lambda *args: made.append(1) or original(*args))
    gains = iter(range(1, 21))
    rule = rule_with(apply=lambda _, g, x: (g * float(next(gains)), {}))
    run = Adapter(gtx.chain(rule, gtx.sgd(1.0)), tensors(p=0), fused=True)
    for _ in range(20):
        run.step(tensors(p=1))
    close(run.params["p"], -210)
    assert len(made) == 2


def test_a_rule_is_traced_once_a_step_unless_it_declares_that_once_will_do():
    calls = []

    class Plain(gtx.Rule):
        def apply(self, g, x):
            calls.append(1)
            return -g, {}

    class Declared(Plain):
        trace_once = True

    class Renamed(Declared):
        pass

    class Changed(Declared):
        def apply(self, g, x):
            return super().apply(2 * g, x)

    leaves = {str(n): torch.ones(n + 1) for n in range(9)}
    for rule, expected in (Plain, 4), (Declared, 1), (Renamed, 1), (Changed, 4):
        run = InPlace(rule(), leaves, fused=True)
        calls.clear()
        for _ in range(4):
            run.step(leaves)
        assert len(calls) == expected, rule


@every_way
def test_a_subclass_of_a_built_in_rule_is_a_users(way):
    knob = {}

    class Louder(gtx.scale):
        def apply(self, g, x):
            return super().apply(g * knob["gain"], x)

    run = way(Louder(-1.0), tensors(p=0))
    for knob["gain"] in 1.0, 10.0:
        run.step(tensors(p=1))
    close(run.params["p"], -11)


class OwnNorm(gtx.Rule):
    def measure(self, g, x):
        return {"n": gtx.Norm(g, per_leaf=True)}

    def apply(self, g, x):
        return g / x.n.sum(), {}


class Vector(gtx.Rule):
    clocked = True

    def derive(self, x):
        return {"e": (x.step + 1) / torch.tensor([1.0, 10.0, 100.0], dtype=F64)}

    def apply(self, g, x):
        return g * x.e.sum(), {}


class SetsData(gtx.Rule):
    def apply(self, g, x):
        g = g.clone()
        g.data = g.data.clamp(-1, 1)
        return g, {}


class Catches(gtx.Rule):
    def apply(self, g, x):
        try:
            return g / g.norm(), {}
        except Exception:
            return g, {}


#: Each rule, with gradients and their updates.
ODD_RULES = {
    "a sum of a leaf's scalar": (OwnNorm(), {"a": [2], "b": [4]}, 1.0),
    "a vector as long as the leaves": (Vector(), {"a": [1], "b": [1], "c": [1]}, 1.11),
    "data": (SetsData(), {"a": [5], "b": [5]}, 1.0),
    "try": (Catches(), {"a": [5], "b": [5]}, 1.0),
}


@every_way
@pytest.mark.parametrize("name", ODD_RULES)
def test_odd_rules(way, name):
    rule, grads, update = ODD_RULES[name]
    run = way(rule, tensors(**{path: [0] for path in grads}))
    close(dict(run.step(tensors(**grads))), {path: [update] for path in grads})


@pytest.mark.parametrize("transform", [grad, vmap])
@pytest.mark.parametrize("name", [name for name in ODD_RULES if name != "data"])
def test_and_so_under_torch_func(transform, name):
    rule, grads, update = ODD_RULES[name]
    close(updates_under(transform, rule, tensors(**grads)), {path: [update] for path in grads})


def test_a_slot_may_start_from_a_tensor_that_is_vmapped():
    class Started(gtx.Rule):
        theta: torch.Tensor

        def slots(self, param):
            return {"m": self.theta * torch.ones_like(param)}

        def apply(self, g, x):
            return g + x.m, {"m": x.m}

    def update(theta):
        tx, p = Started(theta), torch.ones(2, dtype=F64)
        return tx.update(p, tx.init(p), p)[0]

    close(vmap(update)(torch.tensor([1.0, 2.0], dtype=F64)), [[2, 2], [3, 3]])


@every_way
def test_scalars_have_the_leafs_dtype_but_all_their_digits(way):
    class Corrected(gtx.Rule):
        beta: gtx.Hyper = gtx.hyper(1 - 1e-9)
        counts = True

        def apply(self, g, x):
            assert x.beta.dtype is g.dtype
            return g * 1e-9 / (1 - x.beta**x.count), {}

    run = way(Corrected(), tensors(torch.float32, p=0))
    close(run.step(tensors(torch.float32, p=1))["p"], 1, 1e-6)


@pytest.mark.parametrize("way", [Pure, InPlace, Adapter])
def test_a_count_that_is_edited_behind_torchs_back(way):
    run = way(gtx.adam(0.1), tensors(p=0), fused=way is Pure)
    for _ in range(3):
        run.step(tensors(p=1))
    if way is Adapter:
        count = run.opt.state[run.params["p"]]["step"]
    else:
        count = run.state["scale_by_adam"]["count"]["p"]
    count.data.fill_(1000)
    run.params["p"].data.zero_()
    m, v = 1 - 0.9**4, (1 - 0.999**4) / (1 - 0.999**1001)
    close(run.step(tensors(p=1))["p"], -0.1 * m / (v**0.5 + 1e-8))


@every_way
@pytest.mark.cpu_only
def test_an_array_that_is_overwritten(way):
    gain = numpy.ones(())
    rule = rule_with(
        derive=lambda _, x: {"on": gain > 0},
        apply=lambda _, g, x: (g * torch.from_numpy(gain) * x.on, {}),
    )
    run = descending(way, rule, tensors(p=0))
    for value in 1.0, 10.0, 100.0:
        gain.fill(value)
        run.step(tensors(p=1))
    close(run.params["p"], -111)


@every_way
def test_a_statistic_of_whole_leaves_that_changes_its_kind(way):
    knob = {}
    rule = rule_with(
        measure=lambda _, g, x: {"n": gtx.Norm(g - g.mean(), knob["order"])},
        apply=lambda _, g, x: (g / x.n, {}),
    )
    run = way(rule, tensors(p=[0, 0]))
    for knob["order"] in 1, 2, 3:
        run.step(tensors(p=[0, 2]))
    close(run.params["p"], [0, 1 + 2 / 2**0.5 + 2 / 2 ** (1 / 3)])


@over({name: way for name, way in WAYS.items() if name != "pure"})
@pytest.mark.parametrize("body", [lambda g: g, lambda g: g.mean() + g], ids=["fused", "whole"])
def test_a_stand_in_that_a_rule_keeps_is_refused(way, body):
    kept = {}
    rule = rule_with(apply=lambda _, g, x: (kept.setdefault("first", g.clone()) + body(g), {}))
    run = way(rule, tensors(p=[0, 0]))
    with pytest.raises(ValueError, match="only a stand-in"):
        for _ in range(2):
            run.step(tensors(p=[3, 4]))
