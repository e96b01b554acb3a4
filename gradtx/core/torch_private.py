"""Every private torch API that gradtx uses, so that a torch upgrade has one file to check."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar, cast

import torch
import torch.utils._cxx_pytree  # Shows classes registered with torch's pytree to optree.
from torch import Tensor, nn
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")


class _OwnVmap(threading.local):
    level: int | None = None


_own = _OwnVmap()


def constant_when_compiled(fn: F) -> F:
    """`torch.compiler.assume_constant_result`, without the second it takes to import Dynamo."""
    fn._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return fn


def call_outside_dynamo(function: Callable[..., T], *args: Any) -> T:
    """Under torch.compile: make this one call in Dynamo's graph. It must use only its arguments."""
    return torch._dynamo.nonstrict_trace(function)(*args)


def _level() -> int | None:
    return torch._C._functorch.maybe_current_level()


def own_vmap(function: Callable[[Tensor], T], batch: Tensor) -> T:
    """`vmap` over leaves whose flags agree. Those can be read, so `is_transformed` ignores it."""

    def noted(member: Tensor) -> T:
        before, _own.level = _own.level, _level()
        try:
            return function(member)
        finally:
            _own.level = before

    return torch.func.vmap(noted)(batch)


def as_batched(batch: Tensor) -> Tensor:
    """Inside `own_vmap`, one more tensor whose first axis it maps over."""
    assert _own.level is not None
    return torch._C._functorch._add_batch_dim(batch, 0, _own.level)


def is_transformed() -> bool:
    """Whether torch.func, forward-mode autograd or torch.compile is watching tensor operations."""
    return (
        torch.compiler.is_compiling()
        or (torch._C._are_functorch_transforms_active() and _level() != _own.level)
        or torch.autograd.forward_ad._current_level >= 0
    )


@constant_when_compiled
def is_vmapped() -> bool:
    """Whether this call is inside `vmap`, at any depth."""
    layers = torch._C._functorch.get_interpreter_stack() or ()
    return any(layer.key() == torch._C._functorch.TransformType.Vmap for layer in layers)


def only_grad_or_vmap() -> bool:
    """Whether no other transform is active, such as `jvp`, forward mode or `functionalize`."""
    if torch.compiler.is_compiling() or torch.autograd.forward_ad._current_level >= 0:
        return False
    kinds = torch._C._functorch.TransformType
    layers = torch._C._functorch.get_interpreter_stack() or ()
    return all([layer.key() in (kinds.Grad, kinds.Vmap) for layer in layers])


def has_storage(tensor: Tensor) -> bool:
    """The wrappers of torch's transforms have none, nor have the zeros that autograd makes up."""
    return torch._C._has_storage(tensor) and not tensor._is_zerotensor()  # type: ignore[attr-defined,no-any-return]


def hides_from_autograd(function: Any) -> bool:
    """In a `FunctionHook`: whether a call sets the grad mode, or is in an `autograd.Function`."""
    return function is torch._C._set_grad_enabled or not torch._C._is_fwd_grad_enabled()


def is_differentiated(tensor: Tensor) -> bool:
    """Whether a derivative may be taken through a tensor. vmap alone takes none."""
    if torch.compiler.is_compiling() or torch.autograd.forward_ad._current_level >= 0:
        return True
    while torch._C._functorch.is_batchedtensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.requires_grad or torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def raise_later(flag: Tensor, message: str) -> None:
    """Raise if a flag is true, by an operation that a traced graph keeps."""
    torch._assert_async(~flag, message)


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """`target.copy_(source)` for each pair, in one call."""
    if targets:
        torch._foreach_copy_(targets, sources)  # type: ignore[arg-type]


@functools.cache
def foreach(name: str) -> Callable[..., Any]:
    """torch's multi-tensor form of an operation, such as `mul` or `mul_`."""
    return getattr(torch, f"_foreach_{name}")


#: Its `check` is a quick test of whether some tensors have the classes, flags, dtypes, devices,
#: shapes and strides of those that it was made from. It holds none. It may say no when they do.
FormGuard = torch._C._dynamo.guards.TensorGuards


def form_guard(tensors: Sequence[Tensor] | None) -> FormGuard:
    """Without tensors, or with a sparse one, it is a guard that no gradient or parameter passes."""
    if tensors is None or any([tensor.layout is not torch.strided for tensor in tensors]):
        unlike_any = torch.empty((0,) * 7, dtype=torch.bool, device="cpu")
        tensors = [unlike_any] if tensors is None else [unlike_any.clone() for _ in tensors]
    return FormGuard(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)


def library_path() -> str:
    """The file of torch's extension module, through which its libraries' symbols are found."""
    return torch._C.__file__


def version_of(tensor: Tensor) -> int:
    """A number that grows whenever the tensor is written."""
    while torch._C._functorch.is_batchedtensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor._version


