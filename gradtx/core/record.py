"""Immutable data that prints as the call that made it."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from typing_extensions import dataclass_transform

from gradtx.core.spelling import keyword_hints, refuse_text
from gradtx.core.torch_private import constant_when_compiled

F = TypeVar("F", bound=Callable[..., Any])
R = TypeVar("R", bound="Record")
_ATOMS = (bool, int, float, str, type(None), torch.dtype, re.Pattern)
_vouched: set[object] = set()


def required(field: Any) -> Any:
    """Tells type checkers that a field, such as `hyper()`, has no default."""
    return field


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(required,))
class Record:
    """Subclasses declare fields as a frozen dataclass does, with no decorator.

    They do not pass `dataclasses.is_dataclass`, because OmegaConf takes such objects apart
    wherever Hydra puts one in a list or dict.
    """

    _fields: ClassVar[dict[str, dataclasses.Field[Any]]] = {}
    _positional_fields: ClassVar[tuple[str, ...]] = ()
    _plain_numbers: ClassVar[tuple[str, ...]] = ()
    _defaults: ClassVar[dict[str, Any]] = {}
    __signature__: ClassVar[inspect.Signature | None]
    _cleaners: ClassVar[tuple[tuple[str, Any], ...]] = ()

    def __init_subclass__(cls, init: bool = True) -> None:
        """`init=False` tells type checkers that the class is not called with its fields."""
        bases: list[Any] = [base for base in cls.__bases__ if issubclass(base, Record)]
        bases = [base for base in bases if base._fields]
        for base in bases:
            base.__dataclass_fields__ = base._fields
        try:
            # Only to collect the fields. Generating methods for every rule would slow the import.
            dataclasses.dataclass(init=False, eq=False, repr=False)(cls)
        finally:
            for base in bases:
                del base.__dataclass_fields__
        cls._fields = {field.name: field for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
        fields = cls._fields.items()
        cls._cleaners = tuple((k, f.metadata["clean"]) for k, f in fields if "clean" in f.metadata)
        cls._plain_numbers = tuple(k for k, f in fields if f.type in ("int", "float"))
        cls._positional_fields = tuple(k for k, f in fields if not f.kw_only)
        cls._defaults = {k: f.default for k, f in fields if f.default is not dataclasses.MISSING}
        delattr(cls, "__dataclass_fields__")
        if getattr(cls.__init__, "__wrapped__", cls.__init__) is Record.__init__:
            kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
            parameters = [
                inspect.Parameter(
                    k, kinds[bool(f.kw_only)], default=cls._defaults.get(k, inspect.Parameter.empty)
                )
                for k, f in sorted(fields, key=lambda item: bool(item[1].kw_only))
            ]
            cls.__signature__ = inspect.Signature(parameters)
            cls.__init__ = _init_of(cls, parameters)  # type: ignore[method-assign]
        else:
            cls.__signature__ = None

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        given = {name: args[n] for n, name in enumerate(self._positional_fields[: len(args)])}
        values = {**self._defaults, **given, **kwargs}
        if (
            len(given) < len(args)
            or any(k in given for k in kwargs)
            or set(values) != set(self._fields)
        ):
            try:
                inspect.signature(type(self)).bind(*args, **kwargs)
            except TypeError as error:
                call = f"{type(self).__name__}{type(self).__signature__}"
                raise TypeError(f"{call}: {error}{keyword_hints(kwargs, self._fields)}") from None
        for name in self._fields:
            object.__setattr__(self, name, values[name])
        self.__post_init__()

    def __post_init__(self) -> None:
        for name in self._plain_numbers:
            refuse_text(getattr(self, name), f"{type(self).__name__}: {name}")
        for name, clean in self._cleaners:
            where = f"{type(self).__name__}: {name}"
            object.__setattr__(self, name, clean(getattr(self, name), where))
        self.validate()

    def validate(self) -> None:
        """Raise if the fields do not go together. Called on construction."""

    def __setattr__(self, name: str, value: Any) -> None:
        raise dataclasses.FrozenInstanceError(
            f"cannot set {name!r}: {type(self).__name__} is immutable; build a new one"
        )

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, None)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and all(
            same(getattr(self, name), getattr(other, name))
            for name, field in self._fields.items()
            if field.compare
        )

    def __hash__(self) -> int:
        values = (getattr(self, name) for name, field in self._fields.items() if field.compare)
        return hash((type(self), *(v for v in values if isinstance(v, (int, float, str, Record)))))

    def __repr__(self) -> str:
        args, kwargs = [], {}
        for name, field in self._fields.items():
            value = getattr(self, name)
            if field.default is dataclasses.MISSING and not field.kw_only:
                args.append(value)
            elif not same(value, field.default):
                kwargs[name] = value
        return call_text(type(self).__name__, args, kwargs)


def _init_of(cls: type[Record], parameters: list[inspect.Parameter]) -> Callable[..., None]:
    """`Record.__init__` with one class's fields and types, which LightningCLI looks for there."""

    def __init__(self: Record, /, *args: Any, **kwargs: Any) -> None:
        Record.__init__(self, *args, **kwargs)

    types = {name: field.type for name, field in cls._fields.items()}
    first = inspect.Parameter("_self", inspect.Parameter.POSITIONAL_ONLY)
    typed = [p.replace(annotation=types[p.name]) for p in parameters]
    signature = inspect.Signature([first, *typed])
    functools.update_wrapper(__init__, cls, updated=())  # The types are names in the class's file.
    __init__.__name__, __init__.__annotations__ = "__init__", types
    vars(__init__).update(__wrapped__=Record.__init__, __signature__=signature)
    return __init__


