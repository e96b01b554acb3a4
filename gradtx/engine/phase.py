"""Runs the scalar half of a step from a tape, without the Python that worked it out."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from gradtx.core.scalars import Key, Scalars, new
from gradtx.engine.source import Source
from gradtx.engine.tape import Tape, Value

#: A stage's name, and work that reads some scalars and adds others.
Task = tuple[str, Callable[[Scalars], None]]


class Phase:
    """The scalar work between two passes over the leaves.

    What depends only on `steady` scalars, such as `1 - beta`, is redone only when those change.
    """

    def __init__(
        self, tasks: Sequence[Task], scalars: Scalars, steady: set[Key], device: torch.device
    ) -> None:
        tape = Tape()
        before = {key: tape.input(key, value.detach) for key, value in scalars.items()}
        after = dict(before)
        with tape.recording():
            for author, task in tasks:
                with tape.written_by(author):
                    task(after)
            added = {key: value for key, value in after.items() if value is not before.get(key)}
            # The next state must not be a view of the old one, which it overwrites piece by piece.
            for key, value in added.items():
                if key[1].startswith(new("")) and tape.shows_input(value):
                    added[key] = value.clone()
        tape.finish(added)

        slow, fast = Source(tape, device), Source(tape, device)
        inputs: dict[Any, Value] = tape.inputs
        fixed = {*tape.constants, *(value for key, value in inputs.items() if key in steady)}
        for call in tape.calls:
            is_fixed = fixed.issuperset(call.reads)
            fixed.update(call.results if is_fixed else ())
            (slow if is_fixed else fast).call(call)
        carried = sorted(fixed - set(tape.constants), key=repr)
        slow.lines[:0] = [f"{v} = scalars[{key!r}]" for key, v in inputs.items() if v in fixed]
        fast.lines[:0] = [f"{v} = scalars[{key!r}]" for key, v in inputs.items() if v not in fixed]
        fast.lines += [f"scalars[{key!r}] = {value}" for key, value in tape.outputs.items()]
        self._slow = slow.function(["scalars"], carried)
        self._fast = fast.function(["scalars", *carried])
        self._carried: Collection[Tensor] = ()
        self._version = -1
        steady.difference_update(added)
        steady.update(key for key in added if tape.outputs[key] in fixed)

    def run(self, scalars: Scalars, version: int) -> None:
        """Add this phase's results. `version` changes whenever a steady scalar does."""
        if version != self._version:
            self._carried, self._version = self._slow(scalars), version
        self._fast(scalars, *self._carried)
