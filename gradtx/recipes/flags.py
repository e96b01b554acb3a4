"""Flags as command lines and YAML deliver them. Each reader names the flag that it cannot read."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True)
_TRUTH |= dict.fromkeys(("false", "no", "off", "0"), False)


def lookup(args: Any, name: str, required: bool = False) -> Any:
    """A flag of a namespace, dataclass, mapping or OmegaConf node. An unset one is None."""
    try:
        value = args.get(name) if isinstance(args, Mapping) else getattr(args, name, None)
    except Exception as error:  # OmegaConf resolves interpolations here.
        raise ValueError(f"cannot read the flag {name!r}: {error}") from error
    if isinstance(value, str) and value.strip().lower() in ("", "none", "null", "???"):
        value = None
    if value is None and required:
        raise ValueError(f"the flag {name!r} is missing; add it to the arguments")
    return value


def number(value: Any, name: str, least: float = 0.0) -> float:
    try:
        result = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        result = math.nan
    if not (math.isfinite(result) and result >= least):
        raise ValueError(f"the flag {name!r} must be a number in [{least:g}, inf); got {value!r}")
    return result


def numbers(value: Any, name: str) -> tuple[float, ...]:
    """A list of numbers, or text such as "0.9, 0.98"."""
    if isinstance(value, str):
        value = re.findall(r"[^\s,()\[\]]+", value)
    if not hasattr(value, "__len__") or len(value) < 2:
        raise ValueError(
            f"the flag {name!r} must be two numbers, as in [0.9, 0.999]; got {value!r}"
        )
    return tuple(number(part, name) for part in value)


def truth(value: Any, name: str) -> bool:
    text = "false" if value is None else word(value)
    if text not in _TRUTH:
        raise ValueError(f"the flag {name!r} must be true or false; got {value!r}")
    return _TRUTH[text]


def word(value: Any) -> str:
    return str(value).strip().lower()
