"""A learning rate for each tower of a video-language model, from timm-style flags."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from gradtx.adapter.optimizer import Optimizer
from gradtx.api.routing import partition
from gradtx.api.transform import Transform
from gradtx.combine.averaging import lookahead
from gradtx.core.record import Record
from gradtx.core.select import label, weight_decay_mask
from gradtx.core.trees.leaves import listing
from gradtx.presets.preset import PRESETS
from gradtx.program.choice import Fused
from gradtx.recipes.flags import lookup, number, numbers, truth, word

#: For each tower, the flag of its rate, and the flag that sets it apart.
_FLAGS = {
    "visual": ("lr", "text_lr"),
    "fusion": ("fusion_lr", "consider_fusion_module"),
    "text": ("text_lr", "text_lr"),
    "base": ("lr", "consider_fusion_module"),
}


# Functions rather than globs, which must match: `params` may lack a tower that is frozen.
class _containing(Record):
    text: str

    def __call__(self, path: str, leaf: Tensor) -> bool:
        return self.text in path


class _named(Record):
    names: tuple[str, ...]

    def __call__(self, path: str, leaf: Tensor) -> bool:
        return path in self.names


def _undecayed(model: nn.Module) -> _named:
    """`model.no_weight_decay()`, under every name that those parameters go by."""
    inner = model
    while not hasattr(inner, "no_weight_decay") and hasattr(inner, "module"):
        inner = inner.module  # type: ignore[assignment]
    inner = getattr(inner, "_orig_mod", inner)
    listed = set(getattr(inner, "no_weight_decay", set)() or ())
    named = [pair for m in (inner, model) for pair in m.named_parameters(remove_duplicate=False)]
    skipped = {id(param) for name, param in named if name in listed}
    return _named(tuple(sorted({name for name, param in named if id(param) in skipped})))


def _preset(args: Any, mask: Any, given: Any) -> Callable[[float], Transform]:
    """The optimizer that the flags ask for, as a function of its rate."""
    asked = re.sub("^fused_?", "", word(given))  # Every optimizer here is fused by default.
    name = {"nesterov": "sgd", "momentum": "sgd"}.get(asked, asked)
    if name.startswith("lookahead_") and name.count("lookahead_") == 1:
        inner = _preset(args, mask, name.removeprefix("lookahead_"))
        return lambda lr: lookahead(inner(lr), sync_period=6, slow_step_size=0.5)  # timm's numbers.
    if name not in PRESETS:
        raise ValueError(
            f"the flag 'opt' is {given!r}, which is no optimizer; it must be nesterov, momentum or "
            f"one of {', '.join(sorted(PRESETS))}"
        )
    takes = inspect.signature(PRESETS[name]).parameters
    decay = number(lookup(args, "weight_decay", required=True), "weight_decay")
    options: dict[str, Any] = {"weight_decay": decay, "mask": mask}
    needs = [k for k, p in takes.items() if p.default is p.empty and k != "lr"]
    options |= {key: number(lookup(args, key, required=True), key) for key in needs}
    if "momentum" in takes:
        options["momentum"] = number(lookup(args, "momentum", required=True), "momentum")
    for option, read in (("eps", number), ("betas", numbers)):
        value = lookup(args, f"opt_{option}")
        if option in takes and value is not None:
            options[option] = read(value, f"opt_{option}")
    if name == "sgd":
        options["nesterov"] = asked != "momentum" and options["momentum"] > 0
    if name == "rmsprop":
        options["alpha"] = 0.9
    return lambda lr: PRESETS[name](lr, **options)


def _refuse_absent_towers(model: nn.Module, parts: dict[str, str], rest: str) -> None:
    """Raise if a rate would go unused, and so its tower, under another name, get the wrong one."""
    left = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    for tower, part in parts.items():
        if not any(part in name for name in left):
            raise _absent(tower, f"has {part!r} in its name", left)
        left = [name for name in left if part not in name]
    if not left:
        raise _absent(rest, f"is without {' and '.join(map(repr, parts.values()))} in its name", [])


def _absent(tower: str, lacking: str, left: list[str]) -> ValueError:
    flag, switch = _FLAGS[tower]
    among = f" among {listing(left, 4)}" if left else ""
    return ValueError(
        f"no tower would get the flag {flag!r}, since no parameter{among} {lacking}; rename the "
        f"tower, unset {switch!r}, or give gradtx.partition labels of your own"
    )


def tower_chain(args: Any, model: nn.Module, filter_bias_and_bn: bool = True) -> Transform:
    """The chain of `create_optimizer`, for use with `functional_call`.

    >>> args = {"opt": "adam", "lr": 1e-3, "weight_decay": 0}
    >>> tx = gtx.recipes.tower_chain(args, torch.nn.Linear(2, 2))
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be the nn.Module itself; got a {type(model).__name__}")
    mask = weight_decay_mask(_undecayed(model)) if filter_bias_and_bn else None
    at_rate = _preset(args, mask, lookup(args, "opt", required=True))
    lr = number(lookup(args, "lr", required=True), "lr")
    text_lr = number(lookup(args, "text_lr") or 0, "text_lr", least=-math.inf)
    rates, parts = ({"visual": lr}, {"visual": "visual"}) if text_lr > 0 else ({}, {})
    if truth(lookup(args, "consider_fusion_module"), "consider_fusion_module"):
        rates["fusion"] = number(lookup(args, "fusion_lr", required=True), "fusion_lr")
        parts["fusion"] = "fusion_model"
    rest = "text" if text_lr > 0 else "base"
    rates[rest] = text_lr if text_lr > 0 else lr
    if not parts:
        return at_rate(lr)
    _refuse_absent_towers(model, parts, rest)
    labels = label({tower: _containing(part) for tower, part in parts.items()}, default=rest)
    return partition({tower: at_rate(rate) for tower, rate in rates.items()}, labels)


