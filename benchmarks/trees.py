"""The shapes of the parameter trees that the benchmarks step."""

from __future__ import annotations

import torch
from torch import Tensor

Shape = tuple[int, ...]


def _linear(inputs: int, outputs: int) -> list[Shape]:
    return [(outputs, inputs), (outputs,)]


def _gpt(width: int, layers: int, vocabulary: int) -> list[Shape]:
    norm: list[Shape] = [(width,), (width,)]
    attention = _linear(width, 3 * width) + _linear(width, width)
    mlp = _linear(width, 4 * width) + _linear(4 * width, width)
    return [(vocabulary, width), (1024, width), *(attention + mlp + 2 * norm) * layers, *norm]


def _resnet50() -> list[Shape]:
    def conv(inputs: int, outputs: int, size: int) -> list[Shape]:
        return [(outputs, inputs, size, size), (outputs,), (outputs,)]

    shapes, channels = conv(3, 64, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += conv(channels, width, 1) + conv(width, width, 3) + conv(width, 4 * width, 1)
            shapes += conv(channels, 4 * width, 1) if block == 0 else []
            channels = 4 * width
    return shapes + _linear(channels, 1000)


TREES: dict[str, list[Shape]] = {
    "tiny": _linear(64, 64) * 2 + _linear(64, 10),
    "many": _linear(16, 64) * 500,
    "mid": _gpt(256, 12, 8000),
    "gpt2": _gpt(768, 12, 50257),
    "resnet50": _resnet50(),
    "convolutions": [(256, 256, 3, 3)] * 20,
}


def random_tree(shapes: list[Shape], device: str, seed: int, scale: float) -> dict[str, Tensor]:
    """Float32 leaves in two towers, `a` and `b`. Convolutions are `channels_last`."""
    generator = torch.Generator().manual_seed(seed)
    tree = {}
    for n, shape in enumerate(shapes):
        leaf = torch.randn(shape, generator=generator).mul_(scale).to(device)
        if leaf.ndim == 4:
            leaf = leaf.contiguous(memory_format=torch.channels_last)
        tree[f"{'a' if n < len(shapes) // 2 else 'b'}.{n}"] = leaf
    return tree
