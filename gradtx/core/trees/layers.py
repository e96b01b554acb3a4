"""What a parameter's layer says of it, and its shape cannot: what its axes mean."""

from __future__ import annotations

import sys
from typing import Literal, TypeAlias

from torch import Tensor, nn

#: A lookup table, or the weight of a linear map with its outputs on the first or the second axis.
WeightKind: TypeAlias = Literal["embedding", "out_in", "in_out"]

_OUT_IN = (
    *(nn.Linear, nn.Bilinear, nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase),
)
_IN_OUT = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def kind_of(layer: nn.Module) -> WeightKind | None:
    """The kind of a layer's weights, or None for a module whose maths is unknown."""
    if isinstance(layer, (nn.Embedding, nn.EmbeddingBag)):
        return "embedding"
    if isinstance(layer, _OUT_IN):
        return "out_in"
    # transformers is optional, and none of its layers exists until it has been imported.
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ())
    return "in_out" if isinstance(layer, (_IN_OUT, conv1d)) else None


def weights_of(layer: nn.Module) -> list[Tensor]:
    """The parameters behind a layer's own weights, also if those are parametrized or pruned."""
    named = list(layer.named_parameters(recurse=False))
    if nn.utils.parametrize.is_parametrized(layer):
        named += layer.get_submodule("parametrizations").named_parameters()
    return [param for name, param in named if "weight" in name]


def kinds_in(model: nn.Module) -> dict[Tensor, WeightKind]:
    """The kind of each weight of a known layer. One that is tied to an embedding is one too."""
    kinds: dict[Tensor, WeightKind] = {}
    for layer in model.modules():
        if kind := kind_of(layer):
            kinds |= {p: kind for p in weights_of(layer) if kinds.get(p) != "embedding"}
    return kinds
