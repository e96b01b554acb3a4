"""Each operation of the kernel and of compiled scalar work, against torch's own."""

import math
import re

import llvmlite.binding as llvm
import pytest
import torch

import gradtx as gtx
from gradtx.backends.llvm.ir import UNIQUE
from gradtx.core.tensors.noise import uniform
from tests.ways import F64, InPlace, five_stages, identical, random_tree

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.5, 1e-40, 300.7, math.inf, -math.inf, math.nan]
UNARY = [
    *("abs", "atan", "ceil", "cos", "cosh", "erf", "exp", "exp2", "expm1", "floor", "isfinite"),
    *("isinf", "isnan", "log", "log10", "log1p", "log2", "logical_not", "nan_to_num", "neg"),
    *("ones_like", "reciprocal", "relu", "round", "rsqrt", "sgn", "sigmoid", "sign", "sin", "sinh"),
    *("sqrt", "square", "tan", "tanh", "trunc", "zeros_like"),
]
BINARY = [
    *("add", "atan2", "clamp_max", "clamp_min", "copysign", "div", "eq", "ge", "gt"),
    *("hypot", "le", "logical_and", "logical_or", "logical_xor", "lt", "maximum", "minimum"),
    *("mul", "ne", "pow", "sub"),
]


def whole(a):
    return a.nan_to_num(7.0, 100.0, -100.0).clamp(-100, 100).to(torch.int32)


OPERATIONS = {
    **{name: lambda a, b, name=name: getattr(torch, name)(a) for name in UNARY},
    **{name: getattr(torch, name) for name in BINARY},
    **{f"power {n}": lambda a, b, n=n: a.abs() ** n for n in (2, 3, 0.5, -0.5, -1, -2, 0, 1, 1.7)},
    # Beyond a quotient of 1e38, torch's own vector code gives NaN.
    "fmod": lambda a, b: a.fmod(b.round()),
    "remainder": lambda a, b: a % b.round(),
    "numbers": lambda a, b: 2 - a * 0.1 + 3 / b + 1.5**a,
    "alpha": lambda a, b: a.add(b, alpha=0.5).sub(b, alpha=3),
    "addc": lambda a, b: a.addcmul(a, b, value=0.5).addcdiv(b, a, value=2),
    "lerp": lambda a, b: a.lerp(b, 0.25) + a.lerp(b, 1.0) + whole(a).to(a).lerp(b, b.sigmoid()),
    "clamp": lambda a, b: a.clamp(-1, 2) + a.clamp(min=b) + a.clamp(max=0.5),
    "clamp to NaN": lambda a, b: a.clamp(math.nan, 2),
    "where": lambda a, b: torch.where(a > b, a, 2.0).masked_fill(b == 0, -7.0),
    "flags": lambda a, b: ((a > 0) & ~(b > 0) | (a == b)) * 2 + ((a < 1) ^ (b < 1)),
    "bits": lambda a, b: ((whole(a) << 3) ^ (whole(b) >> 1) & 0xFF | ~whole(a)).long() * 2**20,
    "integers": lambda a, b: (
        whole(a).abs().maximum(-whole(b)).to(torch.int64) / 4 + (whole(a) < 2.5)
    ),
    "narrow": lambda a, b: (a.bfloat16() * b.bfloat16()).to(a.dtype) + (a.half() + 0.1).to(a.dtype),
    "filled": lambda a, b: torch.full_like(a, 0.1) + b.new_ones(()) + torch.tensor(2.0),
}


def pairs(dtype):
    return torch.cartesian_prod(*[torch.tensor(SPECIAL, dtype=dtype)] * 2).T.contiguous()


def same(actual, expected):
    eps = torch.finfo(actual.dtype).eps
    torch.testing.assert_close(
        actual, expected.to(actual), rtol=4 * eps, atol=1e-37, equal_nan=True
    )


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("dtype", [torch.float32, F64])
@pytest.mark.parametrize("fused", [False, True])
def test_on_elements(name, dtype, fused):
    class Once(gtx.Rule):
        def slots(self, param):
            return {"result": 0.0}

        def apply(self, g, x):
            return g, {"result": OPERATIONS[name](g, x.param)}

    a, b = pairs(dtype)
    run = InPlace(Once(), {"p": b}, fused)
    run.step({"p": a})
    same(run.state["Once"]["result"]["p"], OPERATIONS[name](a, b))
    if a.is_cpu:
        assert "foreach" not in run.tx.explain(run.params)


