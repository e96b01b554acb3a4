"""A 16-bit parameter with a master trains as a float32 one does, whatever reads it."""

import copy

import pytest
import torch
from torch import nn

import gradtx as gtx
from tests.ways import (
    SHAPES,
    Adapter,
    Pure,
    cloned,
    close,
    every_way,
    give,
    gradients,
    identical,
    in_place_ways,
    random_tree,
    torch_params,
    two_ways,
)

BF16 = torch.bfloat16
DTYPES = pytest.mark.parametrize("dtype", [BF16, torch.float16])
BITS = pytest.mark.parametrize("bits", [32, 24])


def kept(tx, bits=32):
    return gtx.chain(tx, gtx.keep_master_weights(bits))


def masters(run):
    if isinstance(run, Adapter):
        return run.opt.master_params()
    return gtx.master_params(run.tx, run.state, run.params)


def as_dtype(tree, dtype):
    return {path: None if t is None else t.detach().to(dtype) for path, t in tree.items()}


@two_ways
@DTYPES
@pytest.mark.parametrize(("bits", "tolerance"), [(32, 1e-4), (24, 0.02)])
@pytest.mark.cases(4)
def test_small_updates_add_up(way, dtype, bits, tolerance):
    ones = {"w": torch.ones(3, 7, dtype=dtype).T}
    run = way(kept(gtx.sgd(1e-4), bits), ones)
    for _ in range(1000):
        run.step(ones)
    assert (masters(run)["w"] - 0.9).abs().max() < tolerance
    identical(cloned(run.params), as_dtype(masters(run), dtype))


@every_way
@DTYPES
def test_it_follows_torchs_adamw_in_float32(way, dtype):
    start = random_tree(dtype=dtype)
    run, theirs = (
        way(kept(gtx.adamw(1e-3, weight_decay=0.5)), start),
        as_dtype(start, torch.float32),
    )
    theirs = torch_params(theirs)
    opt = torch.optim.AdamW(theirs.values(), 1e-3, weight_decay=0.5)
    for grads in gradients(20, dtype=dtype):
        run.step(grads)
        give(theirs, as_dtype(grads, torch.float32))
        opt.step()
    close(masters(run), theirs, 2e-6)


class Pull(gtx.Rule):
    elementwise = False

    def apply(self, g, x):
        return g + 100 * (x.param - x.param.bfloat16()), {}


def pull_on_trees(grads, state, params):
    return {k: g + 100 * (params[k] - params[k].bfloat16()) for k, g in grads.items()}, state


READERS = {
    "proximal": gtx.chain(gtx.add_proximal_term(50.0), gtx.sgd(1e-3)),
    "measuring": gtx.lamb(1e-3, weight_decay=1.0),
    "lookahead": gtx.lookahead(gtx.sgd(1e-3), 2),
    "schedule_free": gtx.schedule_free(gtx.sgd(1e-3), 1e-3),
    "gated": gtx.accumulate(gtx.sgd(1e-3, weight_decay=1.0), 2),
    "whole leaves": gtx.chain(Pull(), gtx.sgd(1e-3)),
    "whole trees": gtx.chain(gtx.transform(lambda _: {}, pull_on_trees), gtx.sgd(1e-3)),
    "matrices": gtx.muon(1e-3, ns_dtype=None),
}


@two_ways
@pytest.mark.parametrize("tx", READERS.values(), ids=READERS)
def test_every_stage_reads_the_master(way, tx):
    shapes = {**SHAPES, "twin.w": (5, 7)}
    start = random_tree(shapes, BF16)
    run, wide = way(kept(tx), start), Pure(tx, as_dtype(start, torch.float32))
    for grads in gradients(6, shapes, BF16):
        run.step(grads), wide.step(as_dtype(grads, torch.float32))
    close(masters(run), wide.params, 2e-6)


@DTYPES
@BITS
def test_no_correction_moves_any_weight(dtype, bits):
    weights = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    weights, tx = weights[~weights.isnan()], kept(gtx.sgd(1.0), bits)
    for correction in ((127, 255), (-128, 0), (0, 8), (-1, 248)):
        state = tx.init({"w": weights})
        for slot, value in zip(state["keep_master_weights"].values(), correction):
            slot["w"].fill_(value)
        before = gtx.master_params(tx, state, {"w": weights})
        identical(before["w"].to(dtype), weights)
        params = {"w": weights.clone()}
        gtx.inplace_step(tx)({"w": torch.zeros_like(weights)}, state, params)
        identical(params["w"], weights)
        identical(gtx.master_params(tx, state, params), before)


