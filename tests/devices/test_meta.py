"""The calls that a step makes off the CPU. On the meta device, reading any value raises."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gradtx as gtx
from benchmarks.trees import TREES
from tests.catalogue import ROWS, sampled_rows
from tests.devices.common import F32, WAYS, on
from tests.ways import Adapter, five_stages, over, random_tree

pytestmark = pytest.mark.cpu_only


def is_dense(tensor):
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride)[::-1]).is_contiguous()


def is_fast(name, args):
    """Whether torch's CUDA code takes a multi-tensor call as a whole, and not tensor by tensor."""
    lists = [a for a in args if isinstance(a, (list, tuple)) and torch.is_tensor(a[0])]
    dtypes = [{t.dtype for t in tensors} for tensors in lists]
    one_dtype = max(map(len, dtypes)) == 1 and (name == "_foreach_copy_" or dtypes[0] == dtypes[-1])

    def layout(t):
        return t.shape, [stride for n, stride in zip(t.shape, t.stride()) if n > 1]

    return one_dtype and all(
        is_dense(first) and all(layout(t) == layout(first) for t in others)
        for first, *others in zip(*lists)
    )


class Launches(TorchDispatchMode):
    """The calls that would launch work on the device, and all calls, without views."""

    def __init__(self):
        super().__init__()
        self.names, self.calls = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        first = args[0] if result is None else result
        first = first[0] if isinstance(first, (list, tuple)) and first else first
        if not (func.is_view or "empty" in name):
            self.calls += 1
            slow = name.startswith("_foreach") and not is_fast(name, args)
            self.names += [name] * (len(args[0]) if slow else 1) * getattr(first, "is_meta", False)
        return result


def small_leaves(count, device="meta", dtype=F32):
    towers = ("visual", "fusion_model", "text")
    shapes = {
        f"{towers[n % 3]}.{n}.w": [(4, n + 2), (n + 2,), (2, 3, 2, 2), ()][n % 4]
        for n in range(count)
    }
    tree = {path: torch.ones(shape, dtype=dtype, device=device) for path, shape in shapes.items()}
    return {
        k: t.to(memory_format=torch.channels_last) if t.ndim == 4 else t for k, t in tree.items()
    }


def launches(run, tree, **inputs):
    run.step(tree, **inputs)
    with Launches() as counted:
        run.step(tree, **inputs)
    return counted


@sampled_rows
@over({name: WAYS[name] for name in ("inplace", "adapter")})
@pytest.mark.cases(15)
def test_a_step_reads_no_value(row, way):
    run = way(row.tx, on("meta", random_tree()))
    if row.waits:
        with pytest.raises(RuntimeError, match="meta"):
            run.step(on("meta", next(row.gradients(1, gaps=False))), **row.inputs)
        return
    for grads in row.gradients(3):
        assert all(p.is_meta for p in run.step(on("meta", grads), **row.inputs).values())


