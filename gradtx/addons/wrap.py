"""`wrap`: a chain in front of any torch optimizer."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradtx.adapter import evaluation
from gradtx.adapter.base import ChainOptimizer
from gradtx.adapter.counterparts import TORCH_NAMES
from gradtx.adapter.groups.regroup import Regrouped
from gradtx.adapter.names import Group, params_in, spans
from gradtx.adapter.parameter_state import stored
from gradtx.adapter.run_state import RunState
from gradtx.adapter.state import Entry, Store, header_of
from gradtx.adapter.stepper import Stepper
from gradtx.addons.closure import run_closure
from gradtx.addons.embeddings import takes_sparse
from gradtx.api.transform import Transform, clean_transform
from gradtx.checkpoint import changes, pairing, pickles
from gradtx.checkpoint.format import WRAP, Loaded, read_state, savable, saved_header
from gradtx.checkpoint.groups import plain_groups
from gradtx.checkpoint.older import upgraded_pickle
from gradtx.checkpoint.report import LoadReport, settled
from gradtx.core.declarations import AFTER_RATE
from gradtx.core.torch_private import run_hooks
from gradtx.core.trees.names import unwrapped
from gradtx.graph.tracer import building
from gradtx.parts.holding import inner_may_be_partial
from gradtx.program.choice import Fused, clean_flag, clean_fused
from gradtx.routing.options import check_options
from gradtx.routing.route import Route
from gradtx.run.executor import Transformed
from gradtx.state.carry import Differences
from gradtx.state.rows import Rows, rows_moved


class _InFront(RunState):
    """Keeps the chain's state to itself: an optimizer takes any entry in `state` for its own."""

    steps = False

    def __init__(self, tx: Transform, fused: Fused, master_weights: bool, capturable: bool) -> None:
        super().__init__(tx, fused, False, capturable)
        self.own_store: Store = {}
        #: What its keys in a checkpoint start with.
        self.key = WRAP
        #: Of `eval()` and `train()`, the first was passed on last.
        self.inner_evaluates = False

    def groups(self, opt: Optimizer) -> list[Group]:
        """With names that have lost the prefixes of wrappers."""
        groups = super().groups(opt)
        names = iter(unwrapped([name for g in groups for name in g.get("param_names", ())]))
        return [
            {**g, "param_names": [next(names) for _ in g["param_names"]]}
            if "param_names" in g
            else g
            for g in groups
        ]

    def store(self, opt: Optimizer) -> Store:
        return self.own_store

    def header(self, opt: Optimizer) -> dict[str, Any]:
        return self.last_header

    def set_header(self, opt: Optimizer, header: dict[str, Any]) -> None:
        self.last_header = header

    def regrouped(self, opt: Optimizer, tx: Transform) -> tuple[Regrouped, list[str]]:
        groups = self.groups(opt)
        self.refuse_misuse(self.route_over(groups, self.with_state(opt), tx=tx))
        return Regrouped(groups, [], list(range(len(groups))), self.names), []

    def commit_groups(self, opt: Optimizer, new: Regrouped) -> None:
        """They are the inner optimizer's."""

    def refuse_misuse(self, route: Route) -> None:
        if late := [stage for stage in route.stages if stage.role in ("rate", *AFTER_RATE)]:
            raise ValueError(
                f"wrap: {late[0].name} works on the step itself, but the wrapped optimizer has "
                "the learning rate; drop that stage, or use gradtx.Optimizer"
            )


def _inner(name: str) -> Any:
    return property(
        lambda self: getattr(self.inner, name), lambda self, v: setattr(self.inner, name, v)
    )


