"""Private noise: where its key lives, that none is used twice, and how much of it is added."""

import copy
import io
import math
import multiprocessing
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.func import functional_call, grad, vmap

import gradtx as gtx
from tests.integrations import privacy_ranks, world
from tests.ways import Adapter, InPlace, Pure, cloned, close, identical

pytestmark = pytest.mark.cpu_only
SEED = 0xD1CE5EED_0123_4567_89AB_CDEF_F00D_FACE


class Wrapped(Adapter):
    """The chain's last stage, a rate of 1, is left to torch's SGD."""

    def __init__(self, tx, params):
        self.params = {k: nn.Parameter(v) for k, v in cloned(params).items()}
        inner = torch.optim.SGD(self.params.items(), 1.0)
        windowed = isinstance(tx, gtx.accumulate)
        first = gtx.accumulate(tx.tx.txs[0], tx.every) if windowed else tx.txs[0]
        self.opt = gtx.wrap(inner, first)


every_way = pytest.mark.parametrize("way", [Pure, InPlace, Adapter, Wrapped])


def zeros(*examples, size=4):
    return {name: torch.zeros(*examples, size) for name in "ab"}


def moved_by(run, grads=None, **inputs):
    """The change of all the parameters in one step, by default on one example of zeros."""
    before = torch.cat(list(run.params.values())).detach()
    return torch.cat(list(run.step(grads or zeros(1), **inputs).values())).detach() - before


def assert_all_differ(draws):
    draws = torch.stack(draws)
    assert (torch.pdist(draws) > 0.1).all()


def dpsgd(*seed, **options):
    return gtx.dpsgd(1, 1, 1, *seed, **options)


def saved(thing):
    torch.save(thing, file := io.BytesIO())
    return file.getvalue()


@every_way
def test_runs_without_a_seed_never_share_noise(way):
    tx = dpsgd()
    chains = [tx, tx, dpsgd(), copy.deepcopy(tx), pickle.loads(pickle.dumps(tx))]
    runs = [way(one, zeros()) for one in chains]
    assert_all_differ([moved_by(run) for run in runs for _ in range(2)])


def test_update_is_pure_and_copies_of_a_chain_have_their_own_keys():
    tx = dpsgd()
    arguments = zeros(1), tx.init(zeros()), zeros()
    identical(tx.update(*arguments), tx.update(*arguments))
    chains = [tx, dpsgd(), copy.deepcopy(tx), pickle.loads(pickle.dumps(tx))]
    assert_all_differ([torch.cat(list(one.update(*arguments)[0].values())) for one in chains])


def test_optimizers_that_share_a_chain_and_a_checkpoint_do_not_share_noise():
    first = Adapter(tx := dpsgd(), zeros())
    moved_by(first)
    runs = [first, copy.deepcopy(first), Adapter(tx, zeros()), Adapter(tx, zeros())]
    for run in runs[2:]:
        run.opt.load_state_dict(first.opt.state_dict())
    assert_all_differ([moved_by(run) for run in runs])


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.parametrize("way", [Pure, Adapter])
def test_a_forked_run_does_not_share_its_parents_noise(way):
    run, context = way(dpsgd(), zeros()), multiprocessing.get_context("fork")
    moved_by(run)
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: theirs.send(moved_by(run).tolist()), daemon=True)
    child.start()
    assert ours.poll(60)
    assert_all_differ([moved_by(run), torch.tensor(ours.recv())])
    child.join()


def test_members_of_a_vmap_need_seeds():
    tx = dpsgd()
    with pytest.raises(RuntimeError, match="batched tensor of secret seeds"):
        vmap(lambda params: tx.update(zeros(1), tx.init(params), params)[0])(zeros(3))


@pytest.mark.slow
def test_a_compiled_step_takes_its_key_as_an_input():
    step = torch.compile(lambda tx, *args: tx.update(*args), fullgraph=True, backend="eager")
    for n, tx in enumerate([dpsgd(), dpsgd()]):
        arguments = zeros(1), tx.init(zeros()), zeros()
        with torch.compiler.set_stance("fail_on_recompile" if n else "default"):
            identical(step(tx, *arguments), tx.update(*arguments))


