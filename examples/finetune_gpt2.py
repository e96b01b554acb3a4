"""Fine-tunes distilgpt2 with Hugging Face's Trainer: with the five-stage chain, and by hand.

    pip install transformers accelerate && python examples/finetune_gpt2.py

It downloads distilbert/distilgpt2 (350 MB), and prints both loss curves and their largest gap.
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Callable

import torch
from tabulate import tabulate
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import gradtx as gtx

MODEL, STEPS, LENGTH = "distilbert/distilgpt2", 20, 24
RATES = {"embeddings": 2e-5, "top": 2e-4, "body": 1e-4}
TEXT = """
The lighthouse keeper wound the clock at dusk and wrote the weather in a green book. On calm
nights she counted the ships that rounded the point, and on rough nights she counted the waves
that reached the door. In spring the terns came back to the north rocks. In autumn the supply boat
brought oil, flour, and letters that were already old. She answered every one, and kept the answers
in a tin until the boat returned. When the lamp was made electric she stayed on, because someone
still had to polish the glass, paint the rail, and tell the visitors which way the tide was running.
"""


def with_gradtx(model: nn.Module, fused: bool | None) -> torch.optim.Optimizer:
    # The head is tied to the token embedding, so both of its names get one label.
    parts = {"embeddings": ["*.wte.*", "*.wpe.*", "lm_head.*"], "top": "*.h.5.*"}
    labels = gtx.label(parts, default="body")
    tx = gtx.chain(
        gtx.clip_by_group_norm(1.0, labels),
        gtx.add_proximal_term(0.01),
        gtx.scale_by_adam(),
        gtx.add_decayed_weights(0.05, gtx.weight_decay_mask()),
        gtx.scale_by_lr(RATES, labels),
    )
    return gtx.Optimizer(model, tx, fused=fused)


def by_hand(model: nn.Module) -> torch.optim.Optimizer:
    parts: dict[str, list[nn.Parameter]] = {part: [] for part in RATES}
    for name, param in model.named_parameters():
        embeds = ".wte." in name or ".wpe." in name
        parts["embeddings" if embeds else "top" if ".h.5." in name else "body"].append(param)
    opt = torch.optim.AdamW(
        {"params": param, "lr": RATES[part], "weight_decay": 0.05 * (param.ndim > 1)}
        for part, params in parts.items()
        for param in params
    )
    anchors = {param: param.detach().clone() for param in model.parameters()}

    @torch.no_grad()
    def clip_and_pull(*_: object) -> None:
        for params in parts.values():
            nn.utils.clip_grad_norm_(params, 1.0)
        for param, anchor in anchors.items():
            param.grad.add_(param - anchor, alpha=0.01)

    opt.register_step_pre_hook(clip_and_pull)
    return opt


def losses(make: Callable[[nn.Module], torch.optim.Optimizer]) -> list[float]:
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(" ".join(TEXT.split())).input_ids)
    data = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, LENGTH, LENGTH // 2)]
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            folder,
            max_steps=STEPS,
            per_device_train_batch_size=2,
            max_grad_norm=0.0,  # The chain clips. Trainer's linear decay still drives the rates.
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        trainer = Trainer(model, args, train_dataset=data, optimizers=(make(model), None))
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--fused", action=argparse.BooleanOptionalAction, help="as Optimizer takes it"
    )
    fused = parser.parse_args().fused
    ours, theirs = losses(lambda model: with_gradtx(model, fused)), losses(by_hand)
    print(tabulate({"step": range(1, STEPS + 1), "gradtx": ours, "by hand": theirs}, "keys"))
    print(f"largest gap: {max(abs(a - b) for a, b in zip(ours, theirs, strict=True)):.1e}")


if __name__ == "__main__":
    main()
