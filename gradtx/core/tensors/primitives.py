"""Functions of gradtx's own that the tracer records as one operation, rather than look inside."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

F = TypeVar("F", bound=Callable[..., Tensor])

#: Each function's name in a graph.
PRIMITIVES: dict[Callable[..., Tensor], str] = {}


def primitive(name: str) -> Callable[[F], F]:
    """Declares one. Its first argument is a tensor, and all are positional."""

    def declare(function: F) -> F:
        @functools.wraps(function)
        def dispatch(first: Tensor, *others: Any) -> Tensor:
            if not torch.compiler.is_compiling() and has_torch_function_unary(first):
                return handle_torch_function(dispatch, (first,), first, *others)  # type: ignore[no-any-return]
            return function(first, *others)

        PRIMITIVES[dispatch] = name
        return cast(F, dispatch)

    return declare
