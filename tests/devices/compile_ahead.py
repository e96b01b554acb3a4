"""Compiles a chain's Triton kernels for GPUs that are not here: `python -m ... NAME TARGET...`.

NAME may be several, with commas between; `--passes` leaves out the scalar work. It prints, as JSON,
each kernel's registers, and the memory, division and float64 instructions in each of its loops.
"""

import json
import re
import subprocess
import sys
import tempfile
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
    "adafactor": gtx.adafactor(0.1),
    "masters": gtx.adamw(0.1),
    "float16 masters": gtx.adamw(0.1),
    "noise": gtx.noisy_sgd(0.1),
    "centralize": gtx.chain(gtx.centralize(), gtx.sgd(0.1)),
}
#: With enough terms that their totals are float64.
MATRICES = {"axes": (2100, 3), "adafactor": (130, 140), "centralize": (130, 140)}
DTYPES = {"masters": torch.bfloat16, "float16 masters": torch.float16}
FLOAT64 = re.compile(r"^\s*(?:@\S+\s+)?(?!ld\.|st\.|mov\.)(\w[\w.]*[._]f64\S*)", re.MULTILINE)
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
    shapes = {"w": MATRICES[name]} if name in MATRICES else SHAPES
    grads = random_tree(shapes, DTYPES.get(name, torch.float32))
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
    return kernel.asm


def usage(cubin):
    """The registers of a thread, and the bytes of its stack, where it would spill more."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name
        found = re.search(r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True))
    return {"registers": int(found[1]), "stack": int(found[2])}


def loops(assembly, pattern):
    """Some instructions of each loop. LLVM's comments say which one a block belongs to."""
    found = {}
    for block in re.split(r"^(?=\S+BB\d+_\d+:|\W+%bb\.)", assembly, flags=re.MULTILINE):
        header = re.match(r"\S+?(BB\d+_\d+):[^=]*=>\s*This (?:Inner )?Loop Header", block)
        if header := header or re.match(r"[^=]*in Loop: Header=(BB\d+_\d+)", block):
            found.setdefault(header[1], Counter()).update(pattern.findall(block))
    return list(found.values())


def described(name, function, threads, target):
    code = compiled(function, threads, target)
    assembly = code.get("ptx") or code["amdgcn"]
    return {
        "chain": name,
        "is_pass": "table" in function.arg_names,
        "loops": loops(assembly, INSTRUCTION),
        "float64": loops(assembly, FLOAT64),
        **(usage(code["cubin"]) if "cubin" in code else {}),
    }


if __name__ == "__main__":
    kernels = [(name, *one) for name in sys.argv[1].split(",") for one in kernels_of(name).items()]
    if "--passes" in sys.argv:
        sys.argv.remove("--passes")
        kernels = [one for one in kernels if "table" in one[1].arg_names]
    print(json.dumps({to: [described(*one, to) for one in kernels] for to in sys.argv[2:]}))
