"""The words in which a rule says where it belongs in a chain, and what it takes with each step."""

from __future__ import annotations

import enum
from typing import Any, Literal, NamedTuple, TypeAlias

Role: TypeAlias = Literal[
    "clip",  # It limits the gradient, so terms that join the gradient go after it.
    "penalty",  # It adds a term to the gradient, so it goes before the rate.
    "replace",  # It discards the gradient, and with it the work of a clip, penalty or rate.
    "rate",  # It turns a direction into a step downhill, by its hyperparameter `lr`.
    "flip",  # It changes the sign.
    "signed",  # It may change the sign.
    "finish",  # It reworks the step, so it goes after the rate.
    "constraint",  # The same, to put the weights in a set. Only a "finish" may take them out again.
    "final",  # It goes after the rate, and leaves the step as it is, up to rounding.
    "fallback",  # It gives the update while the gate that it follows is shut.
    "neutral",  # It changes nothing, so it may go anywhere.
]
#: The roles of the stages that work on finished steps.
AFTER_RATE = ("finish", "constraint", "final")

Need: TypeAlias = Literal[
    "rate",  # An earlier stage must give each leaf a rate. It is `x.rate`.
    "raw_grad",  # `x.raw_grad` is the gradient as it entered the chain.
    "pattern",  # `x.pattern` is not 0 for the elements that a sparse gradient stores.
    "tiny_steps",  # It learns its rate from steps that a master of fewer than 32 bits would lose.
    "buffers",  # It averages a module's buffers too, which only an `Optimizer` can reach.
]


class _Required(enum.Enum):
    REQUIRED = enum.auto()


class Input(NamedTuple):
    """Declares a value that `update` and `step` take by keyword, in a rule's `inputs`.

    Args:
        default: What stands in when it is not given. Without one, the input is required.
        kind: A "number" is a scalar, and a flag if the default is a bool. A "tree" has a tensor
            for each leaf, of the leaf's shape or 0-d, or is one number for all. An "object" is
            anything else, and only a `TreeRule` can read it.
        within: The valid interval of a number, such as `"[0, inf)"`.
    """

    default: Any = _Required.REQUIRED
    kind: Literal["number", "tree", "object"] = "number"
    within: str | None = None

    @property
    def required(self) -> bool:
        return self.default is _Required.REQUIRED


class Along(NamedTuple):
    """Declares, in a rule's `slots`, a vector with one number for each index of the leaf's `axis`.

    The rule reads and returns it with the leaf's other axes, of length 1, so that it broadcasts.
    """

    axis: int
    first: float = 0.0


#: The name of an input that is a dict of all the inputs that no stage takes by name.
OTHER_INPUTS = "**"
