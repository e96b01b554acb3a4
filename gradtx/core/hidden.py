"""Selectors for the matrices of a model."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from torch import Tensor, nn

from gradtx.core.nameless import note_nameless
from gradtx.core.names import named_tensors
from gradtx.core.select import Chooser, Selector, select
from gradtx.core.tree import Leaves, listing

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d)
_HEAD = re.compile(
    r"(.*\.)?((lm_)?head|classifier|unembed\w*|logits)|((module|_orig_mod)\.)*output"
)
#: Parameters that are added to activations, by the last part of their names; and patches' layers.
_NOT_HIDDEN = re.compile(r"(bias|embed|token|(^|[._])(pos|cls))[^.]*$|patch_embed")


def embeddings_of(model: nn.Module) -> list[Tensor]:
    return [m.weight for m in model.modules() if isinstance(m, (nn.Embedding, nn.EmbeddingBag))]


def _is_in_block(model: nn.Module, name: str) -> bool:
    """Whether a layer is part of one of a list of blocks, as a headless model's last one is."""
    parts = name.split(".")
    around = [model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts) - 1)]
    return any([isinstance(module, nn.ModuleList) for module in around])


def _output_layers(model: nn.Module) -> Sequence[nn.Module]:
    for module in model.modules():
        ask = getattr(module, "get_output_embeddings", None)  # As in transformers.
        if callable(ask) and (found := ask()) is not None:
            return [found]
    layers = {name: m for name, m in model.named_modules() if isinstance(m, _LAYERS)}
    tables = set(embeddings_of(model))
    heads = [m for name, m in layers.items() if m.weight in tables or _HEAD.fullmatch(name)]
    return heads or [m for name, m in list(layers.items())[-1:] if not _is_in_block(model, name)]


class _Named(Chooser):
    """Selects by exact names, some of which `params` may lack, as when they are frozen."""

    chosen: tuple[str, ...]
    others: tuple[str, ...]

    def __repr__(self) -> str:
        return f"<hidden matrices: {listing(self.chosen, 3)}>"

    def choose(self, leaves: Leaves, members: list[int]) -> list[bool]:
        chosen, known = set(self.chosen), {*self.chosen, *self.others}
        note_nameless(self, leaves, [leaves.paths[i] for i in members])
        if not leaves.nameless and all([known.isdisjoint(names) for names in leaves.names]):
            raise ValueError(
                f"hidden_matrices was given a model without {listing(leaves.paths, 3)}; give it "
                "the one whose parameters are trained"
            )
        return [not chosen.isdisjoint(leaves.names[i]) for i in members]


def hidden_matrices(
    model: nn.Module, *, output: nn.Module | Iterable[nn.Module] | None = None
) -> Selector:
    """Selects what Muon is meant for: weights of rank 2 or more, between embeddings and output.

    It leaves out embeddings, whatever is tied to them, learned positions and class tokens, norms,
    biases and the `output` layers. By default those are what `get_output_embeddings()` returns;
    or the layers tied to an embedding or named like `head` or `classifier`; or else the last linear
    or convolutional one, unless that is inside a block in a `ModuleList`. These are guesses, so
    check them with `describe`.

    >>> model = torch.nn.Sequential(*[torch.nn.Linear(4, 4) for _ in range(3)])
    >>> gtx.hidden_matrices(model)
    <hidden matrices: '0.weight', '1.weight'>
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"hidden_matrices takes an nn.Module; got a {type(model).__name__}")
    if any([nn.parameter.is_lazy(param) for param in model.parameters()]):
        raise ValueError("hidden_matrices needs the shapes of a lazy model; run it forward first")
    given = [output] if isinstance(output, nn.Module) else output
    outputs = _output_layers(model) if given is None else list(given)
    if not all([isinstance(layer, nn.Module) for layer in outputs]):
        raise TypeError(f"hidden_matrices: output takes modules, as in model.head; got {output!r}")
    norms = [m for m in model.modules() if isinstance(m, (nn.LayerNorm, nn.RMSNorm))]
    left_out = {*embeddings_of(model), *[p for m in (*outputs, *norms) for p in m.parameters()]}
    # Optimizers drop the prefixes of wrappers such as DDP, and `params_of` keeps them.
    named = dict([*named_tensors(model), *model.named_parameters(remove_duplicate=False)])
    left_out |= {p for name, p in named.items() if _NOT_HIDDEN.search(name)}
    chosen = {k: None for k, p in named.items() if p not in left_out and _is_matrix(p)}
    return _Named(tuple(chosen), tuple([name for name in named if name not in chosen]))


def _is_matrix(param: Tensor) -> bool:
    # One row or column is a vector in effect: a gain, or a table that broadcasts over a batch.
    return param.ndim > 1 and 1 < param.shape[0] < param.numel()


class ByRank(Chooser):
    """Selects every leaf of rank 2, and those of a higher rank that a selector `also` picks."""

    also: Sequence[Selector]

    def choose(self, leaves: Leaves, members: list[int]) -> list[bool]:
        named = {i for selector in self.also for i in select(selector, leaves, members)}
        ranks = {i: len(leaves.forms[i].shape) for i in members}
        leaves.by_rank.update(
            [leaves.paths[i] for i in members if ranks[i] == 2 and i not in named]
        )
        return [ranks[i] == 2 or (ranks[i] > 2 and i in named) for i in members]
