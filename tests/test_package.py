"""The package as a user meets it: import, demo, docs and notebooks."""

import ast
import graphlib
import re
import runpy
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import gradtx as gtx
from tests.ways import case

pytestmark = pytest.mark.cpu_only
ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
USUAL_NOTEBOOKS = ("quickstart", "hypergradient", "maml", "recipe_towers", "divergence")
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def python(*args):
    return subprocess.check_output([sys.executable, *args], text=True, cwd=ROOT)


#: Each may import only those before it.
LAYERS = "core graph backends ranks routing state step inspection recording program run api".split()


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    modules = {}
    for path in ROOT.glob(f"gradtx/{layer}/**/*.py"):
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        imports = [
            n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.ImportFrom)
        ]
        ours = [node for node in imports if node.module.startswith("gradtx")]
        modules[name] = {
            m for n in ours for a in n.names for m in (n.module, f"{n.module}.{a.name}")
        }
        assert {m.split(".")[1] for m in modules[name]} <= set(LAYERS[: LAYERS.index(layer) + 1]), (
            name
        )
    graphlib.TopologicalSorter(modules).prepare()  # Raises at a circle.


@pytest.mark.parametrize("package", ["transforms", "combine", "projections"])
def test_the_catalogue_needs_only_what_users_have(package):
    public = {"gradtx.kit", "gradtx.transforms", f"gradtx.{package}"}
    bases = (gtx.Descent, gtx.Gate, gtx.Follower, gtx.TreeRule, gtx.View)
    private = {name for base in bases for name in dir(base) if re.match("_[a-z]", name)}
    for path in ROOT.glob(f"gradtx/{package}/*.py"):
        text = path.read_text()
        for module in re.findall(r"^\s*(?:from|import) (gradtx(?:\.\w+)?)", text, re.MULTILINE):
            assert module in public, path.name
        assert private.isdisjoint(re.findall(r"\b_\w+", text)), path.name


def test_the_machinery_knows_no_rule():
    rules = {name for name in gtx.__all__ if isinstance(getattr(gtx, name), type)}
    rules = {name for name in rules if issubclass(getattr(gtx, name), gtx.Rule) and "_" in name}
    for path in [p for layer in LAYERS[:-1] for p in ROOT.glob(f"gradtx/{layer}/**/*.py")]:
        nodes = list(ast.walk(ast.parse(path.read_text())))
        words = {getattr(n, key, None) for n in nodes for key in ("id", "attr")}
        words |= {node.value for node in nodes if isinstance(node, ast.Constant)}
        assert words.isdisjoint({*rules, "__module__", "exp_avg", "momentum_buffer"}), path.name


def test_no_caller_frame_or_live_object_is_looked_at():
    prying = (
        "_getframe|currentframe|f_locals|walk_stack|get_objects|register_module_|_state_mapping"
    )
    assert not [p.name for p in ROOT.glob("gradtx/**/*.py") if re.search(prying, p.read_text())]


def test_private_torch_apis_stay_in_one_module():
    private = re.compile(r"torch(\.[a-z]\w*)*\._[a-zA-Z]")
    users = [path.name for path in ROOT.glob("gradtx/**/*.py") if private.search(path.read_text())]
    assert users == ["torch_private.py"]


@pytest.mark.slow
def test_the_demo_learns_every_way():
    out = python("-m", "gradtx.demo")
    accuracies = [float(found) for found in re.findall(r"([\d.]+)% +[\d.]+$", out, re.MULTILINE)]
    assert len(accuracies) == 4 and min(accuracies) >= 95
    assert "state bytes" in out and "llvm" in out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_docs_run_and_their_links_resolve(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, scope = page.read_text(), {"__name__": "docs"}
    for block in BLOCK.findall(text):
        exec(block, scope)
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", BLOCK.sub("", text)):
        assert (page.parent / target).exists(), target


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", [case(path, id=path.name, usual=path.stem in USUAL_NOTEBOOKS) for path in NOTEBOOKS]
)
def test_a_notebook_runs_and_plots(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)


def test_the_reference_is_up_to_date():
    made = runpy.run_path(str(ROOT / "docs/make_reference.py"))["reference"]()
    assert (ROOT / "docs/reference.md").read_text() == made, "run python docs/make_reference.py"
