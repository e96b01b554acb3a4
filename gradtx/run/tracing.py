"""Records what a pass does to one leaf, by running the plan's own code on small stand-ins."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from itertools import zip_longest
from typing import Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from gradtx.core.rules.maths import Sum
from gradtx.core.rules.view import View
from gradtx.core.tensors import storage
from gradtx.core.tensors.form import cast
from gradtx.core.tensors.storage import SCALE
from gradtx.graph.nodes import Span, Tape
from gradtx.program.layout import PATTERN, POSITIONS, RESULT, Temporary
from gradtx.routing.stage import Stage
from gradtx.run.recorder import Recorder, building
from gradtx.step import plan as p
from gradtx.step.example import without_values
from gradtx.step.leaf import Leaf, operand_dtype
from gradtx.step.narrowing import Formula
from gradtx.step.watch import NotElementwise, Watch

T = TypeVar("T")
Outputs = dict[Hashable, tuple[Tensor, Span]]
#: How a program ends. It may "step" parameters and state in place. Or it makes the next slots
#: beside the old, with what the chain "transform"s the gradients to, in the parameters' dtypes and
#: only where no gate holds them back; or with the "update" as `tx.update` returns it.
Ending = Literal["step", "transform", "update"]


ALONG_AXES = "takes statistics along axes"


class Situation(NamedTuple):
    """What a leaf's tape depends on, besides its stages and its form."""

    gradient: torch.dtype | None
    sparse: bool
    repeated: tuple[p.Slot, ...]
    #: The flags that are false for it; and those that the host does not know, so the tape must ask.
    shut: frozenset[p.Scalar]
    asked: frozenset[p.Scalar]
    by_rows: bool = False
    lent: tuple[p.Slot, ...] = ()


class Traced(NamedTuple):
    """A pass's work on a leaf."""

    tape: Tape
    #: The outputs that would only copy an input, with that input's key.
    echoes: Mapping[Temporary, Hashable]
    #: A gate keeps the leaf from having an update.
    held_back: bool


