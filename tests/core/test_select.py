"""Selectors, labels and the table that shows them."""

import re

import pytest
import torch

import gradtx as gtx
from tests.ways import five_stages, random_tree

PARAMS = {"enc": {"w": torch.ones(2, 2), "bias": torch.ones(2, 2)}, "norm": torch.ones(2)}
PARAMS["pos"] = torch.ones(2, 2)


def picked(selector):
    tx = gtx.freeze(selector)
    updates, _ = tx.update(PARAMS, tx.init(PARAMS), PARAMS)
    flat = {f"enc.{k}": v for k, v in updates.pop("enc").items()} | updates
    return [path for path, update in flat.items() if update is None]


@pytest.mark.parametrize(
    ("selector", "paths"),
    [
        ("enc.*", ["enc.w", "enc.bias"]),
        (["*.w", "pos"], ["enc.w", "pos"]),
        ({"norm", "pos"}, ["norm", "pos"]),
        ([], []),
        (re.compile("O", re.IGNORECASE), ["norm", "pos"]),
        (lambda path, leaf: leaf.ndim == 1, ["norm"]),
        ({"pos": False, "norm": True, "enc": {"w": False, "bias": True}}, ["enc.bias", "norm"]),
        ({"pos": False, "norm": False, "enc": True}, ["enc.w", "enc.bias"]),
        (gtx.weight_decay_mask(), ["enc.w", "pos"]),
        (gtx.weight_decay_mask(skip="pos"), ["enc.w"]),
    ],
)
def test_selectors(selector, paths):
    assert picked(selector) == paths


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (gtx.freeze(["pos", "dec.*"]), "no parameter matches 'dec.*'"),
        (gtx.freeze(re.compile("dec")), "no parameter matches 'dec'"),
        (gtx.freeze({"enc": True, "pos": True}), "no entry for 'norm'"),
        (gtx.freeze({"enc": True, "pos": True, "norm": True, "x": True}), "has 'x'"),
        (gtx.scale_by_lr(0.1, gtx.label({"a": "enc.*"})), "'norm' has no label"),
        (gtx.scale_by_lr({"a": 1}, gtx.label({"a": "enc.*"}, "b")), "'norm' has the label 'b'"),
        (gtx.partition({"a": gtx.sgd()}, lambda path, leaf: "b"), "'enc.w' has the label 'b'"),
        (gtx.chain(gtx.sgd(), gtx.add_decayed_weights(0.1)), "after_lr=True"),
        (gtx.chain(gtx.sgd(), gtx.add_proximal_term(0.1)), "comes after scale_by_lr"),
        (gtx.chain(gtx.add_decayed_weights(0.1, after_lr=True), gtx.sgd()), "move it after"),
        (gtx.chain(gtx.masked(gtx.sgd(), "pos"), gtx.scale_by_lr(1)), "'pos' has two learning"),
        (gtx.chain(gtx.accumulate(gtx.trace(0.9), 2), gtx.scale_by_lr(1)), "inside accumulate"),
        (gtx.chain(gtx.skip_nonfinite(gtx.chain()), gtx.adam()), "inside skip_nonfinite"),
    ],
)
def test_init_refuses(tx, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        tx.init(PARAMS)


def test_the_first_matching_label_wins():
    tx = gtx.scale_by_lr({"a": 1, "b": 2, "c": 3}, gtx.label({"b": "*.w", "a": "enc.*"}, "c"))
    updates, state = tx.update(PARAMS, tx.init(PARAMS), PARAMS)
    assert [t.max() for t in (*updates["enc"].values(), updates["pos"])] == [-2, -1, -3]
    assert tx.metrics(state) == {"lr/a": 1, "lr/b": 2, "lr/c": 3}


def test_a_transform_keeps_no_reference_to_its_arguments():
    rates = {"a": 1.0}
    tx = gtx.scale_by_lr(rates, lambda path, leaf: "a")
    rates["a"] = 5.0
    assert tx.metrics(tx.init(PARAMS)) == {"lr/a": 1}


def test_state_is_keyed_by_name():
    state = gtx.chain(gtx.trace(0.9), gtx.freeze("enc.*"), gtx.trace(0.5)).init(PARAMS)
    assert list(state) == ["trace", "trace_2"]
    assert list(state["trace_2"]["buffer"]) == ["norm", "pos"]


def test_describe():
    lines = [line.split() for line in five_stages().describe(random_tree()).splitlines()]
    # 35 elements with three float64 slots, and a count.
    assert ["visual.w", "visual", "visual:", "1", "0.05", "0.01", "1", "35", "848"] in lines
    assert ["visual.bias", "visual", "visual:", "1", "-", "0.01", "1", "5", "128"] in lines


def test_describe_escapes_html():
    tx = gtx.scale_by_lr(0.1, lambda path, leaf: "<i>")
    html = tx.describe({"<script>": torch.ones(1)})._repr_html_()
    assert "&lt;script&gt;" in html and "<script>" not in html and "<i>" not in html
