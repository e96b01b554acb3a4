"""Muon's layouts against torch's Muon, and its kin against their papers' formulas."""

import math

import pytest
import torch
from torch import nn

import gradtx as gtx
from tests.ways import (
    F64,
    Pure,
    close,
    every_way,
    give,
    gradients,
    random_tree,
    torch_params,
    unfused_ways,
)

SHAPES = {"experts": (2, 3, 4, 6), "conv": (5, 2, 2, 2), "line": (4, 2, 3), "qkv": (12, 5)}
SHAPES |= {"heads": (6, 4), "gated": (2, 8, 3), "plain": (4, 6)}
LAYOUTS = {"stacked": ["experts", "gated"], "flattened": "line", "matrices": "*"}
LAYOUTS |= {"split": {"qkv": [8, 2, 2], "heads": 3, "gated": 2}}


def matrices(tree):
    """The matrices that `LAYOUTS` makes, cut by hand."""
    cut = [*tree["experts"].flatten(0, 1), tree["conv"].flatten(1), tree["line"].flatten(1)]
    cut += [*tree["qkv"].split([8, 2, 2]), *tree["heads"].chunk(3), tree["plain"]]
    cut += [half for expert in tree["gated"] for half in expert.chunk(2)]
    return {str(n): matrix for n, matrix in enumerate(cut)}


@unfused_ways
@pytest.mark.parametrize("adjust", [None, "match_rms_adamw"])
def test_each_layout_is_torchs_muon_on_its_matrices(way, adjust):
    run = way(gtx.muon(0.1, adjust_lr_fn=adjust, **LAYOUTS), random_tree(SHAPES))
    theirs = torch_params(matrices(random_tree(SHAPES)))
    opt = torch.optim.Muon(theirs.values(), 0.1, adjust_lr_fn=adjust)
    for grads in gradients(5, SHAPES, gaps=False):
        run.step(grads)
        give(theirs, matrices(grads))
        opt.step()
    close(matrices(run.params), theirs, 1e-9)


def by_singular_values(matrix, polynomials, norm):
    u, s, vh = torch.linalg.svd(matrix / norm, full_matrices=False)
    for a, b, c in polynomials:
        s = a * s + b * s**3 + c * s**5
    return u * s @ vh


@unfused_ways
@pytest.mark.parametrize("adjust", [None, "original"])
def test_normuon_is_the_papers_algorithm(way, adjust):
    options = {"nesterov": False, "beta2": 0.9, "ns_dtype": F64, "adjust_lr_fn": adjust}
    run = way(gtx.normuon(0.1, 0.2, 0.8, **options, **LAYOUTS), random_tree(SHAPES))
    params = matrices(random_tree(SHAPES))
    m, v = dict.fromkeys(params, 0.0), dict.fromkeys(params, 0.0)
    for grads in gradients(4, SHAPES, gaps=False):
        run.step(grads)
        for k, g in matrices(grads).items():
            m[k] = 0.8 * m[k] + 0.2 * g
            o = by_singular_values(m[k], [(3.4445, -4.775, 2.0315)] * 5, m[k].norm())
            v[k] = 0.9 * v[k] + 0.1 * (o * o).mean(1, keepdim=True)
            even = o / (v[k].sqrt() + 1e-10)
            size = (
                o.norm() * max(1, len(g) / g.shape[1]) ** 0.5 if adjust else 0.2 * g.numel() ** 0.5
            )
            params[k] = params[k] * (1 - 0.1 * 0.2) - 0.1 * size * even / even.norm()
    close(matrices(run.params), params, 1e-9)


@pytest.mark.parametrize("steps, gap", [(5, 0.14), (6, 0.01), (10, 1e-9)])
def test_polar_express_converges_to_the_polar_factor(steps, gap):
    u, _, vh = torch.linalg.svd(random_tree({"g": (6, 9)})["g"], full_matrices=False)
    g = u * torch.logspace(0, -2.9, 6, dtype=F64) @ vh
    tx = gtx.scale_by_muon(ns_coefficients=" Polar Express", ns_steps=steps, ns_dtype=F64)
    assert torch.linalg.matrix_norm(tx.update(g, tx.init(g), g)[0] - u @ vh, 2) < gap


