"""Runs a chain on an optimizer's groups and state, as others have left them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import Self

from gradtx.adapter import regroup, state as layout
from gradtx.adapter.backward import BackwardHooks
from gradtx.adapter.backward_limits import refuse_chain
from gradtx.adapter.counter import Counted, Unscaled
from gradtx.adapter.holding import refuse_unmet_needs
from gradtx.adapter.hyperparameters import GroupHyperparameters, Reading
from gradtx.adapter.inputs import with_trees
from gradtx.adapter.left_behind import refuse_replaced_parameters, refuse_ties_to_old_leaves
from gradtx.adapter.masters import WithMasters
from gradtx.adapter.origins import Origins
from gradtx.adapter.parameter_state import STEP
from gradtx.adapter.parameters import HEADER, Group, ParameterNames, params_in
from gradtx.adapter.schedules import GroupKey, Shown
from gradtx.adapter.state import EVALUATING, Entry, Store, Unflattened, header_of
from gradtx.adapter.step_guard import StepGuard, guard_for
from gradtx.adapter.stepper import Stepper
from gradtx.api.transform import Transform
from gradtx.core.tensors.form import to_local
from gradtx.core.trees.leaves import Leaves
from gradtx.core.trees.nameless import refuse_nameless
from gradtx.graph.tracer import building
from gradtx.program.choice import Fused, Target, target_for
from gradtx.program.passes import Ending
from gradtx.routing.route import Routable, Route
from gradtx.routing.stage import Stage
from gradtx.routing.whole_chain import check_whole_chain, may_flip
from gradtx.run.binding import Binding
from gradtx.run.step_table import Bound, moved_during_step
from gradtx.state import events as between_steps
from gradtx.state.schema import State, check
from gradtx.state.upgrade import upgraded
from gradtx.step.arguments import taken


def _lazy(groups: Sequence[Group]) -> list[int]:
    return [i for i, param in enumerate(params_in(groups)) if nn.parameter.is_lazy(param)]


class Survey(NamedTuple):
    """The chain over an optimizer's parameters, groups and state as they are now."""

    route: Route
    hyperparameters: GroupHyperparameters
    reading: Reading
    #: The stages that run.
    stages: list[Stage]
    header: dict[str, Any]


