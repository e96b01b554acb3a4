"""Rules written at random give the same on every way as a loop that calls their formulas."""

import random
from types import SimpleNamespace

import pytest
import torch
from torch.func import grad, vmap

import gradtx as gtx
from tests.ways import F64, WAYS, close, gradients, random_tree

#: Three leaves, as long as the vector that `derive` returns; and two of them are alike.
SHAPES = {"a": (3,), "b": (3,), "c": (2, 3)}
STEPS = 5
SCALARS = (
    *("x.beta", "x.count", "x.own", "x.whole", "x.gain", "x.beta**x.count"),
    *("x.own.sum()", "x.own.mean()", "x.own.amax()", "x.count.prod()", "x.own.cumsum(0)"),
    *("x.vector.sum()", "x.vector[1]", "x.vector.amax()", "x.vector.numel()"),
    *("knobs['number']", "knobs['tensor']", "torch.tensor(knobs['number'], dtype=F64)", "0.5"),
)
TENSORS = ("g", "x.m", "x.param")
FORMS = (
    *("({t} + {u})", "({t} * {s})", "({t} - {s})", "({t} / (1 + abs({s})))", "{t}.tanh()"),
    *("({t} * ({s} + {r}))", "{t}.lerp({u}, x.beta)", "torch.where({t} > {s}, {t}, {u})"),
    *("{t}.clamp(max=knobs['number'])", "torch.add({t}, {u}, alpha=knobs['number'])"),
    *("({t} if knobs['flag'] else {u})", "({t} * g.shape[0])", "({t} / g.ndim)"),
    *("({t} * len(x.path * knobs['times']))", "({t} - {u}.mean())", "({t} * x.vector)"),
)
DERIVED = (
    *("knobs['number']", "x.own * knobs['number']", "x.own / (1 + x.own.sum())", "x.whole + x.own"),
    *("x.step + knobs['tensor']", "x.own.amax()", "x.own if knobs['flag'] else x.whole"),
)


def expression(draw, depth):
    if not depth:
        return draw.choice(TENSORS)
    t, u = expression(draw, depth - 1), expression(draw, draw.randrange(depth))
    return draw.choice(FORMS).format(t=t, u=u, s=draw.choice(SCALARS), r=draw.choice(SCALARS))


class Case:
    def __init__(self, seed):
        draw, self.knobs = random.Random(seed), {}
        self.sources = expression(draw, 2), expression(draw, 2), draw.choice(DERIVED)
        scope = {"torch": torch, "F64": F64, "knobs": self.knobs}
        self.update, self.m, self.gain = [eval(f"lambda g, x: {s}", scope) for s in self.sources]
        self.seed, self.gradients = seed, list(gradients(STEPS, SHAPES, gaps=False))

    def steps(self):
        """Each step's gradients, with the knobs turned for it."""
        draw = random.Random(self.seed)
        for grads in self.gradients:
            self.knobs["number"] = draw.choice([0.25, 1.0, draw.random()])
            self.knobs["tensor"] = torch.tensor(draw.random(), dtype=F64)
            self.knobs.update(flag=draw.random() < 0.5, times=draw.randrange(3))
            yield grads

    @staticmethod
    def vector(step):
        return (step + 1) / torch.tensor([1.0, 10.0, 100.0], dtype=F64)

    def rule(case):
        class Random(gtx.Rule):
            beta: gtx.Hyper = gtx.hyper(0.75)
            counts = clocked = True

            def slots(self, param):
                return {"m": 0.5}

            def measure(self, g, x):
                return {"own": gtx.Norm(g, per_leaf=True), "whole": gtx.Norm(g)}

            def derive(self, x):
                return {"gain": case.gain(None, x), "vector": case.vector(x.step)}

            def apply(self, g, x):
                return case.update(g, x).tanh(), {"m": case.m(g, x).tanh()}

        return Random()

    def by_hand(self, start):
        params = dict(start)
        ms = {path: torch.full_like(p, 0.5) for path, p in params.items()}
        for n, grads in enumerate(self.steps()):
            own = torch.stack([g.norm() for g in grads.values()])
            step, beta = torch.tensor([n, 0.75], dtype=F64)
            x = SimpleNamespace(own=own, whole=own.norm(), step=step, beta=beta, count=step + 1)
            gains = torch.as_tensor(self.gain(None, x), dtype=F64).expand(len(SHAPES))
            x.vector = self.vector(step)
            for i, (path, g) in enumerate(grads.items()):
                x.own, x.gain, x.m, x.param, x.path = own[i], gains[i], ms[path], params[path], path
                params[path] = params[path] + self.update(g, x).tanh()
                ms[path] = self.m(g, x).tanh()
        return params

    def purely(self, params):
        tx = self.rule()
        state = tx.init(params)
        for grads in self.steps():
            updates, state = tx.update(grads, state, params)
            params = gtx.apply_updates(params, updates)
        return params


@pytest.mark.cases(40)
@pytest.mark.filterwarnings("ignore:Random.derive returns")
@pytest.mark.parametrize("seed", range(300))
def test_a_random_rule(seed):
    case = Case(seed)
    start = random_tree(SHAPES)
    expected = case.by_hand(start)
    for name, way in WAYS.items():
        run = way(case.rule(), start)
        for grads in case.steps():
            run.step(grads)
        close(dict(run.params), expected, 1e-9, f"{name}: {case.sources}")
    batched = vmap(case.purely)({path: p[None] for path, p in start.items()})
    close({path: p[0] for path, p in batched.items()}, expected, 1e-9, f"vmap: {case.sources}")

    def total(train, params):
        reached = train(params)
        return sum([p.sum() for p in reached.values()]), reached

    slopes, reached = grad(total, 1, has_aux=True)(case.purely, start)
    close(reached, expected, 1e-9, f"grad: {case.sources}")
    close(slopes, grad(total, 1, True)(case.by_hand, start)[0], 1e-9, f"slopes: {case.sources}")
