"""Finding a model's output layers, where the model itself shows which they are."""

from __future__ import annotations

from torch import nn

from gradtx.core.trees.layers import kind_of, kinds_in, weights_of


def _matrices(module: nn.Module) -> set[nn.Parameter]:
    return {param for param in module.parameters() if param.ndim > 1}


def _unwrapped(model: nn.Module) -> nn.Module:
    """The module inside `torch.compile`, DDP or `DataParallel`."""
    if isinstance(model, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
        return _unwrapped(model.module)
    inner = dict(model.named_children()).get("_orig_mod")
    return model if inner is None else _unwrapped(inner)


def _is_linear(module: nn.Module) -> bool:
    """Whether a module is one linear or convolutional layer."""
    several = (nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase)
    return kind_of(module) in ("out_in", "in_out") and not isinstance(module, several)


def _declared(model: nn.Module) -> list[nn.Module]:
    """The answer of transformers' `get_output_embeddings`, if that speaks for the whole model."""
    for module in model.modules():
        ask = getattr(module, "get_output_embeddings", None)
        if callable(ask) and _matrices(module) == _matrices(model) and (found := ask()) is not None:
            return [found]
    return []


def _last(module: nn.Module) -> list[nn.Module]:
    """The layer that runs last. Only a plain `Sequential` runs its layers in a known order."""
    module = _unwrapped(module)
    if _is_linear(module):
        return [module]
    if not isinstance(module, nn.Sequential) or type(module).forward is not nn.Sequential.forward:
        return []
    weighted = [part for part in module if _matrices(part)]
    return _last(weighted[-1]) if weighted else []


def _unembeddings(model: nn.Module) -> list[nn.Module]:
    """The layers that map back to a vocabulary.

    One is tied to an embedding; or is the model's `head`, and has an embedding's very shape. That
    name or that shape alone may be a hidden layer's.
    """
    tables = {param for param, kind in kinds_in(model).items() if kind == "embedding"}
    shapes = {table.shape for table in tables}
    heads = [m for name, m in model.named_children() if name in ("head", "lm_head")]
    return [
        layer
        for layer in filter(_is_linear, model.modules())
        if any(w in tables or (layer in heads and w.shape in shapes) for w in weights_of(layer))
    ]


def output_layers(model: nn.Module) -> list[nn.Module]:
    """The output layers that are certain. None means that the user has to say."""
    model = _unwrapped(model)
    return [*_declared(model), *_unembeddings(model), *_last(model)]
