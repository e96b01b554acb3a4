"""Hyperparameters: how a field is declared, checked, and turned into this step's number."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import MISSING
from numbers import Integral, Real
from typing import Any, ClassVar, Protocol, TypeAlias, runtime_checkable

import torch
from torch import Tensor

from gradtx.core.record import Record, cleaned
from gradtx.core.spelling import refuse_text
from gradtx.core.tensors.device import CPU, moved, scalar_device
from gradtx.core.torch_private import is_transformed


@runtime_checkable
class Schedule(Protocol):
    """The type of any function from the step, a 0-d float64 tensor, to a hyperparameter's value."""

    def __call__(self, step: Tensor, /) -> float | Tensor: ...


ANY = "(-inf, inf)"


class Spec:
    """What one hyperparameter may hold. See `hyper`."""

    def __init__(
        self,
        within: str = "[0, inf)",
        size: int | None = None,
        group: bool = False,
        off: bool = False,
        none: float | None = None,
        ahead: int = 0,
        words: tuple[str, ...] = (),
    ) -> None:
        self.within, self.size, self.group, self.off, self.none = within, size, group, off, none
        self.ahead, self.words = ahead, words
        self.low, self.high = (float(end) for end in within[1:-1].split(","))

    def clean(self, value: Any, where: str) -> Any:
        """The value as it is stored, with containers copied. Raises if it is not valid."""
        if isinstance(value, str) and self.words:
            word = re.sub(r"[\s-]+", "_", value.strip().lower())
            if word not in self.words:
                raise ValueError(f"{where} must be numbers, or one of {self.words}; got {value!r}")
            return word
        if isinstance(value, Mapping):
            return {str(k): self._one(v, f"{where}[{k!r}]") for k, v in value.items()}
        if self.size is None:
            return self._one(value, where)
        refuse_text(value, where)
        if isinstance(value, str) or not hasattr(value, "__len__") or len(value) != self.size:
            raise ValueError(f"{where} must be {self.size} values in {self.within}; got {value!r}")
        return tuple(self._one(part, f"{where}[{i}]") for i, part in enumerate(value))

    def _one(self, value: Any, where: str) -> Any:
        if isinstance(value, Tensor):
            if value.ndim or value.is_complex():
                raise ValueError(
                    f"{where} must be a real 0-d tensor; got shape {tuple(value.shape)} and "
                    f"{value.dtype}. To try several values, build the chain inside torch.func.vmap"
                )
            if not is_transformed() and value.is_cpu and type(value) is Tensor:
                self.check(value.item(), where)
            return value
        if isinstance(value, Real) and not isinstance(value, bool):
            self.check(float(value), where)
            return int(value) if isinstance(value, Integral) else float(value)
        if isinstance(value, Adaptive) or callable(value):
            return value
        if value is None and self.none is not None:
            return None
        refuse_text(value, where)
        raise TypeError(f"{where} must be a number, a 0-d tensor or a schedule; got {value!r}")

    def check(self, number: float, where: str) -> None:
        """Raise unless the number is in range. NaN never is."""
        above = number >= self.low if self.within[0] == "[" else number > self.low
        below = number <= self.high if self.within[-1] == "]" else number < self.high
        if not (above and below):
            raise ValueError(f"{where} must be in {self.within}; got {number!r}")


def hyper(
    default: Any = MISSING,
    within: str = "[0, inf)",
    *,
    size: int | None = None,
    group: bool = False,
    off: bool = False,
    none: float | None = None,
    ahead: int = 0,
    words: tuple[str, ...] = (),
) -> Any:
    """Declare a field of a `Rule` that may be a float, a 0-d tensor or a schedule.

    Args:
        default: The default value. Without one the field is required.
        within: The valid interval, such as `"[0, 1)"`.
        size: The field is a tuple of this many values, as `betas` is.
        group: In the adapter, a parameter group's key of the same name replaces it. An `lr` that
            is not its leaves' learning rate, and differs from it, is left alone.
        off: At 0 the stage does nothing, so it is left out and holds no state.
        none: The number that `None` stands for. Without it, `None` is refused.
        ahead: A schedule is read this many steps ahead.
        words: Text that may stand in its place. `x` then lacks it, and the rule reads `self`.
    """
    spec = Spec(within, size, group, off, none, ahead, words)
    return cleaned(spec.clean, default, spec=spec)


