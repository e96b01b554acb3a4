"""`inspect`, against arithmetic and against the step that follows it."""

import copy
import math
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gradtx as gtx
from tests.catalogue import every_row
from tests.ways import Adapter, Pure, cloned, give, identical, over, random_tree, tensors

NAN, INF = math.nan, math.inf


def rms(tensor):
    return float(tensor.detach().double().square().mean().sqrt())


def purely(tx, params, grads, **options):
    return tx.inspect(grads, tx.init(params), params, **options)


def by_adapter(tx, params, grads, **options):
    run = Adapter(tx, params)
    give(run.params, grads)
    return run.opt.inspect(**options)


both = pytest.mark.parametrize("inspect", [purely, by_adapter])


@both
def test_each_stage_of_a_preset_and_each_leaf(inspect):
    tx = gtx.chain(gtx.clip_by_global_norm(1.0, eps=0), gtx.adamw(0.1, eps=0, weight_decay=0.5))
    found = inspect(tx, tensors(a=[2, -2], b=[4], c=[1]), tensors(a=[3, 4], b=[-12], c=None))
    expected = {
        "weights": ([2, 4], [2, 4]),
        "gradient": ([12.5**0.5, 12], [4, 12]),
        "clip_by_global_norm": ([12.5**0.5 / 13, 12 / 13], [4 / 13, 12 / 13]),
        "scale_by_adam": ([1, 1], [1, 1]),
        "add_decayed_weights": ([2**0.5, 1], [2, 1]),
        "scale_by_lr": ([0.1 * 2**0.5, 0.1], [0.2, 0.1]),
    }
    assert list(found.rms) == list(found.largest) == list(expected)
    for stage, (roots, maxima) in expected.items():
        assert found.rms[stage] == pytest.approx(dict(zip("ab", roots)))
        assert found.largest[stage] == pytest.approx(dict(zip("ab", maxima)))
    assert found.update_to_weight == pytest.approx({"a": 0.2 / 8**0.5, "b": 0.025})
    assert found.total_update_to_weight == pytest.approx((0.05 / 24) ** 0.5)
    assert (found.first_nonfinite, found.lost, found.held_back_by) == (None, {}, None)

    flat = found.as_dict()
    assert {type(value) for value in flat.values()} == {float} and len(flat) == 6 * 2 * 2 + 3
    assert flat["largest/gradient/b"] == 12 and flat["update_to_weight/b"] == pytest.approx(0.025)


@both
def test_by_label(inspect):
    params, grads = tensors(a=[1, 1], b=[1], c=[2]), tensors(a=[1, 2], b=[-5], c=[7])
    found = inspect(gtx.sgd(1.0), params, grads, by=gtx.label({"head": "c"}, default="body"))
    assert found.rms["scale_by_lr"] == pytest.approx({"body": 10**0.5, "head": 7})
    assert found.largest["gradient"] == {"body": 5, "head": 7}
    assert found.update_to_weight == pytest.approx({"body": 10**0.5, "head": 3.5})
    with pytest.raises(ValueError, match="no parameter matches 'd'"):
        inspect(gtx.sgd(1.0), params, grads, by=gtx.label({"head": "d"}, default="body"))


@every_row
@over({"pure": Pure, "adapter": Adapter}, usual=["adapter"])
def test_it_foretells_the_step_and_changes_nothing(row, way):
    run, twin = way(row.tx, random_tree()), way(row.tx, random_tree())
    for grads in row.gradients(4):
        before, state, inputs = cloned(dict(run.params)), cloned(run.state), row.inputs
        if way is Pure:
            found = row.tx.inspect(grads, run.state, run.params, **inputs)
        elif row.batched:
            found = run.opt.inspect(per_example_grads=grads, **inputs)
        else:
            give(run.params, grads)
            found = run.opt.inspect(**inputs)
        identical((dict(run.params), run.state), (before, state))
        identical(dict(run.step(grads, **inputs)), dict(twin.step(grads, **inputs)))
        assert found.first_nonfinite is None
        for path, old in before.items():
            moved = rms(run.params[path] - old) / rms(old)
            assert found.update_to_weight.get(path, 0) == pytest.approx(moved, 1e-6, 1e-12), path


