"""The Triton back end: on the GPU if there is one, and else in Triton's interpreter."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gradtx as gtx
from gradtx.backends.triton import jit
from gradtx.backends.triton.kernel import CHUNK, LANES
from gradtx.backends.triton.vectors import NATIVE
from tests.backends.test_elementary import FUNCTIONS, check_function, in_kernel, ulps
from tests.backends.test_operations import OPERATIONS, check_uniform_draws, pairs
from tests.catalogue import ROWS, SAMPLE
from tests.combine.test_precision import check_bfloat16_rounding
from tests.devices.common import F32, agree, on
from tests.run.test_axes import ORDERED, check_every_total, check_order
from tests.ways import (
    F64,
    SHAPES,
    Adapter,
    InPlace,
    Pure,
    case,
    five_stages,
    gradients,
    identical,
    random_tree,
)

pytest.importorskip("triton", reason="Triton is built for Linux only")
pytestmark = pytest.mark.cpu_only  # They choose their own device.

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GUARD = 77.0
QUICK = ("adamw", "clip_by_group_norm", "store_state")


def at_offset(tensor, offset):
    """A copy on the device, between guard values. It has them as its `_base`."""
    memory = torch.full((tensor.numel() + offset + 9,), GUARD, dtype=tensor.dtype, device=DEVICE)
    return memory[offset:-9].view(tensor.shape).copy_(tensor)


def placed(tree):
    """The first leaf is aligned, and the others are not."""
    return {k: None if t is None else at_offset(t, n) for n, (k, t) in enumerate(tree.items())}


def guards_hold(tensor):
    offset = tensor.storage_offset()
    return bool((tensor._base[:offset] == GUARD).all() and (tensor._base[-9:] == GUARD).all())


def marks_of(name):
    if name in QUICK:
        return []
    if name in SAMPLE:
        return [pytest.mark.slow]
    return [pytest.mark.slow, pytest.mark.exhaustive]


@pytest.mark.parametrize("name", [pytest.param(name, marks=marks_of(name)) for name in ROWS])
def test_a_row_follows_the_interpreter(name):
    row, shapes = ROWS[name], {"text.big": (3, LANES // 3 + 1), **SHAPES}
    params = placed(random_tree(shapes))
    reference, run = (
        Pure(row.tx, random_tree(shapes)),
        Adapter(row.tx, params, "triton", copy=False),
    )
    for grads in row.gradients(3, shapes):
        agree(run.step(placed(grads), **row.inputs), reference.step(grads, **row.inputs), 1e-9)
    agree(run.metrics(), reference.metrics(), 1e-9)
    assert all(map(guards_hold, params.values()))
    assert not re.search("kernel has no|not compiled", run.opt.explain())


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [F32, torch.bfloat16, torch.float16, torch.complex64])
def test_dtypes_and_leaves_of_several_chunks(dtype):
    shapes = {"visual.w": (2 * CHUNK + LANES + 5,), "text.w": (LANES + 1,), "text.empty": (0, 3)}
    tx = gtx.chain(gtx.clip_by_global_norm(1.0, norm_type="inf"), gtx.lamb(0.1))
    params = placed(random_tree(shapes, dtype))
    reference, run = Pure(tx, random_tree(shapes, dtype)), InPlace(tx, params, "triton", copy=False)
    for grads in gradients(2, shapes, dtype, gaps=False):
        torch.testing.assert_close(on("cpu", run.step(placed(grads))), reference.step(grads))
    assert all(map(guards_hold, params.values()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "axes"),
    [((2100, 3), (0, 1)), ((3, 4200), (0, 1)), ((33, 70), (1, 0)), ((3, 40, 5), (2, 0, 1))],
)
def test_totals_along_axes(shape, axes):
    check_every_total(shape, axes, "triton", DEVICE)


@pytest.mark.slow
@pytest.mark.parametrize("name", ORDERED)
def test_the_order_in_memory_changes_no_result(name):
    check_order(name, "triton", (0, 2, 3, 1), (3, 1, 0, 2), DEVICE)


def test_bfloat16_state_rounds_as_in_the_interpreter():
    check_bfloat16_rounding("triton", DEVICE)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_element_shuts_the_gate(bad):
    run = Adapter(
        gtx.skip_nonfinite(gtx.adam(0.1)), {"w": torch.ones(LANES + 9, device=DEVICE)}, "triton"
    )
    for place in (5, LANES + 5):
        grad = torch.ones(LANES + 9, device=DEVICE).index_fill(
            0, torch.tensor(place, device=DEVICE), bad
        )
        assert (run.step({"w": grad})["w"] == 1).all()
    assert run.metrics()["skipped_steps"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [F32, F64])
def test_each_operation(dtype):
    names = list(OPERATIONS)

    class All(gtx.Rule):
        def slots(self, param):
            return dict.fromkeys(names, 0.0)

        def apply(self, g, x):
            return g, {name: OPERATIONS[name](g, x.param) for name in names}

    a, b = pairs(dtype)
    run = InPlace(All(), {"p": b.to(DEVICE)}, "triton")
    assert "foreach" not in run.tx.explain(run.params, fused="triton")
    run.step({"p": a.to(DEVICE)})
    for name in names:
        actual, expected = run.state["All"][name]["p"].cpu(), OPERATIONS[name](a, b).to(dtype)
        # A power or exponential is as exact as its exponent, which may be as large as 1,000.
        # And the interpreter rounds inside `fma`, which shows where lerp's terms cancel.
        steep = name.startswith("pow") or name in ("exp", "numbers", "sigmoid", "lerp")
        rtol = torch.finfo(dtype).eps * (1000 if steep else 4)
        torch.testing.assert_close(
            actual, expected, rtol=rtol, atol=1e-37, equal_nan=True, msg=name
        )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name not in (*NATIVE, "pow")])
def test_each_operation_that_is_a_formula(name, dtype):
    check_function(name, dtype, 2 if dtype is F32 else 4, "triton", DEVICE, size=4000)


@pytest.mark.slow
def test_the_float32_cosine_and_small_powers_are_within_two_ulp():
    check_function("cos", F32, 2, "triton", DEVICE, size=1000)
    bases = torch.logspace(-37, 38, 2000, dtype=F32)
    for exponents in (torch.full_like(bases, y) for y in (1 / 3, -0.25, 1)):
        actual = in_kernel("pow", bases.to(DEVICE), exponents.to(DEVICE), "triton")
        assert ulps(actual, bases.double() ** exponents.double()).max() <= 2


def test_uniform_draws_are_those_of_the_hash():
    check_uniform_draws("triton", DEVICE)


def test_what_triton_lacks_goes_to_torch():
    class Bent(gtx.Rule):
        counts = True

        def derive(self, x):
            return {"size": x.count.asinh()}

        def apply(self, g, x):
            return g.asinh() * x.size, {}

    tx = gtx.chain(gtx.clip_by_global_norm(1.0), Bent(), gtx.sgd(0.1))
    reference, run = Pure(tx, random_tree()), Adapter(tx, on(DEVICE, random_tree()), "triton")
    for grads in gradients(2):
        agree(run.step(on(DEVICE, grads)), reference.step(grads), 1e-12)
    assert "the kernel has no asinh" in run.opt.explain()


@pytest.mark.slow
def test_wrap_and_a_torch_scheduler():
    def final(fused, device):
        run = Adapter(gtx.adam(0.1), on(device, random_tree()), fused)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(run.opt, 0.5)
        run.opt = gtx.wrap(run.opt, gtx.accumulate(gtx.clip_by_global_norm(1.0), 2), fused=fused)
        for step, grads in enumerate(gradients(4)):
            run.step(on(device, grads))
            if step % 2:
                scheduler.step()
        return run.params

    agree(final("triton", DEVICE), final(False, "cpu"), 1e-12)


def test_sums_do_not_depend_on_where_a_leaf_lies():
    grad, results = torch.randn(CHUNK + 2 * LANES), []
    for offset in (0, 1):
        run = InPlace(gtx.clip_by_global_norm(1.0), {"w": at_offset(grad, offset)}, "triton", False)
        run.step({"w": at_offset(grad, offset)})
        results.append(run.metrics())
    identical(*results)


def test_shapes_as_numbers_share_a_branch():
    class PerRow(gtx.Rule):
        def apply(self, g, x):
            return g / g.shape[-1], {}

    params = {str(n): torch.zeros(n, device=DEVICE) for n in (2, 4, 8)}
    assert PerRow().explain(params, fused="triton", code=True).count("if branch ==") == 1
    after = InPlace(PerRow(), params, "triton").step({k: p + 1 for k, p in params.items()})
    assert [p[0].item() for p in after.values()] == [0.5, 0.25, 0.125]


class TorchCalls(TorchDispatchMode):
    def __init__(self, launches):
        super().__init__()
        self.launches = launches

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not (func.is_view or "empty" in func.__name__):
            self.launches.append(func.__name__)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("leaves", [10, 1000])
@pytest.mark.parametrize(
    ("tx", "kernels", "sends_rate"),
    [
        (gtx.adamw(0.1), 2, False),
        (gtx.adamw(gtx.linear_schedule(0.1, 0.0, 9)), 2, True),
        (five_stages(), 4, False),
    ],
)
def test_the_launches_of_a_steady_step(tx, kernels, sends_rate, leaves, monkeypatch):
    launches, sent = [], []
    monkeypatch.setattr(jit.Kernel, "__call__", lambda *_: launches.append("kernel"))
    towers = ("visual", "fusion_model", "text")
    shapes = {f"{towers[n % 3]}.{n}": [(2, n + 1), (n + 1,)][n % 2] for n in range(leaves)}
    tree = on(DEVICE, random_tree(shapes, F32))
    run = Adapter(tx, tree, "triton")
    run.step(tree)
    monkeypatch.setattr("gradtx.backends.triton.workspace.moved", lambda t, _: sent.append(t) or t)
    for grads, is_new in (tree, False), ({path: t.clone() for path, t in tree.items()}, True):
        launches.clear()
        sent.clear()
        with TorchCalls(launches):
            run.step(grads)
        # Off the CPU, the next rate is shown in a new CPU tensor.
        assert [name for name in launches if name != "full.default"] == ["kernel"] * kernels
        assert len(sent) == (1 if is_new or sends_rate else 0)


def test_the_scaler_on_the_kernel():
    tx = gtx.adam(0.1)
    run, reference = Adapter(tx, on(DEVICE, random_tree()), "triton"), Pure(tx, random_tree())
    for step, grads in enumerate(gradients(3)):
        run.opt.grad_scale = torch.tensor(8.0, device=DEVICE)
        run.opt.found_inf = torch.tensor(float(step == 1), device=DEVICE)
        run.step({k: None if g is None else 8 * g.to(DEVICE) for k, g in grads.items()})
        agree(run.params, reference.params if step == 1 else reference.step(grads), 1e-12)


def python_without_the_interpreter(*arguments):
    env = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    root = Path(__file__).parents[2]
    return subprocess.check_output([sys.executable, *arguments], env=env, cwd=root, text=True)


@pytest.mark.slow
def test_cpu_tensors_are_refused_outside_the_interpreter():
    script = (
        "import torch, pytest, gradtx as gtx\n"
        "with pytest.raises(ValueError, match='TRITON_INTERPRET=1'):\n"
        "    gtx.Optimizer([torch.ones(1)], gtx.sgd(), fused='triton').step()\n"
        "print('refused')"
    )
    assert python_without_the_interpreter("-c", script) == "refused\n"


@pytest.mark.slow
def test_totals_along_axes_compile_for_gpus():
    arguments = "-m", "tests.devices.compile_ahead", "axes", "sm_80", "gfx942"
    report = json.loads(python_without_the_interpreter(*arguments))
    assert sum([kernel["is_pass"] for kernel in report["sm_80"]]) >= 4


WIDE = re.compile(r"\.v4\.[bf]32|\.v2\.[bf]64|dwordx4")


@pytest.mark.slow
@pytest.mark.parametrize(
    "chain",
    [
        case(name, id=name, usual=name in ("five stages", "int8"))
        for name in ("adamw", "five stages", "bfloat16", "int8")
    ],
)
def test_kernels_compile_for_gpus_and_move_128_bits_at_once(chain):
    targets = ["sm_80", "sm_90", "gfx942"]
    report = json.loads(
        python_without_the_interpreter("-m", "tests.devices.compile_ahead", chain, *targets)
    )
    for target in targets:
        *measuring, writing = [kernel["loops"] for kernel in report[target] if kernel["is_pass"]]
        assert len(measuring) == (chain == "five stages")
        for loops in (*measuring, writing):
            main = [loop for loop in loops if any(map(WIDE.search, loop))]
            assert len(main) >= (2 if chain == "five stages" and loops is writing else 1)
            for loop in main:
                memory = {
                    name: n for name, n in loop.items() if "global" in name or "buffer" in name
                }
                narrow = sum(n for name, n in memory.items() if not WIDE.search(name))
                assert narrow <= (4 if chain == "int8" else 0), loop  # The scales of two slots.
                assert loops is not writing or any(re.match("st|.*store", name) for name in memory)
                assert all(".rn." in name for name in loop.keys() - memory.keys())  # Not `.approx.`
