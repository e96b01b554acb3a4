"""The rows of the catalogue, one module for each family of transforms."""

from dataclasses import dataclass, field
from typing import Any

import torch

import gradtx as gtx
from tests.ways import gradients


@dataclass
class Row:
    #: Builds the chain from one continuous hyperparameter, for which 0.1 to 0.3 is a fair value.
    make: Any
    inputs: dict = field(default_factory=dict)
    #: Its whole step goes through AOTAutograd too, not only through Dynamo.
    compiled: bool = False
    #: What to observe between steps, given a tree like the parameters.
    events: Any = lambda tree: {}
    #: Of "vmap", "grad" and "compile": what it must refuse, with an error from `REFUSALS`.
    refuses: tuple = ()
    #: Its gradients have a leading axis of examples.
    batched: bool = False
    #: It asks for 16-bit state.
    narrow: bool = False
    #: It reads values on the host, as a line search must.
    waits: bool = False

    def shaped(self, grads):
        if not self.batched:
            return grads
        return {k: g if g is None else torch.stack([g, g * g / 50]) for k, g in grads.items()}

    def gradients(self, *args, **options):
        return map(self.shaped, gradients(*args, **options))

    @property
    def tx(self):
        return self.make(0.2)


def then_sgd(*stages):
    return gtx.chain(*stages, gtx.sgd(0.1))
