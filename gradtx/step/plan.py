"""A plan: all that is known of a step before its tensors are. It holds no leaf."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from gradtx.core.tensors.form import LeafForm
from gradtx.core.tensors.storage import SCALE
from gradtx.routing.stage import Stage
from gradtx.state.slots import Form

#: Where in a step a scalar stands. Each scalar is set once.
Phase: TypeAlias = Literal[
    "held",  # A tally or shared value, as the state has it.
    "given",  # An input, or a hyperparameter that Python evaluates.
    "group",  # A hyperparameter's value in each parameter group that sets it.
    "prepared",  # What `measure` may read.
    "part",  # Each leaf's part of a statistic.
    "measured",  # A statistic.
    "derived",  # What `derive` returned.
    "flag",  # See `live`, `present` and `active`.
    "next",  # A tally or shared value, as the next state will have it.
    "preview",  # A hyperparameter's value at the next step.
]


#: The phases under which `x.name` is looked up, once the statistics have been taken.
AFTER_MEASURE: tuple[Phase, ...] = ("derived", "measured", "prepared")


class Scalar(NamedTuple):
    """Refers to a 0-d tensor, or to a vector with an entry for each leaf of a stage."""

    stage: str
    name: str
    phase: Phase

    def __repr__(self) -> str:
        return f"{self.stage or 'root'}.{self.name} ({self.phase})"


# Each gate has three flags, and so has the chain's root, "". A flag that is not set is true.
def live(gate: str) -> Scalar:
    """Whether the stages behind a gate step."""
    return Scalar(gate, "live", "flag")


def present(gate: str) -> Scalar:
    """For each leaf, whether it has a gradient behind a gate."""
    return Scalar(gate, "present", "flag")


def active(gate: str) -> Scalar:
    """For each leaf, both."""
    return Scalar(gate, "active", "flag") if gate else present(gate)


#: The values of the hyperparameters that parameter groups set. To change one, pass a new mapping.
GroupValues: TypeAlias = Mapping[Scalar, Sequence[float] | Tensor]
#: Gives a scalar's elements if the host has them without a wait, and else None.
HostNumbers: TypeAlias = "Callable[[Scalar], Sequence[float] | None]"


class Slot(NamedTuple):
    """Refers to a tensor that a stage keeps for a leaf, as it is stored."""

    stage: str
    name: str

    def __repr__(self) -> str:
        return f"{self.stage}.{self.name}"


class Updates(NamedTuple):
    """Refers to a leaf's update as it enters the stage with this index."""

    before: int


class TreeInput(NamedTuple):
    """Refers to a leaf's part of a stage's input that is a tree."""

    stage: str
    name: str

    def __repr__(self) -> str:
        return f"input {self.name}"


class OfLeaf(NamedTuple):
    """Refers to a tensor that comes with a leaf."""

    name: Literal["param", "gradient", "position", "pattern", "applied"]

    def __repr__(self) -> str:
        return self.name


PARAM, GRADIENT = OfLeaf("param"), OfLeaf("gradient")
#: Each element's index in row-major order; and 1 where a sparse gradient stores an element.
POSITION, PATTERN = OfLeaf("position"), OfLeaf("pattern")
#: What a stage's `apply` has returned, on its way to `apply_to_matrices`.
APPLIED = OfLeaf("applied")
LeafTensor: TypeAlias = "Slot | Updates | TreeInput | OfLeaf"


class StoredScalar(NamedTuple):
    """Where the state keeps a scalar."""

    name: str
    #: Its keys in the stage's state; for a tally, the paths under the key `name`.
    keys: tuple[str, ...]
    per: Literal["stage", "label", "leaf"]


class Override(NamedTuple):
    """Says that parameter groups set a stage's hyperparameter, in place of the chain."""

    stage: str
    name: str
    #: For each member, its place among the groups' values, or -1 where the chain's value holds.
    places: tuple[int, ...]


class Hyperparameter(NamedTuple):
    name: str
    #: "traced": a number or a built-in schedule, which is part of the scalar work. "called": a
    #: tensor or a user's function, which Python reads at each step. None: groups set all of it.
    source: Literal["traced", "called"] | None
    override: Override | None


class OnSkip(NamedTuple):
    """What a stage does on a step that a gate skips. See `step.skips`."""

    #: The gates around it that stop it in any case, outermost first.
    obeys: tuple[str, ...]
    #: It takes its statistics.
    runs: bool = False
    #: The leaves whose updates come to it, rather than zeros.
    gets: frozenset[int] = frozenset()
    #: Those whose updates it works out and hands on, for a later stage to measure.
    passes: frozenset[int] = frozenset()

    @property
    def level(self) -> str:
        return self.obeys[-1] if self.obeys else ""


