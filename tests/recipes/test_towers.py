"""`create_optimizer`, and chains built by Hydra."""

import argparse
import dataclasses

import pytest
import torch
from hydra.utils import instantiate
from omegaconf import OmegaConf
from torch import nn

import gradtx as gtx
from gradtx import recipes
from tests.recipes.test_setups import fifty_steps
from tests.ways import UNFUSED, close, five_stages, over, torch_params


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.visual = nn.ModuleDict({"fusion_model": nn.Linear(2, 3)})
        self.fusion_model, self.bert = nn.Linear(3, 3), nn.Linear(3, 2)
        self.pos, self.temp = nn.Parameter(torch.randn(2, 2)), nn.Parameter(torch.ones(()))
        self.double()

    def no_weight_decay(self):
        return {"pos", "cls_token"}


FLAGS = {"opt": "adamw", "lr": 0.1, "weight_decay": 0.2, "momentum": 0.8, "epochs": 3}
TOWERS = {**FLAGS, "text_lr": 0.01, "fusion_lr": 0.03, "consider_fusion_module": True}
TORCH = {
    "SGD": lambda groups: torch.optim.SGD(groups, momentum=0.8, nesterov=True),
    "nesterov": lambda groups: torch.optim.SGD(groups, momentum=0.8, nesterov=True),
    "momentum": lambda groups: torch.optim.SGD(groups, momentum=0.8),
    "Adam": lambda groups: torch.optim.Adam(groups, betas=(0.5, 0.6), eps=1e-3),
    "adamW": lambda groups: torch.optim.AdamW(groups, betas=(0.5, 0.6), eps=1e-3),
    "adadelta": lambda groups: torch.optim.Adadelta(groups, eps=1e-3),
    "rmsprop": lambda groups: torch.optim.RMSprop(groups, alpha=0.9, momentum=0.8, eps=1e-3),
    "radam": lambda groups: torch.optim.RAdam(groups, betas=(0.5, 0.6), eps=1e-3),
}


@over(UNFUSED, usual=["adapter"])
@pytest.mark.parametrize("name", TORCH)
def test_matches_a_hand_written_factory(way, name):
    model, args = Model(), {**TOWERS, "opt": name, "opt_eps": 1e-3, "opt_betas": [0.5, 0.6]}
    start = gtx.params_of(model)
    run, params = way(recipes.tower_chain(args, model), start), torch_params(start)
    groups = []
    for path, p in params.items():
        lr = 0.1 if "visual" in path else 0.03 if "fusion_model" in path else 0.01
        groups.append({"params": p, "lr": lr, "weight_decay": 0.2 * path.endswith("weight")})
    opt = TORCH[name](groups)
    for _, grads in fifty_steps(run, {path: p.shape for path, p in start.items()}, params):
        opt.step(), run.step(grads)


def rates(args, model=None, **options):
    opt = recipes.create_optimizer(args, model or Model(), **options)
    assert all(group["params"] for group in opt.param_groups)
    return {group.get("name"): (group["lr"], len(group["params"])) for group in opt.param_groups}


ALL = {"visual": (0.1, 2), "fusion": (0.03, 2), "text": (0.01, 4)}


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (argparse.Namespace(**TOWERS), ALL),
        (dataclasses.make_dataclass("Args", TOWERS)(**TOWERS), ALL),
        (OmegaConf.create({**TOWERS, "opt_eps": "???"}), ALL),
        ({**TOWERS, "lr": "1e-1", "text_lr": " 1E-2", "opt_betas": "(0.9, 0.98)"}, ALL),
        ({**TOWERS, "weight_decay": 0, "opt_eps": None}, ALL),
        ({**TOWERS, "consider_fusion_module": "False"}, {"visual": (0.1, 2), "text": (0.01, 6)}),
        ({**TOWERS, "text_lr": -1}, {"fusion": (0.03, 4), "base": (0.1, 4)}),
        (FLAGS, {None: (0.1, 8)}),
    ],
)
def test_the_towers_rates(args, expected):
    assert rates(args) == rates(args, filter_bias_and_bn=False) == expected


def test_a_lookahead_prefix_is_honoured():
    tx = recipes.tower_chain({**FLAGS, "opt": "Lookahead_Lion"}, Model(), filter_bias_and_bn=False)
    assert tx == gtx.lookahead(gtx.lion(0.1, weight_decay=0.2), 6, 0.5)