@every_way
def test_every_bit_of_a_seed_counts(way):
    seeds = [5, 5 + 2**32, 5 + 2**64, 5 + 2**96, 5 + 2**127]
    assert_all_differ([moved_by(way(dpsgd(seed), zeros())) for seed in seeds])
    by_tensor = way(dpsgd(torch.tensor(5 + 2**32)), zeros())
    identical(moved_by(by_tensor), moved_by(Pure(dpsgd(5 + 2**32), zeros())))


@pytest.mark.parametrize("seed", [2**128, -SEED, str(SEED)])
def test_a_bad_seed_is_refused_and_not_shown(seed):
    with pytest.raises(ValueError, match=r"from 0 to 2\*\*128 - 1") as error:
        dpsgd(seed)
    assert str(seed) not in str(error.value)


def test_clients_keep_their_seeds_through_a_load_and_set_chain():
    server = Adapter(dpsgd(7), zeros())
    moved_by(server)
    clients = [Adapter(dpsgd(seed), zeros()) for seed in (111, 222, 7, 7)]
    for client in clients:
        client.opt.load_state_dict(server.opt.state_dict())
    clients[2].opt.set_chain(dpsgd(333))
    clients[3].opt.set_chain(dpsgd(444))
    assert_all_differ([moved_by(run) for run in (server, *clients)])


@pytest.mark.parametrize(
    "build",
    [
        lambda params: gtx.Optimizer(params, dpsgd(SEED)),
        lambda params: gtx.Optimizer(params, gtx.accumulate(dpsgd(seed=SEED), 2)),
        lambda params: gtx.optimizer_class(gtx.dpsgd)(params, 1, 1, 1, seed=SEED),
        lambda params: gtx.optimizer_class(lambda key: dpsgd(key))(params, key=SEED),
        lambda params: gtx.wrap(
            torch.optim.SGD(params), gtx.differentially_private_aggregate(1, 1, SEED)
        ),
    ],
)
def test_nothing_gives_the_seed_away(build):
    opt = build([("a", nn.Parameter(torch.zeros(4)))])
    opt.step(per_example_grads={"a": torch.zeros(1, 4)})
    shown = opt, opt.param_groups, opt.defaults, opt.state_dict(), opt.describe(), opt.explain()
    low = SEED % 2**32
    assert str(SEED) not in repr(shown) and str(low) not in repr(shown)
    assert low.to_bytes(4, "little") not in saved(opt.state_dict())


def test_groups_that_hold_the_seed_are_refused():
    groups = [{"params": [nn.Parameter(torch.zeros(4))], "seed": SEED}]
    with pytest.raises(ValueError, match="groups hold 'seed'"):
        gtx.optimizer_class(gtx.dpsgd)(groups, 1, 1, 1, seed=SEED)


@pytest.mark.parametrize("start", [dpsgd(7), gtx.accumulate(dpsgd(7), 1)], ids=["plain", "window"])
def test_no_change_of_an_optimizer_rewinds_a_seeds_noise(start):
    run = Adapter(start, zeros())
    opt, draws = run.opt, [moved_by(run)]
    private = gtx.differentially_private_aggregate(1, 1, 7)
    for change in [
        opt.reset_state,
        lambda: opt.replace_param(run.params["a"], run.params["a"]),
        lambda: get_optimizer_state_dict(nn.ParameterDict(run.params), opt),
        lambda: opt.set_chain(gtx.accumulate(dpsgd(7), 1)),
        lambda: opt.set_chain(gtx.chain(private, gtx.skip_nonfinite(gtx.sgd(1)))),
        lambda: [opt.set_chain(gtx.sgd(1)), opt.set_chain(start)],
        lambda: opt.add_param_group({"params": [("c", nn.Parameter(torch.zeros(1)))]}),
    ]:
        change()
        draws.append(moved_by(run))
    assert_all_differ(draws)


@every_way
def test_a_leaf_without_a_gradient_gets_the_same_noise(way):
    expected = moved_by(Pure(dpsgd(7), zeros()), zeros(2))
    identical(moved_by(way(dpsgd(7), zeros()), {**zeros(2), "b": None}), expected)


