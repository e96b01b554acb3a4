"""The package as a user meets it: import, demo, docs and notebooks."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def python(*args):
    return subprocess.check_output([sys.executable, *args], text=True, cwd=ROOT)


def test_import_and_an_unfused_step_load_no_compiler():
    script = """
import sys, torch, gradtx as gtx
p = torch.ones(2); tx = gtx.adam()
gtx.inplace_step(tx)(p.clone(), tx.init(p), p)
print([name for name in ("torch._dynamo", "torch._inductor", "sympy") if name in sys.modules])
"""
    assert python("-c", script) == "[]\n"


def test_private_torch_apis_stay_in_one_module():
    private = re.compile(r"torch(\.[a-z]\w*)*\._[a-zA-Z]")
    users = [path.name for path in ROOT.glob("gradtx/**/*.py") if private.search(path.read_text())]
    assert users == ["torch_private.py"]


def test_the_demo_learns_every_way():
    out = python("-m", "gradtx.demo")
    accuracies = [float(found) for found in re.findall(r"([\d.]+)% +[\d.]+$", out, re.MULTILINE)]
    assert len(accuracies) == 4 and min(accuracies) >= 95
    assert "state bytes" in out and "Compiling" in out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_docs_run_and_their_links_resolve(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, scope = page.read_text(), {"__name__": "docs"}
    for block in BLOCK.findall(text):
        exec(block, scope)
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", BLOCK.sub("", text)):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_a_notebook_runs_and_plots(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)


def test_the_reference_is_up_to_date():
    made = runpy.run_path(str(ROOT / "docs/make_reference.py"))["reference"]()
    assert (ROOT / "docs/reference.md").read_text() == made, "run python docs/make_reference.py"
