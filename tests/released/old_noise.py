"""The private noise that releases drew, so that the rest of a resumed step can be compared."""

import torch

import gradtx as gtx
from gradtx.kit import Noise
from gradtx.transforms.noise import as_vector

#: The seed of each saved row and run that is private.
OLD_SEEDS = {"dpsgd": 0, "differentially_private_aggregate": 5, "dpsgd-seed": 7, "dpsgd-no_seed": 0}


def draw_as_released(name, monkeypatch):
    if name not in OLD_SEEDS:
        return
    rule, seed = gtx.differentially_private_aggregate, torch.tensor(OLD_SEEDS[name])
    update_tree = rule.update_tree

    def with_old_noise(self, grads, state, params, x):
        assert state.keys() == {"draws"}
        drawn = {k: Noise(seed, state["draws"], k, p).normal() for k, p in params.items()}
        monkeypatch.setattr(
            type(self.seed), "normal", lambda *_, pure: as_vector(drawn, seed.device)
        )
        return update_tree(self, grads, state, params, x)

    monkeypatch.setattr(rule, "update_tree", with_old_noise)
