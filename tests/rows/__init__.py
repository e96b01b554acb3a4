"""The rows of the catalogue, one module for each family of transforms."""

from dataclasses import dataclass, field
from typing import Any

import gradtx as gtx


@dataclass
class Row:
    #: Builds the chain from one continuous hyperparameter, for which 0.1 to 0.3 is a fair value.
    make: Any
    inputs: dict = field(default_factory=dict)
    #: Compiled in every run of the tests, not only with `-m exhaustive`.
    compiled: bool = False
    #: What to observe between steps, given a tree like the parameters.
    events: Any = lambda tree: {}
    #: Of "vmap", "grad" and "compile": what it must refuse, with an error that says "cannot".
    refuses: tuple = ()

    @property
    def tx(self):
        return self.make(0.2)


def then_sgd(*stages):
    return gtx.chain(*stages, gtx.sgd(0.1))