@pytest.mark.parametrize(
    ("towers", "change", "flag"),
    [
        (["vision", "fusion_model", "bert"], {}, "lr"),
        (["visual", "fuser", "bert"], {}, "fusion_lr"),
        (["visual", "visual_fusion_model", "bert"], {}, "fusion_lr"),
        (["visual", "fusion_model"], {}, "text_lr"),
        (["fusion_model"], {"text_lr": None}, "lr"),
    ],
)
def test_a_rate_for_no_tower_is_refused(towers, change, flag):
    model = nn.ModuleDict({tower: nn.Linear(1, 1) for tower in towers})
    with pytest.raises(ValueError, match=f"no tower would get the flag '{flag}'"):
        recipes.create_optimizer({**TOWERS, **change}, model)


def test_frozen_towers():
    model = Model()
    model.visual.requires_grad_(False)
    opt = recipes.create_optimizer(TOWERS, model)
    opt.step()
    assert len(opt.state) == 6
    assert "visual:scale_by_adam" not in opt.tx.init(gtx.params_of(model))


def test_no_weight_decay_is_found_behind_a_wrapper():
    wrapper = nn.DataParallel(Model())  # It moves the model if there is one GPU.
    model = wrapper.module
    before = model.pos.detach().clone()
    model.pos.grad = torch.zeros_like(before)
    recipes.create_optimizer(FLAGS, wrapper).step()
    close(model.pos, before)


@pytest.mark.parametrize(
    ("change", "flag"),
    [
        ({"lr": None}, "lr"),
        ({"lr": "1,5e-4"}, "lr"),
        ({"lr": "${nowhere}"}, "lr"),
        ({"fusion_lr": None}, "fusion_lr"),
        ({"opt": "sgd", "momentum": None}, "momentum"),
        ({"opt_betas": 0.9}, "opt_betas"),
        ({"consider_fusion_module": "maybe"}, "consider_fusion_module"),
        ({"opt": "fused_newton"}, "opt"),
    ],
)
def test_a_bad_flag_is_named(change, flag):
    with pytest.raises(ValueError, match=f"flag '{flag}'"):
        recipes.create_optimizer(OmegaConf.create({**TOWERS, **change}), Model())


YAML = """
towers:
  _target_: gradtx.label
  rules: {visual: "*visual*", fusion: "*fusion_model*"}
  default: text
optimizer:
  _target_: gradtx.Optimizer
  tx:
    _target_: gradtx.chain
    _args_:
      - {_target_: gradtx.clip_by_group_norm, max_norm: 1.0, labels: "${towers}"}
      - {_target_: gradtx.add_proximal_term, mu: 1e-2}
      - {_target_: gradtx.scale_by_adam, betas: [0.9, 0.999]}
      - _target_: gradtx.add_decayed_weights
        weight_decay: 0.05
        mask: {_target_: gradtx.weight_decay_mask, skip: []}
      - _target_: gradtx.scale_by_lr
        lr:
          visual: 0.1
          fusion: {_target_: gradtx.noam_schedule, model_dim: 4, warmup_steps: 1}
          text: 1e-3
        labels: ${towers}
branches:
  _target_: gradtx.partition
  txs:
    a: {_target_: gradtx.adamw, lr: 0.1, mask: ["*.weight", pos]}
  labels: {_target_: gradtx.label, rules: {}, default: a}
"""


def test_hydra_builds_chains_and_optimizers():
    config = OmegaConf.create(YAML)
    opt = instantiate(config.optimizer, params=Model())
    assert opt.tx == five_stages({"visual": 0.1, "fusion": gtx.noam_schedule(4, 1), "text": 1e-3})
    assert [group["lr"] for group in opt.param_groups] == [0.1, 0.5, 1e-3]
    tx = instantiate(config.branches)
    assert tx.txs == {"a": gtx.adamw(0.1, mask=["*.weight", "pos"])}
    assert instantiate(config.optimizer, params=Model(), tx=tx).tx == tx


@pytest.mark.parametrize(
    ("name", "same"),
    [
        ("fused_adamw", "adamw"),
        ("FusedAdam", "adam"),
        ("fusedmomentum", "momentum"),
        ("lookahead_fusedsgd", "lookahead_sgd"),
    ],
)
def test_a_fused_name_is_the_same_optimizer(name, same):
    first, second = (recipes.tower_chain({**FLAGS, "opt": opt}, Model()) for opt in (name, same))
    assert first == second
