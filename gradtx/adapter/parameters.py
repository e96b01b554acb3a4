"""The parameters that an optimizer is given: their groups, names and ties."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor, nn

from gradtx.core.names import named_tensors, unwrapped
from gradtx.core.objective import VALUE_FN, ClosureObjective, with_objective
from gradtx.core.tree import Leaves
from gradtx.core.weights import read
from gradtx.plan.route import Route
from gradtx.plan.stage import Stage

Group: TypeAlias = "dict[str, Any]"

# The buffers of torch's normalization layers, which a state dict does not tell from parameters.
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def params_in(groups: Sequence[Group]) -> list[Tensor]:
    return [param for group in groups for param in group["params"]]


def paths_in(groups: Sequence[Group]) -> list[str]:
    """Each parameter's name, or failing that its position."""
    paths: list[str] = []
    for group in groups:
        count = len(group["params"])
        names = group.get("param_names")
        paths += names if names else map(str, range(len(paths), len(paths) + count))
    return paths


def _listed(groups: Sequence[Group]) -> list[str]:
    return [name for group in groups for name in group.get("param_names", ())]


def _misnamed(params: int, names: int) -> ValueError:
    return ValueError(f"a group has {params} parameters but {names} param_names; give each a name")


def is_unnamed(paths: Iterable[str]) -> bool:
    return all(path.isdigit() for path in paths)


def _items(params: Any) -> list[Any]:
    if isinstance(params, nn.Module):
        return named_tensors(params)
    if isinstance(params, (set, frozenset)):
        raise TypeError("parameters must be in a list: the order of a set changes between runs")
    if isinstance(params, Mapping):
        return list(params.items())
    return [params] if isinstance(params, Tensor) else list(params)


class _Seen(NamedTuple):
    """The groups as they last were."""

    #: The path of each parameter, by its id. A weak reference would stop `swap_tensors`.
    paths: dict[int, str]
    listed: list[str]