def test_a_leaf_may_be_left_out_but_not_misspelt():
    run = Adapter(dpsgd(7), zeros())
    with pytest.raises(ValueError, match="no tensor for 'b'"):
        run.opt.step(per_example_grads={"a": torch.zeros(1, 4), "B": torch.zeros(1, 4)})
    run.opt.step(per_example_grads={"a": torch.zeros(1, 4)})
    identical(cloned(run.params), Pure(dpsgd(7), zeros()).step(zeros(1)))


@pytest.mark.parametrize("way", [Pure, InPlace, Adapter])
@pytest.mark.parametrize("examples", [0, 3])
def test_a_frozen_leaf_gets_no_noise(way, examples):
    run = way(gtx.chain(gtx.freeze("b"), dpsgd(expected_batch_size=1)), zeros())
    step = moved_by(run, zeros(examples))
    assert step[:4].all() and not step[4:].any()


def test_a_parameter_can_be_frozen_midway():
    run, grads = Adapter(dpsgd(), zeros()), {**zeros(1), "b": None}
    moved_by(run)
    run.params["b"].requires_grad_(False)
    with pytest.raises(ValueError, match=r"reset_state\('b'\)"):
        moved_by(run, grads)
    run.opt.reset_state("b")
    assert not moved_by(run, grads)[4:].any()
    run.params["b"].requires_grad_(True)
    assert moved_by(run, grads).all()


@every_way
def test_poisson_batches_are_divided_by_the_expected_size(way):
    run = way(gtx.dpsgd(1, 10, 0, expected_batch_size=2.5), zeros())
    close(moved_by(run, {k: g + 1 for k, g in zeros(5).items()}), [-2] * 8, 1e-6)
    noise = moved_by(Pure(dpsgd(7), zeros()))
    for empty in (zeros(0), dict.fromkeys("ab")):
        identical(moved_by(way(dpsgd(7, expected_batch_size=4), zeros()), empty), noise / 4)
        with pytest.raises(ValueError, match="expected_batch_size="):
            way(dpsgd(), zeros()).step(empty)


@every_way
def test_accumulation_adds_noise_once(way):
    run = way(gtx.accumulate(dpsgd(7), 4), zeros(size=5000))
    for _ in range(2):
        *idle, last = [moved_by(run, zeros(2, size=5000)) for _ in range(4)]
        assert not torch.stack(idle).any()
        assert last.std().item() == pytest.approx(0.125, rel=4 / math.sqrt(2 * 10_000))


@every_way
@pytest.mark.parametrize(("sizes", "expected"), [([1, 4, 2], None), ([3, 0, 1], 5), ([0] * 3, 5)])
def test_micro_batches_step_as_their_whole_batch(way, sizes, expected):
    def make():
        clip, noise = gtx.linear_schedule(1.0, 3.0, 3), gtx.linear_schedule(1.0, 0.5, 3)
        return gtx.dpsgd(1, clip, noise, 7, expected_batch_size=expected)

    whole, run = Pure(make(), zeros()), way(gtx.accumulate(make(), 4), zeros())
    for flushes_apart in (False, True, False):
        grads = {k: torch.randn_like(g) for k, g in zeros(sum(sizes)).items()}
        for n, size in enumerate(sizes):
            part = {k: g.split(sizes)[n] for k, g in grads.items()}
            run.step(part, flush=n == 2 and not flushes_apart, weight=size)
        if flushes_apart or expected is None:
            run.step(dict.fromkeys("ab"), flush=True)
        close(cloned(run.params), whole.step(grads), 1e-5)


@pytest.mark.parametrize("way", [Pure, Adapter])
def test_a_window_resumes_midway(way):
    straight, resumed = (way(gtx.accumulate(dpsgd(7), 2), zeros()) for _ in range(2))
    for examples in (1, 2, 3, 4):
        grads = {k: torch.randn_like(g) for k, g in zeros(examples).items()}
        resumed.resume()
        identical(moved_by(resumed, grads), moved_by(straight, grads))


def test_accumulation_reaches_through_freeze_and_wrappers():
    def make():
        return gtx.chain(gtx.freeze("b"), gtx.store_state(gtx.lookahead(dpsgd(7), 2), "bfloat16"))

    run = Pure(gtx.accumulate(make(), 2), zeros())
    identical(moved_by(run) + moved_by(run), moved_by(Pure(make(), zeros()), zeros(2)))