def is_whole(value: Any, least: int) -> bool:
    """Whether this is a whole number, such as 3 or 3.0, of `least` or more."""
    exact = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    return exact and not isinstance(value, bool) and value >= least


def whole(default: Any = MISSING, least: int = 1, optional: bool = False) -> Any:
    """Declare a field that is a plain whole number, such as a count of steps.

    It may be None if that is its default, or if it is `optional`.
    """

    def clean(value: Any, where: str) -> Any:
        if value is None and (optional or default is None):
            return None
        refuse_text(value, where)
        if not is_whole(value, least):
            raise ValueError(f"{where} must be a whole number, {least} or more; got {value!r}")
        return int(value)

    return cleaned(clean, default)


class _NoSeed(int):
    """A seed that nobody chose, as older pickles have it among an optimizer's defaults."""


Seed: TypeAlias = int | Tensor


def tensor_seed(value: Tensor, where: str) -> Tensor:
    """A seed that is given as a tensor, in int64."""
    if value.ndim or value.is_floating_point() or value.is_complex():
        raise ValueError(
            f"{where} must be a whole number or a 0-d integer tensor; got {value.dtype} of "
            f"shape {tuple(value.shape)}. For several, build the chain inside torch.func.vmap"
        )
    return value.to(torch.int64)


def seed_field() -> Any:
    """Declare the field `seed`: a whole number, 0 by default, or a 0-d integer tensor.

    A number starts the seed in the state. A tensor, which vmap may batch, is read at each step.
    For noise that must stay secret, use `secret_field`.
    """
    clean_number = whole(least=0).metadata["clean"]

    def clean(value: Any, where: str) -> Any:
        if isinstance(value, Tensor):
            return tensor_seed(value, where)
        return 0 if value is None else clean_number(value, where)

    return cleaned(clean, 0)


def seed_now(given: object, held: Tensor) -> Tensor:
    """The seed at this step, from the field `seed` and the one that the state holds."""
    return moved(given, held.device) if isinstance(given, Tensor) else held


def as_dtype(value: Any) -> Any:
    """A dtype for its name, such as "bfloat16", "torch.bfloat16" or "bf16"; else `value` itself."""
    name = value.strip().lower().removeprefix("torch.") if isinstance(value, str) else ""
    found = vars(torch).get(re.sub(r"^(b?)fp?(?=\d)", r"\1float", name))
    return found if isinstance(found, torch.dtype) else value


def choice(default: Any, *others: Any) -> Any:
    """Declare a field that has one of a few values, the first by default. A dtype may be named."""

    def clean(value: Any, where: str) -> Any:
        value = as_dtype(value) if isinstance(default, torch.dtype) else value
        if value not in (default, *others):
            raise ValueError(f"{where} must be one of {[default, *others]}; got {value!r}")
        return value

    return cleaned(clean, default)


def flag(default: bool = False) -> Any:
    """Declare a field that is true or false. Text such as "false" is refused, not taken as true."""
    return choice(default, not default)


class Tunable(Record):
    """A record with hyperparameter fields."""

    _specs: ClassVar[dict[str, Spec]] = {}

    def __init_subclass__(cls, init: bool = True) -> None:
        super().__init_subclass__(init)
        fields = cls._fields.items()
        cls._specs = {name: f.metadata["spec"] for name, f in fields if "spec" in f.metadata}

    def __post_init__(self) -> None:
        for name in self._specs:
            if isinstance(getattr(self, name), Mapping) and getattr(self, "labels", None) is None:
                raise ValueError(
                    f"{type(self).__name__}: {name} has a value per label, but no labels say which "
                    "leaves get which; pass labels= where the stage takes it, or use partition()"
                )
        super().__post_init__()


