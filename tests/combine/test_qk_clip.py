"""QK-clip against its paper's formula, and on a real attention layer."""

import math

import pytest
import torch
from torch import nn

import gradtx as gtx
from tests.ways import (
    F64,
    Adapter,
    Pure,
    cloned,
    close,
    every_way,
    gradients,
    identical,
    random_tree,
    saved_and_loaded,
    two_ways,
)

HEADS, SIZE, WIDTH = 4, 3, 5
LOGITS = {"a": [400.0, 100.0, 30.0, 1600.0], "b.attn": [1.0, 250.0, 99.0, 101.0]}
SEPARATE = {"query": "q", "key": "k"}
#: For each layout, the heads in each projection, and the options that say so.
LAYOUTS = {
    "separate": ({"q": 4, "k": 4, "v": 4}, SEPARATE),
    "grouped": ({"q": 4, "k": 2, "v": 2}, SEPARATE),
    "queries alone": ({"q": 4, "k": 4, "v": 4}, {"query": "q"}),
    "fused": ({"qkv": 12}, {"qkv": "qkv", "kv_heads": 4}),
    "fused and grouped": ({"qkv": 6}, {"qkv": "qkv", "kv_heads": 1}),
}


def shapes_of(layout="separate"):
    return {
        f"{layer}.{name}.{leaf}": (heads * SIZE, *columns)
        for layer in LOGITS
        for name, heads in LAYOUTS[layout][0].items()
        for leaf, columns in (("weight", [WIDTH]), ("bias", []))
    }


def clipped(tx, layout="separate", **options):
    return gtx.qk_clip(tx, HEADS, **LAYOUTS[layout][1], **options)


def by_hand(params, logits=LOGITS, layout="separate", alpha=0.5):
    """The paper's scaling, head by head."""
    params, own_keys = cloned(dict(params)), layout in ("separate", "fused")
    q, k, first_key = ("qkv", "qkv", HEADS) if "fused" in layout else ("q", "k", 0)
    for layer, largest in logits.items():
        for head, gamma in [(h, 100 / s) for h, s in enumerate(largest) if 100 < s < math.inf]:
            for leaf in ("weight", "bias"):
                queries = params[f"{layer}.{q}.{leaf}"].split(SIZE)
                queries[head].mul_(gamma**alpha if own_keys else gamma)
                if own_keys:
                    keys = params[f"{layer}.{k}.{leaf}"].split(SIZE)
                    keys[first_key + head].mul_(gamma ** (1 - alpha))
    return params


def as_tensors(logits):
    return {layer: torch.tensor(values) for layer, values in logits.items()}


@every_way
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_stepped_heads_are_scaled_as_in_the_paper(way, layout):
    shapes, inner = shapes_of(layout), gtx.muon(0.1, ns_dtype=None)
    run = way(clipped(inner, layout, alpha=0.25), random_tree(shapes))
    plain = Pure(inner, random_tree(shapes))
    for grads in gradients(3, shapes, gaps=False):
        plain.params = by_hand(plain.step(grads), LOGITS, layout, 0.25)
        close(dict(run.step(grads, max_logits=as_tensors(LOGITS))), plain.params)