@unfused_ways
def test_adam_mini_averages_the_second_moment_over_blocks(way):
    shapes = {"q": (6, 4), "qkv": (6, 2), "mlp": (3, 5), "conv": (2, 2, 3), "norm": (4,), "s": ()}
    blocks = {"q": [3, 3], "qkv": [2, 2, 1, 1], "mlp": 1, "conv": 1, "norm": 4, "s": 1}
    tx = gtx.adam_mini(0.1, (0.8, 0.9), 1e-3, 0.2, heads={"q": 2, "qkv": [2, 2, 1, 1]})
    run, params = way(tx, random_tree(shapes)), random_tree(shapes)
    m, v = dict.fromkeys(shapes, 0.0), dict.fromkeys(shapes, 0.0)
    for t, grads in enumerate(gradients(5, shapes, gaps=False), 1):
        run.step(grads)
        for k, g in grads.items():
            means = [b.square().mean().expand_as(b) for b in torch.atleast_1d(g).split(blocks[k])]
            m[k], v[k] = 0.8 * m[k] + 0.2 * g, 0.9 * v[k] + 0.1 * torch.cat(means).view_as(g)
            step = m[k] / (1 - 0.8**t) / ((v[k] / (1 - 0.9**t)).sqrt() + 1e-3)
            params[k] = params[k] - 0.1 * (step + 0.2 * params[k])
    close(dict(run.params), params, 1e-9)


@unfused_ways
def test_graft_takes_one_optimizers_direction_and_anothers_size(way):
    both = gtx.graft(gtx.trace(0.9), gtx.scale_by_adam())
    run, params = way(gtx.chain(gtx.scale(2.0), both, gtx.sgd(0.1)), random_tree()), random_tree()
    a, b = torch_params(params), torch_params(params)
    peers = torch.optim.SGD(a.values(), 1.0, 0.9), torch.optim.Adam(b.values(), 0.1)
    for grads in gradients(5):
        run.step(grads)
        for steps, opt in zip((a, b), peers):
            give(steps, {k: None if g is None else 2 * g for k, g in grads.items()})
            for p in steps.values():
                p.detach().zero_()
            opt.step()
        for k in [k for k, g in grads.items() if g is not None]:
            params[k] = params[k] + a[k] * b[k].norm() / a[k].norm()
    close(dict(run.params), params, 1e-9)


@unfused_ways
def test_shampoo_in_blocks_with_an_average_is_distributed_shampoo(way):
    shapes = {"w": (7, 5)}
    run = way(gtx.shampoo(0.1, eps=0.01, block_size=3, beta2=0.9), random_tree(shapes))
    w, grams = random_tree(shapes)["w"], {}

    def root(key, product, t):
        grams[key] = 0.9 * grams.get(key, 0.0) + 0.1 * product
        values, vectors = torch.linalg.eigh(grams[key] / (1 - 0.9**t))
        return vectors * (values + 0.01) ** -0.25 @ vectors.T

    for t, grads in enumerate(gradients(4, shapes, gaps=False), 1):
        run.step(grads)
        for i, j in [(i, j) for i in (0, 3, 6) for j in (0, 3)]:
            g = grads["w"][i : i + 3, j : j + 3]
            step = root((i, j, 0), g @ g.T, t) @ g @ root((i, j, 1), g.T @ g, t)
            w[i : i + 3, j : j + 3] -= 0.1 * step
    close(run.params["w"], w, 1e-9)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"matrices": "line"}, r"how to read 'line'.*stacked=.*flattened="),
        ({"split": {"line": 2}}, "how to read 'line'"),
        ({"stacked": "line", "flattened": "line"}, "'line'.* in both"),
        ({"split": {"qkv": 5}}, "'qkv' has 12 rows"),
        ({"split": {"qkv": [4, 4]}}, "'qkv' has 12 rows"),
        ({"split": {"qkv": 2, "q*": 3}}, "two selectors cut 'qkv'"),
        ({"split": {"qkv": 0}}, r"split\['qkv'\]"),
        ({"split": {"qkv": "3"}}, r"split\['qkv'\]"),
        ({"split": "qkv"}, "must be a dict"),
        ({"split": {"kqv": 3}}, "nearest: qkv"),
        ({"process_group": "world"}, "process_group must be a process group"),
        ({"ns_coefficients": "polar"}, "polar_express"),
    ],
    ids=str,
)
def test_a_bad_layout_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gtx.muon(**options).init(random_tree(SHAPES))


