"""Tracing a method again, cheaply: if it makes the same torch calls, the old trace is reused."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from gradtx.graph.methods import ABOUT_DTYPE_OR_DEVICE, Argument, MethodTracer, Trace
from gradtx.graph.nodes import Kind
from gradtx.graph.tracer import Captured, example

_UNCHANGING = (bool, int, float, str, type(None), torch.dtype, torch.device)


class _Call(NamedTuple):
    """A call of one of torch's functions, which gave one new tensor."""

    signature: Hashable
    shape: tuple[int, ...]
    dtype: torch.dtype


class _Log(NamedTuple):
    calls: list[_Call]
    #: What the method read and returned.
    ending: object


class _Expired(Tensor):
    """What a stand-in becomes when its trace ends, in case the rule has kept it."""

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a stand-in from a trace>"

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(
            "a rule has kept a tensor from an earlier call in a Python variable, but that was only "
            "a stand-in without values; keep it in slots(), tallies() or shared() instead"
        )


class RepeatingTracer(MethodTracer):
    """While the calls are those of an `earlier` trace, it puts off recording them.

    If they all are, the result is that trace itself.
    """

    def __init__(self, pointwise: bool, earlier: Trace | None = None) -> None:
        super().__init__(pointwise)
        #: None once the calls differ.
        self._earlier = earlier if earlier is not None and earlier.log is not None else None
        self._put_off: list[tuple[Any, Any, Any, Tensor]] = []
        self._calls: list[_Call] = []
        #: What stands for each argument and result in a signature, by its id.
        self._names: dict[int, Hashable] = {}
        self._is_comparable, self._is_inside_call = True, False

    def argument(self, key: Hashable, form: Argument, stand_in: Tensor | None = None) -> Tensor:
        tensor = super().argument(key, form, stand_in)
        self._names[id(tensor)] = key, form
        return tensor

    def _signature(self, item: Any) -> Hashable:
        if type(item) in (tuple, list):
            return tuple([self._signature(part) for part in item])
        if type(item) in _UNCHANGING:
            return repr(item)  # It tells 1 from True, and 0.0 from -0.0.
        if id(item) not in self._names:  # Such as a tensor from elsewhere, or an array.
            self._is_comparable = False
        return self._names.get(id(item))

    def _recorded(self, function: Any, args: Any, kwargs: Any) -> Any:
        self._is_inside_call = True
        try:
            return super()._on_function(function, args, kwargs)
        finally:
            self._is_inside_call = False

    def _catch_up(self) -> None:
        self._earlier, calls, self._put_off = None, self._put_off, []
        for function, args, kwargs, given in calls:
            known = self._known[id(self._recorded(function, args, kwargs))]
            self._known[id(given)] = known._replace(tensor=given)

    def _expected(self, signature: Hashable) -> _Call | None:
        calls, n = () if self._earlier is None else self._earlier.log.calls, len(self._calls)
        is_same = self._is_comparable and n < len(calls) and calls[n].signature == signature
        return calls[n] if is_same else None

    def _on_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        if not self._recording or self._is_inside_call or function in ABOUT_DTYPE_OR_DEVICE:
            return super()._on_function(function, args, kwargs)
        self._note_autograd(function)
        signature = function, self._signature(args), self._signature(list(kwargs.items()))
        if (call := self._expected(signature)) is not None:
            result = example(call.shape, call.dtype)
            self._put_off.append((function, args, kwargs, result))
        else:
            self._catch_up()
            result = self._recorded(function, args, kwargs)
            if (
                id(result) in self._names
                or id(result) not in self._known
                or self.is_constant(result)
            ):
                self._is_comparable = False
                return result
            call = _Call(signature, self.value_of(result).shape, self.value_of(result).dtype)
        self._names[id(result)] = len(self._calls)
        self._calls.append(call)
        return result

    def _on_operator(self, op: Any, args: Any, kwargs: Any) -> Any:
        if self._recording and not self._is_inside_call:  # An extension has called it.
            self._is_comparable = False
            if self._put_off:  # Nothing can be recorded from in here.
                self.give_up(f"has begun to call {op}")
        return super()._on_operator(op, args, kwargs)

    def add(
        self, name: str, op: Any, args: Any, kwargs: Mapping[str, Any], kind: Kind | None = None
    ) -> Any:
        if not self._is_inside_call:
            self._is_comparable = False
            self._catch_up()
        return super().add(name, op, args, kwargs, kind)

    def traced(self, call: Callable[[], tuple[Mapping[Any, Tensor], Mapping[str, Any]]]) -> Trace:
        trace = super().traced(call)
        real = {*self.constants, *[p.value for p in self.inputs if isinstance(p.key, Captured)]}
        stand_ins = [known.tensor for known in self._known.values() if known.value not in real]
        for tensor in (*stand_ins, *[result for *_, result in self._put_off]):
            tensor.__class__ = _Expired
        return trace

    def finished(self, tensors: Mapping[Any, Tensor], notes: Mapping[str, Any]) -> Trace:
        returned = [(key, self._signature(tensor)) for key, tensor in tensors.items()]
        kinds = [(name, type(note), vars(note)) for name, note in notes.items()]
        log = _Log(self._calls, (list(self._arguments), self.asked, returned, kinds))
        if self._is_comparable and self._earlier is not None and self._earlier.log == log:
            return self._earlier
        self._catch_up()
        trace = super().finished(tensors, notes)
        return replace(trace, log=log) if self._is_comparable else trace
