"""Whether a back end has passed a trial."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from math import inf
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from gradtx.check.running import Outcome, outcome_of
from gradtx.check.trials import Trial
from gradtx.program.choice import Fused

#: The error allowed in any element, as a share of the largest in its tensor.
TOLERANCE = 1e-4
#: Its bytes are compared as the masters that they make, since a last bit may carry into any.
_MASTERS = "keep_master_weights"


class Verdict(NamedTuple):
    word: Literal["ok", "MISMATCH", "FAILED", "not run"]
    #: The largest error; or unless it is ok, the reason.
    detail: str


def _tensors(tree: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(tree, Tensor):
        yield name, tree.detach().cpu().double()
    elif isinstance(tree, Mapping):
        for key in [key for key in tree if key != _MASTERS]:
            yield from _tensors(tree[key], f"{name}/{key}" if name else key)


def _error(actual: Tensor | None, expected: Tensor, order: float) -> float:
    """The norm of the difference over that of `expected`. What is not finite must be the same."""
    if actual is None or actual.shape != expected.shape:
        return inf
    differs = (actual != expected) & ~(actual.isnan() & expected.isnan())
    if not differs.any():
        return 0.0
    size = torch.linalg.vector_norm(expected.nan_to_num(0, 0, 0), order)
    error = torch.linalg.vector_norm((actual - expected)[differs], order) / size
    return error.nan_to_num(inf, inf).item()


def verdict_on(trial: Trial, expected: Outcome, fused: Fused, device: torch.device) -> Verdict:
    order, allowed = (inf, TOLERANCE) if trial.rounding is None else (2, trial.rounding)
    try:
        actual = dict(_tensors(outcome_of(trial, fused, device)._asdict()))
    except Exception as error:  # One failure should not hide the other results.
        return Verdict("FAILED", f"{type(error).__name__}: {error}")
    worst, name = max(
        (_error(actual.get(name), tensor, order), name)
        for name, tensor in _tensors(expected._asdict())
    )
    if worst <= allowed:
        return Verdict("ok", f"{worst:.0e}")
    return Verdict("MISMATCH", f"{name} is off by {worst:.1e}, where {allowed:.0e} is allowed")