def test_graft_refuses_a_rate_inside():
    with pytest.raises(ValueError, match="magnitude holds a learning rate"):
        gtx.graft(gtx.scale_by_shampoo(), gtx.adam())
    with pytest.raises(ValueError, match="magnitude holds a gate"):
        gtx.graft(gtx.scale_by_shampoo(), gtx.accumulate(gtx.scale_by_adam(), 2))


@pytest.mark.parametrize("every", [1, 2, 10])
def test_rounding_does_not_choose_soaps_basis_for_a_long_axis(every):
    shapes = {"wide": (3, 16), "tall": (9, 5), "row": (1, 6)}
    a, b = (Pure(gtx.soap(0.02, precondition_every=every), random_tree(shapes)) for _ in range(2))
    for grads in gradients(12, shapes, gaps=False):
        close(a.step(grads), b.step({path: g * (1 + 1e-15) for path, g in grads.items()}), 1e-9)
        basis = a.state["scale_by_soap"]["basis1"]["wide"]
        close(basis.T @ basis, torch.eye(16))


def orthogonalized(tx, model):
    return set(tx.init(gtx.params_of(model))["muon:scale_by_muon"]["m"])


class Model(nn.Module):
    def __init__(self, last="head"):
        super().__init__()
        self.tokens, self.pos_embed = nn.Embedding(9, 4), nn.Parameter(torch.zeros(5, 4))
        self.conv, self.norm, self.mlp = nn.Conv2d(2, 2, 3), nn.LayerNorm((5, 4)), nn.Linear(4, 4)
        self.add_module(last, nn.Linear(4, 9))


def test_hidden_matrices_leaves_out_embeddings_and_the_output_layer():
    tied, first, hidden = Model("a"), Model(), {"conv.weight", "mlp.weight"}
    tied.a.weight, tied.b = tied.tokens.weight, nn.Linear(4, 4)
    first.b = nn.Linear(4, 4)
    for model, more in (
        (Model(), ()),
        (tied, ["b.weight"]),
        (first, ["b.weight"]),
    ):
        assert orthogonalized(gtx.muon(matrices=gtx.hidden_matrices(model)), model) == {
            *hidden,
            *more,
        }
    tx = gtx.muon(matrices=gtx.hidden_matrices(first, output=[first.head, first.b]))
    first.conv.requires_grad_(False)
    assert orthogonalized(tx, first) == {"mlp.weight"}
    with pytest.raises(ValueError, match="goes by name"):
        gtx.Optimizer(first.parameters(), tx)
    with pytest.raises(ValueError, match="a model without"):
        gtx.Optimizer(nn.Linear(2, 2), tx)


def test_hidden_matrices_of_a_headless_model():
    block = nn.ModuleDict(
        {"a": nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), "b": nn.Linear(4, 4)}
    )
    model = nn.ModuleDict({"patch_embed": nn.Conv2d(3, 4, 2), "blocks": nn.ModuleList([block])})
    expected = {"blocks.0.a.parametrizations.weight.original1", "blocks.0.b.weight"}
    tx = gtx.muon(matrices=gtx.hidden_matrices(model, output=()))
    assert orthogonalized(tx, model) == expected