@BITS
def test_state_is_the_correction_alone_also_inside_store_state(bits):
    params = {"half": torch.ones(70, dtype=BF16), "full": torch.ones(3)}
    state = gtx.store_state(kept(gtx.adam(0.1), bits), "int8").init(params)
    zeros = torch.zeros(70, dtype=torch.int8)
    fine = {"fine": {"half": zeros.byte()}} if bits == 32 else {}
    identical(state["keep_master_weights"], {"correction": {"half": zeros}, **fine})


@every_way
def test_float32_leaves_pass_through(way):
    start = random_tree(dtype=torch.float32)
    run, plain = way(kept(gtx.adamw(0.1)), start), way(gtx.adamw(0.1), start)
    for grads in gradients(3, dtype=torch.float32):
        identical(run.step(grads), plain.step(grads))
    identical(masters(run), cloned(plain.params))


@every_way
@BITS
def test_resume_is_exact(way, bits):
    tx, start = kept(gtx.store_state(gtx.adamw(1e-3), "int8"), bits), random_tree(dtype=BF16)
    straight, resumed = way(tx, start), way(tx, start)
    for grads in gradients(4, dtype=BF16):
        resumed.resume()
        straight.step(grads), resumed.step(grads)
    identical(masters(resumed), masters(straight))


@in_place_ways
def test_sparse_rows(way):
    run = way(kept(gtx.sgd(2.0**-12)), {"w": torch.ones(40, 2, dtype=BF16)})
    grad = torch.zeros(40, 2, dtype=BF16).index_fill(0, torch.tensor([3]), 1)
    for _ in range(3):
        run.step({"w": grad.to_sparse(1)})
    identical(masters(run)["w"], 1 - 3 * 2.0**-12 * grad.float())


def test_vmap_and_grad():
    one = torch.ones(2, dtype=BF16)

    def trained(lr):
        tx = kept(gtx.sgd(lr))
        update, state = tx.update(one, tx.init(one), one)
        params = gtx.apply_updates(one, update)
        return gtx.master_params(tx, state, params).sum()

    rates = torch.tensor([2.0**-12, 2.0**-3])
    identical(torch.vmap(trained)(rates), 2 - 2 * rates)
    assert torch.func.grad(trained)(rates[0]) == -2


@pytest.mark.parametrize(
    "tx",
    [
        gtx.chain(gtx.keep_master_weights(), gtx.sgd(0.1)),
        gtx.chain(kept(gtx.sgd(0.1)), gtx.round_stochastically()),
        gtx.average_params(kept(gtx.sgd(0.1))),
        kept(kept(gtx.sgd(0.1))),
    ],
)
def test_it_must_come_last(tx):
    with pytest.raises(ValueError, match=r"after keep_master_weights for 'w'.*last"):
        tx.init({"w": torch.ones(2, dtype=BF16)})


def trained_model(tx=None, seed=0, steps=3):
    torch.manual_seed(seed)
    model = nn.Linear(40, 40, dtype=BF16)
    opt = gtx.Optimizer(model, kept(tx or gtx.sgd(1e-4)))
    for _ in range(steps):
        step(model, opt)
    return model, opt


def step(model, opt, size=1.0):
    for param in model.parameters():
        param.grad = torch.full_like(param, size)
    opt.step()


def test_loaded_weights_are_not_moved_by_old_corrections():
    (model, opt), weights = trained_model(), trained_model(seed=1)[0].state_dict()
    model.load_state_dict(weights)
    step(model, opt, 0.0)
    identical(model.state_dict(), weights)


@in_place_ways
def test_writing_a_leafs_neighbours_costs_its_master_nothing(way):
    buffer = torch.ones(4, 16, dtype=BF16)
    run = way(kept(gtx.sgd(1e-3)), {"p": buffer[:, :8]}, copy=False)
    for n in range(100):
        run.step({"p": torch.ones(4, 8, dtype=BF16)})
        buffer[:, 8:] = n
    close(masters(run)["p"], torch.full((4, 8), 0.9), 1e-5)


