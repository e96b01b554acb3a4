"""Routes that have been worked out before. Each keeps its programs."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from gradtx.core.cache import Cache
from gradtx.core.record import plain_data
from gradtx.core.trees.leaves import Leaves
from gradtx.routing.route import Routable, Route


class Kept:
    """What is kept for a chain: its routes, and the bindings of `tx.update`."""

    def __init__(self) -> None:
        self.routes: Cache[Route] = Cache(8)
        self.bindings: Cache[list[Any]] = Cache(16)


_shared: Cache[Kept] = Cache(32)


def kept_for(tx: Routable) -> Kept:
    """Equal chains of plain data share theirs. Any other's goes with it, and so do its tensors."""
    key = plain_data(tx)
    return Kept() if key is None else _shared.get(key, Kept)


def routed(
    tx: Routable, kept: Kept, leaves: Leaves, around: Callable[[Routable], Routable] | None = None
) -> Route:
    """The route of `tx`, or of `around(tx)`, over `leaves`."""

    def afresh() -> Route:
        twin = copy.copy(tx)  # `tx` keeps the route, so the route must not keep `tx`.
        return Route(twin if around is None else around(twin), leaves).holding([])

    key = around, leaves.key()
    route = kept.routes.get(key, afresh)
    if route.leaves.inspected and not leaves.inspected:  # A function may answer otherwise now.
        again = afresh()
        if again.outcome() != route.outcome():
            kept.routes.put(key, route := again)
    return route.holding(leaves.tensors)
