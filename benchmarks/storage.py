"""Trains a small transformer with each storage of AdamW's state: python -m benchmarks.storage"""

from __future__ import annotations

import pydoc_data.topics

import torch
from tabulate import tabulate
from torch import Tensor, nn

import gradtx as gtx

WIDTH, LENGTH, STEPS = 64, 32, 500
# Python's own reference text, byte by byte, so that nothing is downloaded.
TEXT = torch.tensor(list(" ".join(" ".join(pydoc_data.topics.topics.values()).split()).encode()))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(256, WIDTH), nn.Linear(WIDTH, 256)
        self.place = nn.Parameter(torch.zeros(LENGTH, WIDTH))
        options = {"dropout": 0.0, "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, **options) for _ in range(2)
        )

    def forward(self, examples: int) -> Tensor:
        """The loss on random windows of the text."""
        window = TEXT[torch.randint(len(TEXT) - LENGTH, (examples, 1)) + torch.arange(LENGTH + 1)]
        x, causal = (
            self.embed(window[:, :-1]) + self.place,
            nn.Transformer.generate_square_subsequent_mask(LENGTH),
        )
        for block in self.blocks:
            x = block(x, causal, is_causal=True)
        return nn.functional.cross_entropy(self.head(x).mT, window[:, 1:])


def train(storage: str | None) -> tuple[float, float]:
    """The final loss, and the state's bytes an element."""
    torch.manual_seed(0)
    model, tx = Transformer(), gtx.adamw(gtx.warmup_cosine_decay_schedule(0.0, 5e-3, 50, STEPS))
    opt = gtx.Optimizer(model, gtx.store_state(tx, storage) if storage else tx)
    for _ in range(STEPS):
        opt.zero_grad()
        model(16).backward()
        opt.step()
    held = sum(tensor.nbytes for entries in opt.state.values() for tensor in entries.values())
    return model(2048).item(), held / sum(param.numel() for param in model.parameters())


def main() -> None:
    results = {storage or "float32": train(storage) for storage in (None, "bfloat16", "int8")}
    rows = [
        [name, size, loss, loss / results["float32"][0]] for name, (loss, size) in results.items()
    ]
    print(
        tabulate(rows, ["state", "bytes an element", "final loss", "over float32"], floatfmt=".3f")
    )


if __name__ == "__main__":
    main()
