"""Writes docs/reference.md from the docstrings: python docs/make_reference.py"""

from __future__ import annotations

import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

import gradtx
from gradtx.core.rule import BaseRule

SECTIONS = {
    "presets": "Presets",
    "transforms": "Stages",
    "combine": "Combinators and wrappers",
    "schedules": "Schedules",
    "projections": "Projections",
    "core": "Trees, selectors and the parts of a rule",
    "api": "Transforms, your own rules and the in-place step",
    "adapter": "The adapter",
    "recipes": "Recipes",
}


def signature(name: str, item: Any) -> str:
    """The call without annotations, which would hide the names and defaults."""
    if not callable(item) or name in ("Rule", "Transform"):
        return name
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(item).parameters.values()]
    text = re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(bare)))
    text = re.sub(r"<dataclasses\.[^>]*>", "<required>", text)
    return textwrap.fill(name + text, 96, subsequent_indent="    ")


def prose(item: Any) -> str:
    """A docstring as Markdown: examples and argument lists are fenced."""
    blocks = (inspect.getdoc(item) or "").split("\n\n")
    return "\n\n".join(
        f"```text\n{b}\n```" if b.startswith((">>>", "Args:")) else b for b in blocks
    )


def entry(name: str, item: Any) -> str:
    text = f"### {name}\n\n```text\n{signature(name, item)}\n```\n\n{prose(item)}\n"
    if name in ("Rule", "Transform", "Optimizer"):
        for method, function in vars(BaseRule if name == "Rule" else item).items():
            if inspect.isfunction(function) and not method.startswith("_"):
                call = signature(method, function).replace("self, ", "").replace("(self)", "()")
                text += f"\n**`{call}`**: {prose(function)}\n"
    return text


def reference() -> str:
    items = {
        name: getattr(gradtx, name) for name in gradtx.__all__ if name not in ("recipes", "Hyper")
    }
    items |= {f"recipes.{name}": getattr(gradtx.recipes, name) for name in gradtx.recipes.__all__}
    parts = ["# Reference\n\nGenerated from the docstrings by `python docs/make_reference.py`.\n"]
    for package, title in SECTIONS.items():
        mine = {k: v for k, v in items.items() if v.__module__.split(".")[1] == package}
        links = ", ".join(f"[{name}](#{name.lower().replace('.', '')})" for name in mine)
        parts += [f"## {title}\n\n{links}\n", *(entry(*pair) for pair in mine.items())]
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(reference())
