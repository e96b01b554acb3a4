"""Writes the text of an LLVM function.

An address is a 64-bit integer until it is used, which reads the same in every version of LLVM.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

#: In a module's text, this stands for a suffix that makes its functions' names unique.
UNIQUE = "$unique"


class Loop:
    """A loop's index, and the variables that it carries from turn to turn."""

    def __init__(self, function: Function) -> None:
        self._function = function
        #: For each variable: its type, its first value and its next.
        self.variables: dict[str, tuple[str, str, str]] = {}
        self.index = self.carry("i64", "0")

    def carry(self, type_: str, first: str) -> str:
        """A new variable. After the loop it has its last value."""
        name = self._function.fresh()
        self.variables[name] = type_, first, name
        return name

    def update(self, variable: str, value: str) -> None:
        self.variables[variable] = (*self.variables[variable][:2], value)


class Function:
    """A function that takes 64-bit integers and returns nothing."""

    def __init__(self, name: str, *parameters: str) -> None:
        self.name = f"@{name}{UNIQUE}"
        self.parameters = [f"%{parameter}" for parameter in parameters]
        #: What the function calls, as LLVM declares it.
        self.declarations: dict[str, None] = {}
        self._hoisted: list[str] = []
        self._lines: list[str] = []
        self._count = 0

    def fresh(self) -> str:
        self._count += 1
        return f"%t{self._count}"

    def do(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def let(self, instruction: str, hoist: bool = False) -> str:
        """The result of an instruction. With `hoist` it runs once, on entry."""
        name = self.fresh()
        (self._hoisted if hoist else self._lines).append(f"  {name} = {instruction}")
        return name

    def offset(self, base: str, index: str | int, size: int = 1, hoist: bool = False) -> str:
        """`base + index * size`."""
        step = (
            index * size if isinstance(index, int) else self.let(f"mul i64 {index}, {size}", hoist)
        )
        return self.let(f"add i64 {base}, {step}", hoist)

    def smaller(self, a: str, b: str) -> str:
        return self.let(f"select i1 {self.let(f'icmp slt i64 {a}, {b}')}, i64 {a}, i64 {b}")

    def pointer(self, type_: str, address: str, hoist: bool = False) -> str:
        return f"{type_}* " + self.let(f"inttoptr i64 {address} to {type_}*", hoist)

    def load(self, type_: str, address: str, hoist: bool = False) -> str:
        return self.let(f"load {type_}, {self.pointer(type_, address, hoist)}, align 1", hoist)

    def store(self, type_: str, value: str, address: str) -> None:
        self.do(f"store {type_} {value}, {self.pointer(type_, address)}, align 1")

    def stream(self, type_: str, value: str, address: str) -> None:
        """Store at a multiple of 16 bytes, past the cache, which spares reading what was there."""
        target = self.pointer(type_, address)
        self.do(f"store {type_} {value}, {target}, align 16, !nontemporal !{{i32 1}}")

    def prefetch(self, address: str) -> None:
        """Begin to fetch a line of the cache. Any address will do."""
        self.declarations["declare void @llvm.prefetch.p0i8(i8*, i32, i32, i32)"] = None
        self.do(
            f"call void @llvm.prefetch.p0i8({self.pointer('i8', address)}, i32 0, i32 3, i32 1)"
        )

    def word(self, table: str, index: str | int, hoist: bool = False) -> str:
        """An entry of a table of 64-bit integers."""
        return self.load("i64", self.offset(table, index, 8, hoist), hoist)

    def call(self, function: str, *arguments: str) -> None:
        """Call another `Function`, by its name or by its address."""
        if not function.startswith("@"):
            signature = ", ".join(["i64"] * len(arguments))
            function = self.let(f"inttoptr i64 {function} to void ({signature})*")
        self.do(f"call void {function}({', '.join(f'i64 {a}' for a in arguments)})")

    def copy(self, target: str, source: str, size: str) -> None:
        self.declarations["declare i8* @memcpy(i8*, i8*, i64)"] = None
        pointers = self.pointer("i8", target), self.pointer("i8", source)
        self.let(f"call i8* @memcpy({', '.join(pointers)}, i64 {size})")

    def label(self, name: str) -> None:
        self._lines.append(f"{name[1:]}:")

    def jump_to(self, name: str) -> None:
        """End this block, and begin the one with this label."""
        self.do(f"br label {name}")
        self.label(name)

    @contextmanager
    def when(self, condition: str) -> Iterator[None]:
        then, after = self.fresh(), self.fresh()
        self.do(f"br i1 {condition}, label {then}, label {after}")
        self.label(then)
        yield
        self.jump_to(after)

    def rarely(self, condition: str, type_: str, rare: Callable[[], str], usual: str) -> str:
        """`rare() if condition else usual`, laid out for a condition that seldom holds."""
        before, then, done, after = (self.fresh() for _ in range(4))
        self.jump_to(before)
        odds = '!prof !{!"branch_weights", i32 1, i32 10000}'
        self.do(f"br i1 {condition}, label {then}, label {after}, {odds}")
        self.label(then)
        value = rare()
        self.jump_to(done)
        self.jump_to(after)
        return self.let(f"phi {type_} [{usual}, {before}], [{value}, {done}]")

    @contextmanager
    def loop(self, count: str) -> Iterator[Loop]:
        """Repeat the block `count` times."""
        before, head, body, again, after = (self.fresh() for _ in range(5))
        self.jump_to(before)
        self.jump_to(head)
        loop, top = Loop(self), len(self._lines)
        more = self.let(f"icmp slt i64 {loop.index}, {count}")
        self.do(f"br i1 {more}, label {body}, label {after}")
        self.label(body)
        yield loop
        self.jump_to(again)
        loop.update(loop.index, self.let(f"add i64 {loop.index}, 1"))
        self.do(f"br label {head}")
        self.label(after)
        self._lines[top:top] = [
            f"  {name} = phi {type_} [{first}, {before}], [{following}, {again}]"
            for name, (type_, first, following) in loop.variables.items()
        ]

    def __str__(self) -> str:
        parameters = ", ".join(f"i64 {parameter}" for parameter in self.parameters)
        # Otherwise LLVM would use only half of each AVX-512 register.
        head = f'define void {self.name}({parameters}) nounwind "min-legal-vector-width"="512" {{'
        return "\n".join([head, *self._hoisted, *self._lines, "  ret void", "}"])


def module(*functions: Function) -> str:
    """The text of some functions. The last is the one to call."""
    declarations = {line: None for function in functions for line in function.declarations}
    return "\n".join([*declarations, *map(str, functions)]) + "\n"
