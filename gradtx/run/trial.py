"""Tries one step of a plan on stand-ins, to learn whether it fuses and what it needs."""

from __future__ import annotations

from collections.abc import Hashable

from gradtx.core.rules.maths import Sum
from gradtx.core.tensors.form import working_dtype
from gradtx.run.recorder import HiddenDraws
from gradtx.run.sparse import only_scales
from gradtx.run.tracing import Situation, StandIn, Tracer
from gradtx.step import plan as p
from gradtx.step.checks import Overwrites
from gradtx.step.narrowing import Formula
from gradtx.step.watch import NotElementwise

_DECLARED = {
    "matrices": "works on matrices",
    "leaves": "declares elementwise = False",
    "tree": "takes whole trees",
}


class Trial:
    """What a step does to all of its stage's leaves."""

    def __init__(self, tracer: Tracer, step: p.Reduce | p.Map) -> None:
        self._step = step
        #: What it measures, and the slots that it changes.
        self.stats: dict[str, Sum] = {}
        self.written: set[p.Slot] = set()
        #: The scalars that it reads, and the arithmetic on them that can be done beforehand.
        self.scalars_read: set[p.Scalar] = set()
        self.formulas: dict[p.Scalar, Formula] = {}
        #: It reads a tensor of the rule's own.
        self.captures = False
        self.reads_positions = False
        #: All that it does is to multiply the updates by scalars.
        self.scales = isinstance(step, p.Map)
        #: Why it needs whole leaves, if it does. The rest is then incomplete.
        self.obstacle = _DECLARED.get(step.extent) or self._run(tracer)

    def _attempt(self, leaf: StandIn) -> None:
        self.stats.update(leaf.try_alone(self._step))
        self.written.update(leaf.slots)
        self.scalars_read.update(leaf.scalars_read)
        self.captures |= leaf.captures
        self.reads_positions |= leaf.read_positions
        self.formulas.update(leaf.formulas)
        self.scales = self.scales and not leaf.slots and only_scales(leaf.tape_of_update())

    def _run(self, tracer: Tracer) -> str | None:
        stage, plan = self._step.on.stage, tracer.plan
        tried: dict[Hashable, None] = {}
        for i in stage.members:
            dtype = working_dtype(plan.forms[i].dtype)
            situation = Situation(dtype, True, (), frozenset(), frozenset())
            try:
                tracer.traced(i, situation, tried, self._attempt)
            except (HiddenDraws, Overwrites):
                raise
            except NotElementwise as error:
                return str(error)
            except Exception as error:  # If the fault is the rule's own, whole leaves will show it.
                return f"cannot run on a stand-in ({error!r})"
        return None
