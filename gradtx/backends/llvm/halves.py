"""Cuts a tape that stores int8 in two, once it has found the level below each value.

As one loop, each block would be a chain of dependent instructions that is longer than a processor
looks ahead, and most of its units would idle. Two short loops over a few blocks overlap those.
"""

from __future__ import annotations

from typing import NamedTuple

from gradtx.graph.nodes import Port, Tape, Value


class Carried(NamedTuple):
    """The key of a value that the first half leaves in a buffer for the second."""

    value: Value


def halves(tape: Tape) -> list[Tape]:
    """Tapes to run in turn on the same elements: just `tape`, unless it writes scales."""
    if not any([port.span == "block" for port in tape.outputs]):
        return [tape]
    scaled = tape.dependents([call.results[0] for call in tape.calls if call.name == "across"])
    levels = scaled & {call.results[0] for call in tape.calls if call.name == "floor"}
    waiting = tape.dependents([c.results[0] for c in tape.calls if not levels.isdisjoint(c.reads)])
    # The first half may overwrite what these come from, so the second cannot work them out again.
    early = tape.dependents([p.value for p in tape.inputs if p.span in ("element", "block")])
    early -= waiting
    read = [value for call in tape.calls if call.results[0] in waiting for value in call.reads]
    carried = [Port(Carried(v), v, "element") for v in dict.fromkeys(read) if v in early]
    first = [port for port in tape.outputs if port.value not in waiting]
    second = [port for port in tape.outputs if port.value in waiting]
    return [tape.sliced([*first, *carried]), tape.sliced(second, given=carried)]