class Log(gtx.Rule):
    def apply(self, g, x):
        return g.log(), {}


@both
@pytest.mark.parametrize(
    "stage, weight, grad, expected",
    [
        (gtx.clip_by_global_norm(1.0), 1, NAN, ("gradient", "b", False)),
        (gtx.clip_by_global_norm(1.0), NAN, NAN, ("weights", "b", False)),
        (Log(), 1, -1, ("Log", "b", False)),
        (gtx.scale_by_adam(), 1, 1e30, ("scale_by_adam", "b", True)),
        (gtx.scale_by_novograd(), 1, 1e30, ("scale_by_novograd", "b", True)),
        (gtx.scale_by_dog(), 1, 1e30, ("scale_by_dog", "b", True)),
        (gtx.identity(), 3e38, -3e38, ("next weights", "b", False)),
        (gtx.add_proximal_term(0.1), -INF, 1, None),
    ],
)
def test_the_first_value_that_is_not_finite(inspect, stage, weight, grad, expected):
    params, grads = [tensors(torch.float32, a=[1], b=[1, x]) for x in (weight, grad)]
    found = inspect(gtx.chain(stage, gtx.sgd(1.0)), params, grads)
    assert found.first_nonfinite == expected
    assert "'b'" in str(found) and list(found.infinite) == ([] if expected else ["b"])
    if math.isfinite(grad):
        assert found.rms["gradient"]["b"] == pytest.approx(((1 + grad**2) / 2) ** 0.5)


@both
def test_a_gate_that_would_skip_is_named(inspect):
    tx = gtx.chain(
        gtx.conditionally_transform(gtx.clip(1.0), 0.0), gtx.skip_nonfinite(gtx.adam(1.0))
    )
    assert inspect(tx, tensors(a=1), tensors(a=1)).held_back_by is None
    found = inspect(tx, tensors(a=1, b=1), tensors(a=1, b=INF))
    assert found.first_nonfinite == ("gradient", "b", False)
    assert (found.held_back_by, found.total_update_to_weight) == ("skip_nonfinite", 0)


def test_updates_that_16_bits_would_lose():
    params = tensors(torch.bfloat16, big=[1, 1, 1, 2**-9], small=[2**-9] * 4, still=[1])
    grads = tensors(torch.bfloat16, big=[1] * 4, small=[1] * 4, still=[0])
    tx = gtx.sgd(2**-12)
    found = purely(tx, params, grads)
    assert found.lost == {"big": 0.75} and "keep_master_weights" in str(found)
    for keeper in (gtx.keep_master_weights(), gtx.round_stochastically()):
        assert purely(gtx.chain(tx, keeper), params, grads).lost == {}
    short = gtx.chain(gtx.sgd(2**-20), gtx.keep_master_weights(24))  # Its steps are 2**-15 at 1.
    assert purely(short, params, grads).lost == {"big": 0.75}
    mastered = by_adapter(tx, params, grads)
    assert mastered.lost == {} and mastered.update_to_weight == found.update_to_weight

    run = Adapter(tx, params)
    give(run.params, grads)
    assert gtx.Optimizer(run.params.items(), tx, master_weights=False).inspect().lost == found.lost


def test_groups_branches_and_frozen_leaves():
    model = torch.nn.ParameterDict({k: torch.nn.Parameter(torch.ones(2)) for k in "abcd"})
    model["d"].requires_grad_(False)
    branches = {"x": gtx.sgd(1.0), "y": gtx.adam(1.0, eps=0)}
    tx = gtx.chain(gtx.freeze("c"), gtx.partition(branches, gtx.label({"x": "a"}, default="y")))
    opt = gtx.Optimizer(model, tx)
    with pytest.raises(RuntimeError, match="after backward"):
        opt.inspect()
    sum(3 * p.sum() for p in model.values()).backward()
    for group in opt.param_groups:
        group["lr"] = {"x": 0.5}.get(group["name"], 0.25)
    assert opt.inspect().update_to_weight == pytest.approx({"a": 1.5, "b": 0.25})
    assert opt.inspect(by=gtx.by_param_group).update_to_weight == pytest.approx(
        {"x": 1.5, "y": 0.25}
    )
    assert opt.inspect(only="y").update_to_weight == pytest.approx({"b": 0.25})
    assert not opt.state
    with pytest.raises(TypeError, match="only"):
        opt.inspect(onl="y")