class StandIn(Leaf):
    """A leaf whose tensors are inputs of a tape. They have its rank, and claim its shape.

    Args:
        whole: The stages that run on whole leaves, whose results are inputs too.
    """

    def __init__(
        self,
        plan: p.Plan,
        index: int,
        scalars: Mapping[p.Scalar, Tensor],
        situation: Situation,
        whole: Collection[str] = (),
    ) -> None:
        self._examples: dict[p.Scalar, Tensor] = {}
        super().__init__(plan, index, ChainMap(self._examples, scalars))  # type: ignore[arg-type]
        self._situation, self._whole = situation, whole
        self._recorder = Recorder(elementwise=True)
        rank = len(self.form.real_shape)
        self._shape = (1,) * (rank - 1) + (2,) * min(rank, 1)
        self._watch = Watch(
            self._shape, torch.empty(self.form.real_shape, dtype=self.dtype, device="meta")
        )
        self._inputs: dict[Hashable, Tensor] = {}
        self._entered: dict[int, Tensor | None] = {}
        self._update: Tensor | None = None
        self._held_back = False
        #: The flag without which the next stage discards all that it computes.
        self._gated_next: p.Scalar | None = None
        #: The next value of each slot that the stages so far change.
        self.slots: dict[p.Slot, Tensor] = {}
        #: What has been lifted out of their methods, and the scalars that those have read.
        self.formulas: dict[p.Scalar, Formula] = {}
        self.scalars_read: set[p.Scalar] = set()
        #: Whether the tape may be wrong for any other leaf.
        self.read_path = False
        self.read_positions = False

    @property
    def read_shape(self) -> bool:
        """Whether the tape may be wrong for a leaf of another shape."""
        return self._watch.asked

    @property
    def captures(self) -> bool:
        """Whether a rule has read a tensor of its own."""
        return self._recorder.captures

    def _input(self, key: Hashable, dtype: torch.dtype, span: Span = "element") -> Tensor:
        if key not in self._inputs:
            with self._recorder.pausing():
                shape = () if span == "scalar" else self._shape
                self._inputs[key] = torch.ones(shape, dtype=dtype, device="cpu")
            self._recorder.input(key, self._inputs[key], span)
        return self._inputs[key]

    def read(self, operand: p.Operand) -> Tensor | None:
        if isinstance(operand, p.Updates):
            later = [update for index, update in self._entered.items() if index >= operand.before]
            return later[0] if later else self._update
        if operand == p.STORED:
            return self._input(PATTERN, self.dtype) if self._situation.sparse else None
        if isinstance(operand, p.Given):
            return self._input(Temporary("", operand), self.dtype)
        if not isinstance(operand, p.Slot):
            return self._input(p.PARAM, self.form.dtype.to_real())
        shape, dtype = self.plan.stages[operand.stage].slots[operand.name][self.path]
        if operand.name.endswith(SCALE):
            return self._input(operand, dtype, "block")
        if shape != self.form.real_shape:
            raise NotElementwise(f"has the slot {operand.name!r}, of another shape than its leaf")
        dtype = self.dtype if operand in self._situation.lent else dtype
        return self._input(
            operand, dtype, "repeated" if operand in self._situation.repeated else "element"
        )

    def scalar(self, scalar: p.Scalar) -> Tensor:
        self.scalars_read.add(scalar)
        example = self.scalars[scalar]
        per_leaf = self.plan.stages[scalar.stage].is_per_leaf(scalar, example.shape)
        if example.ndim > per_leaf:
            raise NotElementwise(f"reads x.{scalar.name}, which is not one number for each leaf")
        return self._input(scalar, operand_dtype(scalar, example.dtype, self.form.dtype), "scalar")

    def lifted(self, scalar: p.Scalar, formula: Formula) -> Tensor:
        self.formulas[scalar] = formula
        if scalar not in self.scalars:
            with self._recorder.pausing():
                self._examples[scalar] = formula.evaluated(self.scalars.__getitem__)
        return self.scalar(scalar)

    def finite_param(self) -> Tensor:
        param = super().finite_param()
        self._recorder.protect(param)
        return param

    def own_path(self) -> str:
        self.read_path = True
        return self.path

    def blocks(self, stage: Stage, field: str) -> tuple[int, ...] | None:
        self.read_path = True
        return super().blocks(stage, field)

    def flag(self, flag: p.Scalar) -> Tensor | bool:
        situation = self._situation
        return self.scalar(flag) if flag in situation.asked else flag not in situation.shut

    def gated(self, flag: p.Scalar, value: Tensor, otherwise: Tensor | None = None) -> Tensor:
        needless = otherwise is None and flag == self._gated_next and flag in self._situation.asked
        return value if needless else super().gated(flag, value, otherwise)

    def call(self, stage: Stage, method: Callable[[Tensor, View], T], g: Tensor, x: View) -> T:
        self._recorder.author = f"{stage.name}.{method.__name__}"
        return self._watch.call(method, g, x)

    def to_bfloat16(self, values: Tensor, draws: Tensor) -> Tensor:
        return self._recorder.add("to_bfloat16", storage.to_bfloat16, (values, draws), {})

    def across(self, values: Tensor, width: int, by_max: bool) -> Tensor:
        return self._recorder.add("across", storage.across, (values, width, by_max), {})

    def positions(self, like: Tensor) -> Tensor:
        self.read_positions = True
        if self._situation.by_rows:
            return self._input(POSITIONS, torch.int32)
        return self._input(p.POSITION, torch.int32, "position")

    def _walk(
        self, stages: Sequence[p.StagePlan], upto: p.StagePlan | None = None
    ) -> Tensor | None:
        """The update after these stages, but before the work on matrices of `upto`."""
        dtype = self._situation.gradient
        self._update = None if dtype is None else cast(self._input(p.GRADIENT, dtype), self.dtype)
        for on, following in zip_longest(stages, stages[1:]):
            fused = following is not None and following.stage.name not in self._whole
            self._gated_next = following.works if fused else None
            self._entered[on.stage.index] = self._update
            entered = self.entering(on, self._update)
            if entered is None:
                continue
            self._held_back = self.flag(on.passes) is False
            stays_missing = self._update is None and on.stage.follows_missing
            if on.stage.name not in self._whole:
                self._update, slots = self.apply(on, entered)
                self.slots.update({p.Slot(on.stage.name, k): value for k, value in slots.items()})
            elif self.flag(on.works) is False:
                self._update = self.zeros()
            else:
                self._update = self._input(Temporary(on.stage.name, None), self.dtype)
            if on.stage.matrix_rule and on is not upto and self.flag(on.works) is not False:
                self._update = self._input(Temporary(on.stage.name, p.APPLIED), self.dtype)
            if stays_missing:
                self._update = None
        return self._update

    def _statistics(self, step: p.Reduce, update: Tensor) -> tuple[dict[str, Sum], Outputs]:
        stats: dict[str, Sum] = {}
        outputs: Outputs = {}
        for name, (stat, terms) in self.measure(step, update).items():
            if stat.is_along_axes:
                raise NotElementwise(ALONG_AXES)
            if terms.shape != self._shape:
                raise NotElementwise(
                    f"measures {name!r} on something of another shape than its leaf"
                )
            stats[name] = without_values(stat)
            part = p.Scalar(step.on.stage.name, name, "part")
            outputs[part] = terms, "max" if stat.by_max else "sum"
        return stats, outputs

    def try_alone(self, step: p.Reduce | p.Map) -> dict[str, Sum]:
        """Run one step, to raise if it is not elementwise. Returns what it measures."""
        with self._recorder.recording():
            update = self._walk(())
            assert update is not None
            if isinstance(step, p.Reduce):
                return self._statistics(step, update)[0]
            self._update, slots = self.apply(step.on, update)
            self.slots = {p.Slot(step.on.stage.name, name): slot for name, slot in slots.items()}
            return {}

    def tape_of_update(self) -> Tape:
        """After `try_alone`, the work that the update comes from."""
        assert self._update is not None
        return self._recorder.finish({RESULT: (self._update, "element")})

    def _traced(self, outputs: Outputs) -> Traced:
        # A stage only reads what it is fed. Any other output must have memory of its own.
        fed = {k: t for k, (t, _) in outputs.items() if isinstance(k, Temporary) and k.stage}
        sources = {key: self._recorder.key_of(tensor) for key, tensor in fed.items()}
        echoes = {k: s for k, s in sources.items() if s == p.GRADIENT or isinstance(s, Temporary)}
        rest = {key: output for key, output in outputs.items() if key not in echoes}
        return Traced(self._recorder.finish(rest), echoes, self._held_back)

    def measuring(self, before: Sequence[p.StagePlan], step: p.Reduce) -> Traced:
        """The leaf's part of a stage's statistics."""
        on = step.on
        with self._recorder.recording():
            update = self.entering(on, self._walk(before))
            skipped = update is None or self.flag(on.works) is False
            outputs = {} if update is None or skipped else self._statistics(step, update)[1]
        return self._traced(outputs)

    def feeding(self, before: Sequence[p.StagePlan], step: p.Reduce | p.Map) -> Traced:
        """The updates that a stage on whole leaves reads."""
        on = step.on
        with self._recorder.recording():
            update = self._walk(before, upto=on)
            if step.extent == "matrices" and update is not None:
                update = self.for_matrices(on.stage, update)
            found = {k: update if k == p.APPLIED else self.read(k) for k in fed_to(step)}
        return self._traced(
            {Temporary(on.stage.name, k): (t, "element") for k, t in found.items() if t is not None}
        )

    def finishing(self, stages: Sequence[p.StagePlan], ending: Ending) -> Traced:
        """The next slots and parameter, in place; or the next slots and the update, beside them."""
        outputs: Outputs = {}
        in_place = ending == "step"
        with self._recorder.recording():
            update, dtype = self._walk(stages), self.form.dtype.to_real()
            for slot, value in self.slots.items():
                if value is not self._inputs[slot]:
                    span: Span = "block" if slot.name.endswith(SCALE) else "element"
                    outputs[slot if in_place else Temporary("", slot)] = value, span
            if update is None or self.index in self.plan.frozen:
                pass
            elif ending == "update":
                outputs[RESULT] = update, "element"
            elif not self._held_back:
                if in_place:
                    update = cast(self.stored(p.PARAM), self.dtype) + update
                outputs[p.PARAM if in_place else RESULT] = cast(update, dtype), "element"
        return self._traced(outputs)