@pytest.mark.parametrize("optimizer_first", [False, True])
def test_a_checkpoint_loads_in_either_order_into_a_running_optimizer(optimizer_first):
    (model, opt), (twin, other) = trained_model(), trained_model(seed=1)
    for new, old in [(twin, model), (other, opt)][:: -1 if optimizer_first else 1]:
        new.load_state_dict(old.state_dict())
    step(model, opt), step(twin, other)
    identical(other.master_params(), opt.master_params())


@torch.no_grad()
def test_weights_that_are_put_back_or_masked_keep_their_masters():
    (model, opt), mask = trained_model(steps=0), torch.arange(40) % 10 == 0
    start = model.weight.float()
    for _ in range(10):
        step(model, opt)
        weights = copy.deepcopy(model.state_dict())
        model.reset_parameters()
        model.load_state_dict(weights)
        model.weight.mul_(mask)
    close(opt.master_params()["weight"], (start - 1e-3) * mask, 1e-6)


def test_saving_other_weights_for_a_while_costs_the_masters_nothing():
    (model, opt), (twin, undisturbed) = trained_model(), trained_model()
    weights = copy.deepcopy(model.state_dict())
    model.load_state_dict(trained_model(seed=1)[0].state_dict())
    opt.state_dict(), opt.master_params(), opt.functional_state(), opt.explain()
    model.load_state_dict(weights)
    step(model, opt), step(twin, undisturbed)
    identical(opt.master_params(), undisturbed.master_params())


@torch.no_grad()
@pytest.mark.parametrize("line", [(20, slice(None)), (slice(None), 20), (slice(None), 0)])
def test_one_new_row_or_column_is_no_load(line):
    model, opt = trained_model()
    before = opt.master_params()["weight"]
    model.weight[line] = 0.5
    identical(opt.master_params()["weight"][21:, 21:], before[21:, 21:])


@pytest.mark.parametrize("steps", [0, 1, 2])
def test_masters_behind_a_gate_and_beside_an_empty_leaf(steps):
    model = nn.ParameterDict({"w": torch.ones(2), "none": torch.ones(0, 3)}).bfloat16()
    opt = gtx.Optimizer(model, gtx.accumulate(kept(gtx.sgd(2.0**-12)), 2))
    for _ in range(steps):
        step(model, opt)
    identical(opt.master_params()["w"], torch.full((2,), 1 - steps // 2 * 2.0**-12))


def test_fewer_bits_keep_the_leading_digits():
    _, opt = trained_model()
    before = opt.master_params()
    opt.set_chain(kept(gtx.sgd(1e-4), 24))
    torch.testing.assert_close(opt.master_params(), before, rtol=2**-14, atol=0)


def test_evaluation_exports_the_average_and_spares_the_masters():
    tx = gtx.average_params(gtx.sgd(1e-4), decay=None)
    start, (_, opt) = trained_model(steps=0)[1].master_params(), trained_model(tx)
    trained = opt.master_params()
    opt.eval()
    close(opt.master_params(), {name: p - 2e-4 for name, p in start.items()}, 1e-6)
    opt.train()
    identical(opt.master_params(), trained)


@every_way
def test_a_bfloat16_master_is_the_float32_sum_at_every_size(way):
    weights = torch.randn(4000) * 2.0 ** torch.randint(-90, 90, (4000,))
    weights = torch.cat([weights, 2.0 ** torch.arange(-20.0, 20)]).to(BF16)
    run, exact = way(kept(gtx.sgd(1.0)), {"w": weights}), weights.float()
    for _ in range(3):
        update = (exact * torch.randn_like(exact) * 0.003).to(BF16)
        run.step({"w": -update})
        # Halfway between two weights, a master gives up its last bit.
        ties = ((exact + update).view(torch.int32) & 0xFFFF) == 2**15
        exact, expected = masters(run)["w"], exact + update
        identical(exact[~ties], expected[~ties])
        close(exact[ties] / expected[ties], torch.ones(int(ties.sum())), 2**-23)
        identical(run.params["w"].detach(), expected.to(BF16))
