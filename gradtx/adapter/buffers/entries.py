"""Where the buffers' state lies: in one parameter's entry, under keys that belong to no stage.

The header would not do, since flattened distributed checkpoints repeat it for each parameter.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeAlias

_PREFIX = "buffer:"
#: Beside the rule's slots and tallies: a copy of the buffer as training left it.
TRAINING = "training"
#: What is kept for the buffers, by its name and then the buffer's.
Held: TypeAlias = "dict[str, dict[str, Any]]"


def key_for(name: str, path: str) -> str:
    return f"{_PREFIX}{name}:{path}"


def is_for_buffer(key: object) -> bool:
    """Whether a key in a parameter's entry belongs to a buffer."""
    return isinstance(key, str) and key.startswith(_PREFIX)


def held_in(entries: Iterable[object]) -> Held:
    held: Held = {}
    for entry in [entry for entry in entries if isinstance(entry, dict)]:
        for key in filter(is_for_buffer, dict.keys(entry)):
            name, _, path = key.removeprefix(_PREFIX).partition(":")
            held.setdefault(name, {})[path] = dict.__getitem__(entry, key)
    return held


def forget(entries: Iterable[object], paths: Collection[str] | None = None) -> None:
    """Remove what the entries hold for some buffers, by default for all."""
    for entry in [entry for entry in entries if isinstance(entry, dict)]:
        for key in list(filter(is_for_buffer, dict.keys(entry))):
            if paths is None or key.split(":", 2)[2] in paths:
                dict.__delitem__(entry, key)


def going_with(chosen: Collection[str], params: Sequence[str], held: Held) -> set[str]:
    """The buffers whose module, or the nearest around it with any, has only `chosen` parameters."""
    found = set()
    for path in held.get(TRAINING, ()):
        module, inside = path, list[str]()
        while module and not inside:
            module = module.rpartition(".")[0]
            inside = [param for param in params if not module or param.startswith(f"{module}.")]
        if all(param in chosen for param in inside):
            found.add(path)
    return found