@pytest.mark.not_simulated("sparse tensors")
def test_wrap_and_sparse_gradients():
    table = torch.nn.Embedding(4, 2, sparse=True)
    table(torch.tensor([2])).sum().backward()
    found = gtx.wrap(torch.optim.SGD(table.parameters()), gtx.scale(3.0)).inspect()
    assert list(found.rms["scale"].values()) == [1.5] and found.total_update_to_weight is None
    assert "update" not in str(found) and table.weight.grad.is_sparse


def test_a_closure_serves_as_in_a_step():
    model = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout())
    x = torch.randn(4, 2)
    opt, before = gtx.Optimizer(model, gtx.sam(gtx.sgd(0.1))), copy.deepcopy(model.state_dict())

    def closure():
        opt.zero_grad()
        loss = (model(x) - 1).square().sum()
        loss.backward()
        return loss

    found = opt.inspect(closure)
    identical(model.state_dict(), before)
    assert all(param.grad is None for param in model.parameters())
    opt.step(closure)  # It must draw the same dropout.
    assert found.rms["scale_by_lr"]["1.bias"] == pytest.approx(rms(model[1].bias), 1e-4)


def test_what_cannot_be_inspected_is_refused():
    model = torch.nn.Linear(2, 1)
    assert purely(gtx.sgd(), {}, {}).rms == {} and "finite" in str(purely(gtx.sgd(), {}, {}))
    with pytest.raises(TypeError, match="needs params"):
        gtx.sgd().inspect({}, {}, None)
    with pytest.raises(TypeError, match="by="):
        gtx.Optimizer(model, gtx.sgd()).inspect(gtx.by_param_group)
    with pytest.raises(RuntimeError, match="in_backward=False"):
        gtx.Optimizer(copy.deepcopy(model), gtx.sgd(), in_backward=True).inspect()
    opt = gtx.Optimizer(model, gtx.average_params(gtx.sgd()))
    model(torch.ones(2)).sum().backward()
    opt.step(), opt.eval()
    with pytest.raises(RuntimeError, match=r"train\(\)"):
        opt.inspect()


def test_gradients_before_private_noise_are_not_shown():
    found = purely(gtx.dpsgd(0.1, 1.0, 1.0, seed=1), tensors(p=[1]), tensors(p=[[2], [3]]))
    assert "gradient" not in found.rms and "scale_by_lr" in found.rms


def test_names_stay_text_in_the_heat_map():
    name = "<img src=x>"
    params = {name: torch.ones(1), "b": torch.ones(1), "c": torch.ones(1)}
    grads = {name: torch.full((1,), 1e6), "b": torch.ones(1), "c": torch.full((1,), NAN)}
    tx = gtx.partition({"<b>": gtx.sgd(1.0)}, lambda path, leaf: "<b>")
    page = purely(tx, params, grads)._repr_html_()
    assert "<img" not in page and "<b>" not in page and "&lt;img src=x&gt;" in page
    assert "rgba(220, 50, 32, 0.80)" in page and "background: #000" in page


class LiveBytes(TorchDispatchMode):
    """The most bytes that were held at once, in storages made under it."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if torch.is_tensor(result) and not func.is_view:
            self.live[result.untyped_storage()] = result.untyped_storage().nbytes()
            self.peak = max(self.peak, sum(self.live.values()))
        return result


@pytest.mark.cpu_only
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_holds_only_a_few_leaves(dtype):
    params = {str(n): torch.ones(2**18, dtype=dtype) for n in range(48)}
    tx = gtx.skip_nonfinite(gtx.chain(gtx.clip_by_global_norm(1.0), gtx.lamb(0.1)))
    state = tx.init(params)
    with LiveBytes() as held:
        tx.inspect(params, state, params)
    assert 0 < held.peak <= 12 * 2**20
