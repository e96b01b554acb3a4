"""`opt.state[p]`: a dict under gradtx's keys that also answers to torch's."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Mapping, MutableMapping
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from typing_extensions import Self

from gradtx.adapter.counterparts import COUNTERPARTS, TORCH_NAMES, torch_name
from gradtx.core.tensors.scales import as_stored
from gradtx.core.tensors.storage import SCALE
from gradtx.core.torch_private import register_as_dict
from gradtx.routing.stage import rule_name

#: Stored under this key is the count of the parameter's gradients.
STEP = "step"


def stored(entry: Mapping[str, Any]) -> dict[str, Any]:
    """A plain dict of all that an entry of `opt.state` holds, as a checkpoint has it."""
    return dict(dict.items(entry) if isinstance(entry, ParameterState) else entry)


def as_count(value: Any) -> Tensor:
    """A step count as gradtx keeps it. torch's are floats."""
    if isinstance(value, Tensor) and value.dtype is torch.int64 and not value.ndim:
        return value
    if not (float(value).is_integer() and value >= 0):
        raise ValueError(f"a parameter's step must be a whole number, 0 or more; got {value!r}")
    return torch.tensor(int(value), device=value.device if isinstance(value, Tensor) else "cpu")


def as_slot(value: Any) -> Any:
    """A tensor of torch's state as gradtx keeps it: dense and real."""
    if not isinstance(value, Tensor):
        return value
    value = value.to_dense() if value.is_sparse else value
    return torch.view_as_real(value.resolve_conj()) if value.is_complex() else value


def _rank(count_key: str) -> int:
    """Which of several counts is the optimizer's own: the lowest. From 3 on, none is."""
    rule = rule_name(count_key.removesuffix("/count"))
    if rule == "trace":
        return 2
    return 0 if rule in COUNTERPARTS else 1 if rule.startswith("scale_by") else 3


def _agree(a: object, b: object) -> bool:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return False
    return a is b or a.is_meta or b.is_meta or a.tolist() == b.tolist()


if TYPE_CHECKING:
    _OpenDict = dict[str, Any]
else:

    class _OpenDict(MutableMapping, dict):
        """A dict whose `get`, `items`, `pop` and so on go through the methods of its subclass."""

        __slots__ = ()


class ParameterState(_OpenDict):
    """It stores what a checkpoint has, and a step reads that through `dict`'s own methods.

    For everyone else, `step` is the count that the maths uses, torch's names lead to the slots,
    and iterating leaves out the counts that say the same as `step`.
    """

    __slots__ = ("is_complex",)

    def __init__(self, entries: Mapping[str, Any] | None = None, is_complex: bool = False) -> None:
        dict.__init__(self, stored(entries or {}))
        self.is_complex = is_complex

    def _counts(self) -> list[str]:
        return [k for k in dict.keys(self) if isinstance(k, str) and k.endswith("/count")]

    def _step_key(self) -> str:
        return min([key for key in self._counts() if _rank(key) < 3], key=_rank, default=STEP)

    def _like_step(self) -> list[str]:
        """The keys of the counts that agree with `step`."""
        step = dict.get(self, self._step_key())
        return [key for key in (STEP, *self._counts()) if _agree(dict.get(self, key), step)]

    def _keys_for(self, name: object) -> list[Any]:
        if name == STEP:
            return [self._step_key()]
        ours = [k for k in dict.keys(self) if torch_name(k) == name] if name in TORCH_NAMES else []
        return ours or [name]

    def _key_for(self, name: str) -> str:
        key, *others = self._keys_for(name)
        if others:
            raise KeyError(f"{name!r} could be any of {[key, *others]}; use one of those keys")
        return key

    def __getitem__(self, name: str) -> Any:
        key = self._key_for(name)
        value = dict.__getitem__(self, key)
        if key != name and dict.__contains__(self, key + SCALE):
            raise TypeError(
                f"{name!r} is stored as int8 levels under {key!r}, which are not its values; "
                "assign a float tensor to it, or use opt.reset_state() or opt.replace_param()"
            )
        as_complex = self.is_complex and key != name and value.ndim
        return torch.view_as_complex(value) if as_complex else value

    def __setitem__(self, name: str, value: Any) -> None:
        key = self._key_for(name)
        if name == STEP:
            count = as_count(value)
            others = {other: count.clone() for other in self._like_step() if other != key}
            dict.update(self, {**others, key: count})
        elif key == name:
            dict.__setitem__(self, key, value)
        elif value is None:  # As SGD's momentum is reset.
            del self[name]
        elif dict.__contains__(self, key + SCALE):
            parts = as_stored(torch.int8, as_slot(value).float())
            dict.update(self, {key + suffix: part for suffix, part in parts.items()})
        else:
            dict.__setitem__(self, key, as_slot(value))

    def __delitem__(self, name: str) -> None:
        key = self._key_for(name)
        also = []
        if name == STEP:
            also = self._like_step()
        elif key != name:
            also = [f"{key}{SCALE}"]
        dict.__delitem__(self, key)
        for other in also:
            dict.pop(self, other, None)

    def __contains__(self, name: object) -> bool:
        return dict.__contains__(self, self._keys_for(name)[0])

    def __iter__(self) -> Iterator[str]:
        hidden = set(self._like_step()) - {STEP} if dict.__contains__(self, STEP) else ()
        return iter([key for key in dict.keys(self) if key not in hidden])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __bool__(self) -> bool:
        return dict.__len__(self) > 0

    def clear(self) -> None:
        dict.clear(self)

    def __repr__(self) -> str:
        return repr(dict(self.items()))

    def __ior__(self, other: Any) -> Self:  # type: ignore[override,misc]
        self.update(other)
        return self

    def copy(self) -> ParameterState:
        return ParameterState(self, self.is_complex)

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> ParameterState:
        return ParameterState(deepcopy(stored(self), memo), self.is_complex)

    def __reduce_ex__(self, protocol: object) -> Any:
        # The one class of dict that `torch.load(weights_only=True)` will build.
        return OrderedDict, (), None, None, iter(dict.items(self))


register_as_dict(ParameterState)