class _Values:
    """`types.SimpleNamespace`, which torch.compile cannot trace."""

    def __init__(self, values: dict[str, Tensor]) -> None:
        for name, value in values.items():
            setattr(self, name, value)


class ScheduleRecord(Tunable):
    """A schedule that is also immutable data."""

    def __call__(self, step: float | Tensor) -> Tensor:
        step = as_scalar(step, scalar_device(step.device) if isinstance(step, Tensor) else CPU)
        values = {name: value_at(getattr(self, name), step) for name in self._specs}
        return self.at(step, _Values(values))

    def at(self, step: Tensor, x: Any) -> Tensor:
        """The value at `step`. `x` has the hyperparameter fields as 0-d float64 tensors."""
        raise NotImplementedError


class Adaptive(Tunable):
    """A hyperparameter with a memory, which events move between steps."""

    events: ClassVar[Sequence[str]] = ()

    def start(self) -> dict[str, float | int]:
        """The memory before any event."""
        raise NotImplementedError

    def at(self, step: Tensor, memory: dict[str, Tensor]) -> Tensor:
        """The value at `step`."""
        raise NotImplementedError

    def hear(
        self, step: Tensor, memory: dict[str, Tensor], events: dict[str, Any]
    ) -> dict[str, Tensor]:
        """The memory after `events`."""
        raise NotImplementedError


Hyper: TypeAlias = float | Tensor | Schedule | ScheduleRecord | Adaptive


def values_in(given: Any) -> list[Any]:
    """A hyperparameter's value for each label, or the one that it has for all."""
    return list(given.values()) if isinstance(given, dict) else [given]


def is_scheduled(value: Any) -> bool:
    """Whether the chain itself changes this value as training goes on."""
    if isinstance(value, dict):
        value = tuple(value.values())
    if isinstance(value, tuple):
        return any(is_scheduled(part) for part in value)
    return not (value is None or isinstance(value, (int, float, Tensor)))


def is_fixed(value: Any) -> bool:
    """Whether this value can never change: it holds only plain numbers."""
    if isinstance(value, dict):
        return all(is_fixed(part) for part in value.values())
    return value is None or isinstance(value, (int, float))


def is_zero(value: Any) -> bool:
    """Whether this is a plain 0. A tensor never is: its value is not read."""
    return isinstance(value, (int, float)) and value == 0


def as_scalar(value: Any, device: torch.device, what: str = "a schedule's result") -> Tensor:
    """A number or one-element tensor as a 0-d float64 tensor."""
    if isinstance(value, Tensor):
        if value.ndim:
            if value.numel() != 1:
                raise ValueError(f"{what} must be one number; got shape {tuple(value.shape)}")
            value = value.reshape(())
        return moved(value, device, torch.float64)
    if not isinstance(value, Real):
        raise TypeError(f"{what} must be a number or a 0-d tensor; got {value!r}")
    return torch.full((), float(value), dtype=torch.float64, device=device)


def value_at(value: Any, step: Tensor) -> Tensor:
    """A float, tensor or schedule as a 0-d float64 tensor, at `step`."""
    if isinstance(value, Adaptive):
        raise TypeError(f"{type(value).__name__} goes around a schedule, not inside one")
    if value is None:
        value = math.nan
    return as_scalar(value(step) if callable(value) else value, step.device)


def hyperparameters_of(record: Tunable) -> list[str]:
    """The names of the fields that were declared with `hyper`."""
    return list(record._specs)


def checked(value: Any, within: str, where: str) -> Any:
    """An argument that is treated as a hyperparameter, if it is valid."""
    return Spec(within).clean(value, where)
