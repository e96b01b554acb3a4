"""A real optimizer class, for trainers and config systems that want one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

from gradtx.adapter.optimizer import Optimizer
from gradtx.api.transform import Transform
from gradtx.engine.choice import Fused


def optimizer_class(
    factory: Callable[..., Transform], *, names: nn.Module | None = None
) -> type[Optimizer]:
    """A subclass of `Optimizer` that is built as `cls(params, fused=None, **kwargs)`.

    Args:
        factory: Makes the chain from `kwargs`. A preset will do.
        names: The model, if the class will get its parameters without names, as from Hugging
            Face's `Trainer` or `ZeroRedundancyOptimizer`, and the chain selects by name.

    >>> AdamW = gtx.optimizer_class(gtx.adamw)
    >>> opt = AdamW(torch.nn.Linear(2, 2).parameters(), lr=0.1)
    """
    if not callable(factory):
        raise TypeError(
            f"optimizer_class takes a function that makes a chain; got {factory!r}. For a fixed "
            "chain pass lambda: tx"
        )

    class Built(Optimizer):
        def __init__(self, params: Any, *args: Any, fused: Fused = None, **kwargs: Any) -> None:
            params = list(params) if isinstance(params, Iterator) else params
            if isinstance(params, list):
                params = [_without(item, kwargs) for item in params]
            super().__init__(params, factory(*args, **kwargs), fused=fused, names=names)

        def __reduce_ex__(self, protocol: Any) -> Any:
            if type(self) is not Built:  # A subclass has a name that pickle can find.
                return super().__reduce_ex__(protocol)
            return object.__new__, (Optimizer,), self.__getstate__()

    Built.__name__ = Built.__qualname__ = getattr(factory, "__name__", "Optimizer").strip("<>")
    return Built


def _without(group: Any, kwargs: Mapping[str, Any]) -> Any:
    # ZeroRedundancyOptimizer copies the keywords into every group. They are the factory's.
    if not isinstance(group, Mapping):
        return group
    return {k: v for k, v in group.items() if not (k in kwargs and kwargs[k] is v)}
