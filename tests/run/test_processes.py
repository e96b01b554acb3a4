"""Threads, forks and imports. Most of these need a process of their own."""

import importlib.util
import os
import subprocess
import sys

import pytest
import torch

import gradtx as gtx
from gradtx.backends.llvm import threads
from tests.ways import InPlace, five_stages, identical, random_tree

pytestmark = pytest.mark.cpu_only
SHAPES = {"visual.w": (700, 301), "fusion_model.w": (65_537,), "text.bias": (3,)}
STEP = """
import torch, gradtx as gtx
def step(p=None):
    p = torch.zeros(300_000) if p is None else p
    tx = gtx.chain(gtx.clip_by_global_norm(1e9), gtx.sgd(1))
    return gtx.inplace_step(tx)(ones, tx.init(p), p)[0][-1].item()
ones = torch.ones(300_000)
"""


def python(script, **env):
    command, env = [sys.executable, "-c", script], {**os.environ, "OMP_NUM_THREADS": "2", **env}
    return subprocess.check_output(command, env=env, text=True, timeout=200)


def trained_on(count, tx):
    run, before = InPlace(tx, random_tree(SHAPES, torch.float32), True), torch.get_num_threads()
    grads = [random_tree(SHAPES, torch.float32, seed) for seed in range(3)]
    torch.set_num_threads(count)
    try:
        return [run.step(tree) for tree in grads][-1], run.state
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(
    "tx", [five_stages(), gtx.prodigy(), gtx.store_state(gtx.lamb(0.1), "int8"), gtx.noisy_sgd(0.1)]
)
def test_the_number_of_threads_changes_no_bit(tx, monkeypatch):
    expected = trained_on(1, tx)
    identical(trained_on(2, tx), expected)
    monkeypatch.setattr(threads, "_openmp", lambda: None)
    identical(trained_on(3, tx), expected)


def test_threads_take_their_first_steps_at_once():
    script = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
sys.setswitchinterval(1e-5)
start = threading.Barrier(4)
def both(_):
    start.wait()
    return step()
print(list(ThreadPoolExecutor(4).map(both, range(4))))
"""
    assert python(STEP + script) == "[-1.0, -1.0, -1.0, -1.0]\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_steps():
    script = """
import os
p = torch.zeros(300_000).share_memory_()
step(p)
if not os.fork():
    step(p), os._exit(0)
print(os.wait()[1], p[-1].item())
"""
    assert python(STEP + script) == "0 -2.0\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_and_so_while_another_thread_takes_its_first_step():
    script = """
import os, signal, threading, time
inside = threading.Event()
class Slow(gtx.Rule):
    def apply(self, g, x):
        inside.set(), time.sleep(0.3)
        return g.sin(), {}
def others():
    p = torch.zeros(3)
    for tx in (Slow(), gtx.adamw(), gtx.lamb(1), gtx.nadam(1), gtx.lion(1)):
        gtx.inplace_step(tx)(p + 1, tx.init(p), p)
thread = threading.Thread(target=others)
thread.start(), inside.wait(60)
children, mine = [], torch.zeros(300_000)  # torch's own threads do not survive a fork.
while thread.is_alive() and len(children) < 12:
    if not (child := os.fork()):
        signal.alarm(60), os._exit(step(mine) != -1)
    children.append(child), time.sleep(0.06)
print({os.waitpid(child, 0)[1] for child in children})
"""
    assert python(STEP + script) == "{0}\n"


def test_a_step_needs_no_compiler_and_only_the_kernel_needs_llvm():
    script = """
import gc, sys, torch, gradtx as gtx
def loaded(): return [m for m in ("torch._dynamo", "sympy", "llvmlite") if m in sys.modules]
for fused in (False, None):
    p = torch.nn.Parameter(torch.zeros(3)); p.grad = torch.ones(3)
    gtx.Optimizer([p], gtx.chain(gtx.clip_by_global_norm(9), gtx.adamw(0.5)), fused=fused).step()
    print(round(p[0].item(), 4), loaded(), gc.isenabled())
"""
    assert python(script, PATH="") == "-0.5 [] True\n-0.5 ['llvmlite'] True\n"


OTHERS = {
    "numba": "import numba; assert numba.njit(lambda x: x + 1)(1) == 2",
    "triton": "import triton; from triton._C.libtriton import llvm; llvm.init_targets()",
}


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.cases(1)
def test_beside_another_user_of_llvm(name, first):
    if importlib.util.find_spec(name) is None:
        pytest.skip(f"needs {name}, which .ci/run has beside the newest torch")
    parts = [OTHERS[name], STEP + "step()"][:: 1 if first else -1]
    more = "tx = gtx.adam(); print(gtx.inplace_step(tx)(ones, tx.init(ones), ones * 0)[0][0] < 0)"
    assert python("\n".join([*parts, more])) == "tensor(True)\n"
