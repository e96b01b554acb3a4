"""Routes that have been worked out before. Each keeps its plans and programs: see `derived`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from gradtx.core.record import plain_data
from gradtx.core.trees.leaves import Leaves
from gradtx.routing.route import Routable, Route

T = TypeVar("T")


class Recent(Generic[T]):
    """The values of the newest few keys."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._values: dict[Hashable, T] = {}

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """The value for `key`, made if there is none."""
        value = self._values.get(key)
        return self.put(key, make()) if value is None else value

    def find(self, key: Hashable) -> T | None:
        return self._values.get(key)

    def put(self, key: Hashable, value: T) -> T:
        self._values[key] = value
        for oldest in list(self._values)[: -self._most]:
            self._values.pop(oldest, None)
        return value


_shared: Recent[Recent[Route]] = Recent(16)


def routes_for(tx: Routable) -> Recent[Route]:
    """Where a chain keeps its routes. Equal chains of plain data share the place.

    Any other has its own, so that its tensors and closures go when it does.
    """
    key = plain_data(tx)
    return Recent(8) if key is None else _shared.get(key, lambda: Recent(8))


def routed(
    tx: Routable,
    leaves: Leaves,
    routes: Recent[Route],
    around: Callable[[Routable], Routable] | None = None,
) -> Route:
    """The route of `tx`, or of `around(tx)`, over `leaves`."""

    def afresh() -> Route:
        twin = copy.copy(tx)  # `tx` keeps the route, so the route must not keep `tx`.
        return Route(twin if around is None else around(twin), leaves).holding([])

    key = around, leaves.key()
    route = routes.get(key, afresh)
    if route.leaves.inspected and not leaves.inspected:  # A function may answer otherwise now.
        again = afresh()
        route = route if again.outcome() == route.outcome() else routes.put(key, again)
    return route.holding(leaves.tensors)
