"""Stages that combine the updates with a tree that comes with each step."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any

from torch import Tensor

from gradtx.kit import Input, Rule, Selector, Step, View, cleaned, required, selector_field

# They are parameters of `update` or `step`, or have a meaning there or on `x`.
_RESERVED = {"grads", "state", "params", "param", "closure", "self", "only", "loss", "value_fn"}


def _clean_name(value: Any, where: str) -> str:
    if not isinstance(value, str) or not value.isidentifier() or value in _RESERVED:
        raise ValueError(
            f"{where} must be a keyword for update, such as 'control', and none of "
            f"{sorted(_RESERVED)}; got {value!r}"
        )
    return value


class _WithInput(Rule):
    name: str = required(cleaned(_clean_name))
    _: KW_ONLY
    mask: Selector = selector_field()

    sparse = True

    @property
    def inputs(self) -> Mapping[str, Input]:  # type: ignore[override]
        return {self.name: Input(kind="tree")}


class add_input(_WithInput):
    """Adds the tree that each step is given under the keyword `name`.

    The tree is paired with the parameters by path. Its leaves have their shapes, or are 0-d. A leaf
    without a gradient is skipped. With the difference of two control variates this is SCAFFOLD:
    Karimireddy et al., "Stochastic Controlled Averaging for Federated Learning", 2020.

    >>> tx, p = gtx.chain(gtx.add_input("control"), gtx.sgd(0.5)), {"w": torch.zeros(1)}
    >>> tx.update({"w": torch.ones(1)}, tx.init(p), p, control={"w": torch.tensor([3.0])})[0]
    {'w': tensor([-2.])}
    """

    def apply(self, g: Tensor, x: View) -> Step:
        return g + getattr(x, self.name), {}


class scale_by_input(_WithInput):
    """As `add_input`, but it multiplies, element by element.

    With a tree of learned rates this is Meta-SGD: Li et al., "Meta-SGD: Learning to Learn Quickly
    for Few-Shot Learning", 2017.

    >>> tx, p = gtx.chain(gtx.scale_by_input("rates"), gtx.sgd(1.0)), {"w": torch.zeros(2)}
    >>> tx.update({"w": torch.ones(2)}, tx.init(p), p, rates={"w": torch.tensor([0.5, 2.0])})[0]
    {'w': tensor([-0.5000, -2.0000])}
    """

    def apply(self, g: Tensor, x: View) -> Step:
        return g * getattr(x, self.name), {}
