"""No input makes a kernel touch memory outside its tensors, and a refused step changes nothing."""

import optree
import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import gradtx as gtx
from tests.ways import Adapter, InPlace, Pure, cloned, close, identical, in_place_ways

GUARD, MARGIN = 77, 70
both_modes = pytest.mark.parametrize("fused", [False, True])


def fenced(tensor, fences):
    """A copy in the middle of a buffer of guard values."""
    buffer = torch.full((tensor.numel() + 2 * MARGIN,), GUARD).to(tensor.dtype)
    fences += [buffer[:MARGIN], buffer[-MARGIN:]]
    return buffer[MARGIN:-MARGIN].view(tensor.shape).copy_(tensor)


@both_modes
@pytest.mark.parametrize(
    ("dtype", "storage"),
    [
        *[(d, None) for d in (torch.float16, torch.bfloat16, torch.float64, torch.complex64)],
        *[(torch.float32, storage) for storage in (None, "bfloat16", "int8")],
    ],
)
@pytest.mark.cases(7)
def test_leaves_of_every_length_between_guards(dtype, storage, fused):
    rule = gtx.adamw(0.1, eps=0.1) if storage is None else gtx.store_state(gtx.adamw(0.1), storage)
    # A guard that was read would show in these norms.
    tx = gtx.chain(gtx.clip_by_global_norm(9.0, norm_type=3), gtx.add_noise(0.1, 0.5), rule)
    start = {f"p{n}": torch.randn(n).to(dtype) for n in range(131)}
    reference, fences = Pure(tx, start), []
    params, state = optree.tree_map(lambda t: fenced(t, fences), (start, reference.state))
    addresses = optree.tree_map(torch.Tensor.data_ptr, state)
    grads = {path: fenced(torch.randn_like(p), fences) for path, p in start.items()}
    gtx.inplace_step(tx, fused=fused)(grads, state, params)
    close(params, reference.step(grads), max(1e-5, torch.finfo(dtype).eps))
    close(tx.metrics(state), reference.metrics(), 1e-6)
    assert optree.tree_map(torch.Tensor.data_ptr, state) == addresses
    assert all((fence == torch.tensor(GUARD).to(fence.dtype)).all() for fence in fences)


resizes = pytest.mark.not_simulated("storages that can be resized")


def shrunk(tensor, nbytes):
    tensor.untyped_storage().resize_(nbytes)


def regrown_smaller(tensor):
    shrunk(tensor, 0), shrunk(tensor, tensor.nbytes - 64)


SPOILERS = {
    "longer": lambda t: setattr(t, "data", torch.ones(50, 40)),
    "shorter, at the same address": lambda t: setattr(t, "data", t.data[:3]),
    "reshaped": lambda t: setattr(t, "data", t.data.view(-1)),
    "freed": pytest.param(lambda t: shrunk(t, 0), marks=resizes),
    "shrunk": pytest.param(lambda t: shrunk(t, 64), marks=resizes),
    "regrown smaller": pytest.param(regrown_smaller, marks=resizes),
}


@both_modes
@pytest.mark.parametrize("spoil", SPOILERS.values(), ids=SPOILERS)
@pytest.mark.parametrize("victim", ["param", "grad", "slot"])
def test_memory_that_no_longer_fits_is_refused(victim, spoil, fused):
    first, p = nn.Parameter(torch.zeros(20_000)), nn.Parameter(torch.zeros(40, 40))
    opt = gtx.Optimizer([("first", first), ("p", p)], gtx.adam(0.1), fused=fused)
    first.grad, p.grad = torch.ones_like(first), torch.ones_like(p)
    opt.step()
    before = cloned((first, dict(opt.state[first])))
    spoil({"param": p, "grad": p.grad, "slot": opt.state[p]["scale_by_adam/m"]}[victim])
    with pytest.raises(ValueError, match="'p'"):
        opt.step()
    identical((first.detach(), dict(opt.state[first])), before)


CHANGES = {
    "float64": lambda t: t.double(),
    "bfloat16": lambda t: t.bfloat16(),
    "narrower, at the same address": lambda t: t.view(torch.float16)[:, :40].fill_(1),
    "transposed": lambda t: t.T,
    "with gaps": lambda t: torch.stack([t, t], -1)[..., 0],
    "another shape": lambda t: t.new_ones(7, 300),
}


@both_modes
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_new_data_of_any_form_is_stepped(change, fused):
    p = nn.Parameter(torch.randn(40, 40))
    opt = gtx.Optimizer([p], gtx.sgd(0.5), fused=fused)
    for step in range(3):
        p.grad = None
        p.data = change(p.data) if step == 1 else p.data
        p.grad = torch.randn(p.shape).to(p.dtype)
        (master,) = opt.master_params().values()
        expected = (master - 0.5 * p.grad).to(p.dtype)
        opt.step()
        identical(p.detach(), expected)


@resizes
@both_modes
@pytest.mark.parametrize("call", ["master_params", "eval"])
def test_a_freed_parameter_is_not_read_between_steps(fused, call):
    tree = {"p": torch.ones(1000, dtype=torch.bfloat16)}
    run = Adapter(gtx.average_params(gtx.sgd(0.1), 0.9), tree, fused)
    run.step(tree)
    run.params["p"].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has been freed"):
        getattr(run.opt, call)()


