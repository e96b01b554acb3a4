"""Each recipe takes over a run of the hand-written optimizer, which goes on beside it."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

import gradtx as gtx
from gradtx import recipes
from tests.ways import close


def towers():
    torch.manual_seed(0)
    names = ("visual", "fusion_model", "bert")
    return nn.ModuleDict({name: nn.Linear(3, 3) for name in names}).double()


def backward(model, step):
    for param in model.parameters():
        param.grad = (3 * param.detach() + step).sin()


def takes_over(by_hand, recipe, after_step=lambda opt, step: None, **options):
    """`by_hand(model)` gives the torch optimizers, and the function that steps them."""
    model, twin = towers(), towers()
    (old, old_step), (_, their_step) = by_hand(model), by_hand(twin)
    for step in range(4):
        backward(model, step), old_step(step), backward(twin, step), their_step(step)
    opt = recipe(model)
    assert not opt.from_torch(*old, **options)
    for step in range(4, 9):
        backward(model, step), opt.step(), after_step(opt, step)
        backward(twin, step), their_step(step)
    close(model.state_dict(), twin.state_dict())


def decay_groups(named, decay, **values):
    named = list(named)
    return [
        {
            "params": [p for k, p in named if ("bias" in k) == bias],
            "weight_decay": decay * (not bias),
            **values,
        }
        for bias in (True, False)
    ]


def test_two_optimizers():
    def by_hand(model):
        rest = [p for p in model.parameters() if p is not model.bert.bias]
        main, dual = torch.optim.RAdam(rest, 0.1), torch.optim.SGD([model.bert.bias], 0.01, 0.9)
        return (main, dual), lambda _: (dual.step(), clip_grad_norm_(rest, 1.0), main.step())

    primary = gtx.chain(gtx.clip_by_global_norm(1.0), gtx.radam())
    takes_over(
        by_hand, lambda m: gtx.Optimizer(m, recipes.dual_optimizer(primary, gtx.sgd(), "bert.bias"))
    )


@pytest.mark.parametrize(
    ("name", "decay"), [("adamw", "plateau"), ("adam", "noam"), ("sgd", "noam")]
)
def test_plateau_or_noam_decay(name, decay):
    def by_hand(model):
        cls = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam, "sgd": torch.optim.SGD}[name]
        opt = cls(decay_groups(model.named_parameters(), 0.1), 0.5)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(opt, patience=0, min_lr=1e-6)

        def step(n):
            for group in opt.param_groups if decay == "noam" else ():
                group["lr"] = 0.5 * min((n + 1) ** -0.5, (n + 1) / 8) / 4
            clip_grad_norm_(model.parameters(), 1.0), opt.step()
            plateau.step(losses[n]) if decay == "plateau" else None

        return [opt], step

    def recipe(model):
        flags = {"lr_decay_patience": 0, "tf_model_dim": 16, "lr_warmup_steps": 4}
        return recipes.ScheduledOptimizer(name, model, 0.5, 0, False, 0.1, 1.0, decay, **flags)

    losses = [9, 8, 8, 7, 6, 6, 5, 4, 3]
    options = {"step": 4} if name == "sgd" else {}
    takes_over(by_hand, recipe, lambda opt, n: opt.lr_step(losses[n]), **options)


def test_clipping_by_group():
    def by_hand(model):
        opt = torch.optim.AdamW([{"params": p, "lr": 0.1 / p.ndim} for p in model.parameters()])
        return [opt], lambda _: (
            [clip_grad_norm_(m.parameters(), 0.1) for m in model.values()],
            opt.step(),
        )

    def recipe(model):
        tx = recipes.clipped_adamw(1e-3, 0.1, lambda path, _: path.partition(".")[0])
        return gtx.Optimizer([{"params": [pair]} for pair in model.named_parameters()][::-1], tx)

    takes_over(by_hand, recipe)


def test_a_rate_for_each_tower():
    def by_hand(model):
        rates = {"bert": 0.01, "fusion_model": 0.03, "visual": 0.1}
        groups = [
            g
            for k, lr in rates.items()
            for g in decay_groups(model[k].named_parameters(), 0.2, lr=lr)
        ]
        opt = torch.optim.AdamW(groups)
        return [opt], lambda _: opt.step()

    args = {"opt": "fused_adamw", "lr": 0.1, "text_lr": 0.01, "weight_decay": 0.2}
    args |= {"consider_fusion_module": True, "fusion_lr": 0.03}
    takes_over(by_hand, lambda model: recipes.create_optimizer(args, model))


def test_a_proximal_term():
    def by_hand(model):
        opt, anchor = torch.optim.SGD(model.parameters(), 0.1, 0.9), copy.deepcopy(model)

        def step(_):
            clip_grad_norm_(model.parameters(), 1.0)
            for p, a in zip(model.parameters(), anchor.parameters()):
                p.grad += 0.5 * (p - a).detach()
            opt.step()

        return [opt], step

    def recipe(model):
        base = gtx.chain(gtx.clip_by_global_norm(1.0), gtx.sgd(0.1, 0.9))
        opt = gtx.Optimizer(model, recipes.proximal(base, 0.5))
        opt.observe(anchor=towers())
        return opt

    takes_over(by_hand, recipe)
