"""The part of a plan's scalar work that the host can do, given which inputs only the device has."""

from __future__ import annotations

from array import array
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from gradtx.backends.table import ScalarBackend, ScalarStore, Table
from gradtx.graph.nodes import Port, Tape, Value
from gradtx.step import plan as p


class _Condition(NamedTuple):
    """Refers to a flag on the tape without which some gate is shut."""

    value: Value


def _unknown_values(tape: Tape, unknown: set[Hashable]) -> set[Value]:
    """All that depends on unknown inputs. `unknown` gains the state that would come to, too."""
    while True:
        inputs = [port.value for port in tape.inputs if port.key in unknown]
        values = tape.dependents([*inputs, *tape.captured])
        keys = [key for key, value, _ in tape.outputs if value in values]
        held = {
            k._replace(role="held") for k in keys if isinstance(k, p.Scalar) and k.role == "next"
        }
        if held <= unknown:
            return values
        unknown |= held


def _conditions(plan: p.Plan, tape: Tape, unknown: set[Value]) -> dict[p.Scalar, list[_Condition]]:
    """For the flags of each gate, the known values that they are the `and` of, with others."""
    both = {call.results[0]: call.reads for call in tape.calls if call.name == "bitwise_and"}
    values = {port.key: port.value for port in tape.outputs}

    def known_parts(value: Value) -> list[_Condition]:
        if value not in unknown:
            return [_Condition(value)]
        return [condition for part in both.get(value, ()) for condition in known_parts(part)]

    found: dict[p.Scalar, list[_Condition]] = {}
    for stage in [on.stage for on in plan.stages.values() if on.stage.opens]:
        live = p.live(stage.name)
        own = known_parts(values[live]) if live in values else []
        found[live] = found[p.active(stage.name)] = own + found.get(p.live(stage.level), [])
    return found


class Outlook:
    """Make it under `building()`.

    Args:
        tape: The work of the stages that measure nothing, from the scalars `inputs`.
        unknown: The inputs that the host does not have.
        wanted: The scalars to work out if that can be done, or None for all.
    """

    def __init__(
        self,
        plan: p.Plan,
        tape: Tape,
        inputs: Mapping[p.Scalar, Tensor],
        unknown: Collection[p.Scalar],
        wanted: Collection[p.Scalar] | None,
        backend: ScalarBackend,
    ) -> None:
        lacking: set[Hashable] = set(unknown)
        values = _unknown_values(tape, lacking)
        self._conditions = _conditions(plan, tape, values)
        conditions = {condition: None for own in self._conditions.values() for condition in own}
        ports = {port.key: port for port in tape.outputs if port.value not in values}
        ports |= {key: Port(key, key.value, "scalar") for key in conditions}
        keys: set[Hashable] = {*conditions, *([*inputs, *ports] if wanted is None else wanted)}
        while True:  # The host must keep up all the state that it reads.
            part = tape.sliced([port for key, port in ports.items() if key in keys])
            keys |= {port.key for port in part.inputs}
            self.inputs = [key for key in inputs if key in keys and key not in lacking]
            following = {key._replace(role="next") for key in self.inputs if key.role == "held"}
            if following <= keys:
                break
            keys |= following
        #: The scalars that the host has at each step.
        self.keys = frozenset([*self.inputs, *(port.key for port in part.outputs)])
        for key in self.inputs:
            backend.declare(key, inputs[key], "set")
        self._work, self._first = backend.routine(part)[0], backend.new_store({})

    def run(self, inputs: Mapping[p.Scalar, float | Sequence[float]]) -> ScalarStore:
        scalars = self._first.copy()
        for key in self.inputs:
            scalars.put(key, inputs[key])
        self._work(Table([], array("q", [0]), scalars))
        return scalars

    def numbers(self, scalars: ScalarStore, key: p.Scalar) -> Sequence[float] | None:
        """A scalar's elements, from the results of `run`, if they tell."""
        if key in self.keys:
            return scalars.numbers(key)
        # As when `accumulate` is in the middle of a window, whatever the weights on the device are.
        shut = any(not any(scalars.numbers(one) or ()) for one in self._conditions.get(key, ()))
        return [False] if shut else None