def fed_to(step: p.Reduce | p.Map) -> list[p.Operand]:
    """The updates that a step reads: its own input, and its stage's taps."""
    on = step.on
    if step.extent == "matrices":
        return [p.APPLIED]
    taps = [o for o in on.operands.values() if isinstance(o, p.Updates) or o == p.STORED]
    return [p.Updates(on.stage.index), *taps]


class Tracer:
    """Traces once for all the leaves of a plan that are alike."""

    def __init__(self, plan: p.Plan, scalars: Mapping[p.Scalar, Tensor]) -> None:
        self.plan, self.scalars = plan, scalars
        #: The stages that run on whole leaves.
        self.whole: set[str] = set()
        every: list[list[p.StagePlan]] = [[] for _ in plan.paths]
        for on in plan.stages.values():
            for i in on.places:
                every[i].append(on)
        #: For each leaf, the stages that change its update.
        self.stages = [[on for on in own if not on.stage.watches] for own in every]
        kinds: dict[Hashable, int] = {}
        self._kinds = [kinds.setdefault(self._kind(*pair), len(kinds)) for pair in enumerate(every)]

    def _kind(self, i: int, stages: Sequence[p.StagePlan]) -> Hashable:
        path, form = self.plan.paths[i], self.plan.forms[i]
        slots = [
            (name, forms[path][0] == form.real_shape, forms[path][1])
            for on in stages
            for name, forms in on.slots.items()
            if path in forms
        ]
        names = [on.stage.name for on in stages]
        return len(form.shape), form.dtype, i in self.plan.frozen, *names, *slots

    def traced(
        self, i: int, situation: Situation, known: dict[Hashable, T], trace: Callable[[StandIn], T]
    ) -> T:
        """`trace` on a stand-in for a leaf, unless `known` has the result for one like it."""
        for_any_shape = self._kinds[i], situation
        for_its_shape = *for_any_shape, self.plan.forms[i].shape
        for_itself = *for_its_shape, i
        key = next((key for key in (for_any_shape, for_its_shape) if key in known), for_itself)
        if key not in known:
            with building():
                leaf = StandIn(self.plan, i, self.scalars, situation, self.whole)
                result = trace(leaf)
            if not leaf.read_path:
                key = for_its_shape if leaf.read_shape else for_any_shape
            known.setdefault(key, result)
        return known[key]