@pytest.mark.parametrize("name", [n for n in OPERATIONS if n != "narrow"])
def test_on_scalars(name):
    a, b = pairs(F64)

    class Once(gtx.Rule):
        def shared(self):
            return {"a": a, "b": b}

        def derive(self, x):
            return {"a": OPERATIONS[name](x.a, x.b)}

    run = InPlace(Once(), {"p": torch.zeros(1)}, True)
    run.state["Once"] = {"a": a.clone(), "b": b.clone()}
    run.step({"p": torch.zeros(1)})
    same(run.state["Once"]["a"], OPERATIONS[name](a, b))
    assert "not compiled" not in run.tx.explain(run.params)


def scrambled(bits):
    bits = (bits ^ bits >> 16) * 0x21F0AAAD % 2**32
    bits = (bits ^ bits >> 15) * 0x735A2D97 % 2**32
    return bits ^ bits >> 15


def check_uniform_draws(fused, device=None):
    """Kernels hash in int32, where these keys and positions overflow."""
    keys, positions = (0, 12345, 2**31, 2**32 - 1), [*range(50), *range(2**31 - 50, 2**31)]

    class Draw(gtx.Rule):
        def slots(self, param):
            return dict.fromkeys(map(hex, keys), 0.0)

        def apply(self, g, x):
            at, zeros = g.to(torch.int32), torch.zeros_like(g, dtype=torch.int64)
            return g, {hex(key): uniform(zeros + key, at, F64) for key in keys}

    tree = {"p": torch.tensor(positions, dtype=F64, device=device)}
    run = InPlace(Draw(), tree, fused)
    run.step(tree)
    assert not fused or not tree["p"].is_cpu or "foreach" not in run.tx.explain(tree, fused=fused)
    for key in keys:
        bits = [scrambled((scrambled(at ^ key) + key) % 2**32) >> 9 for at in positions]
        expected = (tree["p"].new_tensor(bits) + 0.5) / 2**23
        identical(run.state["Draw"][hex(key)]["p"], expected)


@pytest.mark.parametrize("fused", [False, True])
def test_uniform_draws_are_those_of_the_hash(fused):
    check_uniform_draws(fused)


@pytest.mark.parametrize(
    "body",
    [
        lambda m: m.T @ m,
        lambda m: m.T + m[1] * m[:, :1],
        lambda m: m.sum(0) + m.amax(1, keepdim=True) + m.sum(),
        lambda m: torch.cat([m[1:], m[:1]]).index_select(1, torch.tensor([2, 0, 0])),
        lambda m: torch.nn.functional.pad(torch.stack(m.unbind()[:2]), (0, 0, 1, 0), value=2.0),
    ],
)
def test_scalars_that_are_small_tensors(body):
    start = torch.randn(3, 3, dtype=F64)

    class Once(gtx.Rule):
        def shared(self):
            return {"m": start}

        def derive(self, x):
            return {"m": body(x.m)}

    run = InPlace(Once(), {"p": torch.zeros(1)}, True)
    run.step({"p": torch.zeros(1)})
    torch.testing.assert_close(run.state["Once"]["m"], body(start))


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("triple", "cpu", "vector_root"),
    [
        ("x86_64-unknown-linux-gnu", "haswell", r"vsqrtps.*%ymm"),
        ("x86_64-unknown-linux-gnu", "skylake-avx512", r"vsqrtps.*%zmm"),
        ("aarch64-unknown-linux-gnu", "generic", r"fsqrt\s+v\d+\.4s"),
        ("arm64-apple-darwin", "apple-m1", r"fsqrt\.4s"),
    ],
)
@pytest.mark.parametrize("storage", ["bfloat16", "int8"])
def test_kernels_compile_to_vector_code_for_other_processors(triple, cpu, vector_root, storage):
    llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu)
    text = gtx.store_state(five_stages(), storage).explain(
        random_tree(dtype=torch.float16), code=True
    )
    kernel = text.rpartition("LLVM:\n")[2].replace(UNIQUE, "")
    assembly = machine.emit_assembly(llvm.parse_assembly(kernel))
    assert re.search(vector_root, assembly) and "maskmov" not in assembly