@both_modes
@resizes
def test_a_freed_parameter_without_a_gradient_is_left_alone(fused):
    a, b = nn.Parameter(torch.zeros(9)), nn.Parameter(torch.zeros(9))
    opt = gtx.Optimizer([a, b], gtx.sgd(1.0, 0.5), fused=fused)
    a.grad = torch.ones(9)
    opt.step(), shrunk(b, 0), opt.step()
    close(a, [-2.5] * 9)


@resizes
@both_modes
def test_a_schedule_that_frees_a_tensor_is_caught(fused):
    p, armed = torch.zeros(1000), []
    tx = gtx.sgd(lambda step: (armed and shrunk(p, 0)) or 1.0)
    state, step = tx.init(p), gtx.inplace_step(tx, fused=fused)
    step(torch.ones(1000), state, p), armed.append(True)
    with pytest.raises(RuntimeError, match="moved or resized during the step"):
        step(torch.ones(1000), state, p)


@in_place_ways
@pytest.mark.parametrize(
    "views", [lambda b: (b[:3], b[1:]), lambda b: (b, b[3:]), lambda b: (b[::2], b[2:])]
)
def test_parameters_that_overlap_are_refused(way, views):
    buffer = torch.zeros(4)
    params = dict(zip("ab", views(buffer)))
    with pytest.raises(ValueError, match="'a' and 'b' are one tensor, or overlap"):
        way(gtx.sgd(1.0), params, copy=False).step(
            {k: torch.ones(len(p)) for k, p in params.items()}
        )
    assert not buffer.any()


@in_place_ways
def test_parameters_that_only_interleave_are_stepped(way):
    buffer = torch.zeros(3, 2)
    run = way(gtx.sgd(1.0), {"a": buffer[:, 0], "b": buffer[:, 1]}, copy=False)
    run.step({"a": torch.ones(3), "b": torch.full((3,), 2.0)})
    close(buffer, [[-1, -2]] * 3)


def made_for_inference():
    with torch.inference_mode():
        return torch.zeros(3)


@both_modes
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.zeros(1).expand(3),
        lambda: torch.zeros(4).unfold(0, 2, 1),
        lambda: torch.zeros(3, dtype=torch.complex64).conj(),
        lambda: torch.zeros(3, dtype=torch.complex64).conj().imag,
        made_for_inference,
    ],
)
def test_a_leaf_that_cannot_be_written_stops_the_step_before_it_begins(make, fused):
    run = InPlace(gtx.adam(0.1), {"big": torch.zeros(20_000), "bad": make()}, fused, copy=False)
    grads = {k: torch.ones(p.shape, dtype=p.dtype) for k, p in run.params.items()}
    before = cloned(run.state)
    with pytest.raises(ValueError, match="'bad'"):
        run.step(grads)
    assert not run.params["big"].any()
    identical(run.state, before)
    close(run.step({**grads, "bad": None})["big"][0], -0.1, 1e-6)


@both_modes
def test_gradients_that_are_lazy_views(fused):
    run = InPlace(gtx.sgd(1.0), {"real": torch.zeros(1), "complex": torch.zeros(1) + 0j}, fused)
    z = torch.tensor([1 + 2j])
    run.step({"real": z.imag, "complex": z})
    run.step({"real": z.conj().imag, "complex": z.conj()})
    close(run.params, {"real": [0], "complex": [-2]})


@both_modes
def test_gradients_may_be_parameters(fused):
    x, y = torch.full((200_000,), 1.0), torch.full((200_000,), 2.0)
    run = InPlace(gtx.sgd(0.5), {"x": x, "y": y}, fused, copy=False)
    run.step({"x": y, "y": x})
    assert (x == 0).all() and (y == 1.5).all()


@both_modes
def test_state_that_shares_memory_is_told_apart(fused):
    params = {"a": torch.zeros(3), "b": torch.zeros(3)}
    run, reference = InPlace(gtx.adam(0.1), params, fused), Pure(gtx.adam(0.1), params)
    held, zeros = run.state["scale_by_adam"], torch.zeros(4)
    held["m"], held["v"] = {"a": zeros[:3], "b": zeros[1:]}, dict(run.params)
    held["count"] = dict.fromkeys("ab", held["count"]["a"])
    for _ in range(2):
        grads = {"a": torch.randn(3), "b": torch.randn(3)}
        close(run.step(grads), reference.step(grads), 1e-6)


@pytest.mark.parametrize("way", [InPlace, Adapter])
def test_a_subclass_without_memory_of_its_own(way):
    def two(a, b):
        return {"plain": torch.tensor([a]), "two": TwoTensor(torch.tensor([a]), torch.tensor([b]))}

    run = way(gtx.sgd(1.0, 0.5), two(0.0, 0.0), True, copy=False)
    for _ in range(2):
        stepped = run.step(two(1.0, 2.0))
    assert [t.item() for t in (stepped["plain"], stepped["two"].a, stepped["two"].b)] == [
        -2.5,
        -2.5,
        -5,
    ]
