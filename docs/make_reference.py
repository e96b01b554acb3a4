"""Writes docs/reference.md from the docstrings: python docs/make_reference.py"""

from __future__ import annotations

import importlib
import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

import gradtx
from gradtx.adapter.base import ChainOptimizer
from gradtx.core.rules.base import BaseMatrixRule, BaseRule, BaseTreeRule

SECTIONS = {
    "presets": "Presets",
    "transforms": "Stages",
    "combine": "Combinators and wrappers",
    "schedules": "Schedules",
    "projections": "Projections",
    "core": "Trees, selectors and the parts of a rule",
    "api": "Transforms, your own rules and the in-place step",
    "inspection": "Inspecting a step",
    "bilevel": "Implicit gradients",
    "adapter": "The adapter",
    "addons": "Beyond torch's contract",
    "recipes": "Recipes",
}
#: The classes whose methods are listed, each with those that define them.
METHODS_FROM = {
    "Rule": [BaseRule, gradtx.Rule],
    "MatrixRule": [BaseMatrixRule],
    "TreeRule": [BaseTreeRule],
    **{name: [getattr(gradtx, name)] for name in ("Inspection", "Transform", "deterministic")},
    "Optimizer": [gradtx.Optimizer, ChainOptimizer],
}


#: The kit's names that have no docstring.
KIT_VALUES = {
    "ANY": "The interval of all finite numbers, for `hyper`",
    "Blocks": "The type of a `blocks_field`",
    "CPU": "The CPU's `torch.device`",
    "Flat": "The type of `{path: tensor}`",
    "Labels": "The type of a `labels_field`",
    "Role": "The type of a rule's `role`",
    "Seed": "The type of a `seed_field`",
    "Selector": "The type of a `selector_field`",
    "Step": "The type of what `apply` returns",
}


def signature(name: str, item: Any) -> str:
    """The call without annotations, which would hide the names and defaults."""
    if not callable(item) or name in (
        "Inspection",
        "Rule",
        "Schedule",
        "Transform",
        "TreeRule",
        "View",
    ):
        return name
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(item).parameters.values()]
    text = re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(bare)))
    text = re.sub(r"<dataclasses\.[^>]*>", "<required>", text)
    return textwrap.fill(name + text, 96, subsequent_indent="    ")


def prose(item: Any) -> str:
    """A docstring as Markdown: examples and argument lists are fenced."""
    blocks = (inspect.getdoc(item) or "").split("\n\n")
    return "\n\n".join(
        f"```text\n{b}\n```" if b.startswith((">>>", "Args:", "Attributes:")) else b for b in blocks
    )


def entry(name: str, item: Any) -> str:
    text = f"### {name}\n\n```text\n{signature(name, item)}\n```\n\n{prose(item)}\n"
    if name in METHODS_FROM:
        for method, function in [pair for c in METHODS_FROM[name] for pair in vars(c).items()]:
            if inspect.isfunction(function) and function.__doc__ and not method.startswith("_"):
                call = signature(method, function).replace("self, ", "").replace("(self)", "()")
                text += f"\n**`{call}`**: {prose(function)}\n"
    return text


def package_of(item: Any) -> str:
    return (
        "combine" if item.__module__ == gradtx.chain.__module__ else item.__module__.split(".")[1]
    )


def kit() -> str:
    rows = []
    for name in [name for name in gradtx.kit.__all__ if name not in gradtx.__all__]:
        item = getattr(gradtx.kit, name)
        call = name if name in KIT_VALUES else signature(name, item)
        text = KIT_VALUES.get(name) or prose(item)
        rows.append(" ".join(f"| `{call}` | {text} |".split()))
    head = "## The kit\n\nIn `gradtx.kit`, for [writing a rule](writing_rules.md).\n"
    return "\n".join([head, "| Name | Meaning |", "|---|---|", *rows, ""])


def callbacks() -> str:
    parts = ["## Callbacks\n\nIn `gradtx.integrations`.\n"]
    for trainer in ("lightning", "transformers"):
        module = importlib.import_module(f"gradtx.integrations.{trainer}")
        parts += [entry(f"{trainer}.{name}", getattr(module, name)) for name in module.__all__]
    return "\n".join(parts)


def reference() -> str:
    items = {
        name: getattr(gradtx, name)
        for name in gradtx.__all__
        if name not in ("kit", "recipes", "Hyper", "State")
    }
    items |= {f"recipes.{name}": getattr(gradtx.recipes, name) for name in gradtx.recipes.__all__}
    parts = ["# Reference\n\nGenerated from the docstrings by `python docs/make_reference.py`.\n"]
    for package, title in SECTIONS.items():
        mine = {k: v for k, v in items.items() if package_of(v) == package}
        links = ", ".join(f"[{name}](#{name.lower().replace('.', '')})" for name in mine)
        parts += [f"## {title}\n\n{links}\n", *(entry(*pair) for pair in mine.items())]
    return "\n".join([*parts, callbacks(), kit()])


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(reference())
