"""`python -m gradtx.check` must notice faults that are planted in the text of Triton's kernels."""

import inspect
import re

import pytest
import torch

from gradtx.backends.triton import jit
from gradtx.check.running import expected_of
from gradtx.check.trials import trials
from gradtx.check.verdicts import verdict_on
from tests.ways import case

pytest.importorskip("triton", reason="Triton is built for Linux only")
pytestmark = [pytest.mark.cpu_only, pytest.mark.slow]

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
TRIALS = {trial.name: trial for trial in trials()}
LOAD = r"^( +)(t\d+) = tl\.load\(.*{}.*$"
WITHOUT_NAN = r"\g<0>\n\1\2 = tl.where(\2 != \2, 0.0, \2)"
FOLD = r"tl\.max\(s\d+t\d+, 0\)"
#: Each has the trial that should catch it, a pattern, and what takes the pattern's place.
USUAL = {
    "sums are 30% too high": ("clip, sgd", r"= (tl\.sum\(.*)", r"= \1 * 1.3"),
    "NaN is loaded as 0": ("NaN and inf steps", LOAD.format("float32"), WITHOUT_NAN),
    "no test of alignment": ("offset views", r"& 15\) == 0", "& 0) == 0"),
    "sums lose the chunks past the 64th": ("2 million elements", FOLD, r"tl.minimum(\g<0>, 64)"),
    "a store is not masked": ("offset views", r"(= t\d+ < length)$", r"\1 + 1"),
    "a maximum drops NaN": (
        "clip by maximum, NaN",
        r"^( +)(t\d+) = tl\.max\((t\d+), 0\)$",
        r"\1\3 = tl.where(\3 != \3, 0.0, \3)\n\g<0>",
    ),
}
OTHERS = {
    "flags are loaded as false": (
        "NaN and inf steps",
        r"^( +)(t\d+) = tl\.load\(.*workspace.*int8.*$",
        r"\g<0>\n\1\2 = \2 * 0",
    ),
    "NaN is 0 in the fast loop": ("NaN and inf steps", LOAD.format("multiple_of"), WITHOUT_NAN),
    "NaN is 0 in the masked loop": (
        "NaN and inf steps",
        LOAD.format(r"float32.*, 0\)"),
        WITHOUT_NAN,
    ),
    "one tensor's alignment is not tested": ("offset views", r"\(start \| t\d+", "(start"),
    "scalars stop at the 256th": ("260 leaves", r"while (\w+) \* 256 < ", r"while \1 * 999 < "),
    "a stride is ignored": ("transposed gradients", r"(% t\d+) \* t\d+", r"\1"),
    "sums along axes are too high": ("sums along axes", r"= (tl\.sum\(t\d+, 1\))", r"= \1 * 1.01"),
    "sums along axes lose a slice": ("sums along axes", r"while (\w+) \* 1 <", r"while \1 + 1 <"),
    "maxima along axes are sums": ("maxima along axes", r"= tl\.max\((t\d+, 1)", r"= tl.sum(\1"),
    "masters lose their last byte": ("bfloat16 masters", r"(t\d+)(\.to\(tl\.uint8\))", r"\1\2 * 0"),
    "int8 scales are too high": ("int8 state", r"= (tl\.max\(t\d+, 1\))", r"= \1 * 1.1"),
    "the hash shifts too far": ("noise, madgrad", r"\[\], 15, tl\.int32", "[], 14, tl.int32"),
}


def faults(table, usual):
    return [case(*fault, id=name, usual=usual) for name, fault in table.items()]


@pytest.mark.parametrize(
    ("name", "pattern", "replacement"), [*faults(USUAL, True), *faults(OTHERS, False)]
)
def test_a_planted_fault_is_caught(name, pattern, replacement, monkeypatch):
    real, planted = jit.Kernel.__call__, []

    def launch(kernel, *arguments):
        # At the launch, since programs keep their kernels for other tests.
        text = inspect.getsource(kernel._function.fn)
        text, count = re.subn(pattern, replacement, text, flags=re.MULTILINE)
        planted.append(count)
        with monkeypatch.context() as patch:
            patch.setattr(kernel, "_function", jit.function(text))
            real(kernel, *arguments)

    monkeypatch.setattr(jit.Kernel, "__call__", launch)
    word, detail = verdict_on(TRIALS[name], expected_of(TRIALS[name]), "triton", DEVICE)
    assert any(planted)
    assert word == "MISMATCH" or "wrote outside" in detail, detail
