"""Parameter names, without the prefixes that torch's wrappers add."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from gradtx.core.torch_private import persistent_buffers

_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def unwrapped(names: Sequence[str]) -> list[str]:
    """Bare names. With no module to ask, a `module.` that starts them all is taken for DDP's."""
    names = [".".join(part for part in name.split(".") if part not in _WRAPPERS) for name in names]
    while names and all(name.startswith("module.") for name in names):
        names = [name.removeprefix("module.") for name in names]
    return list(names)


def named_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    """A module's parameters under all their names, a tied one under each."""
    modules = dict(module.named_modules(remove_duplicate=False))
    named: list[tuple[str, Tensor]] = []
    for name, param in module.named_parameters(remove_duplicate=False):
        parts = name.split(".")
        kept = [
            part
            for depth, part in enumerate(parts)
            if part not in _WRAPPERS
            and not isinstance(modules.get(".".join(parts[:depth])), _PARALLEL)
        ]
        named.append((".".join(kept), param))
    return named


def named_buffers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """The buffers in a module's `state_dict`. It is quick enough to call at each step."""
    for name, buffer in persistent_buffers(module):
        yield prefix + name, buffer
    for name, child in module.named_children():
        is_wrapped = name in _WRAPPERS or isinstance(module, _PARALLEL)
        yield from named_buffers(child, prefix if is_wrapped else f"{prefix}{name}.")
