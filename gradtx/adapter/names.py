"""The parameters that an optimizer is given: their groups, names and ties."""

from __future__ import annotations

import copy
import itertools
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from gradtx.core.trees.layers import WeightKind, kinds_in
from gradtx.core.trees.leaves import Leaves
from gradtx.core.trees.names import named_tensors, unwrapped

Group: TypeAlias = "dict[str, Any]"
#: The key under which each group has the state that belongs to no parameter.
HEADER = "gradtx"


def params_in(groups: Sequence[Group]) -> list[Tensor]:
    return [param for group in groups for param in group["params"]]


def spans(groups: Sequence[Group]) -> list[range]:
    """The leaf indices of each group."""
    ends = [0, *itertools.accumulate(len(group["params"]) for group in groups)]
    return [range(start, end) for start, end in itertools.pairwise(ends)]


def title(group: Group, n: int) -> str:
    """What a message calls a group."""
    return f"parameter group {group.get('name', n)!r}"


def stand_in(param: Tensor) -> Tensor:
    """A parameter; or an empty tensor, for one of a lazy module before its first forward."""
    lazy = nn.parameter.is_lazy(param)
    return torch.empty(0, dtype=param.dtype, device=param.device) if lazy else param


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


def misnamed(params: int, names: int) -> ValueError:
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