SCHEDULED = {"visual": gtx.linear_schedule(0.1, 0.0, 9), "fusion": 0.1, "text": 0.2}
CHAINS = {
    "five stages": five_stages(SCHEDULED),
    **{name: ROWS[name].tx for name in ("accumulate", "skip_nonfinite", "lamb", "prodigy", "lion")},
    **{name: ROWS[name].tx for name in ("store_state", "add_noise", "cautious")},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.parametrize("dtype", [F32, torch.bfloat16])
def test_the_launches_do_not_grow_with_the_leaves(name, dtype):
    def count(leaves):
        tree = small_leaves(leaves, dtype=dtype)
        if name in ("store_state", "add_noise"):  # They go in row-major order.
            tree = {path: leaf.contiguous() for path, leaf in tree.items()}
        return launches(Adapter(CHAINS[name], tree, None), tree).names

    assert count(12) == count(36)


@pytest.mark.parametrize("fused", [False, True])
def test_nor_do_the_calls_on_the_cpu(fused):
    few, many = (small_leaves(count, "cpu") for count in (12, 240))
    counts = [launches(Adapter(CHAINS["five stages"], t, fused), t).calls for t in (few, many)]
    assert counts[0] == counts[1] < 130


@pytest.mark.parametrize(
    ("tree", "dtype"),
    [
        (10, F32),
        (10, torch.bfloat16),
        pytest.param(1000, F32, marks=pytest.mark.slow),
        ("gpt2", F32),
    ],
)
@pytest.mark.parametrize("lr", [0.1, gtx.linear_schedule(0.1, 0.0, 9)])
def test_adamw_takes_at_most_twice_the_launches_of_torchs(tree, dtype, lr):
    if tree == "gpt2":
        tree = {str(n): torch.empty(shape, device="meta") for n, shape in enumerate(TREES[tree])}
    else:
        tree = small_leaves(tree, dtype=dtype)
    theirs = Adapter(gtx.sgd(), tree)
    theirs.opt = torch.optim.AdamW(theirs.params.values(), foreach=True)
    ours = Adapter(gtx.sgd(), tree)
    ours.opt = gtx.Optimizer(ours.params.items(), gtx.adamw(lr), master_weights=False)  # As torch.
    assert len(launches(ours, tree).names) <= 2 * len(launches(theirs, tree).names)


def test_the_launches_for_masters_do_not_grow_with_the_leaves():
    trees = [small_leaves(count, dtype=torch.bfloat16) for count in (10, 40)]
    few, many = [len(launches(Adapter(gtx.adamw(), tree, None), tree).names) for tree in trees]
    assert few == many


def products(run, tree, steps, **inputs):
    """Counted by the profiler, since under a dispatch mode `tx.update` would run directly."""
    with torch.autograd.profiler.profile() as profile:
        for _ in range(steps):
            run.step(tree, **inputs)
    return sum(event.name in ("aten::mm", "aten::addmm") for event in profile.function_events)


@over(WAYS)
@pytest.mark.parametrize(
    "gated",
    [
        lambda tx: gtx.accumulate(tx, 8),
        lambda tx: gtx.accumulate(gtx.accumulate(tx, 2), 4),
        lambda tx: gtx.accumulate(gtx.skip_nonfinite(gtx.chain(gtx.clip_by_global_norm(1), tx)), 8),
    ],
)
def test_a_shut_gate_costs_nothing(gated, way):
    tree = {"w": torch.ones(4, 6, device="meta")}
    once = products(way(gtx.muon(), tree), tree, 1)
    assert products(way(gated(gtx.muon()), tree), tree, 8) == once > 0


# Run directly, a stage does all its scalar work on one device, so these gates are the device's.
by_program = over({name: way for name, way in WAYS.items() if name != "pure"})


@by_program
def test_nor_does_one_that_a_users_function_of_the_step_shuts(way):
    tree = {"w": torch.ones(4, 6, device="meta")}
    run = way(gtx.conditionally_mask(gtx.muon(), lambda step: step % 8 == 3), tree)
    assert products(run, tree, 8) == products(way(gtx.muon(), tree), tree, 1) > 0


@by_program
def test_nor_does_a_window_whose_weights_are_on_the_device(way):
    tree, weight = {"w": torch.ones(4, 6, device="meta")}, torch.ones((), device="meta")
    run = way(gtx.accumulate(gtx.muon(), 8), tree)
    assert products(run, tree, 7, weight=weight) == 0 < products(run, tree, 1, weight=weight)


def test_temporaries_are_bounded_on_a_device():
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, (list, tuple)) and not func.is_view:
                self.elements = max(self.elements, sum(t.numel() for t in result))
            return result

    tree = {str(n): torch.empty(2**15, 2**14, device="meta") for n in range(3)}
    run = Adapter(gtx.adamw(0.1), tree, None)
    with Largest() as largest:
        run.step(tree)
    assert 0 < 4 * largest.elements <= 2**29
