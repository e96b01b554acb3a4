"""Selectors for the matrices of a model."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from torch import Tensor, nn

from gradtx.core.select import Chooser, Selector, clean_selector, select
from gradtx.core.trees.layers import kinds_in
from gradtx.core.trees.leaves import Leaves, listing
from gradtx.core.trees.nameless import note_nameless
from gradtx.core.trees.names import named_tensors
from gradtx.core.trees.outputs import output_layers

#: Names that say outright what a parameter is: `pos_embed`, `cls_token`, `patch_embed.weight`.
_NOT_HIDDEN = re.compile(r"(^|[._])(emb(ed(dings?)?)?|tokens?|bias)$|(^|\.)patch_embed(dings?)?\.")


class _Named(Chooser):
    """Selects by exact names, some of which `params` may lack, as when they are frozen."""

    chosen: tuple[str, ...]
    others: tuple[str, ...]

    def __repr__(self) -> str:
        return f"<hidden matrices: {listing(self.chosen, 3) or 'none'}>"

    def has_matched(self) -> bool:
        return bool(self.chosen)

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
    model: nn.Module,
    *,
    output: nn.Module | Iterable[nn.Module] | None = None,
    include: Selector = None,
) -> Selector:
    """Selects what Muon is meant for: weights of rank 2 or more, between embeddings and output.

    Those are the weights of linear, convolutional, attention and recurrent layers, and stacks of
    matrices, of rank 3. It leaves out embeddings, whatever is tied to them, a `patch_embed` layer,
    parameters named like `pos_embed` or `cls_token`, norms and biases. Where the model does not
    show what else to do, it raises and asks for one of these:

    Args:
        output: The output layers, or `()` if there are none. They are known for a model that has
            `get_output_embeddings()`, a layer tied to an embedding, or a `head` or `lm_head` of an
            embedding's shape; and for an `nn.Sequential` that ends in a linear or convolutional
            layer.
        include: Selects the hidden matrices among the parameters that belong to no layer of
            torch's, or `()` if none is one.

    >>> model = torch.nn.Sequential(*[torch.nn.Linear(4, 4) for _ in range(3)])
    >>> gtx.hidden_matrices(model)
    <hidden matrices: '0.weight', '1.weight'>
    >>> gtx.hidden_matrices(model, output=())
    <hidden matrices: '0.weight', '1.weight', '2.weight'>
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"hidden_matrices takes an nn.Module; got a {type(model).__name__}")
    if any([nn.parameter.is_lazy(param) for param in model.parameters()]):
        raise ValueError("hidden_matrices needs the shapes of a lazy model; run it forward first")
    norms = [m for m in model.modules() if isinstance(m, (nn.LayerNorm, nn.RMSNorm))]
    left_out: set[Tensor] = {p for m in (*_outputs(model, output), *norms) for p in m.parameters()}
    # Optimizers drop the prefixes of wrappers such as DDP, and `params_of` keeps them.
    named = dict([*named_tensors(model), *model.named_parameters(remove_duplicate=False)])
    kinds = kinds_in(model)
    left_out |= {p for p in named.values() if kinds.get(p) == "embedding" or not _is_matrix(p)}
    candidates = {*named.values()} - left_out
    # Outside a layer, an axis of length 1 is there to broadcast over a batch.
    candidates -= {param for param in candidates - kinds.keys() if 1 in param.shape}
    candidates -= {param for name, param in named.items() if _NOT_HIDDEN.search(name)}
    hidden = candidates & kinds.keys()
    if include is None:
        hidden |= _stacks(named, candidates - hidden)
    else:
        leaves = Leaves(dict(named))
        picked = select(clean_selector(include, "include"), leaves, list(range(len(leaves))))
        hidden |= {leaves.tensors[i] for i in picked} - left_out
    chosen = tuple([name for name, param in named.items() if param in hidden])
    return _Named(chosen, tuple([name for name, param in named.items() if param not in hidden]))


def _outputs(model: nn.Module, output: nn.Module | Iterable[nn.Module] | None) -> list[nn.Module]:
    if output is None:
        if found := output_layers(model):
            return found
        raise ValueError(
            f"hidden_matrices cannot tell which layer is the output of this "
            f"{type(model).__name__}; name it, as in output=model.head, or pass output=() if there "
            "is none"
        )
    layers, own = [output] if isinstance(output, nn.Module) else list(output), {*model.parameters()}
    for layer in layers:
        if not isinstance(layer, nn.Module):
            raise TypeError(
                f"hidden_matrices: output takes modules, as in model.head; got {output!r}"
            )
        if own.isdisjoint(layer.parameters()):
            raise ValueError(
                f"hidden_matrices: the {type(layer).__name__} in output= has none of the model's "
                "parameters; give a layer of this model, not of a copy"
            )
    return layers


def _stacks(named: dict[str, Tensor], unknown: set[Tensor]) -> set[Tensor]:
    """The matrices that belong to no known layer, if all are stacks. Others could be tables."""
    if any([param.ndim != 3 for param in unknown]):
        paths = [name for name, param in named.items() if param in unknown]
        raise ValueError(
            f"hidden_matrices cannot tell hidden matrices from tables, such as learned positions, "
            f"outside torch's layers: {listing(paths)}. Select the hidden ones with include=, or "
            "pass include=() if there are none, beside any output="
        )
    return unknown


def _is_matrix(param: Tensor) -> bool:
    # One row or column is a vector in effect: a gain, or a table that broadcasts over a batch.
    return param.ndim > 1 and 1 < param.shape[0] < param.numel()


class ByRank(Chooser):
    """Selects every leaf of rank 2, and those of a higher rank that a selector `also` picks.

    It leaves out those that are known to be embeddings.
    """

    also: Sequence[Selector]

    def choose(self, leaves: Leaves, members: list[int]) -> list[bool]:
        named = {i for selector in self.also for i in select(selector, leaves, members)}
        ranks = {i: len(leaves.forms[i].shape) for i in members}
        return [
            (ranks[i] == 2 or (ranks[i] > 2 and i in named))
            and leaves.kinds.get(leaves.paths[i]) != "embedding"
            for i in members
        ]
