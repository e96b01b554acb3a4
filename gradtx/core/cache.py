"""A cache of bounded size, and a property that is worked out once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class cached_property(Generic[T]):
    """Before Python 3.12, that of functools takes a lock, which a forked child may inherit held."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = vars(instance)[self._compute.__name__] = self._compute(instance)
        return value


class Cache(Generic[T]):
    """The values of the keys that were used last. Threads may share it."""

    def __init__(self, size: int) -> None:
        # The LRU holds a list for each key, so that it keeps nothing that a value was made from.
        self._cell: Callable[[Hashable], list[T]] = functools.lru_cache(size)(lambda key: [])

    def get(self, key: Hashable, make: Callable[..., T], *args: Any) -> T:
        """The value for `key`, which is `make(*args)` if there is none."""
        cell = self._cell(key)
        if not cell:
            cell.append(make(*args))
        return cell[0]

    def put(self, key: Hashable, value: T) -> None:
        self._cell(key)[:] = [value]
