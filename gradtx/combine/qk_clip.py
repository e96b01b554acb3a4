"""Keeping attention logits from growing, by scaling the query and key weights."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from gradtx.kit import (
    Flat,
    Follower,
    Hyper,
    Input,
    TreeRule,
    View,
    all_reduce,
    cleaned,
    flag,
    from_local,
    hyper,
    is_sharded,
    listing,
    moved,
    replicas_field,
    required,
    shard_for,
    to_local,
    whole,
    world_size,
)
from gradtx.transforms.clipping import shrink_to

_ENDINGS = (".weight", ".bias", "_weight", "_bias", "")
_WAY_OUT = (
    "correct heads= or kv_heads=. A weight that is stored (in, out), as in transformers' Conv1D, "
    "cannot be clipped; make that projection an nn.Linear"
)


def _clean_name(value: Any, where: str) -> str | None:
    if value is None or (isinstance(value, str) and value and "*" not in value):
        return value
    raise TypeError(
        f"{where} must be the name of a projection in its attention layer, such as 'q_proj', and "
        f"no glob; got {value!r}"
    )


class _Projection(NamedTuple):
    """What a leaf is a weight or bias of."""

    layer: str
    #: The field that names it: "query", "key" or "qkv".
    kind: str


class qk_clip(Follower, TreeRule):
    """QK-clip: after `tx`'s step, scales down the heads whose attention logits are too large.

        gamma = min(1, threshold / S)           # S is the head's largest logit
        query rows = gamma^alpha query rows
        key rows = gamma^(1 - alpha) key rows

    Around `muon` this is MuonClip. Biases are scaled with their weights. Where heads share their
    keys, or no key is named or trained, the query takes all of `gamma`. It cannot work where
    queries and keys are normalized. Kimi Team, "Kimi K2: Open Agentic Intelligence", 2025.

    Each step takes `max_logits={layer: S}`, with each attention layer's name in the model, and a
    tensor of `heads` numbers: the largest inputs of its softmax. They are not differentiated, and
    one that is not finite scales nothing. Inside `accumulate`, only those that come with a window's
    last gradient count, so pass the largest so far. A skipped step scales nothing, nor is a leaf
    without a gradient scaled. Only the named projections run unfused.

    Args:
        heads: The number of query heads in each layer. A weight has them one after another along
            its rows, as `nn.Linear`'s outputs are.
        query: The name of the query projection within a layer, such as `"q_proj"`.
        key: That of the key projection.
        qkv: In place of both, that of a fused projection: all queries, then keys, then values.
            In `nn.MultiheadAttention` it is `"in_proj"`.
        kv_heads: With `qkv`, give the number of key heads: `heads` again, or fewer if shared.
        process_group: Replicas, as under DDP. Each head takes its largest logit over these ranks.
            Sharded leaves need none: they do so over their mesh.
        alone: Under `torch.distributed`, no other rank has these layers.

    >>> model = torch.nn.ModuleDict({"attn": torch.nn.MultiheadAttention(8, 2)})
    >>> opt = gtx.Optimizer(model, gtx.qk_clip(gtx.muon(), heads=2, qkv="in_proj", kv_heads=2))
    >>> x = torch.randn(5, 8)
    >>> model.attn(x, x, x)[0].sum().backward()
    >>> opt.step(max_logits={"attn": torch.tensor([400.0, 30.0])})  # Halves the first head's rows.
    >>> tx = gtx.qk_clip(gtx.muon(), heads=32, query="q_proj", key="k_proj")
    """

    heads: int = required(whole())
    _: KW_ONLY
    query: str | None = cleaned(_clean_name, None)
    key: str | None = cleaned(_clean_name, None)
    qkv: str | None = cleaned(_clean_name, None)
    kv_heads: int | None = whole(None)
    threshold: Hyper = hyper(100.0, "(0, inf]")
    alpha: Hyper = hyper(0.5, "[0, 1]")
    process_group: Any = replicas_field()
    alone: bool = flag()

    inputs: ClassVar = {"max_logits": Input(kind="object")}
    role = "constraint"
    shares_work = True
    optional = True

    def validate(self) -> None:
        if list(self._names()) not in (["query"], ["query", "key"], ["qkv"]):
            raise TypeError(
                "qk_clip needs the names of the projections: query= and key=, as in "
                "query='q_proj', key='k_proj'; or qkv= alone, for a fused one"
            )
        if self.key is not None and self.key == self.query:
            raise ValueError(f"qk_clip: query and key are both {self.key!r}; if fused, pass qkv=")
        if self.qkv is not None and self.kv_heads is None:
            raise TypeError(
                f"qk_clip needs kv_heads= to find the keys in {self.qkv!r}: {self.heads}, or fewer "
                "if heads share their keys"
            )
        if self.kv_heads is not None and self.heads % self.kv_heads:
            raise ValueError(f"qk_clip: kv_heads={self.kv_heads} must divide heads={self.heads}")
        if self.alone and self.process_group is not None:
            raise ValueError("qk_clip: give process_group or alone=True, not both")

    def _names(self) -> dict[str, str]:
        names = {"query": self.query, "key": self.key, "qkv": self.qkv}
        return {kind: name for kind, name in names.items() if name is not None}

    @property
    def mask(self) -> tuple[re.Pattern[str], ...]:
        """As a selector, each name is refused if it matches no parameter."""
        names = [re.escape(name) for name in self._names().values()]
        return tuple([re.compile(rf"(^|\.){name}([._](weight|bias))?$") for name in names])

    def _projection(self, path: str) -> _Projection:
        for kind, name in self._names().items():
            for ending in _ENDINGS:
                if f".{path}".endswith(f".{name}{ending}"):
                    return _Projection(path[: -len(name + ending)].removesuffix("."), kind)
        raise ValueError(f"qk_clip cannot scale {path!r}, which is tied to a projection; untie it")

    def _blocks(self, kind: str) -> int:
        """How many heads a query or fused projection has rows for."""
        return self.heads + 2 * (self.kv_heads or 0) if kind == "qkv" else self.heads

    def accept(self, path: str, param: Tensor) -> None:
        kind = self._projection(path).kind
        if param.is_complex() or not param.ndim:
            raise ValueError(f"qk_clip cannot scale {path!r}, which is no real weight or bias")
        if kind != "key" and param.shape[0] % self._blocks(kind):
            raise ValueError(
                f"qk_clip: {path!r} has {param.shape[0]} rows, which cannot be cut into "
                f"{self._blocks(kind)} heads; {_WAY_OUT}"
            )

    def _head_sizes(self, params: Flat) -> dict[str, int]:
        """By layer, the rows of one head. Raises if a layer's leaves disagree on that."""
        leaves = [(path, self._projection(path), p.shape[0]) for path, p in params.items()]
        sizes = {of.layer: n // self._blocks(of.kind) for _, of, n in leaves if of.kind != "key"}
        for path, (layer, kind), rows in leaves:
            if layer not in sizes:
                raise ValueError(
                    f"qk_clip: the layer {layer!r} trains {path!r}, but no {self.query!r}; train "
                    "its queries too, or leave out key="
                )
            count = self._blocks(kind)
            if kind == "key":
                count = self.kv_heads or max(rows // sizes[layer], 1)
            if rows != count * sizes[layer] or (kind == "key" and self.heads % count):
                raise ValueError(
                    f"qk_clip: {path!r} has {rows} rows, which do not go with its layer's "
                    f"{self.heads} query heads of {sizes[layer]}; {_WAY_OUT}"
                )
        return sizes

    def _given(self, given: Any, layers: list[str], device: torch.device) -> Tensor:
        """The input as (layers, heads), with 0 for a logit that is not finite."""
        if not isinstance(given, Mapping):
            raise TypeError(
                "qk_clip: max_logits must be a dict of {layer: each head's largest logit}, for "
                f"{listing(layers)}; got a {type(given).__name__}"
            )
        if unknown := [str(name) for name in given if name not in layers]:
            raise ValueError(
                f"qk_clip: max_logits has {listing(unknown)}, but the layers whose queries are "
                f"trained are {listing(layers)}; use those names"
            )
        if missing := [layer for layer in layers if given.get(layer) is None]:
            raise ValueError(f"qk_clip: max_logits lacks {listing(missing)}; pass every layer's")
        rows = []
        for layer in layers:
            logits = given[layer]
            if not isinstance(logits, Tensor):
                logits = torch.tensor(logits, dtype=torch.float64, device="cpu")
            if logits.shape != (self.heads,):
                raise ValueError(
                    f"qk_clip: max_logits[{layer!r}] has the shape {tuple(logits.shape)}, but "
                    f"needs ({self.heads},); take the maximum over all axes but the heads'"
                )
            logits = logits.full_tensor() if is_sharded(logits) else logits  # type: ignore[attr-defined]
            rows.append(moved(logits.detach(), device, torch.float64))
        return torch.stack(rows).nan_to_num(0.0, 0.0, 0.0)

    def _groups(self, params: Flat) -> list[Any]:
        """The ranks that have other batches, and must all scale a head alike."""
        meshes = [p.device_mesh for p in params.values() if is_sharded(p)]  # type: ignore[attr-defined]
        groups = [mesh.get_group(dim) for mesh in dict.fromkeys(meshes) for dim in range(mesh.ndim)]
        if self.process_group is not None:
            return [*groups, self.process_group]
        if not (groups or self.alone) and world_size() > 1:
            raise RuntimeError(
                "qk_clip runs on one of several ranks, whose logits differ, so their weights would "
                "part; under DDP pass process_group=torch.distributed.group.WORLD, or alone=True "
                "if no other rank has these layers"
            )
        return groups

    def _head_factors(self, gamma: Tensor, alpha: Tensor, kind: str, key_heads: int) -> Tensor:
        """A factor for each head that a projection has rows for."""
        if key_heads == self.heads:
            query, key = gamma**alpha, gamma ** (1 - alpha)
        else:
            query, key = gamma, gamma.new_ones(key_heads)
        if kind == "qkv":
            return torch.cat([query, key, torch.ones_like(key)])
        return query if kind == "query" else key

    def update_tree(
        self, grads: Flat, state: dict[str, Any], params: Flat, x: View
    ) -> tuple[Flat, Flat]:
        trained, threshold = x.params, x.threshold
        sizes = self._head_sizes(trained)
        layers = sorted(sizes)
        logits = self._given(x.inputs["max_logits"], layers, threshold.device)
        for group in self._groups(trained):
            logits = all_reduce(logits, group, by_max=True)
        gammas = dict(zip(layers, shrink_to(threshold, logits).unbind(), strict=True))

        projections = {path: self._projection(path) for path in grads}
        key_heads = {
            layer: params[path].shape[0] // sizes[layer] if kind == "key" else self.kv_heads or 0
            for path, (layer, kind) in projections.items()
            if kind != "query"
        }
        updates = {}
        for path, (layer, kind) in projections.items():
            param, update = params[path], to_local(grads[path])
            factors = self._head_factors(gammas[layer], x.alpha, kind, key_heads.get(layer, 0))
            rows = (factors - 1)[:, None].expand(-1, sizes[layer])
            rows = moved(rows.reshape(-1, *[1] * (param.ndim - 1)), update.device, update.dtype)
            # As an addition, so that the updates of the other heads stay exactly as they are.
            update = update.addcmul(shard_for(rows, param), to_local(param) + update)
            updates[path] = from_local(update, param)
        return updates, {}
