"""Every way of running a chain, behind one interface, so that a test can cover them all."""

import contextlib
import io

import optree
import pytest
import torch

import gradtx as gtx

F64 = torch.float64


def saved_and_loaded(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=True)


def cloned(tree):
    return optree.tree_map(lambda t: t.detach().clone(), tree)


def tensors(dtype=F64, **values):
    return {k: None if v is None else torch.tensor(v, dtype=dtype) for k, v in values.items()}


def close(actual, expected, tol=1e-10, where=""):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            close(actual[key], expected[key], tol, f"{where}[{key!r}]")
        return
    actual = actual.detach()
    device = expected.device if torch.is_tensor(expected) else actual.device
    expected = torch.as_tensor(expected, dtype=actual.dtype, device=device).detach()
    torch.testing.assert_close(
        actual, expected, rtol=tol, atol=tol, msg=lambda text: f"{text}\n{where}"
    )


def identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


class Pure:
    """`tx.update`. Unless `fused`, directly, which is the oracle for all other ways."""

    def __init__(self, tx, params, fused=False, copy=True):
        self.tx, self.fused, self.params = tx, fused, cloned(params) if copy else params
        self.state = tx.init(self.params)

    def step(self, grads, **inputs):
        with contextlib.nullcontext() if self.fused else gtx.interpreting():
            updates, self.state = self.tx.update(grads, self.state, self.params, **inputs)
        self.params = gtx.apply_updates(self.params, updates)
        return self.params

    def observe(self, **events):
        self.state = self.tx.observe(self.state, **events)

    def metrics(self):
        return self.tx.metrics(self.state)

    def evaluated(self):
        return gtx.eval_params(self.tx, self.state, self.params)

    def resume(self):
        """Go on in fresh objects, from a saved file."""
        state = saved_and_loaded(self.state)
        self.__init__(self.tx, self.params, self.fused)
        self.state = state


class InPlace(Pure):
    def __init__(self, tx, params, fused=False, copy=True):
        super().__init__(tx, params, fused, copy)
        self.run = gtx.inplace_step(tx, fused=fused)

    def step(self, grads, **inputs):
        self.params, self.state = self.run(grads, self.state, self.params, **inputs)
        return self.params


class Adapter:
    def __init__(self, tx, params, fused=False, copy=True):
        self.tx, self.fused = tx, fused
        params = cloned(params) if copy else params
        self.params = {k: torch.nn.Parameter(v) for k, v in params.items()}
        self.opt = gtx.Optimizer(self.params.items(), tx, fused=fused)
        self.observe, self.metrics = self.opt.observe, self.opt.metrics

    @property
    def state(self):
        saved = self.opt.state_dict()
        shared = saved["param_groups"][0]["gradtx"]
        return saved["state"], {k: v for k, v in shared.items() if torch.is_tensor(v)}

    def step(self, grads, **inputs):
        if any(g is not None and g.ndim > self.params[k].ndim for k, g in grads.items()):
            grads, inputs = dict.fromkeys(grads), {**inputs, "per_example_grads": grads}
        for path, param in self.params.items():
            param.grad = grads[path]
        self.opt.step(**inputs)
        return self.params

    def evaluated(self):
        self.opt.eval()
        weights = cloned(self.params)
        self.opt.train()
        return weights

    def resume(self):
        saved = saved_and_loaded(self.opt.state_dict())
        self.__init__(self.tx, self.params, self.fused)
        self.opt.load_state_dict(saved)


def _fused(way):
    return lambda tx, params, **options: way(tx, params, fused=True, **options)


UNFUSED = {"pure": Pure, "inplace": InPlace, "adapter": Adapter}
WAYS = {**UNFUSED, "inplace-fused": _fused(InPlace), "adapter-fused": _fused(Adapter)}
WAYS["pure-fused"] = _fused(Pure)


def case(*values, id, usual):
    """One case of a parametrized test. Unless it is `usual`, only `-m exhaustive` runs it."""
    return pytest.param(*values, id=id, marks=() if usual else pytest.mark.exhaustive)


