"""A chain over an optimizer's groups and state, as others have left them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from gradtx.adapter import state as layout
from gradtx.adapter.buffers.averages import BufferAverages
from gradtx.adapter.buffers.entries import Held, held_in
from gradtx.adapter.buffers.limits import refuse_partial_average
from gradtx.adapter.groups import regroup
from gradtx.adapter.groups.reading import GroupReader, Reading
from gradtx.adapter.groups.table import NumberTable, take_numbers
from gradtx.adapter.hidden import Counted, Unscaled, WithMasters
from gradtx.adapter.inputs import with_trees
from gradtx.adapter.names import HEADER, Group, ParameterNames, params_in
from gradtx.adapter.parameter_state import STEP
from gradtx.adapter.state import EVALUATING, TRAINING_WEIGHTS, Entry, Store, Unflattened, header_of
from gradtx.api.transform import Transform
from gradtx.core.trees.leaves import Leaves
from gradtx.core.trees.nameless import refuse_nameless
from gradtx.graph.tracer import building
from gradtx.parts.holding import refuse_unmet_needs
from gradtx.parts.step_guard import StepGuard, guard_for
from gradtx.program.choice import Fused, Target, target_for
from gradtx.routing.route import Routable, Route
from gradtx.routing.stage import Stage
from gradtx.routing.whole_chain import check_whole_chain, may_flip
from gradtx.state import events as between_steps
from gradtx.state.schema import State
from gradtx.state.upgrade import upgraded


def lazy_leaves(groups: Sequence[Group]) -> list[int]:
    return [i for i, param in enumerate(params_in(groups)) if nn.parameter.is_lazy(param)]


def still_evaluating() -> RuntimeError:
    return RuntimeError("the model holds its evaluation weights; call optimizer.train() first")


class Survey(NamedTuple):
    """The chain over an optimizer's parameters, groups and state as they are now."""

    route: Route
    reader: GroupReader
    reading: Reading
    #: The stages that run.
    stages: list[Stage]
    header: dict[str, Any]


class StepsEarly(Protocol):
    """What steps the parameters before `step()` is called, and so must hear of changes."""

    def refuse_chain(self, route: Route) -> None: ...

    def refuse_open_step(self) -> None: ...

    def attach(self, params: Iterable[Tensor]) -> None: ...

    def close(self) -> None: ...


