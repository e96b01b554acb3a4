"""Turns the text of a kernel into something to launch. No other back end imports Triton."""

from __future__ import annotations

import functools
import hashlib
import linecache
import os
import shutil
import subprocess
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor


def _triton() -> ModuleType:
    try:
        import triton
    except ImportError as error:
        raise ImportError(
            "gradtx's GPU kernels need Triton, which comes with torch's CUDA and ROCm builds for "
            "Linux; install it, or leave fused=None to use torch's multi-tensor operations"
        ) from error
    return triton  # type: ignore[no-any-return]


def is_interpreting() -> bool:
    """Whether TRITON_INTERPRET is set. Kernels then run in Python, and on CPU memory only."""
    return bool(_triton().knobs.runtime.interpret)


@functools.cache
def function(text: str) -> Any:
    """The Triton function that a text defines under the name `kernel`."""
    triton = _triton()
    # Triton reads a function's source, and finds it as a traceback would.
    name = f"<gradtx kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    scope = {"tl": triton.language, "__name__": __name__}
    exec(compile(text, name, "exec"), scope)
    return triton.jit(scope["kernel"])


def options(threads: int, warp_size: int) -> dict[str, int]:
    """For Triton's compiler. Products are rounded before they are added, as on the CPU."""
    found = {"num_warps": threads // warp_size, "enable_fp_fusion": False}
    if threads == 128 and torch.version.hip is None:
        # NVIDIA's assembler would take over 200. With this, three programs share a multiprocessor.
        found["maxnreg"] = 168
    return found


def _lacks_c_compiler() -> bool:
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    return not any(map(shutil.which, names))


@contextmanager
def _quietly() -> Iterator[None]:
    import numpy  # The interpreter's arithmetic, which would warn of each inf and NaN.

    with numpy.errstate(all="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All-NaN")
        yield


class Kernel:
    """A kernel whose arguments are all tensors of int64. It is compiled on construction."""

    def __init__(self, text: str, threads: int, device: torch.device) -> None:
        self._function, self._device = function(text), device
        self._options = {}
        if device.type == "cuda":
            self._options = options(threads, torch.cuda.get_device_properties(device).warp_size)
            with self._context():
                self._compile()

    def _compile(self) -> None:
        dtypes = [torch.int64] * len(self._function.arg_names)
        try:
            compiled = self._function.warmup(*dtypes, grid=(1,), **self._options)
            compiled[1, 1, 1]  # This loads it and builds its launcher, as a first launch would.
        except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
            # Triton's cache may spare it the compiler, so that is not asked for beforehand.
            if not (_lacks_c_compiler() or isinstance(error, subprocess.CalledProcessError)):
                raise
            raise RuntimeError(
                "gradtx's GPU kernels need a C compiler and Python's headers, with which Triton "
                f"builds its launcher ({error}); install gcc or clang, or name one in CC, or "
                "leave fused=None to use torch's multi-tensor operations"
            ) from error

    def _context(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self._device) if self._device.type == "cuda" else _quietly()

    def __call__(self, programs: int, *arguments: Tensor) -> None:
        with self._context():
            self._function[(programs,)](*arguments, **self._options)