def over(ways, usual=None):
    """Runs a test on each of `ways`. If some are named as `usual`, the others are exhaustive."""
    usual = ways if usual is None else usual
    cases = [case(way, id=name, usual=name in usual) for name, way in ways.items()]
    return pytest.mark.parametrize("way", cases)


def over_sets(ways, usual):
    """Gives a test `ways` in two sets: those named as `usual`, and the others as exhaustive."""
    first = {name: way for name, way in ways.items() if name in usual}
    others = {name: way for name, way in ways.items() if name not in usual}
    cases = [case(first, id="usual", usual=True), case(others, id="others", usual=False)]
    return pytest.mark.parametrize("ways", cases)


class Together:
    """Several ways side by side, so that a test works out what it expects once for all of them."""

    def __init__(self, ways, tx, params):
        self.runs = {name: way(tx, params) for name, way in ways.items()}

    def step(self, grads, **inputs):
        for run in self.runs.values():
            run.step(grads, **inputs)

    def reached(self, expected, tol=1e-10):
        """Asserts that each way has these parameters."""
        for name, run in self.runs.items():
            close(dict(run.params), expected, tol, name)


every_way, unfused_ways = over(WAYS), over(UNFUSED)
#: For tests of many steps. The other ways are exhaustive.
two_ways = over(WAYS, usual=("pure", "adapter-fused"))
in_place_ways = over({name: way for name, way in WAYS.items() if "pure" not in name})

SHAPES = {"visual.w": (5, 7), "visual.bias": (5,), "fusion_model.w": (2, 3, 2, 2), "text.s": ()}
SHAPES |= {"text.w": (3, 4, 2)}


def placed(value):
    """A tensor or module moved to the default device. Draw on the CPU, for the same numbers."""
    return value.to(torch.get_default_device())


def random_tree(shapes=SHAPES, dtype=F64, seed=0, scale=1.0):
    generator = torch.Generator().manual_seed(seed)
    draw = [torch.randn(s, dtype=F64, generator=generator, device="cpu") for s in shapes.values()]
    return {path: placed((scale * t).to(dtype)) for path, t in zip(shapes, draw)}


def gradients(steps, shapes=SHAPES, dtype=F64, gaps=True):
    """Random gradients. With `gaps`, about one in five is None."""
    generator = torch.Generator().manual_seed(1)
    for step in range(steps):
        grads = random_tree(shapes, dtype, seed=100 + step)
        drop = torch.rand(len(grads), generator=generator, device="cpu") < (0.2 if gaps else 0)
        yield {path: None if gone else g for (path, g), gone in zip(grads.items(), drop)}


def torch_params(params):
    return {path: torch.nn.Parameter(tensor.detach().clone()) for path, tensor in params.items()}


def give(params, grads):
    for path, param in params.items():
        param.grad = None if grads[path] is None else grads[path].clone()


TOWERS = gtx.label({"visual": "*visual*", "fusion": "*fusion_model*"}, default="text")
RATES = {"visual": 1e-2, "fusion": 1e-1, "text": 5e-3}


def five_stages(rates=RATES):
    return gtx.chain(
        gtx.clip_by_group_norm(1.0, TOWERS),
        gtx.add_proximal_term(0.01),
        gtx.scale_by_adam(),
        gtx.add_decayed_weights(0.05, gtx.weight_decay_mask()),
        gtx.scale_by_lr(rates, TOWERS),
    )


class FiveStagesByHand:
    """The same recipe around torch.optim.AdamW."""

    def __init__(self, params):
        self.params, self.anchor = params, cloned(params)
        self.towers = {t: [k for k in params if k.startswith(t)] for t in RATES}
        groups = [
            {"params": [params[k]], "lr": RATES[t], "weight_decay": 0.05 * (params[k].ndim > 1)}
            for t, paths in self.towers.items()
            for k in paths
        ]
        self.opt = torch.optim.AdamW(groups)

    def step(self):
        for paths in self.towers.values():
            live = [self.params[k] for k in paths if self.params[k].grad is not None]
            if live:
                torch.nn.utils.clip_grad_norm_(live, 1.0)
        for path, param in self.params.items():
            if param.grad is not None:
                param.grad += 0.01 * (param.detach() - self.anchor[path])
        self.opt.step()