class RunState:
    """All that an optimizer keeps besides torch's attributes.

    It is one mutable object because trainers' wrappers forward attribute reads but not writes.
    It gets the optimizer with each call, so that no cycle keeps the state alive.
    """

    #: It steps the parameters, with the groups' numbers. `wrap` leaves both to another optimizer.
    steps = True

    def __init__(self, tx: Transform, fused: Fused, master_weights: bool, capturable: bool) -> None:
        self.tx, self.fused = tx, fused
        self.master_weights, self.capturable = master_weights, capturable
        self.names, self.numbers = ParameterNames(), NumberTable()
        #: With `in_backward=True`.
        self.hooks: StepsEarly | None = None
        #: Under DeepSpeed, or with `accumulate` on several ranks.
        self.guard: StepGuard | None = None
        #: With `use_buffers=True`.
        self.buffers: BufferAverages | None = None
        #: Entries that events set before the first step, by path. An optimizer's `state` must stay
        #: empty until then, or distributed checkpoints would take it for complete.
        self.early: dict[str, Entry] = {}
        self.evaluating = False
        #: The optimizer's `defaults` as gradtx left them.
        self.defaults: dict[str, Any] = {}
        #: How many parameters of lazy modules had no shape when the groups were made.
        self.lazy = 0
        #: What the groups last had, in case someone replaces them all.
        self.last_header: dict[str, Any] = {}
        #: It grows whenever the chain, groups or state are replaced.
        self.revision = 0
        #: How often this object has been told of each event. It is in no checkpoint.
        self.observed: Counter[str] = Counter()

    def target_for(self, route: Route) -> Callable[[Sequence[Tensor]], Target]:
        return partial(target_for, self.fused, route.leaves.device, capturable=self.capturable)

    def groups(self, opt: Optimizer) -> list[Group]:
        """The groups, with each name on its parameter."""
        self.names.follow(opt.param_groups)
        return opt.param_groups

    def refuse_open_step(self) -> None:
        if self.hooks is not None:
            self.hooks.refuse_open_step()

    def store(self, opt: Optimizer) -> Store:
        return opt.state

    def header(self, opt: Optimizer) -> dict[str, Any]:
        return header_of(opt.param_groups) or self.last_header

    def set_header(self, opt: Optimizer, header: dict[str, Any]) -> None:
        self.last_header = header
        for group in opt.param_groups:
            group[HEADER] = header

    def refuse_misuse(self, route: Route) -> None:
        """Raise if the chain cannot step in this way, or would climb the loss."""
        if self.hooks is not None:
            self.hooks.refuse_chain(route)
        safe = {*route.rates, *route.frozen, *route.leaves.dormant}
        for stage in route.stages:
            if may_flip(stage):
                safe.update(stage.members)
        if unsafe := [route.leaves.paths[i] for i in route.stages[0].members if i not in safe]:
            raise ValueError(
                f"{unsafe[0]!r} passes no learning-rate stage, so each step would add "
                "its gradient and climb the loss; end the chain with scale_by_lr(lr), or freeze it"
            )
        check_whole_chain(route, in_optimizer=True)
        refuse_partial_average(route, self.names)

    def route_over(
        self,
        groups: Sequence[Group],
        with_state: Collection[Tensor],
        *,
        tx: Transform | None = None,
        names: ParameterNames | None = None,
        scaled: bool = False,
    ) -> Route:
        """The route over some groups: of the present chain and names, unless others are given."""
        tx, names = self.tx if tx is None else tx, names or self.names
        refuse_unmet_needs(tx, groups, names)
        around: Callable[[Routable], Routable] = Unscaled if scaled else Counted
        if self.master_weights:
            around = WithMasters(around)
        route = tx._routed(names.leaves(groups, with_state), around)
        refuse_nameless(route.leaves.wanting_names)
        return route

    def with_state(self, opt: Optimizer) -> set[Tensor]:
        return {
            param for param, entry in self.store(opt).items() if isinstance(entry, dict) and entry
        }

    def settled_groups(self, opt: Optimizer) -> list[Group]:
        """The groups, made again if lazy modules have since shown the selectors their shapes."""
        if self.lazy and len(lazy_leaves(opt.param_groups)) < self.lazy:
            self.commit_groups(opt, self.regrouped(opt, self.tx)[0])
        return self.groups(opt)

    def route(self, opt: Optimizer, scaled: bool = False) -> Route:
        return self.route_over(self.settled_groups(opt), self.with_state(opt), scaled=scaled)

    def regrouped(self, opt: Optimizer, tx: Transform) -> tuple[regroup.Regrouped, list[str]]:
        """The groups for a chain, and the numbers in them that beat its own. Nothing changes."""
        groups, with_state = self.groups(opt), self.with_state(opt)
        rows, route = self.numbers.rows(groups), self.route_over(groups, with_state, tx=tx)
        parts = regroup.parts_by_rate(route, groups, rows, self.names.order)
        new = regroup.rearranged(groups, rows, self.names, parts)
        route = self.route_over(new.groups, with_state, tx=tx, names=new.names)
        self.refuse_misuse(route)
        return new, take_numbers(route, new.groups, new.rows)

    def commit_groups(self, opt: Optimizer, new: regroup.Regrouped) -> None:
        regroup.commit(opt.param_groups, new)
        self.names, self.numbers = new.names, NumberTable(opt.param_groups, new.rows)
        self.lazy = len(lazy_leaves(new.groups))
        self.revision += 1

    def _use(self, opt: Optimizer, route: Route) -> list[Group]:
        """Let the table have a route. Returns the groups whose numbers count."""
        groups = opt.param_groups if self.steps else []
        self.numbers.use(route, groups)
        if not self.names.may_be_partial:  # ZeRO saves and loads the live groups.
            self.numbers.show_stand_ins(route, groups)
        return groups

    def survey(self, opt: Optimizer, scaled: bool = False) -> Survey:
        route = self.route(opt, scaled)
        self.numbers.follow_links(opt.param_groups)
        header = layout.full_header(route, self.header(opt))
        reader = GroupReader(route, self._use(opt, route), self.numbers)
        reading = reader.read(opt.param_groups, header)
        stages = reader.running(reading, layout.stages_with_state(self.store(opt), header))
        return Survey(route, reader, reading, stages, header)

    def refresh(self, opt: Optimizer, route: Route) -> None:
        """After groups or state were replaced: show the chain's schedules."""
        self.revision += 1
        self.names.follow(opt.param_groups)
        header = layout.full_header(route, self.header(opt))
        self._use(opt, route)
        self.numbers.notice_edits(opt.param_groups, header)
        self.numbers.show(opt.param_groups, header)
        self.set_header(opt, header)
        self.guard = guard_for(route, self.names, None)
        self.buffers = BufferAverages.of(route, self.names)
        if self.hooks is not None:
            self.hooks.attach(params_in(opt.param_groups))

    def held(self, opt: Optimizer, route: Route) -> Unflattened:
        """The functional state, as far as the optimizer has any."""
        self.refuse_open_step()
        header = layout.full_header(route, self.header(opt))
        held = layout.held_state(route, self.store(opt), header, self.early)
        state = upgraded(route, held.state)
        if state is not held.state:  # It comes from a pickle of an earlier release.
            self.go_on_with(opt, route, state, held.others)
        return Unflattened(state, held.others)

    def complete_state(self, opt: Optimizer, scaled: bool = False) -> tuple[Survey, State]:
        """The functional state, with first values where there is none yet. Nothing is stored."""
        survey = self.survey(opt, scaled)
        state = layout.completed(survey.route, survey.stages, self.held(opt, survey.route).state)
        layout.refuse_misfits(survey.route, survey.stages, state)
        return survey, state

    def publish(self, opt: Optimizer, route: Route, state: State) -> None:
        entries, shared = layout.flattened(state)
        layout.publish(route, entries, self.store(opt))
        self.set_header(opt, layout.full_header(route, {**self.header(opt), **shared}))
        self.early.clear()
        self.publish_buffers(opt)

    @building()
    def publish_buffers(self, opt: Optimizer, held: Held | None = None) -> None:
        """Complete what is kept for the buffers, or `held` in its place, for the present model."""
        if self.buffers is not None:
            store = self.store(opt)
            held = held_in(store.values()) if held is None else held
            route, state = self.buffers.completed(held)
            copies = self.buffers.copies(route, held, self.evaluating)
            self.buffers.store(state, copies, params_in(opt.param_groups), store)

    def go_on_with(
        self, opt: Optimizer, route: Route, state: State, others: Mapping[str, Entry]
    ) -> None:
        """Replace the chain's state. `others` is what others have kept beside it, by path."""
        entries, header = layout.flattened(state)
        early = {path: entries.pop(path) for path in list(entries) if STEP not in entries[path]}
        for path, own in others.items():
            entries[path] = entries.get(path, {}) | own
        if self.evaluating:
            header[EVALUATING] = True
        self.install(opt, route, entries, header)
        self.early.update(early)

    @building()
    def tidy(self, opt: Optimizer) -> Route:
        """Before a save: complete the state, if it has been begun, and mark the groups' edits."""
        route, store = self.route(opt), self.store(opt)
        self._use(opt, route)
        self.numbers.notice_edits(opt.param_groups, layout.full_header(route, self.header(opt)))
        held = self.held(opt, route).state
        begun = {
            name
            for name, own in held.items()
            if any(isinstance(e, dict) and e for e in own.values())
        }
        if begun:
            present = begun | layout.stages_with_state(store, self.header(opt))
            stages = [s for s in route.stages if s.name in present or not s.may_be_off]
            self.publish(opt, route, layout.completed(route, stages, held))
        return route

    def install(
        self, opt: Optimizer, route: Route, entries: Mapping[str, Entry], header: dict[str, Any]
    ) -> None:
        """Replace the parameters' state and the header, keeping the containers."""
        store = self.store(opt)
        for param in [key for key in store if isinstance(key, Tensor)]:
            del store[param]
        if not header.get(EVALUATING):
            entries = {
                path: {key: value for key, value in entry.items() if key != TRAINING_WEIGHTS}
                for path, entry in entries.items()
            }
        layout.publish(route, entries, store)
        self.early.clear()
        if self.hooks is not None:
            self.hooks.close()
        self.evaluating = bool(header.get(EVALUATING, False))
        self.set_header(opt, header)
        self.refresh(opt, route)

    def with_own_paths(
        self, opt: Optimizer, stages: Sequence[Stage], inputs: dict[str, Any]
    ) -> dict[str, Any]:
        """A step's inputs, with those that are trees under the optimizer's own paths."""
        trees = {name for stage in stages for name in stage.inputs_of("tree")} & inputs.keys()
        groups = self.groups(opt) if trees else []
        return with_trees(inputs, trees, self.names, groups, "the input")

    def metrics(self, opt: Optimizer) -> dict[str, Tensor]:
        route = self.tx._routed(Leaves({}))
        shared = layout.unflattened({}, self.header(opt), {stage.name for stage in route.stages})
        return between_steps.metrics(route, shared.state)

    def observe(self, opt: Optimizer, events: dict[str, Any]) -> None:
        """Apply events to the stored state, in place where possible."""
        self.refuse_open_step()
        route, _, _, _, header = self.survey(opt)
        self.numbers.refuse_rates(opt.param_groups, header)
        listening = [s for s in route.running(()) if any(e in events for e in s.events)]
        trees = {name for stage in listening for name in stage.events}
        events = with_trees(events, trees, self.names, self.groups(opt), "the")
        store, names = self.store(opt), {stage.name for stage in route.stages}
        before = layout.unflattened({}, header, names).state
        if listening:
            before |= layout.completed(route, listening, self.held(opt, route).state)
        old_entries, old_header = layout.flattened(before)
        entries, shared = layout.flattened(
            between_steps.observe(route, before, events, shrink=True)
        )
        for key, tensor in shared.items():
            layout.overwrite(header, key, tensor, old_header[key])
        for path, param in zip(route.leaves.paths, route.leaves.tensors, strict=True):
            for key, tensor in entries.get(path, {}).items():
                if tensor is not old_entries[path][key]:
                    home = store.get(param) or self.early.setdefault(path, {})
                    layout.overwrite(home, key, tensor, old_entries[path][key])
        self.set_header(opt, header)
        self.numbers.show(opt.param_groups, header)
        self.observed.update(events.keys())