class Runner:
    """All that an optimizer keeps besides torch's attributes.

    It is one mutable object because trainers' wrappers forward attribute reads but not writes.
    It gets the optimizer with each call, so that no cycle keeps the state alive.
    """

    #: It steps the parameters, with the groups' numbers. `wrap` leaves both to another optimizer.
    steps = True
    #: With `in_backward=True`.
    hooks: BackwardHooks | None = None
    #: It gives 16-bit leaves the masters that the chain does not.
    master_weights = True
    #: The counts live on the device, so that a CUDA graph can capture a step.
    capturable = False
    #: Under DeepSpeed, or with `accumulate` on several ranks.
    guard: StepGuard | None = None

    def __init__(self, tx: Transform, fused: Fused) -> None:
        self.tx, self.fused = tx, fused
        self.names, self.origins = ParameterNames(), Origins()
        #: Entries that events set before the first step, by path. An optimizer's `state` must stay
        #: empty until then, or distributed checkpoints would take it for complete.
        self.early: dict[str, Entry] = {}
        self.evaluating = False
        #: The optimizer's `defaults` as gradtx left them.
        self.defaults: dict[str, Any] = {}
        #: How many parameters of lazy modules had no shape when the groups were made.
        self.lazy = 0
        #: What the groups last had, in case someone replaces them all.
        self._header: dict[str, Any] = {}
        self.shown: dict[GroupKey, Shown] = {}
        self.stepper: Stepper | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "shown": {}, "stepper": None, "guard": None}

    @classmethod
    def from_release(cls, ledger: Any, fused: Fused) -> Self:
        """From the `Ledger` in a pickle of format version 1."""
        runner = cls(ledger.tx, fused)
        runner.names, runner.early = ledger.roster, ledger.early
        return runner

    @property
    def inputs(self) -> frozenset[str]:
        """The names of the inputs that the chain takes."""
        return taken(self.stepper.binding.route if self.stepper else self.tx._routed(Leaves({})))

    def target_for(self, route: Route) -> Callable[[Sequence[Tensor]], Target]:
        return partial(target_for, self.fused, route.leaves.device, capturable=self.capturable)

    def groups(self, opt: Optimizer) -> list[Group]:
        """The groups, with each name on its parameter."""
        self.names.follow(opt.param_groups)
        return opt.param_groups

    def catch_up(self, opt: Optimizer) -> None:
        """Before a copy, in which parameters and groups that were moved could not be told."""
        self.refuse_open_step()
        self.names.follow(opt.param_groups)
        self.origins.of(opt.param_groups)

    def refuse_open_step(self) -> None:
        if self.hooks is not None and self.hooks.open is not None:
            raise RuntimeError(
                "with in_backward=True, backward() has begun a step, so the state is only half "
                "written; call step() first"
            )

    def store(self, opt: Optimizer) -> Store:
        return opt.state

    def header(self, opt: Optimizer) -> dict[str, Any]:
        return header_of(opt.param_groups) or self._header

    def set_header(self, opt: Optimizer, header: dict[str, Any]) -> None:
        self._header = header
        for group in opt.param_groups:
            group[HEADER] = header

    def refuse_misuse(self, route: Route) -> None:
        """Raise if the chain cannot step in this way, or would climb the loss."""
        if self.hooks is not None:
            refuse_chain(route)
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
        if self.lazy and len(_lazy(opt.param_groups)) < self.lazy:
            self.commit_groups(opt, self.regrouped(opt, self.tx)[0])
        return self.groups(opt)

    def route(self, opt: Optimizer, scaled: bool = False) -> Route:
        return self.route_over(self.settled_groups(opt), self.with_state(opt), scaled=scaled)

    def regrouped(self, opt: Optimizer, tx: Transform) -> tuple[regroup.Regrouped, list[str]]:
        """The groups for a chain, and the numbers in them that beat its own. Nothing changes."""
        groups, with_state = self.groups(opt), self.with_state(opt)
        origins, route = self.origins.of(groups), self.route_over(groups, with_state, tx=tx)
        parts = regroup.parts_by_rate(route, groups, origins, self.names.order)
        new = regroup.rearranged(groups, origins, self.names, parts)
        route = self.route_over(new.groups, with_state, tx=tx, names=new.names)
        self.refuse_misuse(route)
        return new, regroup.take_numbers(route, new)

    def commit_groups(self, opt: Optimizer, new: regroup.Regrouped) -> None:
        regroup.commit(opt.param_groups, new)
        self.names, self.origins = new.names, Origins(opt.param_groups, new.origins)
        self.lazy, self.stepper = len(_lazy(new.groups)), None
        self.shown.clear()

    def _hyperparameters(self, opt: Optimizer, route: Route) -> GroupHyperparameters:
        return GroupHyperparameters(route, opt.param_groups if self.steps else (), self.shown)

    def survey(self, opt: Optimizer, scaled: bool = False) -> Survey:
        route = self.route(opt, scaled)
        self.origins.follow_links(opt.param_groups)
        header = layout.full_header(route, self.header(opt))
        hyperparameters = self._hyperparameters(opt, route)
        reading = hyperparameters.read(opt.param_groups, header)
        stages = hyperparameters.running(reading, layout.stages_with_state(self.store(opt), header))
        return Survey(route, hyperparameters, reading, stages, header)

    def refresh(self, opt: Optimizer, route: Route) -> None:
        """After groups or state were replaced: drop the binding, and show the chain's schedules."""
        self.stepper = None
        self.names.follow(opt.param_groups)
        header = layout.full_header(route, self.header(opt))
        schedules = self._hyperparameters(opt, route).schedules
        schedules.notice_edits(opt.param_groups, header)
        schedules.show(opt.param_groups, header)
        self.set_header(opt, header)
        self.guard = guard_for(route, self.names, None)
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

    def _publish(self, opt: Optimizer, route: Route, state: State) -> None:
        entries, shared = layout.flattened(state)
        layout.publish(route, entries, self.store(opt))
        self.set_header(opt, layout.full_header(route, {**self.header(opt), **shared}))
        self.early.clear()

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
    def tidy(self, opt: Optimizer) -> None:
        """Before a save: complete the state, if it has been begun. The groups are not read."""
        route, store = self.route(opt), self.store(opt)
        held = self.held(opt, route).state
        begun = {
            name
            for name, own in held.items()
            if any(isinstance(e, dict) and e for e in own.values())
        }
        if begun:
            present = begun | layout.stages_with_state(store, self.header(opt))
            stages = [s for s in route.stages if s.name in present or not s.may_be_off]
            self._publish(opt, route, layout.completed(route, stages, held))

    def install(
        self, opt: Optimizer, route: Route, entries: Mapping[str, Entry], header: dict[str, Any]
    ) -> None:
        """Replace the parameters' state and the header, keeping the containers."""
        store = self.store(opt)
        for param in [key for key in store if isinstance(key, Tensor)]:
            del store[param]
        layout.publish(route, entries, store)
        self.early.clear()
        if self.hooks is not None:
            self.hooks.close()
        self.evaluating = bool(header.get(EVALUATING, False))
        self.set_header(opt, header)
        self.refresh(opt, route)

    @building()
    def start(
        self, opt: Optimizer, inputs: Mapping[str, Any], scaled: bool = False, fake: bool = False
    ) -> tuple[Stepper, Bound]:
        """Give every trained parameter its state, and make a binding for it."""
        (route, hyperparameters, reading, stages, header), state = self.complete_state(opt, scaled)
        self.refuse_misuse(route)
        refuse_replaced_parameters(opt.param_groups, self.names)
        refuse_ties_to_old_leaves(self.names, self.early, self.origins.has_links)
        if self.steps and not fake:
            hyperparameters.refuse_edits(opt.param_groups, header)
        refuse_nameless([selector for stage in stages for selector in stage.wanting_names])
        previews = hyperparameters.schedules.previews
        ending: Ending = "step" if self.steps else "transform"
        target = self.target_for(route)
        stages = check(route, state, stages)
        binding = Binding(route, stages, state, ending, target, reading.overrides, previews)
        bound = binding.bind(route.leaves.tensors, binding.layout.flatten(state), inputs)
        if bound is None:
            raise moved_during_step()
        self._publish(opt, route, state)
        groups, guard = opt.param_groups, guard_for(route, self.names, self.guard)
        if guard is not None and guard is not self.guard:
            guard.before_step(groups, self.header(opt))
        self.guard = guard
        stand_ins = {i: route.leaves.tensors[i] for i in _lazy(groups)}
        self.stepper = Stepper(binding, groups, hyperparameters, reading, stand_ins, scaled)
        replace = partial(self.stepper.put, bound.params, self.store(opt), self.header(opt))
        return self.stepper, bound._replace(replace=replace)

    def ready(
        self, opt: Optimizer, inputs: Mapping[str, Any], scaled: bool = False
    ) -> tuple[Stepper, Bound]:
        """A binding for the optimizer as it is now, and the tensors for its step."""
        stepper, groups = self.stepper, opt.param_groups
        if self.origins.has_links:
            self.origins.follow_links(groups)
        if self.guard is not None:
            self.guard.before_step(groups, self.header(opt))
        store = self.store(opt)
        bound = stepper.bind(groups, store, self.header(opt), scaled, inputs) if stepper else None
        if stepper is None or bound is None:
            return self.start(opt, inputs, scaled)
        return stepper, bound

    def is_fake_step(self, opt: Optimizer) -> bool:
        """Whether this is the step with which torch.distributed.checkpoint makes a state appear."""
        groups = opt.param_groups
        rates = [(n, shown) for (n, key), shown in self.shown.items() if key == "lr"]
        # A rate of the chain's may be 0 in a warm-up, and to read it may wait for a device.
        if any(n < len(groups) and shown.is_still(groups[n].get("lr")) for n, shown in rates):
            return False
        if opt.state or not all(group.get("lr") == 0 for group in groups):
            return False
        grads = [param.grad for param in params_in(groups) if param.requires_grad]
        return all(g is not None and not g.is_sparse and not to_local(g).any() for g in grads)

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
        route, hyperparameters, _, _, header = self.survey(opt)
        hyperparameters.schedules.refuse_rates(opt.param_groups, header)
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
        hyperparameters.schedules.show(opt.param_groups, header)
