"""Adding a stage to a chain that someone else built."""

from __future__ import annotations

from gradtx.kit import (
    Gate,
    Rule,
    Transform,
    TreeRule,
    chain,
    clean_transform,
    defines,
    freeze,
    masked,
    partition,
    replace,
    rules_of,
)


def _flat(tx: Transform) -> list[Transform]:
    return [part for inner in tx.txs for part in _flat(inner)] if isinstance(tx, chain) else [tx]


def _inside(tx: Transform) -> tuple[str, Transform] | None:
    """The field in which a wrapper holds its transform, and that transform."""
    for name in ("tx", "optimizer"):
        if isinstance(inner := getattr(tx, name, None), Transform) and not isinstance(tx, masked):
            return name, inner
    return None


def insert_after_clipping(tx: Transform, stage: Transform) -> Transform:
    """`tx` with `stage` after whatever clips its gradients, and before its momentum and rate.

    It looks inside `partition` and wrappers such as `accumulate`.

    >>> tx = gtx.chain(gtx.clip_by_global_norm(1.0), gtx.sgd(0.1))
    >>> gtx.insert_after_clipping(tx, gtx.add_proximal_term(0.5)).txs[:2]
    (clip_by_global_norm(1.0), add_proximal_term(0.5))
    """
    parts, place = _flat(clean_transform(tx, "the base")), 0
    for n, part in enumerate(parts):
        rules = rules_of(part)
        roles = {rule.role for rule in rules}
        may_flip = not roles.isdisjoint(("flip", "signed"))
        if "rate" in roles or any(defines(rule, "slots") for rule in rules):
            # A branch may also flip the sign first, to maximize.
            if isinstance(part, partition) and ("clip" in roles or may_flip):
                txs = {name: insert_after_clipping(one, stage) for name, one in part.txs.items()}
                return chain(*parts[:n], replace(part, txs=txs), *parts[n + 1 :])
            if (inside := _inside(part)) and (isinstance(part, Gate) or "rate" in roles):
                changes = {inside[0]: insert_after_clipping(inside[1], stage)}
                return chain(*parts[:n], replace(part, **changes), *parts[n + 1 :])
            break
        flips = (
            may_flip
            and len(rules) == 1
            and isinstance(part, Rule)
            and not isinstance(part, TreeRule)
        )
        if "clip" in roles or isinstance(part, freeze) or (flips and n == place):
            place = n + 1
    return chain(*parts[:place], stage, *parts[place:])