def cleaned(clean: Any, default: Any = dataclasses.MISSING, **metadata: Any) -> Any:
    """A field whose value goes through `clean(value, where)` on construction."""
    return dataclasses.field(default=default, metadata={"clean": clean, **metadata})


def replace(record: R, **changes: Any) -> R:
    """A transform or schedule like this one, with other values for some fields."""
    return type(record)(**{**{name: getattr(record, name) for name in record._fields}, **changes})


def call_text(name: str, args: Any, kwargs: Mapping[str, Any]) -> str:
    """The source text of a call."""
    parts = [*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())]
    return f"{name}({', '.join(parts)})"


def vouch_for(item: F) -> F:
    """Note that a class or function is pure, and says truly what it does. gradtx's own are.

    Work on one is then shared between equal chains, and the checks for a rule's mistakes skip it.
    Such a rule must take its hyperparameters' values from `x`, never from `self`.
    """
    _vouched.add(item)
    return item


def vouch_for_subclasses(base: type[Record]) -> None:
    """Vouch for those that have been defined so far."""
    for cls in base.__subclasses__():
        vouch_for_subclasses(vouch_for(cls))


@constant_when_compiled
def is_vouched(item: object) -> bool:
    return item in _vouched


def plain_data(value: Any) -> tuple[type, object] | None:
    """A key that is equal for values that act alike, or None unless this is plain data.

    Plain data has no tensor, and only classes and functions that are vouched for. It never changes.
    """
    if isinstance(value, Record):
        if not is_vouched(type(value)):
            return None
        parts = [getattr(value, name) for name, field in value._fields.items() if field.compare]
    elif type(value) in (tuple, dict):
        parts = list(value.items() if isinstance(value, dict) else value)
    elif (
        type(value) in _ATOMS
        or isinstance(value, float)
        or (inspect.isfunction(value) and is_vouched(value))
    ):
        return type(value), value
    else:
        return None
    keys = tuple([plain_data(part) for part in parts])
    return None if any([key is None for key in keys]) else (type(value), keys)


def same(a: Any, b: Any) -> bool:
    """Equality that also covers tensors, by value, inside tuples and dicts."""
    if a is b:
        return True
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        both = isinstance(a, Tensor) and isinstance(b, Tensor)
        return both and a.device == b.device and torch.equal(a, b)
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    return bool(a == b)