class Roster:
    """What the groups do not say about the parameters. It keeps none of them alive."""

    _seen: _Seen | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_seen": None}

    def __init__(self) -> None:
        #: The further names of tied parameters.
        self.aliases: dict[str, list[str]] = {}
        #: The paths in the order given, which groups made by learning rate do not keep.
        self.order: list[str] = []
        #: Names looked up in a model, by position, and the model's other names. They stay out of
        #: the groups, which ZeroRedundancyOptimizer copies from rank to rank.
        self.looked_up: list[str] = []
        self.elsewhere: list[str] = []

    def look_up(self, groups: Sequence[Group], model: nn.Module) -> None:
        """Name the groups' parameters as `model` does."""
        names: dict[int, list[str]] = {}
        for name, param in named_tensors(model):
            names.setdefault(id(param), []).append(name)
        for path, param in zip(paths_in(groups), params_in(groups), strict=True):
            if id(param) not in names:
                raise ValueError(f"parameter {path!r} is not in the model that was given as names=")
            first, *others = names.pop(id(param))
            self.looked_up.append(first)
            self.aliases[first] = others
        self.elsewhere = [name for others in names.values() for name in others]

    def paths(self, groups: Sequence[Group]) -> list[str]:
        return self.looked_up + paths_in(groups)[len(self.looked_up) :]

    def follow(self, groups: Sequence[Group]) -> None:
        """Keep names with their parameters, if someone has moved, added or removed any."""
        ids, seen = list(map(id, params_in(groups))), self._seen
        named = [group for group in groups if "param_names" in group]
        misfits = [group for group in named if len(group["param_names"]) != len(group["params"])]
        if seen is None and misfits:
            raise _misnamed(len(misfits[0]["params"]), len(misfits[0]["param_names"]))
        if seen is not None and (named or self.looked_up):
            # New objects, as after Accelerate's `prepare`, take the names of their places.
            rearranged = set(ids) <= seen.paths.keys() and ids != list(seen.paths)
            if misfits or (rearranged and _listed(groups) == seen.listed):
                self._rename(groups, ids, seen.paths)
        self._seen = _Seen(dict(zip(ids, self.paths(groups), strict=True)), _listed(groups))

    def _rename(self, groups: Sequence[Group], ids: list[int], known: dict[int, str]) -> None:
        taken = set(known.values())
        unused = (str(n) for n in itertools.count(len(known)) if str(n) not in taken)
        paths = [known.get(key) or next(unused) for key in ids]
        if len(set(paths)) < len(paths):
            twice = next(path for path in paths if paths.count(path) > 1)
            raise ValueError(f"{twice!r} is in more than one parameter group")
        self.looked_up = paths if self.looked_up else []
        remaining = iter(paths)
        for group in groups if any("param_names" in group for group in groups) else ():
            group["param_names"] = list(itertools.islice(remaining, len(group["params"])))

    def groups_of(self, params: Any) -> tuple[list[Group], bool]:
        """Clean groups from what a constructor takes, and whether they were given as groups."""
        if isinstance(params, Tensor):
            raise TypeError("params must be a module or an iterable; put a lone tensor in a list")
        if isinstance(params, Mapping) and not isinstance(params.get("params", Tensor()), Tensor):
            params = [params]
        items = _items(params)
        if not items:
            raise ValueError("the optimizer got no parameters; a generator can be read only once")
        given = isinstance(items[0], Mapping)
        if not given:
            items = [{"params": params if isinstance(params, nn.Module) else items}]
        return self.cleaned(items, [], as_named=isinstance(params, nn.Module)), given

    def cleaned(self, given: Sequence[Any], before: list[Group], as_named: bool) -> list[Group]:
        """Copies of groups, with `param_names` if any has names, and each tied parameter once."""
        groups = [self._split_names(group) for group in given]
        names = _listed(groups)
        known = paths_in(before)
        if not as_named and not (known and all(path.startswith("module.") for path in known)):
            names = unwrapped(names)
        named = any(g.get("param_names") for g in (before if params_in(before) else groups))
        owner = {id(p): (None, path) for p, path in zip(params_in(before), known, strict=True)}
        taken, aliases = set(known), {}  # type: ignore[var-annotated]
        remaining = iter(names)
        for group in groups:
            has_names, kept = "param_names" in group, {}
            for param in group["params"]:
                path = next(remaining) if has_names else str(len(taken))
                if id(param) in owner:
                    home, first = owner[id(param)]
                    if home is not group:
                        also = f" (also named {path!r})" if has_names and path != first else ""
                        raise ValueError(f"{first!r}{also} is in more than one parameter group")
                    aliases.setdefault(first, []).extend([path] * (has_names and path != first))
                    continue
                path = path if named else str(len(taken))
                if path in taken:
                    raise ValueError(
                        f"two parameters are named {path!r}; pass one module that holds them all, "
                        "such as an nn.ModuleDict, or use named_parameters(prefix=...)"
                    )
                owner[id(param)], kept[path] = (group, path), param  # type: ignore[assignment]
                taken.add(path)
            group["params"], group["param_names"] = list(kept.values()), list(kept)
            if not named:
                del group["param_names"]
        self.aliases.update(aliases)
        return groups

    @staticmethod
    def _split_names(given: Any) -> Group:
        if not isinstance(given, Mapping) or "params" not in given:
            raise TypeError(
                f"a parameter group must be a dict with the key 'params'; got {given!r}"
            )
        group = {key: value for key, value in given.items() if key != "gradtx"}
        items = _items(group["params"])
        if items and all(isinstance(item, tuple) for item in items):
            group["param_names"], items = [name for name, _ in items], [p for _, p in items]
        for item in items:
            if not isinstance(item, Tensor):
                raise TypeError(
                    f"parameters must all be tensors or all (name, tensor) pairs; got {item!r}"
                )
        if len(group.get("param_names", items)) != len(items):
            raise _misnamed(len(items), len(group["param_names"]))
        return {**group, "params": items}

    def leaves(self, groups: Sequence[Group], with_state: Collection[Tensor]) -> Leaves:
        """The groups' parameters. One is dormant while frozen, with no gradient or state."""
        params = params_in(groups)
        names = [str(group.get("name", n)) for n, group in enumerate(groups)]
        labels = [name for name, group in zip(names, groups, strict=True) for _ in group["params"]]
        dormant = {
            i
            for i, p in enumerate(params)
            if not p.requires_grad and p.grad is None and p not in with_state
        }
        flat: Any = dict(zip(self.paths(groups), params, strict=True))
        return Leaves(flat, self.aliases, labels, dormant, names, self.elsewhere)

    def inputs_for(
        self,
        taken: Collection[str],
        groups: Sequence[Group],
        closure: Any,
        loss: Any,
        inputs: dict[str, Any],
    ) -> dict[str, Any]:
        """A step's inputs, with those that the chain takes and the closure can give."""
        if loss is not None and "loss" in taken:
            inputs = {"loss": loss, **inputs}
        if VALUE_FN not in taken:
            return inputs
        params = dict(zip(self.paths(groups), params_in(groups), strict=True))
        if closure is not None:
            inputs = {VALUE_FN: ClosureObjective(closure, params), **inputs}
        return with_objective(inputs, params)

    def with_paths(
        self, stages: Sequence[Stage], groups: Sequence[Group], inputs: dict[str, Any]
    ) -> dict[str, Any]:
        """A step's inputs, with those that are trees under the optimizer's own paths."""
        trees = {name for stage in stages for name in stage.inputs_of("tree")} if inputs else ()
        return {
            name: self.by_path(value, groups, f"the input {name}")
            if name in trees and not (value is None or isinstance(value, (int, float, Tensor)))
            else value
            for name, value in inputs.items()
        }

    def by_path(self, weights: Any, groups: Sequence[Group], what: str) -> dict[str, Any]:
        """A module, state dict, tree or groups, under the optimizer's own paths."""
        paths, params = self.paths(groups), params_in(groups)
        found = read(weights, what)
        if isinstance(found, dict) and not (is_unnamed(paths) and not is_unnamed(found)):
            others = {path: found[n] for path, ns in self.aliases.items() for n in ns if n in found}
            return {**others, **found}
        if isinstance(weights, nn.Module):
            found = [[param.detach() for param in weights.parameters()]]
            if {id(param) for param in params} <= {id(param) for param in weights.parameters()}:
                return dict(zip(paths, params, strict=True))
        elif isinstance(found, dict):
            kept = [t for name, t in found.items() if not name.endswith(_STATISTICS)]
            kept = [t for t in kept if isinstance(t, Tensor) and t.dtype.is_floating_point]
            found = [list({(t.data_ptr(), t.shape): t for t in kept}.values())]  # Tied ones once.
        tensors = [tensor for group in found for tensor in group]
        if [len(group) for group in found] == [len(group["params"]) for group in groups]:
            return dict(zip(paths, tensors, strict=True))
        order = self.order if len(self.order) == len(paths) else self._by_shape(groups, tensors)
        trainable = {path for path, param in zip(paths, params, strict=True) if param.requires_grad}
        for candidates in (order, [path for path in order if path in trainable]):
            if len(candidates) == len(tensors):
                return dict(zip(candidates, tensors, strict=True))
        raise ValueError(
            f"cannot tell which of the {len(tensors)} tensors of {what} belongs to which of the "
            f"optimizer's {len(paths)} parameters; build the optimizer from named_parameters() and "
            "pass a module or state dict, or pass groups laid out like the optimizer's"
        )

    def _by_shape(self, groups: Sequence[Group], tensors: list[Tensor]) -> list[str]:
        """The paths in the order of `tensors`, if shapes settle it, or else none."""
        paths = iter(self.paths(groups))
        waiting: dict[Any, list[str]] = {}
        home: dict[Any, int] = {}
        for n, group in enumerate(groups):
            for param in group["params"]:
                if home.setdefault(param.shape, n) != n:
                    return []
                waiting.setdefault(param.shape, []).append(next(paths))
        return [waiting[t.shape].pop(0) for t in tensors if waiting.get(t.shape)]


def reset_gradients(route: Route, params: Sequence[Tensor], only: Any, set_to_none: bool) -> None:
    """`zero_grad` for the parameters of some branches."""
    for i in route.included(only) or ():
        grad = params[i].grad
        params[i].grad = None if set_to_none or grad is None else grad.detach().zero_()
