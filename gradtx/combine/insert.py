"""Adding a stage to a chain that someone else built."""

from __future__ import annotations

from gradtx.api.rule import Gate, Rule
from gradtx.api.transform import Transform, clean_transform
from gradtx.combine.routing import chain, freeze, masked, partition
from gradtx.core.rule import BaseRule
from gradtx.core.tree import Leaves
from gradtx.plan.route import Route


def _flat(tx: Transform) -> list[Transform]:
    return [part for inner in tx.txs for part in _flat(inner)] if isinstance(tx, chain) else [tx]


def _rules(tx: Transform) -> list[BaseRule]:
    return [stage.rule for stage in Route(tx, Leaves({})).stages]


def insert_after_clipping(tx: Transform, stage: Transform) -> Transform:
    """`tx` with `stage` after whatever clips its gradients, and before its momentum and rate.

    It looks inside `partition` and wrappers such as `accumulate`.

    >>> tx = gtx.chain(gtx.clip_by_global_norm(1.0), gtx.sgd(0.1))
    >>> gtx.insert_after_clipping(tx, gtx.add_proximal_term(0.5)).txs[:2]
    (clip_by_global_norm(1.0), add_proximal_term(0.5))
    """
    parts, place = _flat(clean_transform(tx, "the base")), 0
    for n, part in enumerate(parts):
        rules = _rules(part)
        clips = any(rule._clips for rule in rules)
        if any(rule._has_slots() or rule._role == "rate" for rule in rules):
            # A branch may also flip the sign first, to maximize.
            enter = clips or any(rule._placement() == "signed" for rule in rules)
            if enter and isinstance(part, partition):
                txs = {
                    name: insert_after_clipping(inner, stage) for name, inner in part.txs.items()
                }
                return chain(*parts[:n], part._replace(txs=txs), *parts[n + 1 :])
            field = next((k for k in ("tx", "optimizer") if k in part._fields), None)
            always = isinstance(part, Gate) or any(rule._role == "rate" for rule in rules)
            if field and always and not isinstance(part, masked):
                inner = insert_after_clipping(getattr(part, field), stage)
                return chain(*parts[:n], part._replace(**{field: inner}), *parts[n + 1 :])
            break
        flips = isinstance(part, Rule) and not part._whole_tree and part._placement() == "signed"
        if clips or isinstance(part, freeze) or (flips and n == place):
            place = n + 1
    return chain(*parts[:place], stage, *parts[place:])
