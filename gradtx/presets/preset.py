"""What presets are built with."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, MutableSequence, Sequence
from typing import ParamSpec

from gradtx.api.routing import chain
from gradtx.api.transform import Transform
from gradtx.core.hyper import Hyper
from gradtx.core.secret import SecretKey
from gradtx.core.select import Selector
from gradtx.core.spelling import keyword_hints
from gradtx.transforms.penalties import add_decayed_weights
from gradtx.transforms.scaling import scale

P = ParamSpec("P")
Stages = Sequence[Transform | None]

#: Every preset, by name.
PRESETS: dict[str, Callable[..., Transform]] = {}


def preset(stages: Callable[P, Stages]) -> Callable[P, Transform]:
    """Chain the stages that a function lists, less any `None`. The chain prints as the call."""

    signature = inspect.signature(stages)
    keywords = list(signature.parameters)

    @functools.wraps(stages)
    def build(*args: P.args, **kwargs: P.kwargs) -> Transform:
        if hints := keyword_hints(kwargs, keywords):
            raise TypeError(f"{stages.__name__} takes {', '.join(keywords)}{hints}")
        made = [stage for stage in stages(*args, **kwargs) if stage is not None]
        tx = chain(*made)
        secrets = _secrets(made)
        positional = tuple([secrets.get(keywords[n], _kept(a)) for n, a in enumerate(args)])
        named = {k: secrets.get(k, _kept(v)) for k, v in kwargs.items()}
        object.__setattr__(tx, "_call", (stages.__name__, positional, named))
        return tx

    build.__signature__ = signature.replace(return_annotation="Transform")  # type: ignore[attr-defined]
    build.__annotations__ = {**stages.__annotations__, "return": Transform}
    PRESETS[stages.__name__] = build
    return build


def _secrets(stages: Sequence[Transform]) -> dict[str, object]:
    """What the chain prints in place of the arguments that its stages keep secret."""
    fields = [(name, getattr(stage, name)) for stage in stages for name in stage._fields]
    return {name: value for name, value in fields if isinstance(value, SecretKey)}


def _kept(value: object) -> object:
    # A copy, so that the caller's later edits do not change what the chain prints.
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, MutableSequence) else value


def ascent(maximize: bool) -> Transform | None:
    """The first stage of a preset that maximizes."""
    if maximize not in (False, True):
        raise ValueError(f"maximize must be True or False; got {maximize!r}")
    return scale(-1.0) if maximize else None


def decayed(rule: Transform, weight_decay: Hyper, mask: Selector, decoupled: bool) -> Stages:
    """`rule` with decay after it if `decoupled`, else with an L2 penalty before it."""
    decay = add_decayed_weights(weight_decay, mask)
    return [rule, decay] if decoupled else [decay, rule]
