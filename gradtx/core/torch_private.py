"""Every private torch API that gradtx uses, so that a torch upgrade has one file to check."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import torch
import torch.utils._cxx_pytree  # Shows classes registered with torch's pytree to optree.
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

F = TypeVar("F", bound=Callable[..., Any])


def constant_when_compiled(fn: F) -> F:
    """`torch.compiler.assume_constant_result`, without the second it takes to import Dynamo."""
    fn._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return fn


@constant_when_compiled
def spare_a_second_trace() -> bool:
    """Call this while compiling, once the 0-d tensors of the state have been read.

    Dynamo gives each 0-d float64 CPU input a symbol, in case its `item()` is taken. When it finds
    one unused, it notes that and starts the whole trace again. Noting it now halves the time.
    """
    with contextlib.suppress(AttributeError, ImportError):  # Only time is at stake.
        from torch._dynamo.source import CallMethodItemSource
        from torch._dynamo.symbolic_convert import InstructionTranslator, TensorifyState

        sources = InstructionTranslator.current_tx().output.shape_env.var_to_sources
        for symbol, (source, *_) in [item for item in sources.items() if item[1]]:
            if isinstance(source, CallMethodItemSource):
                TensorifyState.specialize(str(symbol))
    return True


def never_compiled(fn: F) -> F:
    """`torch.compiler.disable`, put off until the first call."""
    return torch._disable_dynamo(fn)  # type: ignore[attr-defined,return-value]


def is_transformed() -> bool:
    """Whether torch.func, forward-mode autograd or torch.compile is watching tensor operations."""
    return (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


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


def shares_memory(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors have one storage."""
    return torch._C._is_alias_of(a, b)  # type: ignore[attr-defined,no-any-return]


def version_of(tensor: Tensor) -> int:
    """A number that grows whenever the tensor is written."""
    return tensor._version


def run_hooks(optimizer: Any, kind: str, *state_dict: Any) -> Any:
    """Run an optimizer's hooks of one kind. Those that get a state dict may replace it."""
    for hook in getattr(optimizer, f"_optimizer_{kind}_hooks").values():
        result = hook(optimizer, *state_dict)
        state_dict = (result,) if state_dict and result is not None else state_dict
    return state_dict[0] if state_dict else None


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


def compile_kernel(
    fn: Callable[..., Any], examples: Sequence[Tensor], dynamic: Collection[int], row: int
) -> Callable[[list[Tensor]], Any]:
    """Compile `fn` with Inductor. A first dimension whose example size is in `dynamic` may vary.

    `fn` must be functional up to some final `copy_` calls. The result takes a list, which it
    empties, and checks nothing: Dynamo's guards and AOTAutograd's wrappers would cost more than a
    small kernel does.
    """
    from unittest import mock

    from torch._dispatch.python import enable_python_dispatcher
    from torch._guards import TracingContext, tracing
    from torch._inductor import config
    from torch._inductor.codegen.cpp import TilingSelect
    from torch._inductor.compile_fx import compile_fx_inner
    from torch._inductor.decomposition import select_decomp_table
    from torch._inductor.virtualized import V
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental import symbolic_shapes as shapes
    from torch.fx.experimental.proxy_tensor import make_fx

    mode = FakeTensorMode(shape_env=shapes.ShapeEnv())
    fakes = []
    for example in examples:
        sizes = [shapes.DimDynamic.STATIC] * example.ndim
        if example.ndim and len(example) in dynamic:
            sizes[0] = shapes.DimDynamic.DUCK
        context: Any = shapes.StatelessSymbolicContext(dynamic_sizes=sizes)
        fakes.append(mode.from_tensor(example, symbolic_context=context))
    options = {
        "size_asserts": True,  # Newer Inductor defines its size symbols only in these.
        "assert_indirect_indexing": False,
        "cpp.dynamic_threads": True,  # Follow torch.set_num_threads, and share the disk cache.
        "compile_threads": 1,  # One kernel at a time does not repay a pool of workers.
    }
    select_tiling = TilingSelect.select_tiling

    def by_whole_rows(*args: Any) -> Any:
        # On CPU, longer turns of the inner loop, so that a row's scalars are worked out less often.
        # With 16-bit tensors a turn must fill exactly one register, or conversions go one by one.
        factors, dims, *rest = select_tiling(*args)
        whole = list(dims) == [1] and all(
            [*sum(map(tuple, sizes), ())][1:] == [row] for sizes in args[2]
        )
        narrow = any(example.element_size() == 2 for example in examples)
        return [min(row, 2 * factors[0]) if narrow else row] if whole else factors, dims, *rest

    tiling = mock.patch.object(TilingSelect, "select_tiling", by_whole_rows)
    with tiling, config.patch(options), tracing(TracingContext(mode)), torch.no_grad():
        with mode, enable_python_dispatcher():
            graph = make_fx(fn, select_decomp_table())(*fakes)
        with V.set_fake_mode(mode):
            compiled: Any = compile_fx_inner(graph, fakes, is_inference=True)
    return compiled.current_callable  # type: ignore[no-any-return]
