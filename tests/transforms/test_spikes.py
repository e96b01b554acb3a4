"""The clip and the skip whose limit follows the norm."""

import math
import random
import statistics

import pytest
import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, load, save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import gradtx as gtx
from tests.adapter.training import network, train
from tests.ways import Adapter, close, every_way, identical, saved_and_loaded, tensors, two_ways

GUARDS = {
    "clip_spikes": lambda tx, **options: gtx.chain(gtx.clip_spikes(**options), tx),
    "skip_spikes": gtx.skip_spikes,
}
both_guards = pytest.mark.parametrize("name", GUARDS)


def noisy(steps, level=1.0, seed=0):
    draw = random.Random(seed)
    return [level * draw.uniform(0.9, 1.1) for _ in range(steps)]


def passed(name, norms, way=Adapter, **options):
    """For each norm, the size of what the guard lets through, and the limit that it reports."""
    run, sizes, limits = way(GUARDS[name](gtx.sgd(1.0), **options), tensors(a=0, b=0)), [], []
    for norm in norms:
        for param in run.params.values():
            param.detach().zero_()
        after = run.step(tensors(a=0.6 * norm, b=-0.8 * norm))
        sizes.append(math.hypot(after["a"].item(), after["b"].item()))
        limits.append(run.metrics()["grad_norm_limit"].item())
        assert run.metrics()["grad_norm"].item() == pytest.approx(norm, nan_ok=True)
    return sizes, limits


def held_back(sizes, norms):
    return [n for n, size in enumerate(sizes) if size != pytest.approx(norms[n], rel=1e-9, abs=0)]


def zclip(norms, threshold=2.5, alpha=0.97, warmup=25):
    """The paper's algorithm, with its reciprocal adjustment of the z-score."""
    mean, variance = statistics.fmean(norms[:warmup]), statistics.pvariance(norms[:warmup])
    sizes, limits = norms[:warmup], [math.inf] * warmup
    for norm in norms[warmup:]:
        z = (norm - mean) / variance**0.5
        size = mean + threshold**2 / z * variance**0.5 if z > threshold else norm
        sizes.append(size), limits.append(mean + threshold * variance**0.5)
        mean = alpha * mean + (1 - alpha) * size
        variance = alpha * variance + (1 - alpha) * (size - mean) ** 2
    return sizes, limits


@every_way
def test_the_clip_is_the_papers(way):
    norms = noisy(60)
    norms[10], norms[25], norms[33], norms[35], norms[50] = 1.4, 30.0, 1.4, 1e6, 0.1
    sizes, limits = passed("clip_spikes", norms, way)
    close(torch.tensor([sizes, limits], dtype=torch.float64), zclip(norms))
    assert held_back(sizes, norms) == [25, 33, 35]


@every_way
def test_the_skip_follows_its_formula(way):
    norms = noisy(40)
    norms[10], norms[11], norms[20], norms[30] = 50.0, 3.0, 1.2, 1e6
    sizes, limits = passed("skip_spikes", norms, way, z_threshold=4.0, decay=0.9, warmup_steps=10)
    mean, variance = statistics.fmean(norms[:10]), statistics.pvariance(norms[:10])
    assert limits[:10] == [math.inf] * 10
    for n in range(10, 40):
        limit = mean + 4 * variance**0.5
        assert (sizes[n], limits[n]) == pytest.approx((norms[n] * (norms[n] <= limit), limit))
        counted = min(norms[n], limit)
        mean = 0.9 * mean + 0.1 * counted
        variance = 0.9 * variance + 0.1 * (counted - mean) ** 2
    assert held_back(sizes, norms) == [10, 11, 30]


@two_ways
def test_a_skipped_step_leaves_adam_as_if_it_had_not_been(way):
    run = way(gtx.skip_spikes(gtx.adam(0.1), warmup_steps=5), tensors(p=1))
    param = torch.nn.Parameter(tensors(p=1)["p"])
    theirs = torch.optim.Adam([param], 0.1)
    for norm in [1.0, math.nan, *noisy(6), 99.0, -math.inf, *noisy(3)]:
        run.step(tensors(p=norm))
        if abs(norm) < 2:
            param.grad = tensors(p=norm)["p"]
            theirs.step()
        close(run.params["p"], param)
    assert run.metrics()["skipped_steps"] == 3


@both_guards
@two_ways
@pytest.mark.parametrize("bad", [math.nan, math.inf, 0.0])
def test_a_norm_that_tells_nothing_does_not_count(name, way, bad):
    norms = noisy(12)
    mixed = [bad, *norms[:3], bad, *norms[3:8], bad, bad, *norms[8:]]
    limits = passed(name, mixed, way, warmup_steps=5)[1]
    kept = [limit for limit, norm in zip(limits, mixed) if norm in norms]
    assert kept == passed(name, norms, way, warmup_steps=5)[1]


