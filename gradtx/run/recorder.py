"""Records a tape by running a function on example tensors."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import optree
import torch
from torch import Tensor

from gradtx.core.torch_private import Spy, mutates
from gradtx.graph.nodes import Call, Port, Span, Tape, Value
from gradtx.step.checks import Overwrites
from gradtx.step.watch import NotElementwise, ReadsValues, is_pointwise, name_of, tensors_in

# Their results do not depend on their tensor argument's values.
_FACTORIES = {"lift_fresh", "new_full", "new_ones", "new_zeros"}
# Where a result goes is the back end's business.
_PLACEMENT = ("device", "layout", "pin_memory", "non_blocking")
_lock = threading.RLock()


@contextmanager
def building() -> Iterator[None]:
    """For making what outlasts a step. One thread at a time, as torch's modes share some books."""
    with _lock, torch.inference_mode(False), torch.no_grad():
        yield


class HiddenDraws(ValueError):
    """A rule draws from a hidden generator, so what it did once cannot be replayed."""


class Recorder:
    """Record inside `with recorder.recording():`, then call `finish`.

    Args:
        elementwise: Raise `NotElementwise` at any call that does not treat each element alone.
        scalars: The keys of tensors that become inputs if they are read, by their ids.
    """

    def __init__(self, elementwise: bool, scalars: Mapping[int, Hashable] | None = None) -> None:
        #: Whom to blame for what is being recorded.
        self.author = ""
        self._elementwise, self._scalars = elementwise, {} if scalars is None else scalars
        self._inputs: list[Port] = []
        self._calls: list[Call] = []
        self._constants: dict[Value, Tensor] = {}
        self._captured: dict[Value, Tensor] = {}
        # Holding each tensor keeps its id unique.
        self._seen: dict[int, tuple[Value, Tensor]] = {}
        self._borrowed: set[Value] = set()
        # Each stage that reads a 16-bit parameter widens it, but once is enough.
        self._casts: dict[tuple[Value, torch.dtype], Value] = {}
        self._paused = False

    def recording(self) -> Spy:
        return Spy(self._on_call)

    @contextmanager
    def pausing(self) -> Iterator[None]:
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def _define(self, tensor: Tensor) -> Value:
        value = Value(len(self._seen), tensor.dtype, tuple(tensor.shape))
        self._seen[id(tensor)] = value, tensor
        return value

    def input(self, key: Hashable, example: Tensor, span: Span) -> None:
        """Let a tensor stand for an input."""
        self._inputs.append(Port(key, self._define(example), span))
        self._borrowed.add(self._inputs[-1].value)

    def protect(self, tensor: Tensor) -> None:
        """Refuse writes to a computed tensor too, since rules read it as they read an input."""
        self._borrowed.add(self._value(tensor))

    def _value(self, item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item
        if id(item) not in self._seen:
            if id(item) in self._scalars:
                self.input(self._scalars[id(item)], item, "scalar")
            elif self._elementwise and item.ndim:
                raise NotElementwise(f"uses a tensor of its own, of shape {tuple(item.shape)}")
            else:
                self._captured[self._define(item)] = item
        return self._seen[id(item)][0]

    def _on_host(self, item: Any) -> Any:
        """Tapes are recorded on the CPU, also where a rule reads its own tensor from a device."""
        if not isinstance(item, Tensor) or item.is_cpu:
            return item
        own = item.is_floating_point() and self._value(item) not in self._constants
        return torch.ones_like(item, device="cpu") if own or item.is_meta else item.cpu()

    def _on_call(self, op: Any, args: Any, kwargs: Any) -> Any:
        if self._paused:
            return op(*args, **kwargs)
        name = name_of(op)
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise HiddenDraws(
                f"{self.author} calls {name}, but a rule must be pure; declare draws = 1, and use "
                "x.normal() or x.uniform()"
            )
        if mutates(op):
            target = kwargs.get("out", args[0] if args else None)
            if any(self._value(tensor) in self._borrowed for tensor in tensors_in(target)):
                raise Overwrites(self.author, f"a tensor that it reads, by {name}")
            if self._elementwise:
                raise NotElementwise(f"calls {name}")
            raise ValueError(f"{self.author} calls {name}, but a rule must be pure; drop the _")
        # Making or handling single numbers is harmless.
        single = self._elementwise and not is_pointwise(op, args)
        if single and name not in _FACTORIES and any(t.ndim for t in tensors_in(args)):
            raise NotElementwise(f"calls {name}")
        result = self.add(name, op, args, kwargs)
        if self._elementwise and not isinstance(result, Tensor):
            raise NotElementwise(f"calls {name}")
        if (single or (self._elementwise and name == "lift_fresh")) and result.ndim:
            raise NotElementwise(f"makes a tensor of shape {tuple(result.shape)}")
        return result

    def add(self, name: str, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Make a call, and record it as one operation."""
        named: Any = ((), {})
        if name not in _FACTORIES:
            named = optree.tree_map(self._value, (tuple(args), dict(kwargs)))  # type: ignore[arg-type]
        with self.pausing():
            if not all([tensor.is_cpu for tensor in tensors_in((args, kwargs))]):
                args, kwargs = optree.tree_map(self._on_host, (args, kwargs))  # type: ignore[arg-type,assignment]
            result = op(*args, **kwargs)
        tensors = result if isinstance(result, (list, tuple)) else [result]
        if not all(isinstance(tensor, Tensor) for tensor in tensors):
            raise ReadsValues(name)
        reads = tuple(leaf for leaf in optree.tree_leaves(named) if isinstance(leaf, Value))
        if name in ("alias", "detach"):
            self._seen[id(result)] = reads[0], result
        elif self._elementwise and name == "_to_copy" and (reads[0], result.dtype) in self._casts:
            self._seen[id(result)] = self._casts[reads[0], result.dtype], result
        elif all(value in self._constants for value in reads):
            self._constants.update({self._define(tensor): tensor for tensor in tensors})
        else:
            ignored = (*_PLACEMENT, "memory_format") if self._elementwise else _PLACEMENT
            options = {k: v for k, v in named[1].items() if k not in ignored}
            results = tuple(map(self._define, tensors))
            self._calls.append(Call(name, op, named[0], options, results, reads))
            if name == "_to_copy":
                self._casts[reads[0], result.dtype] = results[0]
            if getattr(op, "is_view", False) and reads[0] in self._borrowed:
                self._borrowed.update(results)
        return result

    @property
    def captures(self) -> bool:
        """Whether it has met a tensor from outside."""
        return bool(self._captured)

    def key_of(self, tensor: Tensor) -> Hashable | None:
        """The key of the input that a tensor is, if any."""
        value = self._value(tensor)
        return next((port.key for port in self._inputs if port.value is value), None)

    def finish(self, outputs: Mapping[Hashable, tuple[Tensor, Span]]) -> Tape:
        """Name the results, and drop all that they do not depend on."""
        ports = []
        for key, (tensor, span) in outputs.items():
            if self._elementwise and span == "element" and self._value(tensor) in self._borrowed:
                # It must be read before the input that it shows is overwritten.
                tensor = self.add("clone", torch.clone, (tensor,), {})
            ports.append(Port(key, self._value(tensor), span))
        inputs, calls = tuple(self._inputs), tuple(self._calls)
        return Tape(inputs, (), calls, self._constants, self._captured).sliced(ports)