class StagePlan(NamedTuple):
    """What lowering has decided about one stage."""

    stage: Stage
    hyperparameters: tuple[Hyperparameter, ...]
    stored: tuple[StoredScalar, ...]
    #: What each `x.name` is in `measure` and `apply`, if not a scalar.
    tensors: Mapping[str, LeafTensor]
    #: The shape and dtype of each slot, by the path of each leaf that has it.
    slots: Mapping[str, Mapping[str, Form]]
    #: For each slot and path, the leaf's axis if the slot is a vector along one.
    along: Mapping[tuple[str, str], int]
    #: Each member's place in the stage's vectors.
    places: Mapping[int, int]
    #: The places of each label's members; and the first of those that `only=` steps.
    labelled: tuple[tuple[int, ...], ...]
    firsts: tuple[int | None, ...]
    #: The flag that says which leaves it works on; and which have an update after it.
    works: Scalar
    passes: Scalar
    on_skip: OnSkip
    #: Its statistics need other ranks.
    spans_ranks: bool
    #: It also works out its next learning rate, for the parameter groups to show.
    previews: bool

    def slots_of(self, path: str) -> list[str]:
        """The names of a leaf's slots, as the rule knows them."""
        return [k for k, forms in self.slots.items() if path in forms and not k.endswith(SCALE)]

    @property
    def applies(self) -> list[MethodCall]:
        """The methods that give its updates, in order."""
        methods = [] if self.stage.watches else ["apply"]
        if self.stage.matrix_rule is not None:
            methods.append("apply_to_matrices")
        return [MethodCall(self, method) for method in methods]

    @property
    def _works_unless_skipped(self) -> Scalar:
        level = self.on_skip.level
        return live(level) if self.stage.missing_is_zero else active(level)

    @property
    def measured(self) -> Scalar:
        """The flag that says which leaves count in its statistics."""
        return self._works_unless_skipped if self.on_skip.runs else self.works

    def computes(self, leaf: int) -> Scalar:
        """The flag that says whether it works out a leaf's update."""
        return self._works_unless_skipped if leaf in self.on_skip.passes else self.works

    def hands_on(self, leaf: int) -> Scalar:
        """The flag that says whether the next stage gets that update, or zeros."""
        return self._works_unless_skipped if leaf in self.on_skip.passes else self.passes

    @property
    def called(self) -> list[str]:
        """The hyperparameters that Python evaluates at each step."""
        return [hyper.name for hyper in self.hyperparameters if hyper.source == "called"]


class MethodCall(NamedTuple):
    """One of a rule's methods that run on each leaf, at its place in a step."""

    on: StagePlan
    method: str

    @property
    def key(self) -> tuple[str, str]:
        return self.on.stage.name, self.method

    @property
    def measures(self) -> bool:
        return self.method in ("measure", "measure_again")

    @property
    def on_matrices(self) -> bool:
        return self.method == "apply_to_matrices"

    @property
    def phases(self) -> tuple[Phase, ...]:
        """Those of the scalars that it can read."""
        return _READABLE.get(self.method, AFTER_MEASURE)

    def __repr__(self) -> str:
        return ".".join(self.key)


_READABLE: dict[str, tuple[Phase, ...]] = {
    "master_param": (),
    "measure": ("prepared",),
    "measure_again": ("measured", "prepared"),
}


class Plan(NamedTuple):
    stages: Mapping[str, StagePlan]
    paths: tuple[str, ...]
    forms: tuple[LeafForm, ...]
    #: Where scalars live; and the kinds of device that the leaves are on.
    device: torch.device
    device_types: tuple[str, ...]
    frozen: frozenset[int]
    #: The leaves that `only=` steps, or None for all.
    included: frozenset[int] | None
    #: The stage that gives each leaf its learning rate.
    rates: Mapping[int, Stage]
    #: For the leaves that have a master, the stage that keeps it.
    masters: Mapping[int, StagePlan]
    #: Without, the leaves are only stand-ins of the parameters' shapes.
    has_params: bool

    def stepped(self, grads: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        """The gradients, without those of the leaves that `only=` leaves out."""
        if self.included is None:
            return grads
        return [g if i in self.included else None for i, g in enumerate(grads)]
