"""A stage's work on scalars: hyperparameters, counts, totals, flags, and the rule's own.

A scalar that differs between a stage's leaves is a vector over them, so the number of operations
does not grow with the model.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from gradtx.core.hyper import as_scalar, is_fixed, seed_now
from gradtx.core.rules.base import defines
from gradtx.core.rules.maths import Sum
from gradtx.core.rules.view import Lookup
from gradtx.core.tensors.device import CPU, moved, tensor_on, to_host
from gradtx.core.tensors.form import cast
from gradtx.core.tensors.noise import STORAGE_STREAM, keys_for, salt_of
from gradtx.core.tensors.storage import dither_offset
from gradtx.ranks import collectives
from gradtx.routing.stage import Stage
from gradtx.state.schema import resolve, scalar_dtype
from gradtx.step.plan import (
    AFTER_MEASURE,
    Hyperparameter,
    Phase,
    Plan,
    Scalar,
    StagePlan,
    StoredScalar,
    active,
    live,
    present,
)

#: Among a stage's scalars: the offset of the dither for its stored slots.
OFFSET = "dither offset"


class ScalarResults(NamedTuple):
    """What `prepare` or `derive` has returned, and which of that follows from per-leaf values."""

    values: Mapping[str, Tensor]
    per_leaf: Collection[str]


class StepSoFar(Protocol):
    """What a stage's scalar work needs of the step that it is part of."""

    plan: Plan
    scalars: dict[Scalar, Tensor]
    #: The scalars that have axes of their own. Any other that has one has an entry for each leaf.
    arrays: set[Scalar]

    def call_on_scalars(self, work: StageScalars, method: str) -> ScalarResults: ...

    def across_ranks(self, on: StagePlan, collective: Collective, values: Tensor) -> Tensor: ...


#: Combines a tensor with those of other ranks. It also gets all the parameters.
Collective: TypeAlias = Callable[[Tensor, Sequence[Tensor]], Tensor]


def _over_shards(stage: Stage, by_max: bool, values: Tensor, params: Sequence[Tensor]) -> Tensor:
    return collectives.over_shards([params[i] for i in stage.members], values, by_max)


def _over_peers(stage: Stage, by_max: bool, values: Tensor, params: Sequence[Tensor]) -> Tensor:
    return collectives.all_reduce(values, stage.peers, by_max)


def key_name(draw: int, n: int) -> str:
    """Among a stage's scalars: one of the two keys of a random draw."""
    return f"key {n} of draw {draw}"


def _by_label(name: str) -> str:
    """Among a stage's scalars: a statistic's value for each label, rather than for each member."""
    return f"{name} by label"


def named(
    scalars: Mapping[Scalar, Any], stage: str, name: str, phases: Sequence[Phase]
) -> Scalar | None:
    """The scalar that a stage reads as `x.name`."""
    for phase in phases:
        if Scalar(stage, name, phase) in scalars:
            return Scalar(stage, name, phase)
    return None


def stored_value(
    stage: Stage, stored: StoredScalar, tensors: Sequence[Tensor], device: torch.device
) -> Tensor:
    """A tally or shared value, from the tensors that the state has for it."""
    if not tensors:
        first = (stage.tallies if stored.per == "leaf" else stage.shared)[stored.name]
        return torch.zeros(0, dtype=scalar_dtype(first), device=device)
    if any([tensor.device != tensors[0].device for tensor in tensors]):
        tensors = [moved(tensor, device) for tensor in tensors]
    value = tensors[0] if stored.per == "stage" else torch.stack(list(tensors))
    return to_host(value) if device == CPU else moved(value, device)


def per_label(stage: Stage, name: str, state: dict[str, Any], device: torch.device) -> Tensor:
    """A hyperparameter's value in the chain: 0-d, or one for each label if the stage has any."""
    if not stage.labelled:
        return resolve(stage, name, None, state, device)
    if is_fixed(stage.hypers[name]) and not torch.compiler.is_compiling():
        numbers = [stage.hyper(name, label) for label in stage.labels]
        return tensor_on(device, numbers, torch.float64)
    values = [resolve(stage, name, label, state, device) for label in stage.labels]
    return torch.stack(values) if values else torch.zeros(0, dtype=torch.float64, device=device)


def _both(a: Tensor | None, b: Tensor) -> Tensor:
    return b if a is None else a & b


def _gated(flag: Tensor | None, value: Tensor, old: Tensor) -> Tensor:
    value = cast(value, old.dtype)
    if flag is not None:
        value = torch.where(flag, value, old)
    return value if value.shape == old.shape else value.expand(old.shape).clone()


