"""The `x` that a rule's methods read from."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from gradtx.core.hyper import Spec

#: Gives what a name stands for, or None if it stands for nothing.
Lookup = Callable[[str], Any]
#: What a lookup gives for a name that stands for None.
ABSENT = object()

_WAYS_OUT = {
    "grad": "a Follower has it, in measure and apply. In another rule, the gradient is g",
    "lr": "a Descent has it. In derive, x.rate is the rate of an earlier stage",
    **{
        k: f"declare needs = ({k!r},), and read it in measure or apply"
        for k in ("raw_grad", "pattern")
    },
}


class View:
    """The type of `x`, from which a rule's methods read hyperparameters, inputs and state.

    Attributes are looked up on demand, so only what a rule reads is cast, loaded or traced.

    Every method has the fields declared with `hyper()`, the tallies and shared values, the inputs
    that are numbers, and what `constants` and the earlier methods returned. It has `count` if the
    rule declares `counts`, and `step` if it declares `clocked`. `measure` and `apply` also have the
    leaf's slots, its part of the inputs that are trees, and these:

        param          the leaf before this step, or its master if it has one
        stored_param   the leaf as it is, in its own dtype
        path           the leaf's name
        position       each element's index in the leaf, as an int32 that wraps around
        normal(n=0)    the n-th random draw for each element, as is uniform(n); needs `draws`
        grad           in a Follower, what went into the wrapped transform
        beside         what the transform from `runs_beside` gave
        raw_grad       the gradient as it entered the chain; list it in `needs`
        pattern        not 0 where a sparse gradient stores an element; list it in `needs`

    `prepare` and `derive` have these:

        size           each leaf's number of elements
        rate           each leaf's learning rate from an earlier stage, or else 0
        present        which leaves have a gradient; any_present says whether one has
        total(v)       the sum of a scalar over the leaves, those without a gradient too
        flipped        in a Follower, whether the wrapped transform has changed the sign
        salt           a whole number for each leaf, from its path and shard

    `update_tree` has all the stage's `paths`, their `params`, and the `inputs` that are objects.

    A name of the rule's own hides one of these. A leaf's tensors are float32 at least, however they
    are stored, and a complex leaf comes as a real one with a last axis of 2. In the built-in rules
    and their subclasses, `param` has 0 for an infinite weight; `kit.finite_part` does that.
    """

    def __init__(self, stage: str, specs: Mapping[str, Spec], lookup: Lookup) -> None:
        self._stage, self._specs, self._lookup = stage, specs, lookup

    def __getattr__(self, name: str) -> Any:
        spec = self._specs.get(name)
        if spec is not None and spec.size is not None:
            return tuple([self._lookup(f"{name}.{i}") for i in range(spec.size)])
        value = self._lookup(name)
        if value is None and name in _WAYS_OUT:
            raise AttributeError(
                f"{self._stage} reads x.{name}, which is not available there; {_WAYS_OUT[name]}"
            )
        if value is None:
            raise AttributeError(
                f"{self._stage} reads x.{name}, which is not available there. x has the fields "
                "declared with hyper(), inputs, tallies, shared values, count (with counts = "
                "True), step (with clocked = True) and what earlier methods returned; only measure "
                "and apply get param, path, the slots and statistics along an axis, and only "
                "prepare and derive get size, rate and total. Read a plain field from self"
            )
        return None if value is ABSENT else value