@both_guards
@pytest.mark.parametrize("place", [0, 1, 12, 80])
def test_a_huge_spike_does_not_hide_the_next(name, place):
    norms = noisy(90)
    norms[place], norms[85] = 1e12, 20.0
    sizes, _ = passed(name, norms)
    assert [n for n in held_back(sizes, norms) if n != place] == [85] and sizes[85] < 2


@both_guards
@pytest.mark.parametrize("level", [1e-12, 1.0, 1e9])
def test_a_constant_norm_passes_and_a_jump_from_it_does_not(name, level):
    norms = [level] * 70 + [1.02 * level, 2 * level, level]
    assert held_back(passed(name, norms)[0], norms) == [71]


@both_guards
def test_a_long_run_of_zeros_is_no_warm_up(name):
    norms = [0.0] * 70 + noisy(70) + [5.0]
    assert held_back(passed(name, norms)[0], norms) == [140]


@pytest.mark.parametrize(("name", "most"), [("clip_spikes", 100), ("skip_spikes", 30)])
@pytest.mark.parametrize("before", [[1.0] * 70, noisy(70)], ids=["constant", "noisy"])
def test_a_lasting_rise_is_followed(name, most, before):
    norms = before + [10.0] * 120
    held = held_back(passed(name, norms)[0], norms)
    assert held == list(range(70, 70 + len(held))) and 5 < len(held) <= most


def test_a_kind_of_batch_that_comes_often_is_not_skipped_for_ever():
    norms = noisy(70) + [3.0, 1.0, 1.0, 1.0] * 40
    held = held_back(passed("skip_spikes", norms)[0], norms)
    assert held[0] == 70 and held[-1] < 170


def test_too_many_skips_in_a_row_raise():
    with pytest.raises(RuntimeError, match="skip_spikes has skipped more than 3"):
        passed("skip_spikes", [1.0, 1.0, *[9.0] * 4], warmup_steps=2, max_consecutive_skips=3)


def test_a_nan_passes_the_clip_to_a_gate():
    tx = gtx.chain(gtx.clip_spikes(warmup_steps=2), gtx.skip_nonfinite(gtx.sgd(1.0)))
    run = Adapter(tx, tensors(p=0))
    for norm in (math.inf, 1, 1, math.nan, math.inf, 1):
        run.step(tensors(p=norm))
    assert run.params["p"] == -3 and run.metrics()["skipped_steps"] == 3


@both_guards
@pytest.mark.parametrize("added", [True, False])
def test_a_checkpoint_loads_with_a_guard_added_or_removed(name, added):
    old, new = (gtx.adam(0.1), GUARDS[name](gtx.adam(0.1)))[:: 1 if added else -1]
    model, twin = network(), network()
    opt = gtx.Optimizer(model, old)
    train(model, opt, range(3))
    saved, opt = saved_and_loaded(opt.state_dict()), gtx.Optimizer(model, new)
    report = opt.load_state_dict(saved)
    assert [name in line for line in (report.missing if added else report.unexpected)] == [True]
    theirs = torch.optim.Adam(twin.parameters(), 0.1)
    close(train(model, opt, range(3, 6)), train(twin, theirs, range(6)))


@both_guards
def test_an_added_guard_warms_up_and_a_changed_one_goes_on(name):
    def resumed(run, **options):
        new = Adapter(GUARDS[name](gtx.sgd(1.0), warmup_steps=2, **options), tensors(p=0))
        new.opt.load_state_dict(saved_and_loaded(run.opt.state_dict()))
        return new

    def limits(run, norms):
        return [(run.step(tensors(p=n)), run.metrics()["grad_norm_limit"].item())[1] for n in norms]

    run = Adapter(gtx.sgd(1.0), tensors(p=0))
    for _ in range(5):
        run.step(tensors(p=1))
    run = resumed(run)
    assert limits(run, [1, 3]) == [math.inf] * 2
    assert limits(resumed(run, z_threshold=7.0), [2]) == [2 + 7 * 1]


@both_guards
@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_so_does_a_distributed_checkpoint(name, tmp_path):
    model, twin = network(), network()
    old, new = gtx.Optimizer(model, gtx.adam(0.1)), gtx.Optimizer(twin, GUARDS[name](gtx.adam(0.1)))
    train(model, old, range(3))
    save(dict(zip("mo", get_state_dict(model, old))), checkpoint_id=tmp_path)
    states = dict(zip("mo", get_state_dict(twin, new)))
    load(states, checkpoint_id=tmp_path, planner=DefaultLoadPlanner(allow_partial_load=True))
    set_state_dict(twin, new, model_state_dict=states["m"], optim_state_dict=states["o"])
    identical(train(twin, new, range(3, 6)), train(model, old, range(3, 6)))


@both_guards
@pytest.mark.parametrize("option", [{"z_threshold": 0}, {"decay": 1.0}, {"warmup_steps": 0}])
def test_a_setting_that_would_stick_is_refused(name, option):
    with pytest.raises(ValueError, match=f"{name}: {next(iter(option))}"):
        GUARDS[name](gtx.sgd(1.0), **option)