class StageScalars:
    """One stage's scalar work, done on `device`. Each part adds its results to the step's."""

    def __init__(self, step: StepSoFar, on: StagePlan, device: torch.device) -> None:
        self.on, self._stage, self._device = on, on.stage, device
        self._step, self._plan, self._scalars = step, step.plan, step.scalars

    def as_it_is(self) -> StageScalars:
        """A copy whose `x` will not have the scalars that come later."""
        other = copy.copy(self)
        other._scalars = dict(self._scalars)
        return other

    def _get(self, name: str, phase: Phase) -> Tensor:
        return self._scalars[Scalar(self._stage.name, name, phase)]

    def _set(self, name: str, phase: Phase, value: Tensor) -> None:
        self._scalars[Scalar(self._stage.name, name, phase)] = value

    def _vector(self, values: Sequence[Any], dtype: torch.dtype = torch.int64) -> Tensor:
        return tensor_on(self._device, values, dtype)

    def _spread(self, values: Tensor) -> Tensor:
        """One value for each label as one for each member."""
        stage = self._stage
        if not stage.labelled:
            return values
        return values.index_select(0, self._vector([stage.label_of[i] for i in stage.members]))

    def _over_labels(self, values: Tensor, by_max: bool) -> Tensor:
        """Reduce a vector over the members: to 0-d, or to one value for each label."""
        count, labelled = len(self._stage.members), self.on.labelled
        if self._stage.labelled or not count:
            width = max([1, *[len(places) for places in labelled]])
            # Rather than index_add, whose order of addition varies from run to run on a GPU.
            index = [[*places, *[count] * (width - len(places))] for places in labelled]
            padded = torch.nn.functional.pad(values, (0, 1))
            values = padded[self._vector(index).reshape(len(labelled), width)]
            values = values if self._stage.labelled else values[0]
        return values.amax(-1) if by_max else values.sum(-1)

    def _flag(self, flag: Scalar) -> Tensor | None:
        """A flag of a gate around the stage, for the stage's own members."""
        value, stage = self._scalars.get(flag), self._stage
        value = None if value is None else moved(value, self._device)
        if value is None or not value.ndim or len(value) == len(stage.members):
            return value
        places = stage.members
        if flag.stage:
            places = [self._plan.stages[flag.stage].places[i] for i in places]
        return value.index_select(0, self._vector(places))

    def _shared_state(self, phase: Phase) -> dict[str, Tensor]:
        """The entries that schedules read, under the state's keys."""
        state: dict[str, Tensor] = {}
        for held in [held for held in self.on.stored if held.per != "leaf"]:
            value = self._get(held.name, phase if held.name == "step" else "held")
            state.update(
                zip(held.keys, value.unbind() if held.per == "label" else [value], strict=True)
            )
        return state

    def _hyperparameter(self, hyper: Hyperparameter) -> Tensor:
        stage, own = self._stage, None
        if hyper.source == "called":
            own = self._spread(self._get(hyper.name, "given"))
        elif hyper.source == "traced":
            state = {} if is_fixed(stage.hypers[hyper.name]) else self._shared_state("held")
            own = self._spread(per_label(stage, hyper.name, state, self._device))
        if hyper.override is None:
            assert own is not None
            return own
        values, places = self._get(hyper.name, "group"), hyper.override.places
        if own is None and len(values) == 1:
            return values[0]
        values = values.index_select(0, self._vector([max(place, 0) for place in places]))
        return values if own is None else torch.where(self._vector(places) >= 0, values, own)

    def _rate(self) -> Tensor:
        plan, members = self._plan, self._stage.members
        rate = torch.zeros(len(members), dtype=torch.float64, device=self._device)
        sources = [plan.rates.get(i) for i in members]
        for name in {other.name: None for other in sources if other is not None}:
            source = named(self._scalars, name, "lr", AFTER_MEASURE)
            if source is not None and name != self._stage.name:
                value, places = moved(self._scalars[source], self._device), plan.stages[name].places
                index = self._vector([places.get(i, -1) for i in members])
                value = value.index_select(0, index.clamp(min=0)) if value.ndim else value
                rate = torch.where(index >= 0, value, rate)
        return rate

    def _sum_over_members(self, value: Tensor | float) -> Tensor:
        value = value if isinstance(value, Tensor) else as_scalar(value, self._device)
        value = value.to(torch.float64).expand(len(self._stage.members))
        return self._spread(self._over_labels(value, False))

    def _is_flipped(self) -> bool:
        """Whether the stages between `x.grad` and this one have changed the sign."""
        start = self._stage.taps.get("grad", 0)
        stages = [on.stage for on in self._plan.stages.values()]
        roles = [stage.role for stage in stages if start <= stage.index < self._stage.index]
        return ("rate" in roles) != ("flip" in roles)

    def _salt(self, by_shard: bool) -> Tensor:
        paths, forms = self._plan.paths, self._plan.forms
        shards = {i: forms[i].shard if by_shard else None for i in self._stage.members}
        return self._vector([salt_of(paths[i], shard) for i, shard in shards.items()])

    def lookup(self, name: str) -> Any:
        """What `x.name` is in `prepare` and `derive`, or None."""
        plan, stage = self._plan, self._stage
        found = named(self._scalars, stage.name, name, AFTER_MEASURE)
        if found is not None:
            value = self._scalars[found]
            # Powers and ratios of an int64 would take torch's default dtype.
            return value.to(torch.float64) if name in ("count", "step") else value
        if name == "size":
            sizes = [math.prod(plan.forms[i].real_shape) for i in stage.members]
            return self._vector(sizes).to(torch.float64)
        if name == "flipped":
            return torch.full((), self._is_flipped(), dtype=torch.bool, device=self._device)
        if name == "salt":
            return self._salt(by_shard=stage.rule.elementwise or stage.tree_rule is not None)
        if name == "rate":
            return self._rate()
        if name == "present":
            flags = self._flag(present(stage.level))
            return self._vector([True] * len(stage.members), torch.bool) if flags is None else flags
        if name == "any_present":
            return self._sum_over_members(self.lookup("present")) > 0
        return self._sum_over_members if name == "total" else None

    def is_per_leaf(self, name: str, value: Tensor) -> bool:
        """Whether what `lookup` gave for a name has an entry for each leaf."""
        key = named(self._scalars, self._stage.name, name, AFTER_MEASURE)
        return value.ndim > 0 and key not in self._step.arrays

    def evaluate(self, method: str, lookup: Lookup) -> dict[str, Tensor]:
        """Call the rule's `prepare` or `derive`. Plain numbers become tensors."""
        stage, found = self._stage, {}
        for name, value in dict(getattr(stage.rule, method)(stage.view(lookup))).items():
            if not isinstance(value, Tensor) and getattr(value, "shape", None) == ():
                value = value.item()  # One of NumPy's numbers.
            if not isinstance(value, (Tensor, Real)):
                raise TypeError(
                    f"{stage.name}.{method} must return tensors or numbers; {name!r} is {value!r}"
                )
            if isinstance(value, bool):
                value = torch.full((), value, dtype=torch.bool, device=self._device)
            found[name] = value if isinstance(value, Tensor) else as_scalar(value, self._device)
        return found

    def _results(self, method: str, phase: Phase) -> Mapping[str, Tensor]:
        """Run one of the rule's methods, and keep what it returns."""
        stage = self._stage
        if not defines(stage.rule, method):
            return {}
        values, per_leaf = self._step.call_on_scalars(self, method)
        for name, value in values.items():
            self._set(name, phase, value)
            self._step.arrays.discard(Scalar(stage.name, name, phase))
            if not value.ndim or (name in per_leaf and len(value) == len(stage.members)):
                continue
            if name in stage.tallies or (name in stage.shared and not stage.shares_array(name)):
                raise ValueError(
                    f"{stage.name}.{method} returns {name!r} with shape {tuple(value.shape)}, but "
                    "that is kept as single numbers; declare it in shared() as a tensor"
                )
            self._step.arrays.add(Scalar(stage.name, name, phase))
        return values

    def prepare(self) -> None:
        """Show the stage its hyperparameters, inputs and state, and run its `prepare`."""
        stage = self._stage
        for hyper in self.on.hyperparameters:
            self._set(hyper.name, "prepared", self._hyperparameter(hyper))
        for name, constant in stage.constants.items():
            self._set(name, "prepared", self._vector(*constant))
        for name in stage.inputs_of("number"):
            value, default = self._get(name, "given"), stage.inputs[name].default
            self._set(name, "prepared", value != 0 if isinstance(default, bool) else value)
        for name in stage.tallies:
            value = self._get(name, "held")
            # Also for leaves that sit this step out: a count of 0 would put NaN in derivatives.
            self._set(name, "prepared", value + 1 if name == "count" else value)
        for name in [*stage.own_shared, *(["step"] if stage.shows_step else [])]:
            self._set(name, "prepared", self._shared(name))
            if stage.shares_array(name) and not stage.labelled:
                self._step.arrays.add(Scalar(stage.name, name, "prepared"))
        for draw in range(stage.draws):
            clock = self._get("count" if stage.rule.counts else "step", "prepared")
            keys = keys_for(self._get("seed", "prepared"), clock, self.lookup("salt"), draw)
            for n, key in enumerate(keys):
                self._set(key_name(draw, n), "prepared", key)
        self._results("prepare", "prepared")

    def _shared(self, name: str) -> Tensor:
        value = self._spread(self._get(name, "held"))
        if name == "seed":
            return seed_now(getattr(self._stage.rule, "seed", None), value)
        return seed_now(self._stage.shared[name], value) if name == "storage_seed" else value

    def total(self, stats: Mapping[str, Sum]) -> None:
        """Turn the leaves' parts into statistics."""
        stage, on, working = self._stage, self.on, self._flag(self.on.measured)
        for name, stat in stats.items():
            value = self._get(name, "part")
            if working is not None:
                value = torch.where(working, value, 0.0)
            if on.spans_ranks:
                shards = partial(_over_shards, stage, stat.by_max)
                value = self._step.across_ranks(on, shards, value)
            if not stat.per_leaf:
                value = self._over_labels(value, stat.by_max)
            if not stat.per_leaf and stage.peers is not None:
                value = self._step.across_ranks(on, partial(_over_peers, stage, stat.by_max), value)
            value = stat.finish(value)
            self._set(name, "measured", value if stat.per_leaf else self._spread(value))
            if stage.peers is not None and stage.labelled and not stat.per_leaf:
                self._set(_by_label(name), "measured", value)

    def derive(self) -> None:
        """Run the stage's `derive`, and work out its next tallies, shared values and flags."""
        stage = self._stage
        derived = self._results("derive", "derived")
        if stage.storage is not None:
            seed, step = self._shared("storage_seed"), self._shared("step")
            # Every rank must round alike a slot that they all have.
            offset = dither_offset(seed, step, self._salt(by_shard=False), STORAGE_STREAM)
            self._set(OFFSET, "derived", offset)

        tallies = [name for name in stage.tallies if name in derived or name == "count"]
        working = self._flag(self.on.works) if tallies else None
        if tallies and stage.follows_missing and self._plan.included is not None:
            included = [i in self._plan.included for i in stage.members]
            working = _both(working, self._vector(included, torch.bool))
        for name in tallies:
            value = derived[name] if name in derived else self._get(name, "prepared")
            self._set(name, "next", _gated(working, value, self._get(name, "held")))
        outer = self._flag(live(stage.level))
        kept = [name for name in stage.shared if name not in stage.only_reported]
        self._advance_shared(kept, derived, outer)
        self._advance_shared(stage.only_reported, derived, self._flag(live(self.on.on_skip.level)))

        if stage.opens:
            if "open" not in derived:
                raise ValueError(f"{stage.name} is a gate, so its derive must return 'open'")
            opened = _both(outer, derived["open"])
            self._scalars[live(stage.name)] = self._scalars[active(stage.name)] = opened
            flags = derived["present"] if "present" in derived else self._flag(present(stage.level))
            if flags is not None:
                self._scalars[present(stage.name)] = flags
                self._scalars[active(stage.name)] = flags & opened

    def _advance_shared(
        self, names: Sequence[str], derived: Mapping[str, Tensor], opened: Tensor | None
    ) -> None:
        stage, firsts = self._stage, self.on.firsts
        stepping = [first is not None for first in firsts]
        ticking = opened
        if stage.labelled and names and not all(stepping):
            ticking = _both(opened, self._vector(stepping, torch.bool))
        for name in names:
            old = self._get(name, "held")
            if name == "step":
                # Also a label with no leaves here: another rank may load this clock, and have some.
                tick = opened if self._plan.included is None else ticking
                self._set(name, "next", old + (1 if tick is None else tick))
            elif name in derived or name in stage.reports.values():
                source = named(self._scalars, stage.name, name, AFTER_MEASURE)
                if source is None:
                    raise ValueError(f"{stage.name} reports {name!r}, which it never computes")
                value = self._scalars[source]
                totals = self._scalars.get(source._replace(name=_by_label(name)))
                if totals is not None:  # Also for the labels whose leaves are on other ranks.
                    self._set(name, "next", _gated(self._ticking_anywhere(opened), totals, old))
                    continue
                if value.ndim == 1 and (stage.labelled or old.ndim == 0):
                    if not any(stepping):
                        continue
                    index = self._vector([first or 0 for first in firsts])
                    value = value.index_select(0, index).reshape(old.shape)
                self._set(name, "next", _gated(ticking, value, old))

    def _ticking_anywhere(self, opened: Tensor | None) -> Tensor | None:
        """For each label, whether it steps, as far as this rank can tell that `only=` omits it."""
        on = self.on
        pairs = zip(on.firsts, on.labelled, strict=True)
        stepping = [first is not None or not places for first, places in pairs]
        return opened if all(stepping) else _both(opened, self._vector(stepping, torch.bool))

    def preview(self) -> None:
        """Work out the next step's learning rate, for each label."""
        state = self._shared_state("next")
        self._set("lr", "preview", per_label(self._stage, "lr", state, self._device))