def test_members_of_a_vmap_accumulate_with_their_own_seeds():
    def member(seed):
        tx = gtx.accumulate(dpsgd(seed), 2)
        state = tx.update(zeros(1), tx.init(zeros()), zeros())[1]
        return tx.update(zeros(3), state, zeros())[0]["a"]

    expected = [Pure(dpsgd(seed), zeros()).step(zeros(4))["a"] for seed in (5, 6)]
    close(vmap(member)(torch.tensor([5, 6])), torch.stack(expected), 1e-6)


PRIVATE = gtx.differentially_private_aggregate(1, 1)


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (gtx.chain(PRIVATE, gtx.accumulate(gtx.sgd(1), 4)), "around the whole chain"),
        (gtx.accumulate(gtx.skip_nonfinite(dpsgd()), 4), "first inside one accumulate"),
        (gtx.chain(gtx.masked(PRIVATE, "a"), gtx.sgd(1)), "'b' is trained outside"),
        (gtx.partition({"a": dpsgd(), "b": dpsgd()}, lambda path, _: path), "'b' is trained"),
    ],
)
def test_chains_that_break_the_accounting_are_refused(tx, message):
    with pytest.raises(ValueError, match=message):
        tx.init(zeros())


@pytest.mark.parametrize("way", [Pure, InPlace, Adapter])
def test_no_stage_may_read_the_gradients_before_their_noise(way):
    with pytest.raises(ValueError, match="would not be private"):
        moved_by(way(gtx.mechanize(dpsgd()), zeros()))
    assert moved_by(way(gtx.chain(PRIVATE, gtx.cautious(gtx.sgd(1))), zeros())).all()


def test_examples_cannot_be_weighted():
    with pytest.raises(ValueError, match="weight=7"):
        Pure(gtx.accumulate(dpsgd(), 2), zeros()).step(zeros(2), weight=7)


@every_way
@pytest.mark.parametrize(("odd", "share"), [(math.nan, 0), (math.inf, 0), (3e30, 1)])
def test_no_example_adds_more_than_the_clip(way, odd, share):
    grads = {"a": torch.tensor([[odd], [3.0]]), "b": torch.tensor([[1.0], [4.0]])}
    found = moved_by(way(gtx.dpsgd(1, 1, 0), zeros(size=1)), grads)
    close(found, [-(0.6 + share) / 2, -0.8 / 2], 1e-6)


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("noise_multiplier", [0.0, 1.3])
def test_clipping_and_the_scale_of_the_noise_are_those_of_opacus(noise_multiplier):
    opacus = pytest.importorskip("opacus")
    model = nn.Sequential(nn.Linear(100, 100), nn.Tanh(), nn.Linear(100, 1)).double()
    x = torch.randn(6, 100, dtype=torch.float64) * torch.logspace(-2, 1, 6)[:, None]
    start, theirs = cloned(gtx.params_of(model)), copy.deepcopy(model)

    def loss(params, example):
        return functional_call(model, params, example).square().sum()

    grads = vmap(grad(loss), (None, 0))(start, x)
    ours = Pure(gtx.dpsgd(0.1, 2.0, noise_multiplier, 7, expected_batch_size=8), start).step(grads)
    opt = opacus.optimizers.DPOptimizer(
        torch.optim.SGD(theirs.parameters(), 0.1),
        noise_multiplier=noise_multiplier,
        max_grad_norm=2.0,
        expected_batch_size=8,
    )
    opacus.GradSampleModule(theirs)(x).square().mean().backward()
    opt.step()
    if not noise_multiplier:  # Opacus adds 1e-6 to each norm.
        close(ours, gtx.params_of(theirs), 1e-7)
        return
    steps = [
        torch.cat([(params[k] - start[k]).flatten() for k in start])
        for params in (ours, gtx.params_of(theirs))
    ]
    assert (steps[0].std() / steps[1].std()).item() == pytest.approx(1, abs=4 / 10_201**0.5)


@pytest.mark.slow
def test_two_ranks_step_as_one_process(tmp_path):
    assert world.launch(privacy_ranks, 2, tmp_path) == len(privacy_ranks.SCENARIOS)
