"""Writes the text of a Triton kernel. An address is a 64-bit integer until it is used."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

#: The elements that a program of a pass takes at a time.
LANES = 2048


def type_of(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype is torch.bool else str(dtype).replace("torch.", "tl.")


def pointer(address: str, dtype: torch.dtype) -> str:
    return f"({address}).to(tl.pointer_type({type_of(dtype)}))"


class Source:
    """A function named `kernel`. No variable has two types, so branches and loops may use any."""

    def __init__(self, *parameters: str) -> None:
        self._lines = [f"def kernel({', '.join(parameters)}):"]
        self._indent, self._count = "    ", 0

    def do(self, statement: str) -> None:
        self._lines.append(self._indent + statement)

    def let(self, expression: str) -> str:
        self._count += 1
        self.do(f"t{self._count} = {expression}")
        return f"t{self._count}"

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.do(f"{header}:")
        outer, self._indent = self._indent, self._indent + "    "
        yield
        self._indent = outer

    @contextmanager
    def loop(self, count: str, lanes: int, first: str = "0") -> Iterator[tuple[str, str]]:
        """Go through `count` indices, `lanes` at a time. Yields the turn, and its indices."""
        turn = self.let(first)
        with self.block(f"while {turn} * {lanes} < {count}"):
            yield turn, self.let(f"{turn} * {lanes} + tl.arange(0, {lanes})")
            self.do(f"{turn} += 1")

    def body(self) -> str:
        """The statements, for another source to `include`."""
        return "\n".join(self._lines[1:])

    def include(self, body: str, prefix: str) -> None:
        """Add another source's statements, with a prefix to the names of their variables."""
        self._lines.append(re.sub(r"\bt(?=\d)", f"{prefix}t", body))

    def __str__(self) -> str:
        return "\n".join(self._lines) + "\n"
