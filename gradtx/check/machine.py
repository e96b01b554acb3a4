"""What a bug report needs to know of this machine, and which back ends it can run."""

from __future__ import annotations

import importlib
import platform
from typing import NamedTuple

import torch

import gradtx as gtx
from gradtx.backends.triton import jit
from gradtx.program.choice import Fused


class BackEnd(NamedTuple):
    name: str
    fused: Fused
    #: Why it cannot run here, if so.
    obstacle: str | None = None


def _triton_obstacle(device: torch.device) -> str | None:
    try:
        interpreting = jit.is_interpreting()
    except ImportError:
        return "Triton cannot be imported"
    if device.type == ("cpu" if interpreting else "cuda"):
        return None
    if device.type == "cuda":
        return "TRITON_INTERPRET is set"
    return "it needs CUDA or ROCm, or the CPU and TRITON_INTERPRET=1"


def back_ends(device: torch.device) -> list[BackEnd]:
    llvm = [BackEnd("llvm", True)] if device.type == "cpu" else []
    foreach = BackEnd("foreach", False if device.type == "cpu" else None)
    return [*llvm, foreach, BackEnd("triton", "triton", _triton_obstacle(device))]


def _version(package: str) -> str:
    try:  # Not by its distribution, which for Triton has several names.
        return f"{package} {importlib.import_module(package).__version__}"
    except ImportError:
        return f"no {package}"


def _device(device: torch.device) -> str:
    if device.type == "cpu":
        threads = f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
        interpreted = "" if _triton_obstacle(device) else "; Triton runs in its interpreter"
        return f"cpu ({threads}){interpreted}"
    if device.type != "cuda":
        return str(device)
    gpu = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        kind = f"{gpu.gcnArchName}, ROCm {torch.version.hip}"
    else:
        kind = f"sm_{gpu.major}{gpu.minor}, CUDA {torch.version.cuda}"
    return f"{device} of {torch.cuda.device_count()} ({gpu.name}, {kind})"


def description(device: torch.device) -> str:
    compilers = ", ".join(map(_version, ["triton", "llvmlite"]))
    return (
        f"gradtx {gtx.__version__}, torch {torch.__version__}, {compilers}\n"
        f"Python {platform.python_version()}, {platform.platform()}\n"
        f"Device: {_device(device)}"
    )