class ParameterNames:
    """What the groups do not say about the parameters. It keeps none of them alive."""

    def __init__(self) -> None:
        #: The further names of tied parameters.
        self.aliases: dict[str, list[str]] = {}
        #: The paths in the order given, which groups made by learning rate do not keep.
        self.order: list[str] = []
        #: Names looked up in a model, by position, and the model's other names. They stay out of
        #: the groups, which ZeroRedundancyOptimizer copies from rank to rank.
        self.looked_up: list[str] = []
        self.elsewhere: list[str] = []
        #: By path, what the layers said of their weights. It outlives the model.
        self.kinds: Mapping[str, WeightKind] = {}
        #: Flat buffers have taken the parameters' place. They have no names.
        self.flattened = False
        #: Other ranks may have been given other parameters of the same optimizer.
        self.may_be_partial = False
        #: The `param_names` that are only positions, put there for parameters without names.
        self.invented: frozenset[str] = frozenset()
        self._seen: _Seen | None = None
        self._model: weakref.ref[nn.Module] | None = None
        #: The parameters' shapes, when the groups last had any that were a module's own.
        self._shapes: Sequence[torch.Size] | None = None

    @property
    def model(self) -> nn.Module | None:
        """The module that the parameters came from, if that is known."""
        return None if self._model is None else self._model()

    @model.setter
    def model(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)

    def fork(self) -> ParameterNames:
        """A copy to try a change on."""
        other = ParameterNames()
        other.__dict__.update({key: copy.copy(value) for key, value in self.__dict__.items()})
        return other

    def _names_in_model(self) -> dict[int, list[str]]:
        names: dict[int, list[str]] = {}
        if self.model is not None:
            for name, param in named_tensors(self.model):
                names.setdefault(id(param), []).append(name)
        return names

    def _note_kinds(self, named: Iterable[tuple[str, Tensor]], given: Iterable[Any] = ()) -> None:
        """Ask the model, and any modules among `given`, what these parameters are."""
        modules = [module for module in (self.model, *given) if isinstance(module, nn.Module)]
        found = kinds_in(nn.ModuleList(modules))
        self.kinds = {**self.kinds, **{path: found[p] for path, p in named if p in found}}

    def look_up(self, groups: Sequence[Group], model: nn.Module) -> None:
        """Name the groups' parameters as `model` does."""
        self.model, self.kinds = model, {}
        self._note_kinds(named_tensors(model))
        names = self._names_in_model()
        for path, param in zip(paths_in(groups), params_in(groups), strict=True):
            if id(param) not in names:
                raise ValueError(f"parameter {path!r} is not in the model that was given as names=")
            first, *others = names.pop(id(param))
            self.looked_up.append(first)
            self.aliases[first] = others
        self.elsewhere = [name for others in names.values() for name in others]

    def paths(self, groups: Sequence[Group]) -> list[str]:
        return self.looked_up + paths_in(groups)[len(self.looked_up) :]

    def nameless(self, groups: Sequence[Group]) -> set[str]:
        """The paths that are only positions."""
        paths = self.paths(groups)
        found = set(self.invented.intersection(paths))
        for group, span in zip(groups, spans(groups), strict=True):
            if not group.get("param_names"):
                found.update(paths[max(span.start, len(self.looked_up)) : span.stop])
        return found

    def has_any(self, groups: Sequence[Group]) -> bool:
        """Whether there are names to go by, also if the groups are empty."""
        return self._model is not None or bool(self.looked_up or _listed(groups))

    def pin(self, groups: Sequence[Group]) -> None:
        """Write the paths into the groups, so that they stay with parameters that move."""
        paths = self.paths(groups)
        self.invented, self.looked_up = self.invented | self.nameless(groups), []
        for group, span in zip(groups, spans(groups), strict=True):
            group["param_names"] = paths[span.start : span.stop]

    def follow(self, groups: Sequence[Group]) -> None:
        """Keep names with their parameters, if someone has moved, added or removed any."""
        self._notice_flattening(params_in(groups))
        if self.flattened:
            for group in groups:
                group.pop("param_names", None)
            return
        ids, seen = list(map(id, params_in(groups))), self._seen
        named = [group for group in groups if "param_names" in group]
        misfits = [group for group in named if len(group["param_names"]) != len(group["params"])]
        if seen is None and misfits:
            raise misnamed(len(misfits[0]["params"]), len(misfits[0]["param_names"]))
        if seen is not None and (named or self.looked_up):
            # New objects, as after Accelerate's `prepare`, take the names of their places.
            rearranged = set(ids) <= seen.paths.keys() and ids != list(seen.paths)
            if misfits or (rearranged and _listed(groups) == seen.listed):
                self._rename(groups, ids, seen.paths)
        self._seen = _Seen(dict(zip(ids, self.paths(groups), strict=True)), _listed(groups))

    def expect(self, params: Sequence[Tensor]) -> None:
        """These are the user's own parameters, whatever their classes and shapes."""
        self._shapes = None
        self._notice_flattening(params)

    def _notice_flattening(self, params: Sequence[Tensor]) -> None:
        """DeepSpeed puts vectors of its own in the groups, and leaves no mark on them."""
        shapes = [stand_in(param).shape for param in params]
        if any(isinstance(param, nn.Parameter) for param in params):
            self._shapes = shapes
        elif {len(shape) for shape in shapes} == {1} and self._shapes not in (None, shapes):
            self.flattened = True
            self.aliases, self.order, self.looked_up, self.elsewhere = {}, [], [], []

    def _rename(self, groups: Sequence[Group], ids: list[int], known: dict[int, str]) -> None:
        taken = set(known.values())
        unused = (str(n) for n in itertools.count(len(known)) if str(n) not in taken)
        in_model = {k: ns[0] for k, ns in self._names_in_model().items() if ns[0] not in taken}
        paths = [known.get(key) or in_model.get(key) or next(unused) for key in ids]
        self.invented |= set(paths) - taken - set(in_model.values())
        if len(set(paths)) < len(paths):
            twice = next(path for path in paths if paths.count(path) > 1)
            raise ValueError(f"{twice!r} is in more than one parameter group")
        self._note_kinds(zip(paths, params_in(groups), strict=True))
        self.looked_up = paths if self.looked_up else []
        remaining = iter(paths)
        if any("param_names" in group for group in groups):
            for group in groups:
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
        if isinstance(params, nn.Module):
            self.model = params
        if not given:
            items = [{"params": params if isinstance(params, nn.Module) else items}]
        return self.cleaned(items, [], as_named=isinstance(params, nn.Module)), given

    def cleaned(self, given: Sequence[Any], before: list[Group], as_named: bool) -> list[Group]:
        """Copies of groups, with `param_names` if any has names, and each tied parameter once."""
        groups = [self._split_names(group) for group in given]
        names, known = _listed(groups), self.paths(before)
        if not as_named and not (known and all(path.startswith("module.") for path in known)):
            names = unwrapped(names)
        named = any(g.get("param_names") for g in (before if params_in(before) else groups))
        # Lightning's fine-tuning adds groups without names, which the model can still tell.
        in_model = self._names_in_model()
        first_of = dict(zip(map(id, params_in(before)), known, strict=True))
        taken, remaining = set(known), iter(names)
        for group in groups:
            kept: dict[str, Tensor] = {}
            for param in group["params"]:
                own = [next(remaining)] if "param_names" in group else []
                own = own or [name for name in in_model.get(id(param), ()) if name not in taken]
                if id(param) not in first_of:
                    path = first_of[id(param)] = own[0] if own else str(len(taken))
                    if path in taken:
                        raise ValueError(
                            f"two parameters are named {path!r}; pass one module that holds them "
                            "all, such as an nn.ModuleDict, or use named_parameters(prefix=...)"
                        )
                    kept[path] = param
                    taken.add(path)
                    if named and not own:
                        self.invented |= {path}
                first = first_of[id(param)]
                others = [name for name in own if name != first]
                if first not in kept:
                    also = f" (also named {others[0]!r})" if others else ""
                    raise ValueError(f"{first!r}{also} is in more than one parameter group")
                if others:
                    self.aliases[first] = list(dict.fromkeys(self.aliases.get(first, []) + others))
            group["params"], group["param_names"] = list(kept.values()), list(kept)
            if not named:
                # As in torch, all groups have `param_names` or none has.
                del group["param_names"]
                self._keep_aside(known, list(kept))
        added = [(first_of[id(param)], param) for param in params_in(groups)]
        self._note_kinds(added, [group["params"] for group in given])
        return groups

    def _keep_aside(self, known: list[str], added: list[str]) -> None:
        """Keep the paths of an added group out of the groups, if that is where names are kept."""
        if self.looked_up or not is_unnamed(added):
            self.invented |= {*known[len(self.looked_up) :], *filter(str.isdigit, added)}
            self.looked_up = known + added
            self.elsewhere = [name for name in self.elsewhere if name not in added]

    @staticmethod
    def _split_names(given: Any) -> Group:
        if not isinstance(given, Mapping) or "params" not in given:
            raise TypeError(
                f"a parameter group must be a dict with the key 'params'; got {given!r}"
            )
        group = {key: value for key, value in given.items() if key != HEADER}
        items = _items(group["params"])
        if isinstance(given, dict) and isinstance(given["params"], Iterator):
            given["params"] = items  # As in torch, so that a refused group can be given again.
        if items and all(isinstance(item, tuple) for item in items):
            group["param_names"], items = [name for name, _ in items], [p for _, p in items]
        for item in items:
            if not isinstance(item, Tensor):
                raise TypeError(
                    f"parameters must all be tensors or all (name, tensor) pairs; got {item!r}"
                )
        if len(group.get("param_names", items)) != len(items):
            raise misnamed(len(items), len(group["param_names"]))
        return {**group, "params": items}

    def leaves(self, groups: Sequence[Group], with_state: Collection[Tensor]) -> Leaves:
        """The groups' parameters. One is dormant while frozen, with no gradient or state."""
        params = list(map(stand_in, params_in(groups)))
        names = [str(group.get("name", n)) for n, group in enumerate(groups)]
        labels = [name for name, group in zip(names, groups, strict=True) for _ in group["params"]]
        dormant = {
            i
            for i, p in enumerate(params)
            if not p.requires_grad and p.grad is None and p not in with_state
        }
        flat: Any = dict(zip(self.paths(groups), params, strict=True))
        known = self.elsewhere, self.nameless(groups)
        return Leaves(flat, self.aliases, labels, dormant, names, *known, kinds=self.kinds)
