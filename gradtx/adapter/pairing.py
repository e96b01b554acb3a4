"""Which of a checkpoint's parameters, or of another optimizer's, is which of ours."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from torch.optim import Optimizer

from gradtx.adapter.parameters import (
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


def _leaves_by_key(
    theirs: Sequence[Group], groups: Sequence[Group], names: ParameterNames, found: Differences
) -> dict[Any, int]:
    keys, paths = params_in(theirs), names.paths(groups)
    # Distributed checkpoints have matched by name already, and their param_names are stale.
    rekeyed = any(isinstance(key, str) for key in keys)
    numbered = all("param_names" in group for group in (*theirs, *groups))
    unnamed = is_unnamed(paths_in(theirs)), is_unnamed(paths_in(groups))
    if not rekeyed and (not any(unnamed) or (all(unnamed) and numbered)):
        return _by_name(paths_in(theirs), keys, paths, names, found)
    sizes = [[len(group["params"]) for group in side] for side in (theirs, groups)]
    if sizes[0] != sizes[1] and len(theirs) == 1 and len(keys) == len(names.order) == len(paths):
        return _by_name(names.order, keys, paths, names, found)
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
    leaf_of, listed = _leaves_by_key(theirs, groups, names, found), set(params_in(theirs))
    loose = {key: value for key, value in state.items() if key not in listed}
    found.unexpected += [f"state under {k!r}, which no group lists" for k in loose if k not in live]
    return Paired(
        {leaf_of[key]: group for group in theirs for key in group["params"] if key in leaf_of},
        {i: state[key] for key, i in leaf_of.items() if state.get(key)},
        theirs,
        {key: value for key, value in loose.items() if key in live},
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