def create_optimizer(
    args: Any, model: nn.Module, filter_bias_and_bn: bool = True, *, fused: Fused = None
) -> Optimizer:
    """An optimizer with a rate for each tower, from a namespace, dataclass, mapping or config node.

    The flags are `opt`, `lr`, `weight_decay` and, where the optimizer has it, `momentum`; and
    optionally `opt_eps`, `opt_betas`, `text_lr`, `fusion_lr` and `consider_fusion_module`. A rate
    for a tower that the model lacks is refused.

    With `text_lr` above 0, names that contain `visual` get `lr`, and the rest `text_lr`. With
    `consider_fusion_module`, other names that contain `fusion_model` get `fusion_lr`. The groups
    are named `visual`, `fusion` and `text`, or without `text_lr`, `fusion` and `base`.
    `filter_bias_and_bn` keeps decay from biases, leaves of rank 0 or 1, and the names in
    `model.no_weight_decay()`.

    `opt` is a preset's name, in any case. `sgd` and `nesterov` mean SGD with Nesterov momentum,
    `momentum` means plain momentum, and `rmsprop` has `alpha=0.9`. The prefix `lookahead_` adds
    `lookahead` with timm's period of 6 and step of 0.5, and the prefix `fused` is ignored. Numbers
    and truth values may be text. `None`, `""`, `"none"`, `"null"` and `"???"` mean unset.

    >>> model = torch.nn.ModuleDict({k: torch.nn.Linear(2, 2) for k in ("visual", "bert")})
    >>> args = {"opt": "AdamW", "lr": "1e-4", "text_lr": 1e-5, "weight_decay": 0.02}
    >>> [(g["name"], g["lr"]) for g in gtx.recipes.create_optimizer(args, model).param_groups]
    [('visual', 0.0001), ('text', 1e-05)]
    """
    return Optimizer(model, tower_chain(args, model, filter_bias_and_bn), fused=fused)
