"""What the check tries. Each trial is there for a way in which a back end could go wrong."""

from __future__ import annotations

from collections.abc import Mapping
from math import inf, nan
from typing import Literal, NamedTuple

import torch

import gradtx as gtx
from gradtx.demo.recipe import make_chain

Shapes = Mapping[str, tuple[int, ...]]
#: Odd sizes, one of them over several chunks. The names are those of the demo's towers.
ODD: Shapes = {
    **{"visual.weight": (191, 101), "visual.bias": (191,), "fusion_model.weight": (7, 3, 5)},
    **{"text.scale": (), "text.weight": (33, 65)},
}
#: Each has elements for a kernel's fast loop, and some that are left over.
THREE: Shapes = {"a": (33, 65), "b": (35, 67), "c": (37, 69)}
#: For each way in which a kernel shares out sums along axes.
MATRICES: Shapes = {"tall": (4200, 3), "wide": (3, 2100), "square": (70, 90), "thin": (600, 5)}


class Trial(NamedTuple):
    name: str
    tx: gtx.Transform
    shapes: Shapes = THREE
    steps: int = 3
    dtype: torch.dtype = torch.float32
    #: If the chain rounds at random, the error allowed in a tensor's norm. A difference in the last
    #: bit can tip a rounding the other way, so single elements cannot be compared.
    rounding: float | None = None
    #: By step, a place in the first leaf's gradient and what is put there.
    spoiled: Mapping[int, tuple[int, float]] = {}
    #: How the tensors lie, or how the step is taken, if not plainly.
    setting: Literal["offsets", "transposed", "scaler", "graph", "two devices"] | None = None


def trials() -> list[Trial]:
    adamw = gtx.adamw(gtx.cosine_decay_schedule(0.1, 100))
    # Adam would hide a wrong norm, since it undoes any scaling. SGD does not.
    clipped = gtx.chain(gtx.clip_by_global_norm(30.0), gtx.sgd(1.0, momentum=0.9))
    by_max = gtx.chain(
        gtx.clip_by_global_norm(1.0, norm_type=inf), gtx.skip_nonfinite(gtx.sgd(1.0))
    )
    by_leaf = gtx.chain(gtx.clip_by_global_norm(1.0), gtx.lars(100.0))
    gated = gtx.accumulate(gtx.skip_nonfinite(gtx.lamb(0.1)), 2)
    masters = gtx.chain(gtx.skip_nonfinite(gtx.sgd(0.01)), gtx.keep_master_weights())
    bad = {1: (5, nan), 2: (-1, nan), 3: (5, inf)}
    return [
        Trial("adamw", adamw, ODD),
        Trial("five stages", make_chain(), ODD),
        Trial("clip, sgd", clipped, ODD),
        Trial("2 million elements", clipped, {"large": (2051, 1027), "small": (9,)}, steps=1),
        Trial("260 leaves", by_leaf, {f"leaf{n}": (2, 3) for n in range(260)}, steps=1),
        Trial("offset views", clipped, setting="offsets"),
        Trial("transposed gradients", clipped, setting="transposed"),
        Trial("NaN and inf steps", gtx.skip_nonfinite(adamw), steps=5, spoiled=bad),
        Trial("clip by maximum, NaN", by_max, spoiled={2: (5, nan)}),
        Trial("accumulate, lamb", gated, steps=4),
        Trial("bfloat16 masters", masters, dtype=torch.bfloat16, spoiled={1: (5, nan)}),
        Trial("float16 masters", masters, dtype=torch.float16, spoiled={1: (5, nan)}),
        Trial("bfloat16 state", gtx.store_state(adamw, torch.bfloat16), rounding=1e-3),
        Trial("int8 state", gtx.store_state(adamw, "int8"), rounding=1e-2),
        Trial("noise, madgrad", gtx.chain(gtx.add_noise(1.0, 0.5), gtx.madgrad(0.1)), steps=2),
        Trial("sums along axes", gtx.adafactor(0.1), MATRICES, steps=2),
        Trial("maxima along axes", gtx.sm3(0.1), MATRICES, steps=2),
        Trial("GradScaler", clipped, spoiled={1: (5, inf)}, setting="scaler"),
        Trial(
            "graph replay",
            gtx.chain(gtx.clip_by_global_norm(30.0), adamw),
            steps=4,
            setting="graph",
        ),
        Trial("two GPUs", clipped, setting="two devices"),
    ]