class Axes(gtx.Rule):
    def measure(self, g, x):
        return {
            "sums": gtx.Sum(g, axis=0),
            "largest": gtx.Norm(g, math.inf, axis=(-1, 0)),
            "pairs": gtx.Norm(g, 1, blocks=(2, 1)),
        }

    def measure_again(self, g, x):
        return {"rest": gtx.Norm(g - x.sums)}

    def apply(self, g, x):
        return (g - x.sums) / x.rest * x.largest + x.pairs, {}


@unfused_ways
def test_statistics_along_axes(way):
    shapes = {"a": (3, 4, 2), "b": (3, 4, 2), "c": (3, 5)}
    grads, expected = random_tree(shapes, seed=1), random_tree(shapes)
    rest = torch.cat([(g - g.sum(0)).flatten() for g in grads.values()]).norm()
    for k, g in grads.items():
        pairs = torch.cat([block.abs().sum().expand_as(block) for block in g.split([2, 1])])
        expected[k] -= (g - g.sum(0)) / rest * g.abs().amax((0, -1), keepdim=True) + pairs
    close(dict(way(gtx.chain(Axes(), gtx.sgd(1.0)), random_tree(shapes)).step(grads)), expected)
    with pytest.raises(ValueError, match=r"'largest' of 'v': axis=\(-1, 0\) does not name"):
        Pure(Axes(), {"v": torch.ones(3)}).step({"v": torch.ones(3)})


@unfused_ways
def test_a_users_matrix_rule_gets_layouts_and_each_leafs_scalars(way):
    class Polar(gtx.MatrixRule):
        counts = True

        def apply_to_matrices(self, batch, x):
            u, _, vh = torch.linalg.svd(batch, full_matrices=False)
            return u @ vh * x.count, {}

    shapes = {"a": (2, 3, 4), "b": (6, 4)}
    tx = gtx.chain(Polar(stacked="a", split={"b": 2}), gtx.sgd(1.0))
    run, grads = way(tx, random_tree(shapes, scale=0)), random_tree(shapes)
    run.step({**grads, "b": None})
    for (path, p), times in zip(run.step(grads).items(), (3, 1)):
        u, _, vh = torch.linalg.svd(grads[path].view(2, 3, 4), full_matrices=False)
        close(p.view(2, 3, 4), -times * u @ vh)


@unfused_ways
def test_a_subclass_that_extends_muons_apply_gets_the_finished_direction(way):
    class Twice(gtx.scale_by_muon):
        def apply(self, g, x):
            update, slots = super().apply(g, x)
            return 2 * update, slots

    shapes = {"tall": (5, 3), "wide": (3, 5)}
    run, theirs = (
        way(gtx.chain(Twice(), gtx.sgd(0.1)), random_tree(shapes)),
        torch_params(random_tree(shapes)),
    )
    opt = torch.optim.Muon(theirs.values(), 0.2, 0.0)
    for grads in gradients(3, shapes):
        give(theirs, grads)
        opt.step()
        close(dict(run.step(grads)), theirs, 1e-9)


@every_way
def test_each_method_sees_the_scalars_of_its_own_time(way):
    class Timed(gtx.Rule):
        elementwise = False
        branches_on = ("big",)

        def shared(self):
            return {"level": 3.0}

        def measure(self, g, x):
            return {"first": gtx.Sum(g)}

        def measure_again(self, g, x):
            return {"second": gtx.Sum(g * x.first * x.level)}

        def derive(self, x):
            return {"level": x.second, "big": x.second > 1}

        def apply(self, g, x):
            return g * x.level if x.big else g, {}

    class Repeats(Timed):
        def measure_again(self, g, x):
            return {"first": gtx.Sum(g)}

    ones = {path: torch.ones(2, dtype=F64) for path in "ab"}
    close(way(gtx.chain(Timed(), gtx.sgd(1.0)), ones).step(ones)["a"], [1 - 48.0] * 2)
    with pytest.raises(ValueError, match="both return 'first'"):
        way(gtx.chain(Repeats(), gtx.sgd(1.0)), ones).step(ones)
