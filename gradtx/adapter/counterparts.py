"""What torch.optim calls the rules that it has too, and their state."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gradtx.adapter.names import Group
from gradtx.core.hyper import is_zero
from gradtx.routing.route import Route
from gradtx.routing.stage import Stage, rule_name


class Counterpart(NamedTuple):
    """A class of torch.optim that holds a rule's state."""

    name: str
    #: Its name for each entry of a leaf's state.
    entries: Mapping[str, str]
    #: The rule's fields that shape the maths, and are keys of its groups too.
    options: tuple[str, ...] = ()
    #: The rule's fields that it lacks, so that they must be 0 or false.
    lacks: tuple[str, ...] = ()


_MOMENTS = {"m": "exp_avg", "v": "exp_avg_sq"}
COUNTERPARTS = {
    "scale_by_adam": Counterpart(
        "Adam",
        {**_MOMENTS, "v_max": "max_exp_avg_sq"},
        ("amsgrad",),
        ("eps_root", "nesterov", "max_after_correction"),
    ),
    "scale_by_radam": Counterpart("RAdam", _MOMENTS, lacks=("eps_after_correction",)),
    "scale_by_nadam": Counterpart("NAdam", {**_MOMENTS, "product": "mu_product"}),
    "scale_by_adamax": Counterpart("Adamax", {"m": "exp_avg", "v": "exp_inf"}),
    "scale_by_sparse_adam": Counterpart("SparseAdam", _MOMENTS),
    "scale_by_rms": Counterpart(
        "RMSprop",
        {"v": "square_avg", "m": "grad_avg"},
        ("centered",),
        ("eps_in_sqrt", "bias_correction"),
    ),
    "scale_by_adadelta": Counterpart("Adadelta", {"v": "square_avg", "d": "acc_delta"}),
    "scale_by_rss": Counterpart(
        "Adagrad", {"sum": "sum"}, ("initial_accumulator_value",), ("eps_in_sqrt",)
    ),
    "scale_by_asgd": Counterpart("ASGD", {"average": "ax", "eta": "eta"}),
    "scale_by_rprop": Counterpart("Rprop", {"last": "prev", "stride": "step_size"}),
    "scale_by_adafactor": Counterpart(
        "Adafactor", {"rows": "row_var", "columns": "col_var", "v": "variance"}, ("eps",)
    ),
    "scale_by_muon": Counterpart(
        "Muon",
        {"m": "momentum_buffer"},
        ("nesterov", "ns_coefficients", "eps", "ns_steps", "adjust_lr_fn"),
    ),
    "scale_by_lbfgs": Counterpart("LBFGS", {}),
    "trace": Counterpart("SGD", {"buffer": "momentum_buffer"}, ("nesterov",)),
}
TORCH_NAMES = frozenset(name for one in COUNTERPARTS.values() for name in one.entries.values())

# A checkpoint does not name its class. The first of these keys that a group has tells it.
_CLASS_BY_KEY = {
    "history_size": "LBFGS",
    "ns_steps": "Muon",
    "beta2_decay": "Adafactor",
    "etas": "Rprop",
    "lambd": "ASGD",
    "initial_accumulator_value": "Adagrad",
    "rho": "Adadelta",
    "centered": "RMSprop",
    "dampening": "SGD",
    "momentum_decay": "NAdam",
    "amsgrad": "Adam",
    "decoupled_weight_decay": "RAdam",
}


def class_of(group: Group) -> str | None:
    """The class of torch.optim that a group comes from. AdamW counts as Adam."""
    found = [name for key, name in _CLASS_BY_KEY.items() if key in group]
    if not found and "betas" in group:
        return "Adamax" if "weight_decay" in group else "SparseAdam"
    return found[0] if found else None


def counterpart(stage: Stage) -> Counterpart | None:
    """The class whose state means the same as this stage's."""
    names = [cls.__name__ for cls in type(stage.rule).__mro__]
    return next((COUNTERPARTS[name] for name in names if name in COUNTERPARTS), None)


def twin(stage: Stage) -> Counterpart | None:
    """The same, unless the stage has an option that torch lacks."""
    theirs = counterpart(stage)
    plain = theirs and all(is_zero(getattr(stage.rule, key)) for key in theirs.lacks)
    return theirs if plain else None


@functools.cache
def torch_name(key: object) -> str | None:
    """torch's name for a key such as `scale_by_adam/m`, if it has one."""
    stage, _, entry = str(key).rpartition("/")
    theirs = COUNTERPARTS.get(rule_name(stage))
    return theirs.entries.get(entry) if theirs else None


def stages_by_leaf(route: Route) -> list[tuple[Stage, ...]]:
    """The stages of the user's chain that each leaf goes through."""

    def find() -> list[tuple[Stage, ...]]:
        stages: list[list[Stage]] = [[] for _ in route.leaves.paths]
        for stage in [stage for stage in route.stages if not stage.hidden]:
            for i in stage.chosen:
                stages[i].append(stage)
        return [tuple(found) for found in stages]

    return route.derived("stages by leaf", find)


def is_ascent(stage: Stage) -> bool:
    return stage.role == "flip" and list(stage.hypers.values()) == [-1]


def order_flags(stages: Sequence[Stage], decays: Sequence[Stage]) -> dict[str, bool]:
    """What torch says with a flag, and a chain by the order of a leaf's stages."""
    flags = {"maximize": sum(map(is_ascent, stages)) % 2 == 1}
    known = [stage for stage in stages if counterpart(stage)]
    own_decays = [decay for decay in decays if decay in stages]
    if known and own_decays:
        flags["decoupled_weight_decay"] = own_decays[-1].index > known[0].index
    return flags
