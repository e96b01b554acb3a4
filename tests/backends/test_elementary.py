"""The kernels' elementary functions, against torch's in float64."""

import math
import re

import pytest
import torch

import gradtx as gtx
from gradtx.backends.llvm.vectors import LlvmVectors
from tests.ways import F64, InPlace, identical

pytestmark = pytest.mark.cpu_only

F32 = torch.float32
BINARY = ("atan2", "hypot", "pow")
FUNCTIONS = (
    *("atan", "cos", "cosh", "erf", "exp", "exp2", "expm1", "log", "log10", "log1p", "log2"),
    *("sigmoid", "sin", "sinh", "tan", "tanh", *BINARY),
)


def edges(dtype):
    form = torch.finfo(dtype)
    sizes = [0, form.tiny * form.eps, form.tiny, form.eps, 0.5, 0.6, 1, math.sqrt(2), 2, 3, 4]
    sizes += [88.72, 89.4, 103.9, 128, 149, 2**22, 2**24, form.max / 2, form.max, math.inf]
    exact = torch.tensor([*sizes, math.nan], dtype=dtype)
    around = torch.cat([exact, exact.nextafter(exact / 2), exact.nextafter(exact * 2)])
    return torch.cat([around, -around])


def operands(name, dtype, size):
    """Edge cases, random bits, and the numbers at which a function is hardest."""
    rng = torch.Generator().manual_seed(0)
    shape = (2, size * dtype.itemsize)
    bits = torch.randint(256, shape, dtype=torch.uint8, generator=rng).view(dtype)
    a, b = torch.randn(2, size, dtype=F64, generator=rng)
    if name == "pow":  # Results of every size.
        hard = [(a.exp(), 50 * b / a), (a, (10 * b).round()), ((30 * a).exp(), b)]
    else:
        hard = [(a, b), (40 * a, b), ((5 * a).exp().round() * (math.pi / 2), b)]
    pairs = torch.cartesian_prod(*[edges(dtype)] * 2).T if name in BINARY else edges(dtype)
    return torch.cat([pairs.expand(2, -1), bits, *[torch.stack(h).to(dtype) for h in hard]], 1)


def called(name, a, b):
    return getattr(torch, name)(*((a, b) if name in BINARY else (a,)))


class Call(gtx.Rule):
    function: str

    def slots(self, param):
        return {"result": 0.0}

    def apply(self, g, x):
        return g, {"result": called(self.function, g, x.param)}


def in_kernel(name, a, b, fused=True):
    run = InPlace(Call(name), {"p": b}, fused)
    run.step({"p": a})
    return run.state["Call"]["result"]["p"].cpu()


def ulps(actual, exact):
    """The errors, in gaps between floats. Infinities, NaN and the signs of zeros must be right."""
    form, nearest = torch.finfo(actual.dtype), exact.to(actual.dtype)
    finite, zero = nearest.isfinite(), (nearest == 0) & (actual == 0)
    identical(actual[~finite], nearest[~finite])
    identical(actual[zero].signbit(), nearest[zero].signbit())
    exponent = exact.abs().clamp(min=form.tiny).frexp().exponent
    return ((actual - exact).abs() / 2.0 ** (exponent.to(F64) - 1) / form.eps)[finite]


def check_function(name, dtype, most, fused=True, device="cpu", size=100_000):
    a, b = operands(name, dtype, size)
    actual = in_kernel(name, a.to(device), b.to(device), fused)
    # With gaps, torch calls the C library. Its vector code lets `sinh` and `cosh` overflow early.
    exact = called(name, *torch.stack([a, b], 1).to(F64).T)
    assert ulps(actual, exact).max() <= most


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("fma", ["native", "unfused"])
def test_float32_is_within_two_ulp(name, fma, monkeypatch):
    if fma == "unfused":
        native = LlvmVectors.maths

        def maths(v, name, *xs):
            return v.add(v.mul(*xs[:2]), xs[2]) if name == "fma" else native(v, name, *xs)

        monkeypatch.setattr(LlvmVectors, "maths", maths)
    check_function(name, F32, 2)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_only_huge_angles_need_the_c_library(name):
    text = Call(name).explain({"p": torch.zeros(99)}, code=True).rpartition("LLVM:\n")[2]
    library = re.findall(r"declare float @(\w+)", text)
    assert library == ([f"{name}f"] if name in ("sin", "cos", "tan") else [])


def test_a_huge_angle_does_not_change_its_neighbours():
    angles = torch.linspace(-9, 9, 4096)
    mixed = angles.clone().index_fill(0, torch.arange(0, 4096, 2), 1e30)
    identical(in_kernel("sin", mixed, angles)[1::2], in_kernel("sin", angles, angles)[1::2])


def test_whole_powers_are_exact():
    a, b = torch.cartesian_prod(torch.arange(-10.0, 11), torch.arange(8.0)).T.contiguous()
    identical(in_kernel("pow", a, b), (a.long() ** b.long()).to(F32))
