"""Turns the text of a module into machine code. Nothing else imports llvmlite."""

from __future__ import annotations

import functools
import itertools
import os
import re
import threading
from typing import Any

from gradtx.backends.llvm.ir import UNIQUE

_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # A child must not get LLVM in the middle of a change.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )
_numbers = itertools.count()
#: The address of each module's last function, by the module's text. It is never wrong or freed.
_addresses: dict[str, int] = {}


@functools.cache
def _llvm() -> Any:
    with _lock:
        import llvmlite.binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    return llvm


def host() -> tuple[str, str]:
    """This processor's name and features, in LLVM's words."""
    with _lock:
        return _llvm().get_host_cpu_name(), _llvm().get_host_cpu_features().flatten()


@functools.cache
def converts_float16() -> bool:
    """Whether this processor does. Otherwise LLVM would call a library that may not be there."""
    return "-f16c" not in host()[1].split(",")


@functools.cache
def _engine() -> Any:
    llvm, (cpu, features) = _llvm(), host()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    machine = target.create_target_machine(cpu, features, opt=2, jit=True)
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)


def compiled(text: str) -> int:
    """The address of the last function of a module, which is compiled at the first call."""
    if text not in _addresses:
        with _lock:
            if text not in _addresses:
                _addresses[text] = _compile(text)
    return _addresses[text]


def _compile(text: str) -> int:
    text, engine = text.replace(UNIQUE, f"_{next(_numbers)}"), _engine()
    module = _llvm().parse_assembly(text)
    module.verify()
    engine.add_module(module)
    engine.finalize_object()
    return engine.get_function_address(re.findall(r"define void @(\w+)", text)[-1])
