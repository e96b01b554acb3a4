"""Combinators that have no maths: they say which leaves go through which stages, and how."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import MISSING, field
from typing import TYPE_CHECKING, Any

import torch

from gradtx.api.transform import Transform, clean_transform
from gradtx.core.hyper import Seed, as_dtype, seed_field
from gradtx.core.record import call_text, cleaned, required
from gradtx.core.secret import ReplacedKey, keys_in
from gradtx.core.select import Labels, Selector, labels_field, select, selector_field
from gradtx.routing.route import Route
from gradtx.routing.stage import Scope


class chain(Transform, init=False):
    """Runs transforms in order, each on the updates of the one before.

    `stages` takes them as a list, for config systems that pass only keywords.

    >>> gtx.chain(gtx.clip_by_global_norm(1.0), gtx.adamw(3e-4))
    chain(clip_by_global_norm(1.0), adamw(0.0003))
    """

    txs: tuple[Transform, ...]
    # The call that made a preset, for repr.
    _call: tuple[str, tuple[Any, ...], dict[str, Any]] | None = field(compare=False)

    if TYPE_CHECKING:  # So that a variable that holds a chain can be given any other transform.

        def __new__(cls, *txs: Transform, stages: Sequence[Transform] = ()) -> Transform: ...  # type: ignore[misc]

    else:

        def __init__(self, *txs: Transform, stages: Sequence[Transform] = ()) -> None:
            txs = (*txs, *stages)
            for i, tx in enumerate(txs):
                clean_transform(tx, f"chain: argument {i + 1}")
            object.__setattr__(self, "txs", txs)
            object.__setattr__(self, "_call", None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if any(isinstance(key, ReplacedKey) for key in keys_in(self.txs)):
            vars(self)["_call"] = None  # It would print the seed that was replaced.

    def __repr__(self) -> str:
        return call_text(*(self._call or ("chain", self.txs, {})))

    def _route(self, route: Route, scope: Scope) -> None:
        for tx in self.txs:
            tx._route(route, scope)


def _clean_branches(value: Any, where: str) -> dict[str, Transform]:
    if not isinstance(value, Mapping) or not value:
        raise TypeError(f"{where} must be a dict of {{label: transform}}; got {value!r}")
    return {str(name): clean_transform(tx, f"{where}[{name!r}]") for name, tx in value.items()}


class partition(Transform):
    """Sends each leaf through its label's transform.

    The input `only=label` steps that branch alone: the other leaves' gradients count as `None` for
    the whole chain, and their clocks stay.

    >>> parts = gtx.label({"head": "head.*"}, default="body")
    >>> tx = gtx.partition({"head": gtx.adam(1e-3), "body": gtx.sgd(1e-4)}, parts)
    """

    txs: Mapping[str, Transform] = required(cleaned(_clean_branches))
    labels: Labels = required(labels_field())

    def validate(self) -> None:
        if self.labels is None:
            raise TypeError("partition needs labels, such as label({name: selector}, default=name)")

    def _route(self, route: Route, scope: Scope) -> None:
        members = route.unfrozen(scope.members)
        assigned = route.assign(self.labels, members, {"partition": self.txs})
        branches: dict[str, list[int]] = {name: [] for name in self.txs}
        for i, name in assigned.items():
            branches[name].append(i)
        for name, tx in self.txs.items():
            route.branches.setdefault(name, []).extend(branches[name])
            tx._route(route, scope.narrowed(branches[name], name))


class masked(Transform):
    """Runs `tx` on the leaves that `mask` selects. The others pass through unchanged.

    >>> tx = gtx.chain(gtx.masked(gtx.clip_by_global_norm(1.0), "rnn.*"), gtx.adam(1e-3))
    """

    tx: Transform = required(cleaned(clean_transform))
    mask: Selector = required(selector_field(MISSING))

    def _route(self, route: Route, scope: Scope) -> None:
        members = select(self.mask, route.leaves, route.unfrozen(scope.members))
        self.tx._route(route, scope.narrowed(members))


class freeze(Transform):
    """Makes the selected leaves' updates `None`. Later stages neither count them nor hold state.

    >>> tx = gtx.chain(gtx.freeze("backbone.*"), gtx.adamw(1e-3))
    """

    mask: Selector = selector_field()

    def _route(self, route: Route, scope: Scope) -> None:
        route.frozen.update(select(self.mask, route.leaves, route.unfrozen(scope.members)))


def _clean_storage(value: Any, where: str) -> str:
    name = str(as_dtype(value)).removeprefix("torch.")
    if name not in ("bfloat16", "int8"):
        raise ValueError(f'{where} must be torch.bfloat16 or "int8"; got {value!r}')
    return name


class store_state(Transform):
    """Runs `tx` with its slots stored in `torch.bfloat16`, or as `"int8"` in scaled blocks of 64.

    The arithmetic stays float32, and rounding is stochastic, from a seed in the state. Some state
    keeps its precision: copies of the weights, such as an anchor; slots that a rule says cannot
    bear rounding, such as Shampoo's matrices; and that of stages that take whole trees.
    Dettmers et al., "8-bit Optimizers via Block-wise Quantization", 2022.

    What stays in float32 includes the slots of centered `rmsprop`, `madgrad` and `cocob`, GaLore's
    basis, and all of SOAP's but its second moment. In int8, Adam's second moment is rounded up to
    the smallest level once an element's gradients are below 6e-5 of its block's largest, and the
    element then moves too little, in proportion.

    int8's blocks are in row-major order, so a `channels_last` leaf is slower. Shards are cheapest
    if they split the first axis evenly into whole blocks. Otherwise every rank keeps all of that
    leaf's scales, a step takes one more collective, and a shard that cuts through blocks is held in
    float32 during the step.

    >>> tx = gtx.store_state(gtx.adamw(1e-3), torch.bfloat16)
    >>> tx.init({"w": torch.ones(3)})["scale_by_adam"]["m"]["w"].dtype
    torch.bfloat16
    """

    tx: Transform = required(cleaned(clean_transform))
    dtype: torch.dtype | str = required(cleaned(_clean_storage))
    seed: Seed = seed_field()

    def _route(self, route: Route, scope: Scope) -> None:
        dtype = torch.int8 if self.dtype == "int8" else torch.bfloat16
        self.tx._route(route, scope.stored_as(dtype, self.seed))
