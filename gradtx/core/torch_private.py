"""Every private torch API that gradtx uses, so that a torch upgrade has one file to check."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import optree
import torch
import torch.utils._cxx_pytree  # Shows classes registered with torch's pytree to optree.
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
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


def is_differentiated(tensor: Tensor) -> bool:
    """Whether a derivative may be taken through a tensor. vmap alone takes none."""
    if torch.compiler.is_compiling() or torch.autograd.forward_ad._current_level >= 0:
        return True
    while torch._C._functorch.is_batchedtensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.requires_grad or torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """`target.copy_(source)` for each pair, in one call."""
    if targets:
        torch._foreach_copy_(targets, sources)  # type: ignore[arg-type]


@functools.cache
def foreach(name: str) -> Callable[..., Any]:
    """torch's multi-tensor form of an operation, such as `mul` or `mul_`."""
    return getattr(torch, f"_foreach_{name}")


def form_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A quick test of whether as many other tensors have the classes, flags, dtypes, devices,
    shapes and strides of these. It holds none of them. It may say no when they do.
    """
    guards = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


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
    """Let the `tree_map` of torch and of optree walk a subclass of dict, and build a plain one."""

    def flatten(node: Any) -> Any:
        return list(node.values()), tuple(node)

    def build(keys: Any, values: Any) -> Any:
        return dict(zip(keys, values, strict=True))

    torch.utils._cxx_pytree.register_pytree_node(cls, flatten, lambda vs, keys: build(keys, vs))
    everywhere = vars(optree.registry)["__GLOBAL_NAMESPACE"]
    optree.register_pytree_node(cls, flatten, build, namespace=everywhere)


def reshard_modules() -> None:
    """Make every FSDP2 module drop its gathered weights. A parameter does not know its module."""
    from torch.distributed._composable_state import _module_state_mapping
    from torch.distributed.fsdp import FSDPModule

    for module in [module for module in _module_state_mapping if isinstance(module, FSDPModule)]:
        module.reshard()


def is_fsdp_flattened(param: Tensor) -> bool:
    """Whether FSDP1 manages a parameter: one of the model's, or a flat one of its own."""
    return getattr(param, "_fsdp_flattened", False)


def unsharded_size_of(param: Tensor) -> int | None:
    """The elements that all ranks together have of one of FSDP1's flat parameters; else None."""
    size = getattr(param, "_unpadded_unsharded_size", None)
    return None if size is None else size.numel()


def backward_id() -> int:
    """Inside a backward, a number that tells it from all others."""
    return torch._C._current_graph_task_id()


def after_backward(callback: Callable[[], None]) -> None:
    """Call it inside a backward, to have `callback` run when that ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def has_scaled(scaler: torch.amp.GradScaler) -> bool:
    """Whether a scaler has multiplied any loss yet."""
    return getattr(scaler, "_scale", None) is not None


def has_unscaled(scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> bool:
    """Whether a scaler has unscaled an optimizer's gradients since its last `update`."""
    return id(optimizer) in scaler._per_optimizer_states


def mutates(op: Any) -> bool:
    """Whether an ATen operator writes to an argument."""
    return bool(op._schema.is_mutable)


class Spy(TorchDispatchMode):
    """While active, hands each ATen call to `on_call(op, args, kwargs)`, which must run it."""

    def __init__(self, on_call: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()
        self.on_call = on_call

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default imports Dynamo.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.on_call(func, args, kwargs or {})


def is_intercepted() -> bool:
    """Whether a tracer or a dispatch mode must see each tensor operation."""
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)  # type: ignore[attr-defined]
        or torch._C._is_tracing()
    )
