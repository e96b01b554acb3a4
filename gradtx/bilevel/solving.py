"""Runs a user's solver where no derivative is recorded, whichever transforms surround the call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradtx.core.torch_private import FunctionHook, is_transformed, is_vmapped
from gradtx.core.trees.leaves import detach, leaves_of, with_marks

_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


def solve_detached(solve: Callable[..., Any], params: Any, args: tuple[Any, ...]) -> Any:
    """`solve(params, *args)` without history.

    Inside torch.func, a solver cannot call `backward`, use NumPy or, under vmap, read a value.
    Outside, a batch becomes a loop, and the transform's tensors in a closure may not work. A solver
    that fails in one place is run in the other, and the result is checked either way.
    """
    if not is_transformed():
        return _call(solve, params, args)
    first, second = (_inside, _outside) if is_vmapped() else (_outside, _inside)
    try:
        return first(solve, params, args)
    except Exception as first_error:
        try:
            return second(solve, params, args)
        except RuntimeError as error:
            if str(error) == str(first_error):
                raise
            raise RuntimeError(
                "implicit: solve failed both inside torch.func and outside it; if it closes over "
                "tensors of the transformed function, pass those in args. The errors were:\n"
                f"{first_error}\n{error}"
            ) from error


def _inside(solve: Callable[..., Any], params: Any, args: tuple[Any, ...]) -> Any:
    with FunctionHook(_refuse_setting_data):
        return _call(solve, params, args)


def _refuse_setting_data(function: Any, args: Any, kwargs: Any) -> Any:
    # Under torch.func.grad, torch allows it and then crashes the process.
    if function == _SET_DATA:
        raise RuntimeError("a tensor's .data cannot be set under torch.func")
    return function(*args, **kwargs)


def _outside(solve: Callable[..., Any], params: Any, args: tuple[Any, ...]) -> Any:
    leaves, structure = leaves_of(detach((params, args)))
    call = _TreeCall(solve, structure)
    results = _OutsideTransforms.apply(call, *leaves)
    return call.result_structure.unflatten(results)


def _call(solve: Callable[..., Any], params: Any, args: tuple[Any, ...]) -> Any:
    # The start is copied, since solve may overwrite it, and it may also be one of args.
    start = _copied(params)
    with torch.enable_grad():
        # The result may be a module's own weights, which the next member of a batch overwrites.
        return _copied(solve(start, *detach(args)))


def _copied(tree: Any) -> Any:
    leaves, structure = leaves_of(detach(tree))
    return structure.unflatten(
        with_marks(leaf.clone(), leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves
    )


class _TreeCall:
    """The solver as a function from leaves to leaves."""

    def __init__(self, solve: Callable[..., Any], structure: Any) -> None:
        self.solve, self.structure = solve, structure
        self.result_structure: Any = None

    def __call__(self, *leaves: Any) -> tuple[Any, ...]:
        params, args = self.structure.unflatten(leaves)
        results, self.result_structure = leaves_of(_call(self.solve, params, args))
        return tuple(results)


class _OutsideTransforms(torch.autograd.Function):
    """Makes a call on plain tensors: once, or once for each member of a batch."""

    @staticmethod
    def forward(call: _TreeCall, *leaves: Any) -> tuple[Any, ...]:
        return call(*leaves)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, axes: Any, *inputs: Any) -> tuple[tuple[Any, ...], tuple[int | None, ...]]:
        def member(i: int) -> list[Any]:
            pairs = zip(inputs, axes, strict=True)
            return [item.select(axis, i) if isinstance(axis, int) else item for item, axis in pairs]

        members = [_OutsideTransforms.apply(*member(i)) for i in range(info.batch_size)]
        results = tuple(_stacked(column) for column in zip(*members, strict=True))
        return results, tuple(0 if isinstance(leaf, Tensor) else None for leaf in results)


def _stacked(column: tuple[Any, ...]) -> Any:
    if isinstance(column[0], Tensor):
        return torch.stack(column)
    if any(leaf is not column[0] and leaf != column[0] for leaf in column):
        raise ValueError(
            f"implicit: under vmap, solve returned a {type(column[0]).__name__} that differs "
            "between members; return it as a tensor"
        )
    return column[0]
