"""A tree as one point in space, and the arguments that describe a set around it."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from gradtx.kit import (
    CPU,
    as_scalar,
    cast,
    checked,
    flatten,
    flatten_tensors,
    is_sharded,
    is_trainable,
    listing,
    moved,
    scalar_device,
)


class Point:
    """The tensors of a tree, by path. `name` is the projection's, for error messages."""

    def __init__(self, name: str, tree: Any, complex_: bool = False, sharded: bool = False) -> None:
        self.name = name
        self._flat, self._spec = flatten_tensors(tree, f"{name}: the tree")
        self.leaves: dict[str, Tensor] = {k: t for k, t in self._flat.items() if t is not None}
        for path, leaf in self.leaves.items():
            if not is_trainable(leaf):
                self._refuse(path, f"{leaf.dtype}", "convert it to a floating dtype")
            if leaf.is_complex() and not complex_:
                self._refuse(path, "complex", "pass its torch.view_as_real")
            if is_sharded(leaf) and not sharded:
                self._refuse(path, "sharded", "pass its full_tensor()")
        tensors = list(self.leaves.values())
        self.device = scalar_device(tensors[0].device) if tensors else CPU
        self.size = sum([t.numel() for t in tensors])

    def _refuse(self, path: str, kind: str, way_out: str) -> None:
        raise ValueError(
            f"{self.name} cannot project the leaf {path!r}, which is {kind}; {way_out}, or leave "
            "it out (in project_params, with mask=)"
        )

    def number(self, value: Any, what: str, within: str) -> Tensor:
        """An argument that is one number, as a 0-d float64 tensor."""
        where = f"{self.name}: {what}"
        if not isinstance(value, (Real, Tensor)):
            raise TypeError(f"{where} must be a number or a 0-d tensor; got {value!r}")
        return as_scalar(checked(value, within, where), self.device, where)

    def paired(self, tree: Any, what: str) -> dict[str, Any]:
        """The leaves of an argument that is a tree, under this tree's paths."""
        flat, _ = flatten(tree, what)
        missing = [path for path in self.leaves if path not in flat]
        extra = [path for path, leaf in flat.items() if path not in self._flat and leaf is not None]
        if missing or extra:
            problems = [f"lacks {listing(missing)}"] if missing else []
            if extra:
                problems.append(f"has {listing(extra)} as well")
            raise ValueError(
                f"{self.name}: {what} must have the paths of the tree, but it "
                + " and ".join(problems)
            )
        return {path: flat[path] for path in self.leaves}

    def vector(self, parts: Mapping[str, Tensor] | None = None) -> Tensor:
        """All the elements in one float64 vector, in which long sums stay accurate."""
        tensors = (self.leaves if parts is None else parts).values()
        flat = [moved(t.reshape(-1), self.device, torch.float64) for t in tensors]
        return torch.cat(flat) if flat else torch.zeros(0, dtype=torch.float64, device=self.device)

    def from_vector(self, vector: Tensor) -> Any:
        """The tree whose elements are those of `vector`."""
        if not self.leaves:
            return self.tree({})
        parts = vector.split([leaf.numel() for leaf in self.leaves.values()])
        pairs = zip(self.leaves.items(), parts, strict=True)
        # Copies, so that no leaf keeps the whole vector alive.
        return self.tree(
            {
                k: moved(part.reshape(t.shape).to(t.dtype, copy=True), t.device)
                for (k, t), part in pairs
            }
        )

    def tree(self, parts: Mapping[str, Tensor]) -> Any:
        """The tree with these leaves, each in the dtype of the one it replaces."""
        flat = self._flat.items()
        return self._spec.unflatten([t if t is None else cast(parts[k], t.dtype) for k, t in flat])