class wrap(ChainOptimizer):
    """Any torch optimizer, with `tx` run on the gradients before each of its steps.

    The result shares the inner optimizer's groups, so schedulers drive either, and its checkpoint
    holds both states. `.grad` is restored after a step. A sparse one stays sparse for `SparseAdam`,
    and for `SGD` and `Adagrad` without momentum or decay. While `tx` is idle, as `accumulate` is
    between windows, the inner optimizer does not step. `tx` must have no learning rate. `fused`,
    `whole_model` and `capturable` are as in `Optimizer`.

    It keeps no masters. Its `state` is the inner optimizer's alone, but `reset_state` and
    `replace_param` act on both. A checkpoint of the bare inner optimizer loads too, and starts the
    chain afresh. A flattened distributed checkpoint does not, since it leaves the chain's state
    out.

    >>> model = torch.nn.Linear(3, 1)
    >>> opt = gtx.wrap(torch.optim.SGD(model.named_parameters(), 0.1), gtx.add_proximal_term(0.01))
    >>> opt.observe(anchor=model)
    """

    param_groups, state, defaults = _inner("param_groups"), _inner("state"), _inner("defaults")
    _run_state: _InFront

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        tx: Transform,
        *,
        fused: Fused = None,
        whole_model: bool = False,
        capturable: bool = False,
    ) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"wrap takes a torch optimizer, then a chain; got {optimizer!r} first")
        self.inner = optimizer
        tx, capturable = clean_transform(tx, "wrap: tx"), clean_flag(capturable, "capturable")
        self._run_state = run_state = _InFront(tx, clean_fused(fused), False, capturable)
        self._stepper = Stepper(run_state)
        run_state.names.may_be_partial = inner_may_be_partial(optimizer, whole_model)
        if isinstance(optimizer, wrap):
            run_state.key = f"{optimizer._run_state.key}_wrap"
        self.__setstate__({})  # Makes the tables of hooks.
        route = run_state.route(self)
        run_state.refuse_misuse(route)
        check_options(route)
        run_state.refresh(self, route)

    def __getstate__(self) -> dict[str, Any]:
        run_state = self._run_state
        store = {param: stored(entry) for param, entry in run_state.own_store.items()}
        data = pickles.as_data(run_state, self.param_groups) | {
            "store": store,
            "key": run_state.key,
            "inner_evaluates": run_state.inner_evaluates,
        }
        return {"inner": self.inner, pickles.KEY: data}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = upgraded_pickle(state)
        if (data := state.pop(pickles.KEY, None)) is not None:
            self._run_state = pickles.from_data(_InFront, data, state["inner"].param_groups)
            self._run_state.own_store, self._run_state.key = data["store"], data["key"]
            self._run_state.inner_evaluates = data.get("inner_evaluates", False)
            self._stepper = Stepper(self._run_state)
        super().__setstate__(state)
        for name in state.keys() & {"state", "param_groups", "defaults"}:  # As a reset passes them.
            setattr(self, name, self.__dict__.pop(name))

    def __repr__(self) -> str:
        return f"wrap({self.inner!r}, {self.tx!r})"

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.inner.add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True, *, only: Any = None) -> None:
        """Reset the gradients: all of them, or with `only=` those of that branch of a partition."""
        if only is None:
            self.inner.zero_grad(set_to_none)
        else:
            super().zero_grad(set_to_none, only=only)

    def train(self) -> None:
        """Passed on, if the inner optimizer has it."""
        getattr(self.inner, "train", lambda: None)()
        self._run_state.inner_evaluates = False

    def eval(self) -> None:
        """Passed on, if the inner optimizer has it."""
        getattr(self.inner, "eval", lambda: None)()
        self._run_state.inner_evaluates = True

    def evaluating(self) -> AbstractContextManager[None]:
        """A `with` block between `eval()` and a return to the earlier mode, as in `Optimizer`.

        Another library's optimizer counts as evaluating if this wrapper's last call was `eval()`.
        """
        if isinstance(self.inner, ChainOptimizer):
            return self.inner.evaluating()  # type: ignore[attr-defined]
        return evaluation.evaluating(self.eval, self.train, lambda: self._run_state.inner_evaluates)

    @torch.no_grad()
    def _transformed(self, params: list[Tensor], inputs: dict[str, Any]) -> Transformed:
        """The gradients for the inner optimizer. The chain's state does not change yet."""
        if torch.compiler.is_compiling():  # It runs between the graphs, with its own kernels.
            return torch.compiler.disable(self._transformed)(params, inputs)
        run = self._stepper.run(self, inputs, {})
        result, stages = (
            run.transformed(),
            [on.stage for on in run.step.program.plan.stages.values()],
        )
        staged = {i for s in stages if not (s.hidden or s.watches) for i in s.members}
        groups = [group for group in self.param_groups for _ in group["params"]]
        for i, (param, update) in enumerate(zip(params, result.updates, strict=True)):
            if update is None:
                continue
            if i not in staged:
                result.updates[i] = param.grad
            elif update.is_sparse and not takes_sparse(self.inner, groups[i], i):
                result.updates[i] = update.to_dense()
            elif not update.is_sparse and isinstance(self.inner, torch.optim.SparseAdam):
                result.updates[i] = update.to_sparse(1)  # It takes nothing else.
        return result

    def step(self, closure: Callable[[], Any] | None = None, **inputs: Any) -> Any:  # type: ignore[override]
        """Run `closure`, then `tx`, then the inner step. Returns what `closure` returned."""
        loss, inputs = run_closure(self._run_state, self, closure, inputs)
        if self._stepper.is_fake_step(self):
            self._stepper.prepare(self, {}, fake=True)
            return self.inner.step()
        params = params_in(self.param_groups)
        grads, held_back, commit = self._transformed(params, inputs)
        losses = [loss]

        def again() -> Any:
            # For optimizers such as L-BFGS. The chain's state moves once, by the first gradient.
            if losses:
                return losses.pop()
            value = closure()  # type: ignore[misc]
            _assign(params, self._transformed(params, inputs).updates)
            return value

        wanted = inspect.signature(type(self.inner).step).parameters.get("closure")
        insists = closure is not None and wanted is not None and wanted.default is wanted.empty
        if insists and "per_example_grads" in inputs:
            raise ValueError(
                f"{type(self.inner).__name__} runs the closure again for new gradients, but "
                "per_example_grads are those of one point; wrap an optimizer such as SGD or Adam"
            )
        if not (held_back and all(grad is None for grad in grads)):
            with _gradients(params, grads):
                self.inner.step(again) if insists else self.inner.step()
        with torch.no_grad():
            commit()
        return loss

    @building()
    def replace_param(
        self, old: Tensor, new: Tensor, rows: Sequence[int] | Tensor | None = None
    ) -> None:
        replacement = changes.Replacement(self._run_state, self, old, new, rows)
        if isinstance(self.inner, ChainOptimizer):
            self.inner.replace_param(old, new, rows)
        elif self.state.get(old):
            moved = _with_rows(self.state[old], new, replacement.rows, replacement.path)
            del self.state[old]
            self.state[new] = moved
        replacement.commit()

    @building()
    def reset_state(self, mask: Any = None) -> None:
        route = self._run_state.route(self)
        paths = set(changes.chosen_paths(route, mask))
        params = [
            p
            for path, p in zip(route.leaves.paths, route.leaves.tensors, strict=True)
            if path in paths
        ]
        if isinstance(self.inner, ChainOptimizer):
            self.inner.reset_state(params)
        else:
            for param in params:
                self.state.pop(param, None)
        super().reset_state(params)

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's checkpoint, with the chain's state added under its own keys."""
        run_hooks(self, "state_dict_pre")
        run_state, live = self._run_state, self.param_groups
        header = savable(saved_header(run_state, self), live)
        saved = self.inner.state_dict()
        state = dict(saved["state"])
        for key, param in zip(params_in(saved["param_groups"]), params_in(live), strict=True):
            own = savable(run_state.own_store.get(param, {}), live)
            if own:
                state[key] = {**state.get(key, {}), **{f"{run_state.key}/{k}": own[k] for k in own}}
        groups = [{**group, run_state.key: header} for group in saved["param_groups"]]
        return run_hooks(self, "state_dict_post", {**saved, "state": state, "param_groups": groups})

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any], strict: bool = True) -> LoadReport:  # type: ignore[override]
        """Load both states. A checkpoint of the bare inner optimizer starts the chain afresh."""
        saved, run_state, report = (
            run_hooks(self, "load_state_dict_pre", state_dict),
            self._run_state,
            LoadReport(),
        )
        groups, params, prefix = (
            run_state.groups(self),
            params_in(self.param_groups),
            f"{run_state.key}/",
        )
        paired = pairing.with_checkpoint(saved, groups, run_state.names, self.state, report)
        ours: dict[int, Entry] = {}
        theirs: dict[int, Entry] = {}
        for i, key, value in [
            (i, *item) for i, entry in paired.entries.items() for item in entry.items()
        ]:
            if str(key).startswith(prefix):
                ours.setdefault(i, {})[key.removeprefix(prefix)] = value
            else:
                theirs.setdefault(i, {})[key] = value
        route = run_state.route_over(groups, {params[i] for i in paired.entries})
        header = header_of(saved["param_groups"], run_state.key)
        if header is not None:
            loaded = read_state(
                route, paired._replace(entries=ours), header, run_state.own_store, report
            )
        elif paired.is_distributed:
            raise ValueError(
                "torch's distributed loader has left out the state of the wrapped chain, as it "
                "does with flatten_optimizer_state_dict=True; save and load without that option"
            )
        else:
            loaded = Loaded({}, {}, Differences())
        merged = plain_groups(self.param_groups, paired, report)
        settled(report, loaded.harmless, strict)
        # The inner optimizer matches by position, so it gets the entries in its own order.
        for group, span in zip(merged, spans(merged), strict=True):
            group.pop(run_state.key, None)
            group["params"] = list(span)
        state = copy.deepcopy(theirs) | paired.loose
        self.inner.load_state_dict({**saved, "state": state, "param_groups": merged})
        run_state.install(self, route, loaded.entries, loaded.header)
        run_hooks(self, "load_state_dict_post")
        return report


def _with_rows(entry: Entry, new: Tensor, rows: Rows, path: str) -> Entry:
    """torch's state for a parameter's new rows. It must be of the kinds that start at 0."""
    moved = dict(entry)
    for key, value in entry.items():
        if isinstance(value, (int, float, type(None))) or getattr(value, "ndim", None) == 0:
            continue
        plain = key in TORCH_NAMES - {"step_size", "row_var", "col_var", "ax"}
        if not plain or value.shape[1:] != new.shape[1:]:
            raise ValueError(
                f"the wrapped optimizer's {key!r} of {path!r} cannot follow the new rows; call "
                f"opt.reset_state({path!r}) first"
            )
        moved[key] = rows_moved(value, torch.zeros_like(new, dtype=value.dtype), 0, rows, path)
    return moved


def _assign(params: list[Tensor], grads: list[Any]) -> None:
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad


@contextmanager
def _gradients(params: list[Tensor], grads: list[Any]) -> Iterator[None]:
    before = [param.grad for param in params]
    _assign(params, grads)
    try:
        yield
    finally:
        _assign(params, before)
