"""Which of a checkpoint's parameters, or of another optimizer's, is which of ours."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from gradtx.adapter.names import (
    Group,
    ParameterNames,
    is_unnamed,
    misnamed,
    params_in,
    paths_in,
    spans,
)
from gradtx.adapter.state import Entry
from gradtx.core.trees.names import unwrapped
from gradtx.state.carry import Differences


class Paired(NamedTuple):
    """Saved things, by the index of the leaf that they are for."""

    #: The group of each leaf that was saved, in the saved order.
    groups: dict[int, Group]
    #: The state of each that had any.
    entries: dict[int, Entry]
    #: All the saved groups, for ours that are empty.
    in_order: Sequence[Group]
    #: What others keep in `state` under keys that are no parameters.
    loose: dict[Any, Any]
    #: For each parameter in the order in which they were saved, its leaf if it has one.
    order: Sequence[int | None] = ()
    #: It comes through torch's distributed loader, which may have left entries out.
    is_distributed: bool = False


def _by_name(
    theirs: list[str], keys: list[Any], paths: list[str], names: ParameterNames, found: Differences
) -> dict[Any, int]:
    theirs = theirs if set(theirs) & set(paths) else unwrapped(theirs)
    left, leaf_of, own = dict(zip(theirs, keys, strict=True)), {}, set(paths)
    for i, path in enumerate(paths):
        # One that was added without a name may have been saved under its position.
        known = (path, *names.aliases.get(path, ()), *{str(i)} - own)
        name = next((name for name in known if name in left), None)
        if name is None:
            found.missing.append(f"the parameter {path!r}")
        else:
            leaf_of[left.pop(name)] = i
    found.unexpected += [f"the parameter {name!r}" for name in left]
    return leaf_of


def _is_rekeyed(theirs: Sequence[Group]) -> bool:
    return any(isinstance(key, str) for key in params_in(theirs))


def _saved_order(
    theirs: Sequence[Group], leaf_of: Mapping[Any, int], paths: list[str]
) -> list[int | None]:
    # The distributed loader lists `params` in the live order, but `param_names` in the saved.
    if _is_rekeyed(theirs) and sorted(paths_in(theirs)) == sorted(paths):
        index = {path: i for i, path in enumerate(paths)}
        return [index[path] for path in paths_in(theirs)]
    return [leaf_of.get(key) for key in params_in(theirs)]


def _merged(
    theirs: Sequence[Group], state: Mapping[Any, Entry], shapes: Sequence[tuple[int, ...]]
) -> list[Any] | None:
    """The keys of two groups that each keep the model's order, as one list in that order.

    A trainer divides a model so, by whether a leaf is decayed. None unless the shapes settle it.
    """

    def fits(keys: Sequence[Any], n: int, shape: tuple[int, ...]) -> bool:
        held = state.get(keys[n], {}).values() if n < len(keys) else None
        saved = [tuple(t.shape) for t in held or () if isinstance(t, Tensor) and t.ndim]
        return held is not None and (not saved or shape in saved)

    first, second = [group["params"] for group in theirs]
    # By how many of the first group have been placed: the one way to get there, or else None.
    ways: dict[int, tuple[Any, ...] | None] = {0: ()}
    for placed, shape in enumerate(shapes):
        further: dict[int, tuple[Any, ...] | None] = {}
        for n, way in ways.items():
            for keys, k, taken in ((first, n, n + 1), (second, placed - n, n)):
                if fits(keys, k, shape):
                    further[taken] = None if way is None or taken in further else (*way, keys[k])
        ways = further
    way = ways.get(len(first))
    return None if way is None or len(way) < len(first) + len(second) else list(way)


def _in_given_order(
    saved: Mapping[str, Any], groups: Sequence[Group], names: ParameterNames
) -> dict[Any, int] | None:
    """For saved groups without names, if ours were made from one list of parameters."""
    theirs = [group for group in saved["param_groups"] if group["params"]]
    index = {path: i for i, path in enumerate(names.paths(groups))}
    if index.keys() != set(names.order) or len(theirs) not in (1, 2):
        return None
    params, keys = params_in(groups), params_in(theirs)
    leaves = [index[path] for path in names.order]
    if len(keys) < len(leaves):
        leaves = [i for i in leaves if params[i].requires_grad]
    if len(theirs) == 2:
        keys = _merged(theirs, saved["state"], [tuple(params[i].shape) for i in leaves]) or []
    return dict(zip(keys, leaves, strict=True)) if len(keys) == len(leaves) else None


def _leaves_by_key(
    saved: Mapping[str, Any], groups: Sequence[Group], names: ParameterNames, found: Differences
) -> dict[Any, int]:
    theirs = saved["param_groups"]
    keys, paths = params_in(theirs), names.paths(groups)
    # Distributed checkpoints have matched by name already, and their param_names are stale.
    rekeyed = _is_rekeyed(theirs)
    numbered = all("param_names" in group for group in (*theirs, *groups))
    unnamed = is_unnamed(paths_in(theirs)), is_unnamed(paths_in(groups))
    if not rekeyed and (not any(unnamed) or (all(unnamed) and numbered)):
        return _by_name(paths_in(theirs), keys, paths, names, found)
    sizes = [[len(group["params"]) for group in side] for side in (theirs, groups)]
    if sizes[0] != sizes[1] and (in_order := _in_given_order(saved, groups, names)):
        return in_order
    if sizes[0] != sizes[1]:
        found.mismatched.append(
            f"the checkpoint has groups of {sizes[0]} parameters and the optimizer of {sizes[1]}, "
            "and there are no names to match them by; a checkpoint of torch.optim can go into its "
            "old optimizer, and from there through opt.from_torch(old)"
        )
    pairs = zip(theirs, spans(groups), strict=False)
    return {key: i for group, span in pairs for key, i in zip(group["params"], span, strict=False)}


def with_checkpoint(
    saved: Any,
    groups: Sequence[Group],
    names: ParameterNames,
    live: Collection[object],
    found: Differences,
) -> Paired:
    """By name if both sides have names, else by position. `live` has our own `state`'s keys."""
    if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= set(saved):
        keys = f"the keys {list(saved)[:6]}" if isinstance(saved, Mapping) else type(saved).__name__
        raise ValueError(
            f"an optimizer's checkpoint has the keys 'state' and 'param_groups'; got {keys}"
        )
    theirs, state = saved["param_groups"], saved["state"]
    for group in [g for g in theirs if len(g.get("param_names", g["params"])) != len(g["params"])]:
        if not any(isinstance(key, str) for key in group["params"]):
            raise misnamed(len(group["params"]), len(group["param_names"]))
    leaf_of, listed = _leaves_by_key(saved, groups, names, found), set(params_in(theirs))
    loose = {key: value for key, value in state.items() if key not in listed}
    found.unexpected += [f"state under {k!r}, which no group lists" for k in loose if k not in live]
    return Paired(
        {leaf_of[key]: group for group in theirs for key in group["params"] if key in leaf_of},
        {i: state[key] for key, i in leaf_of.items() if state.get(key)},
        theirs,
        {key: value for key, value in loose.items() if key in live},
        _saved_order(theirs, leaf_of, names.paths(groups)),
        _is_rekeyed(theirs),
    )


def with_optimizers(
    optimizers: Sequence[Optimizer],
    groups: Sequence[Group],
    names: ParameterNames,
    found: Differences,
) -> Paired:
    """By identity."""
    leaf_of, paths = (
        {id(param): i for i, param in enumerate(params_in(groups))},
        names.paths(groups),
    )
    paired = Paired({}, {}, (), {})
    for opt in optimizers:
        homes = [group for group in opt.param_groups for _ in group["params"]]
        for group, param, path in zip(
            homes, params_in(opt.param_groups), paths_in(opt.param_groups), strict=True
        ):
            i = leaf_of.get(id(param))
            if i is None:
                what = f"the parameter {path!r} of {type(opt).__name__}, which is not one of ours"
                if param.requires_grad or opt.state.get(param):
                    found.unexpected.append(what)
            elif paired.groups.setdefault(i, group) is not group:
                raise ValueError(f"{paths[i]!r} is in two of the optimizers; pass only one of them")
            elif opt.state.get(param):
                paired.entries[i] = opt.state[param]
    return paired