class Attention(nn.Module):
    def __init__(self, kv_heads):
        super().__init__()
        self.q = nn.Linear(WIDTH, HEADS * SIZE)
        self.k, self.v = nn.Linear(WIDTH, kv_heads * SIZE), nn.Linear(WIDTH, kv_heads * SIZE)

    def forward(self, x):
        q, k, v = (f(x).unflatten(-1, (-1, SIZE)).transpose(1, 2) for f in (self.q, self.k, self.v))
        k, v = (t.repeat_interleave(HEADS // t.shape[1], 1) for t in (k, v))
        logits = q @ k.mT / SIZE**0.5
        return logits.softmax(-1) @ v, logits.amax((0, 2, 3))


@pytest.mark.parametrize("kv_heads", [4, 2])
@pytest.mark.parametrize("fused", [False, True])
def test_a_real_layers_logits_end_at_the_threshold(kv_heads, fused):
    model, x = Attention(kv_heads).double(), 9 * torch.randn(2, 6, WIDTH, dtype=F64)
    out, before = model(x)
    threshold = before.detach().quantile(0.5).item()
    opt = gtx.Optimizer(model, clipped(gtx.muon(0.0), threshold=threshold), fused=fused)
    out.square().sum().backward()
    opt.step(max_logits={"": before})
    close(model(x)[1], before.clamp(max=threshold))


def test_and_stay_near_it_in_a_run_that_drives_them_up():
    def largest(wrap):
        torch.manual_seed(0)
        model, x = Attention(HEADS), torch.randn(2, 6, WIDTH)
        opt = gtx.Optimizer(model, (clipped if wrap else lambda tx: tx)(gtx.muon(0.1, 0.0)))
        for _ in range(150):
            opt.zero_grad()
            logits = model(x)[1]
            (-logits.sum()).backward()
            opt.step(**({"max_logits": {"": logits}} if wrap else {}))
        return model(x)[1].max()

    # The logits are from before the step, so they may pass the threshold by one step's growth.
    assert largest(True) < 110 and largest(False) > 500


def test_torchs_own_attention_layer():
    model, x = nn.MultiheadAttention(8, 2, dtype=F64), torch.randn(5, 8, dtype=F64)
    nn.init.normal_(model.in_proj_bias)
    opt = gtx.Optimizer(model, gtx.qk_clip(gtx.sgd(0.0), 2, qkv="in_proj", kv_heads=2))
    out, before = model(x, x, x, average_attn_weights=False)
    out.sum().backward()
    opt.step(max_logits={"": [400.0, 30.0]})
    expected = (before.log() * torch.tensor([0.25, 1.0]).view(2, 1, 1)).softmax(-1)
    close(model(x, x, x, average_attn_weights=False)[1], expected)


@two_ways
def test_harmless_logits_change_nothing(way):
    logits = {"a": [-5e3, math.nan, math.inf, 0.0], "b.attn": [-math.inf, 100.0, 1.0, -0.0]}
    runs = [way(tx, random_tree(shapes_of())) for tx in (clipped(gtx.sgd(0.5)), gtx.sgd(0.5))]
    for grads in gradients(2, shapes_of()):
        identical(runs[0].step(grads, max_logits=as_tensors(logits)), runs[1].step(grads))


@pytest.mark.parametrize("fused", [False, True])
def test_masters_are_scaled_and_not_only_their_roundings(fused):
    start = random_tree(shapes_of(), torch.bfloat16)
    logits = {layer: [100.01] * HEADS for layer in LOGITS}  # Far less than bfloat16 can show.
    run, expected = Adapter(clipped(gtx.muon(0.0)), start, fused), cloned(start)
    expected = {path: p.double() for path, p in expected.items()}
    for grads in gradients(3, shapes_of(), torch.bfloat16, gaps=False):
        run.step(grads, max_logits=logits)
        expected = by_hand(expected, logits)
    close(dict(run.opt.master_params()), expected, 1e-6)


@every_way
def test_only_the_logits_of_a_step_that_is_taken_count(way):
    start, huge = random_tree(shapes_of()), {layer: [1e6] * HEADS for layer in LOGITS}
    run = way(gtx.skip_nonfinite(gtx.accumulate(clipped(gtx.sgd(1.0)), 2)), start)
    grads = random_tree(shapes_of(), seed=1)
    identical(cloned(run.step(grads, max_logits=huge)), start)
    identical(cloned(run.step({k: g / 0 for k, g in grads.items()}, max_logits=huge)), start)
    expected = by_hand({path: start[path] - g for path, g in grads.items()})
    close(dict(run.step(grads, max_logits=LOGITS)), expected)


def test_the_queries_take_all_where_the_keys_are_frozen():
    start = random_tree(shapes_of())
    run = Adapter(clipped(gtx.sgd(0.0)), start)
    for path, param in run.params.items():
        param.requires_grad_(".k." not in path)
    grads = {path: None if ".k." in path else p for path, p in start.items()}
    close(dict(run.step(grads, max_logits=LOGITS)), by_hand(start, layout="queries alone"))


@two_ways
@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "needs the input 'max_logits'"),
        ({"max_logits": None}, "must be a dict"),
        ({"max_logits": torch.ones(4)}, "must be a dict"),
        ({"max_logits": {"a": LOGITS["a"]}}, "lacks 'b.attn'"),
        ({"max_logits": {**LOGITS, "b": LOGITS["a"]}}, "has 'b', but .* 'a', 'b.attn'"),
        ({"max_logits": {**LOGITS, "a": [1.0, 2.0]}}, r"\['a'\] has the shape \(2,\).*\(4,\)"),
        ({"max_logits": {**LOGITS, "a": 500.0}}, r"has the shape \(\)"),
        ({"max_logits": {**LOGITS, "a": [LOGITS["a"]] * 2}}, r"has the shape \(2, 4\)"),
    ],
)
def test_a_bad_input_is_refused_and_changes_nothing(way, inputs, message):
    grads = random_tree(shapes_of(), seed=1)
    run = way(clipped(gtx.muon(0.1)), random_tree(shapes_of()))
    run.step(grads, max_logits=LOGITS)
    before = cloned((dict(run.params), run.state))
    with pytest.raises((TypeError, ValueError), match=message):
        run.step(grads, **inputs)
    identical(cloned((dict(run.params), run.state)), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs the names"),
        ({"key": "k"}, "needs the names"),
        ({"query": "q", "qkv": "v"}, "needs the names"),
        ({"query": "q", "key": "q"}, "pass qkv="),
        ({"query": "*.q"}, "no glob"),
        ({"qkv": "q"}, "needs kv_heads="),
        ({"qkv": "q", "kv_heads": 3}, "must divide"),
        ({"qkv": "q", "kv_heads": 2}, "cannot be cut into 8 heads"),
        ({"query": "q", "key": "key"}, "no parameter matches.*key"),
        ({**SEPARATE, "heads": 5}, "cannot be cut into 5 heads"),
        ({**SEPARATE, "kv_heads": 2}, "do not go with"),
        ({**SEPARATE, "threshold": 0}, "threshold"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tx, tree = (
            gtx.qk_clip(gtx.sgd(0.1), **{"heads": HEADS, **options}),
            random_tree(shapes_of()),
        )
        Pure(tx, tree).step(tree, max_logits=LOGITS)


def test_a_checkpoint_loads_with_it_added():
    old = Adapter(gtx.muon(0.1), random_tree(shapes_of()))
    first, second = gradients(2, shapes_of(), gaps=False)
    new = Adapter(clipped(gtx.muon(0.1)), dict(old.step(first)))
    new.opt.load_state_dict(saved_and_loaded(old.opt.state_dict()))
    close(dict(new.step(second, max_logits=LOGITS)), by_hand(old.step(second)))
