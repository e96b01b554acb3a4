"""`hidden_matrices` takes what the model shows, and otherwise asks."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import gradtx as gtx


def hidden(model, **options):
    tx, params = gtx.freeze(gtx.hidden_matrices(model, **options)), gtx.params_of(model)
    updates, _ = tx.update(params, tx.init(params), params)
    return [path for path, update in updates.items() if update is None]


def modules(**parts):
    return nn.ModuleDict(parts)


def linear():
    return nn.Linear(4, 4)


class Backwards(nn.Sequential):
    def forward(self, x):
        return self[0](self[1](x))


class Declaring(nn.ModuleDict):
    def get_output_embeddings(self):
        return self["a"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: modules(embed=nn.Embedding(9, 4), out=nn.Linear(4, 9), mid=linear()),
        lambda: modules(head=linear(), body=linear(), tail=linear()),
        lambda: nn.TransformerEncoderLayer(4, 2, 8),
        lambda: nn.Sequential(linear(), nn.TransformerEncoderLayer(4, 2, 8)),
        lambda: nn.Sequential(linear(), nn.LSTM(4, 4)),
        lambda: Backwards(linear(), linear()),
        lambda: modules(lm=Declaring({"a": linear(), "b": linear()}), value=linear()),
    ],
)
def test_an_output_that_is_not_certain_is_asked_for(make):
    with pytest.raises(ValueError, match=r"output=model.head.*output=\(\)"):
        gtx.hidden_matrices(make())


def test_an_output_that_is_certain_is_left_out():
    tied = modules(embed=nn.Embedding(4, 4), a=linear(), b=linear())
    tied.a.weight = tied.embed.weight
    assert hidden(tied) == hidden(Declaring({"a": linear(), "b": linear()})) == ["b.weight"]
    named = modules(embed=nn.Embedding(9, 4), head=nn.Linear(4, 9), up=nn.Linear(4, 9))
    assert hidden(named) == ["up.weight"]
    ordered = nn.Sequential(linear(), nn.Sequential(linear(), nn.Linear(4, 1)), nn.LayerNorm(1))
    assert hidden(ordered) == ["0.weight", "1.0.weight"]
    assert hidden(nn.DataParallel(ordered)) == ["module.0.weight", "module.1.0.weight"]
    again = nn.Sequential(ordered[0], linear(), ordered[0])
    assert hidden(again) == ["1.weight"]


def test_a_given_output():
    layer = nn.TransformerEncoderLayer(4, 2, 8)
    attention = ["self_attn.in_proj_weight", "self_attn.out_proj.weight"]
    assert hidden(layer, output=()) == [*attention, "linear1.weight", "linear2.weight"]
    assert hidden(layer, output=layer.linear1) == [*attention, "linear2.weight"]
    with pytest.raises(ValueError, match="not of a copy"):
        gtx.hidden_matrices(layer, output=copy.deepcopy(layer.linear2))


def test_a_parametrized_embedding_is_left_out():
    model = modules(table=weight_norm(nn.Embedding(9, 4)), mid=weight_norm(linear()))
    assert hidden(model, output=()) == ["mid.parametrizations.weight.original1"]


@pytest.mark.parametrize("name", ["wpe", "token_mixer", "post"])
def test_a_matrix_of_no_layer_is_asked_about(name):
    own = {name: torch.ones(4, 4), "experts": torch.ones(2, 4, 4), "pos_embed": torch.ones(4, 4)}
    model = modules(own=nn.ParameterDict(own), mid=linear())
    with pytest.raises(ValueError, match=f"'own.{name}'.*include="):
        gtx.hidden_matrices(model, output=())
    assert hidden(model, output=(), include=()) == ["mid.weight"]
    assert hidden(model, output=(), include=f"*.{name}") == [f"own.{name}", "mid.weight"]
    del model.own[name]
    assert hidden(model, output=()) == ["own.experts", "mid.weight"]


@pytest.mark.parametrize("shape", [(5, 1, 4), (1, 5, 4)])
def test_a_table_that_broadcasts_over_the_batch_is_left_out(shape):
    model = modules(own=nn.ParameterDict({"pe": torch.ones(shape)}), mid=linear())
    assert hidden(model, output=()) == ["mid.weight"]
