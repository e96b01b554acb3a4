"""Compiles a chain's Triton kernels for GPUs that are not here: `python -m ... NAME TARGET...`.

It prints, as JSON, the memory and division instructions in each loop of each kernel.
"""

import json
import re
import sys
from collections import Counter

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import gradtx as gtx
from gradtx.backends.triton import jit
from tests.catalogue import ROWS
from tests.ways import SHAPES, Adapter, five_stages, random_tree

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
CHAINS = {
    "adamw": gtx.adamw(gtx.warmup_cosine_decay_schedule(0.0, 0.1, 2, 9)),
    "five stages": five_stages(),
    "bfloat16": gtx.store_state(gtx.adamw(0.1), torch.bfloat16),
    "int8": gtx.store_state(gtx.adamw(0.1), "int8"),
    "axes": gtx.sm3(0.1),
}
INSTRUCTION = re.compile(
    r"\b(?:ld|st)\.global\S*|\b(?:global|buffer|flat)_(?:load|store)\S*|\b(?:sqrt|div)\.\S*f32"
)


def kernels_of(name):
    """Each kernel that a step would launch, with its number of threads."""
    launched = {}

    class Recorded:
        def __init__(self, text, threads, device):
            launched[jit.function(text)] = threads

        def __call__(self, programs, *arguments):
            pass

    jit.Kernel, jit.is_interpreting = Recorded, lambda: True
    row = None if name in CHAINS else ROWS[name]
    grads = random_tree({"w": (2100, 3)} if name == "axes" else SHAPES, torch.float32)
    run = Adapter(row.tx if row else CHAINS[name], grads, "triton")
    run.step(row.shaped(grads) if row else grads, **(row.inputs if row else {}))
    return launched


def compiled(function, threads, target):
    source = ASTSource(
        function,
        dict.fromkeys(function.arg_names, "*i64"),
        attrs={(n,): [["tt.divisibility", 16]] for n in range(len(function.arg_names))},
    )
    options = jit.options(threads, TARGETS[target].warp_size)
    kernel = triton.compile(source, target=TARGETS[target], options=options)
    assert kernel.asm.get("cubin") or kernel.asm["hsaco"]
    return kernel.asm.get("ptx") or kernel.asm["amdgcn"]


def loops(assembly):
    """The instructions of each loop. LLVM's comments say which one a block belongs to."""
    found = {}
    for block in re.split(r"^(?=\S+BB\d+_\d+:|\W+%bb\.)", assembly, flags=re.MULTILINE):
        header = re.match(r"\S+?(BB\d+_\d+):[^=]*=>\s*This (?:Inner )?Loop Header", block)
        if header := header or re.match(r"[^=]*in Loop: Header=(BB\d+_\d+)", block):
            found.setdefault(header[1], Counter()).update(INSTRUCTION.findall(block))
    return list(found.values())


if __name__ == "__main__":
    report = {
        target: [
            {"is_pass": "table" in f.arg_names, "loops": loops(compiled(f, threads, target))}
            for f, threads in kernels.items()
        ]
        for kernels in [kernels_of(sys.argv[1])]
        for target in sys.argv[2:]
    }
    print(json.dumps(report))