def entries_of(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values of a sparse tensor as it is, without adding up repeats."""
    return sparse._indices(), sparse._values()


def run_hooks(optimizer: Any, kind: str, *state_dict: Any) -> Any:
    """Run an optimizer's hooks of one kind. Those that get a state dict may replace it."""
    for hook in getattr(optimizer, f"_optimizer_{kind}_hooks").values():
        result = hook(optimizer, *state_dict)
        state_dict = (result,) if state_dict and result is not None else state_dict
    return state_dict[0] if state_dict else None


def with_hooks(step: F) -> F:
    """An optimizer's `step`, in torch's wrapper only while a hook or a profiler needs that.

    The wrapper takes a third of a small model's step.
    """
    wrapped = torch.optim.Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        watched = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or torch.compiler.is_compiling()
            or torch._C._autograd._profiler_enabled()
        )
        return (wrapped if watched else step)(self, *args, **kwargs)

    run.hooked = True  # type: ignore[attr-defined]
    return cast(F, run)


def register_as_dict(cls: type[dict[Any, Any]]) -> None:
    """Let torch's `tree_map` walk a subclass of dict, and build a plain one."""

    def flatten(node: Any) -> Any:
        return list(node.values()), tuple(node)

    def build(values: Any, keys: Any) -> Any:
        return dict(zip(keys, values, strict=True))

    torch.utils._cxx_pytree.register_pytree_node(cls, flatten, build)


def is_fsdp_flattened(param: Tensor) -> bool:
    """Whether FSDP1 manages a parameter: one of the model's, or a flat one of its own."""
    return getattr(param, "_fsdp_flattened", False)


def unsharded_size_of(param: Tensor) -> int | None:
    """The elements that all ranks together have of one of FSDP1's flat parameters; else None."""
    size = getattr(param, "_unpadded_unsharded_size", None)
    return None if size is None else size.numel()


def dtensor_in_place(
    local: Tensor, mesh: Any, placements: Sequence[Any], shape: torch.Size, stride: tuple[int, ...]
) -> Tensor:
    """`DTensor.from_local`, but that would move `local` to the mesh's kind of device."""
    from torch.distributed.tensor._api import _FromTorchTensor

    return _FromTorchTensor.apply(local, mesh, tuple(placements), False, shape, stride)


def backward_id() -> int:
    """Inside a backward, a number that tells it from all others. Outside any, it is negative."""
    return torch._C._current_graph_task_id()


def is_inside_node() -> bool:
    """In a callback at the end of a backward: whether a node of another backward started that."""
    return torch._C._current_autograd_node() is not None


def after_backward(callback: Callable[[], None]) -> None:
    """Call it inside a backward, to have `callback` run when that ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def mutates(op: Any) -> bool:
    """Whether an operation is one of ATen's that write to an argument."""
    return hasattr(op, "_schema") and bool(op._schema.is_mutable)


#: Gets a function or operator, its arguments and its keywords, and must run it.
Handler = Callable[[Any, Any, Any], Any]


class FunctionHook(TorchFunctionMode):
    """While active, it hands each call of torch's Python interface to a handler."""

    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self._handler = handler

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handler(func, args, kwargs or {})


class OperatorHook(TorchDispatchMode):
    """The same for the ATen operators that those calls come to."""

    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self._handler = handler

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default imports Dynamo.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handler(func, args, kwargs or {})


@contextmanager
def unseen_by_modes() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():  # type: ignore[attr-defined]
        yield


def ones_unseen(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Ones on the CPU. No mode sees the call, which would make it ten times slower."""
    with unseen_by_modes():
        return torch.ones(shape, dtype=dtype, device="cpu")


def _within(mode: TorchFunctionMode, function: Callable[..., T], *args: Any) -> T:
    with mode:
        return function(*args)


def under_mode(mode: TorchFunctionMode, function: Callable[..., T], *args: Any) -> T:
    """`function(*args)` while a mode is active, also inside torch's `scan` or `cond`.

    Those take entering a mode for a side effect, though leaving it undoes that.
    """
    if not torch.compiler.is_compiling():
        return _within(mode, function, *args)
    unchecked = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
    return unchecked(_within, mode, function, *args)


def outside_transforms() -> AbstractContextManager[object]:
    """A block in which the surrounding `vmap` and `grad` do not apply."""
    if torch._C._are_functorch_transforms_active():
        return torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack()
    return nullcontext()


def is_intercepted() -> bool:
    """Whether a tracer or a dispatch mode must see each tensor operation."""
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)  # type: ignore[attr-defined]
        or torch._C._is_tracing()
    )


def requires_grad_at_any_level(tensor: Tensor) -> bool:
    """Whether autograd, or any `grad` around this call, tracks a tensor."""
    while not tensor.requires_grad and torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.requires_grad


def any_under_vmap(flags: Tensor) -> bool:
    """Whether any flag is set, in any member of the `vmap`s around this call."""
    while torch._C._functorch.is_functorch_wrapped_tensor(flags):
        flags = torch._C._functorch.get_unwrapped(flags)
    return bool(flags.any())


def persistent_buffers(module: nn.Module) -> list[tuple[str, Tensor]]:
    """Those of a module's own buffers that its `state_dict` has. To call that would run hooks."""
    unsaved = module._non_persistent_buffers_set
    return [(k, b) for k, b in module._buffers.items() if b is not None and k not in unsaved]
