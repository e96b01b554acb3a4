"""One stage, run plainly on whole leaves."""

from __future__ import annotations

import functools
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gradtx.core import scalars as sc
from gradtx.core.arguments import missing_input
from gradtx.core.form import bare, cast, dressed, sharded_like, working, working_dtype
from gradtx.core.maths import Sum
from gradtx.core.noise import positions
from gradtx.core.route import Route, Stage
from gradtx.core.storage import OFFSET, SCALE, dither_for, from_rows, loaded_whole, stored_whole
from gradtx.core.torch_private import is_transformed
from gradtx.core.view import View, checked_step

_BLOCK = 1 << 17

#: For each leaf, its update so far in working form, or None.
Stream: TypeAlias = "list[Tensor | None]"


def as_operand(name: str, value: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A scalar as `measure` and `apply` get it: numbers in the leaf's dtype, flags as they are."""
    numeric = value.is_floating_point() or name in ("count", "step")
    return value.to(device, dtype if numeric else value.dtype)


def probe_stats(stage: Stage, scalars: sc.Scalars, device: torch.device) -> dict[str, Sum]:
    """What a stage measures, found on a stand-in leaf: a step may have no gradient at all."""
    leaf = torch.ones(2, 2, dtype=torch.float64, device=device)
    slots = stage.rule.slots(leaf)

    def lookup(name: str) -> Any:
        if name in slots:
            return slots[name] if isinstance(slots[name], Tensor) else leaf
        if (stage.name, name) in scalars:
            return as_operand(name, scalars[stage.name, name].new_ones(()), leaf.dtype, device)
        return leaf if name == "param" or name in stage.taps else None

    return dict(stage.rule.measure(leaf, View(stage, lookup)))


class Leafwise:
    """Runs a stage's `measure` and `apply` on each leaf that has an update."""

    def __init__(
        self,
        route: Route,
        stage: Stage,
        held: dict[str, Any],
        scalars: sc.Scalars,
        streams: dict[int, Stream],
    ) -> None:
        self.leaves, self.stage, self.held, self.scalars = route.leaves, stage, held, scalars
        self.stream = list(streams[stage.index])
        for i in stage.members if stage.fills else ():
            if self.stream[i] is None:
                self.stream[i] = torch.zeros_like(working(route.leaves.tensors[i]))
        self.tapped = {name: streams[index] for name, index in stage.taps.items()}
        self.busy = [i for i in stage.members if self.stream[i] is not None]
        self.slots = [k for k, v in held.items() if isinstance(v, dict) and k not in stage.tallies]
        self._operands: dict[Any, Any] = {}

    def _scalar(self, key: sc.Key, i: int) -> Any:
        param = self.leaves.tensors[i]
        cached = (key, param.dtype, param.device)
        if cached not in self._operands:
            value = as_operand(key[1], self.scalars[key], working_dtype(param.dtype), param.device)
            self._operands[cached] = value.unbind() if value.ndim else [value] * len(self.leaves)
        return self._operands[cached][i]

    def _lookup(self, i: int, name: str) -> Any:
        if name in self.slots and self.leaves.paths[i] in self.held[name]:
            path = self.leaves.paths[i]
            slot = bare(self.held[name][path])
            if slot.dtype is not self.stage.storage:
                return slot
            scale = self.held.get(name + SCALE, {}).get(path)
            return loaded_whole(slot, scale, working_dtype(self.leaves.tensors[i].dtype))
        if (self.stage.name, name) in self.scalars:
            return self._scalar((self.stage.name, name), i)
        if name in self.tapped:
            return self.tapped[name][i]
        if name == "dither" and (self.stage.name, OFFSET) in self.scalars:
            param = bare(self.leaves.tensors[i])
            return from_rows(
                dither_for(param, self._scalar((self.stage.name, OFFSET), i)), param.shape
            )
        if name == "position" and self.stage.rule._positional:
            return positions(bare(self.leaves.tensors[i]))
        return working(self.leaves.tensors[i]) if name == "param" else None

    def view(self, i: int) -> View:
        return View(self.stage, lambda name: self._lookup(i, name))

    def _gate(self, key: sc.Key, i: int, value: Tensor, otherwise: Any) -> Tensor:
        # At the root, the leaves without a gradient are not here at all.
        if not key[0] or key not in self.scalars:
            return value
        return torch.where(self._scalar(key, i), value, otherwise)

    def measure(self) -> dict[str, Sum]:
        """Put each leaf's part of each statistic among the scalars, and return what they are."""
        device = self.leaves.device
        stats: dict[str, Sum] = {}
        parts: dict[str, dict[int, Tensor]] = {}
        for i in self.busy:
            stats = dict(self.stage.rule.measure(self.stream[i], self.view(i)))  # type: ignore[arg-type]
            for name, stat in stats.items():
                terms = stat.terms(self.leaves.tensors[i].is_complex())
                part = terms.amax() if stat.by_max and terms.numel() else terms.sum()
                parts.setdefault(name, {})[i] = part.to(device, torch.float64)
        stats = stats or probe_stats(self.stage, self.scalars, device)
        zero = torch.zeros((), dtype=torch.float64, device=device)
        for name in stats:
            column = [parts.get(name, {}).get(i, zero) for i in range(len(self.leaves))]
            vector = torch.stack(column) if column else zero.new_zeros(0)
            self.scalars[self.stage.name, sc.part(name)] = vector
        self._operands = {}  # derive may replace a scalar that measure has read.
        return stats

    def apply(self, inputs: dict[str, Any]) -> tuple[Stream, dict[str, Any]]:
        """The updates after this stage, and the entries of its state that change."""
        if self.stage.rule.elementwise:
            return self._apply_each()
        # Autocast would run matrix products in 16 bits.
        kind = self.leaves.device.type
        with torch.autocast(kind if kind != "meta" else "cpu", enabled=False):
            return self._apply_tree(inputs) if self.stage.rule._opaque else self._apply_each()

    def _apply_to(self, g: Tensor, x: View) -> tuple[Any, dict[str, Any]]:
        return checked_step(self.stage, self.stage.rule.apply(g, x), self.slots)

    def _suits_blocks(self, i: int, g: Tensor) -> bool:
        if (
            not self.slots
            or torch.compiler.is_compiling()
            or g.numel() < 8 * _BLOCK
            or not g.is_cpu
        ):
            return False
        built_in = type(self.stage.rule).__module__.startswith("gradtx.")
        if not (built_in and self.stage.rule.elementwise) or is_transformed():
            return False
        return not (g.requires_grad or self.leaves.tensors[i].requires_grad)

    def _apply_in_blocks(self, i: int, g: Tensor) -> tuple[Any, dict[str, Any]]:
        """The same values, without large temporaries, whose fresh pages cost the most."""
        order = sorted(range(g.ndim), key=g.stride, reverse=True)
        known: dict[str, Any] = {}

        def blocks(name: str) -> Any:
            if name not in known:
                value = g if name == "" else self._lookup(i, name)
                whole = value is not None and value.ndim
                known[name] = value.permute(order).reshape(-1).split(_BLOCK) if whole else value
            return known[name]

        def part(n: int, name: str) -> Any:
            return blocks(name)[n] if isinstance(blocks(name), tuple) else blocks(name)

        results: dict[str, Tensor] = {}
        for n, block in enumerate(blocks("")):
            update, slots = self._apply_to(block, View(self.stage, functools.partial(part, n)))
            if any(value.requires_grad for value in (update, *slots.values())):
                return self._apply_to(g, self.view(i))
            for name, value in {"": update, **slots}.items():
                if name not in results:
                    results[name] = value.new_empty(g.numel())
                results[name][n * _BLOCK : (n + 1) * _BLOCK] = value
        back = [order.index(dim) for dim in range(g.ndim)]
        shaped = {k: flat.view(g.permute(order).shape).permute(back) for k, flat in results.items()}
        return shaped.pop(""), shaped

    def _apply_each(self) -> tuple[Stream, dict[str, Any]]:
        stage, out = self.stage, list(self.stream)
        changed: dict[str, Any] = {}
        for i in self.busy:
            g: Any = self.stream[i]
            path, param = self.leaves.paths[i], self.leaves.tensors[i]
            update, slots = (
                self._apply_in_blocks(i, g)
                if self._suits_blocks(i, g)
                else self._apply_to(g, self.view(i))
            )
            out[i] = self._finished(i, update)
            for name, value in list(slots.items()) if stage.storage is not None else ():
                if self.held[name][path].dtype is stage.storage:
                    parts = stored_whole(
                        stage.storage, value, self._scalar((stage.name, OFFSET), i)
                    )
                    slots = {**slots, **{name + suffix: part for suffix, part in parts.items()}}
            for name, value in slots.items():
                old = bare(self.held[name][path])
                value = self._fitted(name, path, value, old)
                # The caller may go on to overwrite its gradient or parameter.
                if value is g or value is param:
                    value = value.clone()
                value = self._gate(sc.activity(stage), i, value, old)
                changed.setdefault(name, {})[path] = sharded_like(value, param)
        return out, changed

    def _fitted(self, name: str, path: str | None, value: Any, like: Tensor) -> Tensor:
        if not isinstance(value, Tensor) or value.shape != like.shape:
            got = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
            what = repr(name) if path is None else f"{name!r} for {path!r}"
            raise ValueError(
                f"{self.stage.name} returned {got} as {what}; it needs shape {tuple(like.shape)}"
            )
        return cast(value, like.dtype)

    def _finished(self, i: int, update: Any) -> Tensor:
        like: Any = self.stream[i]
        like = like[0] if self.stage.rule._batched else like
        update = self._fitted("update", self.leaves.paths[i], update, like)
        return self._gate(sc.outflow(self.stage), i, update, 0.0)

    def _apply_tree(self, inputs: dict[str, Any]) -> tuple[Stream, dict[str, Any]]:
        stage, leaves, out = self.stage, self.leaves, list(self.stream)
        rule: Any = stage.rule
        for name, required in rule._takes().items():
            if required and name not in inputs:
                raise missing_input(stage, name)
        if not self.busy:
            return out, {}
        busy = {leaves.paths[i]: i for i in self.busy}
        grads = {p: dressed(self.stream[i], leaves.tensors[i]) for p, i in busy.items()}  # type: ignore[arg-type]
        params = {p: leaves.tensors[i].to(grads[p].dtype) for p, i in busy.items()}
        state = {
            name: {p: t for p, t in entry.items() if p in busy}
            if isinstance(entry, dict)
            else entry
            for name, entry in self.held.items()
        }
        mine = {name: inputs[name] for name in rule._takes() if name in inputs}

        def lookup(name: str) -> Any:
            if name not in self.tapped:
                return self.scalars.get((stage.name, name))
            tapped = {path: self.tapped[name][i] for path, i in busy.items()}
            return {
                path: torch.zeros_like(grads[path])
                if t is None
                else dressed(working(t), params[path])
                for path, t in tapped.items()
            }

        updates, after = rule._update_tree(grads, state, params, {**mine, "x": View(stage, lookup)})
        for path, i in busy.items():
            update = updates.get(path)
            out[i] = self._finished(i, bare(update) if isinstance(update, Tensor) else update)

        live = self.scalars.get((stage.level, sc.LIVE))
        changed: dict[str, Any] = {}
        for name, entry in self.held.items():
            if name in stage.shared:
                continue
            if not isinstance(entry, dict):
                value = self._fitted(name, None, after.get(name), entry)
                changed[name] = value if live is None else torch.where(live, value, entry)
                continue
            changed[name] = {}
            for path in [path for path in entry if path in busy]:
                old = entry[path]
                value = self._fitted(name, path, after.get(name, {}).get(path), old)
                if any(value is tensor for tensor in (grads[path], params[path])):
                    value = value.clone()
                changed[name][path] = self._gate(sc.activity(stage), busy[path], value, old)
        return out, changed
