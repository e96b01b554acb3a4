"""Runs a compiled function on as many threads as torch may use."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from gradtx.core.torch_private import library_path

_IMPORTED_BY = os.getpid()


@functools.cache
def _openmp() -> Callable[[int, int, int, int], None] | None:
    """The entry point of torch's own threads. A second pool would fight their spinning."""
    parallel = getattr(ctypes.CDLL(library_path()), "GOMP_parallel", None)
    if parallel is not None:
        parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
        parallel.restype = None
    return parallel


@functools.cache
def _callable(function: int) -> Callable[[int], None]:
    return ctypes.CFUNCTYPE(None, ctypes.c_int64)(function)


def run(function: int, argument: int, most: int) -> None:
    """Call `function(argument)` on each of up to `most` threads, and wait for them."""
    threads = 1 if most == 1 else min(most, torch.get_num_threads())
    if threads == 1:
        _callable(function)(argument)
    elif (parallel := _openmp()) and os.getpid() == _IMPORTED_BY:  # OpenMP does not survive a fork.
        parallel(function, argument, threads, 0)
    else:
        with ThreadPoolExecutor(threads - 1) as pool:  # ctypes lets go of the interpreter's lock.
            for _ in range(threads - 1):
                pool.submit(_callable(function), argument)
            _callable(function)(argument)
