"""The chains' metrics as a logger takes them."""

from __future__ import annotations

from collections.abc import Sequence

from gradtx.adapter.base import ChainOptimizer


def plain_metrics(chains: Sequence[ChainOptimizer]) -> dict[str, float]:
    """Numbers under `gradtx/<name>`; of several chains, `gradtx_0/<name>` and so on.

    It waits for the device.
    """
    found = {}
    for n, chain in enumerate(chains):
        prefix = "gradtx" if len(chains) == 1 else f"gradtx_{n}"
        for name, value in chain.metrics().items():
            if value.ndim == 0:
                found[f"{prefix}/{name}"] = value.item()
            else:
                numbers = enumerate(value.flatten().tolist())
                found.update({f"{prefix}/{name}/{i}": number for i, number in numbers})
    return found
