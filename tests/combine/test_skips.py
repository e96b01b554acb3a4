"""What a skipped step reports, and the error after too many."""

import math

import pytest
import torch

import gradtx as gtx
from tests.ways import Adapter, Pure, close, every_way, identical, tensors

NAN, INF = math.nan, math.inf
CLIP = gtx.clip_by_global_norm(1.0, eps=0.0)


def shown(run, name):
    return float(run.metrics()[name])


def same(actual, expected):
    assert actual == pytest.approx(expected, nan_ok=True)


@every_way
def test_a_skipped_step_shows_its_own_norm_and_rate(way):
    rate = gtx.linear_schedule(0.1, 0.5, 4)
    run = way(gtx.skip_large_updates(gtx.chain(CLIP, gtx.sgd(rate, 0.9)), 100), tensors(p=[0, 0]))
    norms, rates = [], []
    for grad in ([3, 4], [3000, 4000], [NAN, 1], [INF, 1], [0.3, 0.4]):
        run.step(tensors(p=grad))
        norms.append(shown(run, "grad_norm"))
        rates.append(shown(run, "lr"))
    same(norms, [5, 5000, NAN, INF, 0.5])
    same(rates, [0.1, 0.2, 0.2, 0.2, 0.2])
    close(run.params["p"], [-0.06 - 0.2 * 0.84, -0.08 - 0.2 * 1.12])
    assert shown(run, "skipped_steps") == 3


@every_way
def test_a_skipped_step_is_followed_through_the_stages_and_changes_none(way):
    inner = [gtx.scale(2.0), gtx.track_norm("doubled"), CLIP, gtx.track_norm("clipped")]
    inner += [gtx.trace(0.5), gtx.track_norm("momentum"), gtx.sgd(1.0), gtx.track_norm("step")]
    run = way(gtx.skip_large_updates(gtx.chain(*inner), 100), tensors(a=0, b=0, unused=0))
    run.step(tensors(a=3, b=4, unused=None))
    close(run.step(tensors(a=30, b=40, unused=None)), tensors(a=-0.6, b=-0.8, unused=0))
    names = "doubled", "grad_norm", "clipped", "momentum", "step"
    same([shown(run, name) for name in names], [100, 100, 1, 1.5, 0])
    close(run.step(tensors(a=3, b=4, unused=None)), tensors(a=-1.5, b=-2, unused=0))


@every_way
def test_branches_and_labels_show_a_skipped_step(way):
    labels = gtx.label({"first": "a"}, default="rest")
    branches = {"first": gtx.chain(gtx.track_norm("own"), gtx.sgd(1.0)), "rest": gtx.adam(1.0)}
    inner = gtx.chain(gtx.clip_by_group_norm(9.0, labels), gtx.partition(branches, labels))
    run = way(gtx.skip_nonfinite(inner), tensors(a=1, b=1))
    close(run.step(tensors(a=2, b=NAN)), tensors(a=1, b=1))
    names = "grad_norm/first", "grad_norm/rest", "own/first"
    same([shown(run, name) for name in names], [2, NAN, 2])


@every_way
@pytest.mark.parametrize("skip_is_outside", [False, True])
def test_between_the_steps_of_accumulate_the_last_window_is_shown(way, skip_is_outside):
    inner = gtx.chain(CLIP, gtx.sgd(1.0))
    if skip_is_outside:
        tx, expected = gtx.skip_nonfinite(gtx.accumulate(inner, 2)), [0, 3, 3, 3, 7]
    else:
        tx, expected = gtx.accumulate(gtx.skip_nonfinite(inner), 2), [0, 3, 3, NAN, NAN]
    run, norms = way(tx, tensors(p=0)), []
    for grad in (2, 4, 6, NAN, 8):
        run.step(tensors(p=grad))
        norms.append(shown(run, "grad_norm"))
    same(norms, expected)


@every_way
@pytest.mark.parametrize("early, norm, moved", [(True, 25, -1), (False, 50, -2)])
def test_a_skipped_step_is_followed_through_a_conditional_stage(way, early, norm, moved):
    halved = gtx.conditionally_transform(gtx.scale(0.5), float(early))
    run = way(
        gtx.skip_large_updates(gtx.chain(halved, gtx.track_norm("n"), gtx.sgd(1.0)), 100),
        tensors(p=0),
    )
    run.step(tensors(p=2))
    close(run.step(tensors(p=50))["p"], moved)
    assert shown(run, "n") == norm


class Largest(gtx.Rule):
    reports = ("largest",)

    def measure(self, g, x):
        return {"largest": gtx.Norm(g, math.inf)}

    def apply(self, g, x):
        return torch.linalg.pinv(g), {}


class Spectral(gtx.Rule):
    reports = ("spectral",)

    def measure(self, g, x):
        return {"spectral": gtx.Norm(torch.linalg.svdvals(g).amax().expand_as(g), math.inf)}


@every_way
@pytest.mark.parametrize(
    "stage, name, value",
    [
        (Largest(), "largest", NAN),
        (Spectral(), "spectral", 0),
        (gtx.chain(gtx.scale_by_shampoo(), CLIP), "grad_norm", 0),
    ],
)
def test_no_nan_of_a_skipped_step_reaches_a_decomposition(way, stage, name, value):
    run = way(gtx.skip_nonfinite(gtx.chain(stage, gtx.sgd(1.0))), tensors(p=[[1, 0], [0, 1]]))
    close(run.step(tensors(p=[[NAN, 1], [1, 1]]))["p"], [[1, 0], [0, 1]])
    same(shown(run, name), value)


def test_wrap_and_a_scaler_show_the_norm_of_an_overflow():
    param = torch.nn.Parameter(torch.ones(2))
    wrapped = gtx.wrap(torch.optim.SGD([param], 1.0), gtx.skip_nonfinite(CLIP))
    own = gtx.Optimizer([param], gtx.chain(CLIP, gtx.sgd(1.0)), fused=True)
    scaler = torch.amp.GradScaler(param.device.type)
    scaler.scale(param.sum() * INF).backward()
    wrapped.step(), scaler.step(own)
    assert float(wrapped.metrics()["grad_norm"]) == float(own.metrics()["grad_norm"]) == INF
    close(param, [1, 1])


def test_derivatives_through_a_skipped_step_stay_finite():
    def after(rate, limit, grads):
        tx = gtx.skip_nonfinite(gtx.chain(gtx.clip_by_global_norm(limit, eps=0.0), gtx.sgd(rate)))
        p = torch.zeros_like(grads[0])
        state = tx.init(p)
        for grad in grads:
            update, state = tx.update(grad, state, p)
            p = p + update
        return p.sum(), tx.metrics(state)["grad_norm"]

    given = tensors(rate=0.1, limit=2, grads=[[3, 4], [NAN, 1]])
    (by_rate, by_limit, by_grads), norm = torch.func.grad(after, (0, 1, 2), True)(*given.values())
    close(by_rate, -2.8), close(by_limit, -0.14), close(by_grads[1], [0, 0])
    assert norm.isnan()

    members = tensors(g=[[[3, 4]], [[INF, 4]]])["g"]
    ends, norms = torch.func.vmap(after, (None, None, 0))(given["rate"], given["limit"], members)
    close(ends, [-0.28, 0]), close(norms, [5, INF])


def steps_until_the_error(run, grads, most=200):
    for step in range(1, most + 1):
        try:
            run.step(grads)
        except RuntimeError as error:
            assert "in a row" in str(error) and "max_consecutive_skips" in str(error)
            return step
    return None


def is_on_time(step, due, run):
    return step == due if run.params["p"].is_cpu else due <= step < due + 32


@every_way
@pytest.mark.parametrize("gate", [gtx.skip_nonfinite, lambda tx: gtx.skip_large_updates(tx, 9.0)])
def test_the_step_after_100_skips_in_a_row_raises_and_the_run_can_go_on(way, gate):
    run = way(gate(gtx.sgd(1.0)), tensors(p=0))
    assert steps_until_the_error(run, tensors(p=NAN), most=60) is None
    run.step(tensors(p=1))
    assert steps_until_the_error(run, tensors(p=NAN), most=40) is None
    run.resume()
    assert is_on_time(steps_until_the_error(run, tensors(p=NAN)), 61, run)
    close(run.step(tensors(p=1))["p"], -2)


@pytest.mark.parametrize("most, due", [(0, 1), (3, 4)])
def test_the_limit_on_skips_can_be_set_also_under_wrap(most, due):
    run = Adapter(gtx.sgd(1.0), tensors(p=0))
    gate = gtx.skip_nonfinite(gtx.identity(), max_consecutive_skips=most)
    run.opt = gtx.wrap(torch.optim.SGD(run.params.values(), 1.0), gate)
    assert is_on_time(steps_until_the_error(run, tensors(p=INF)), due, run)
    identical(run.params["p"].detach(), tensors(p=0)["p"])


def test_no_limit_and_bad_limits():
    run = Pure(gtx.skip_nonfinite(gtx.sgd(1.0), max_consecutive_skips=None), tensors(p=0), True)
    assert steps_until_the_error(run, tensors(p=NAN)) is None
    for bad in (-1, 2.5, "100"):
        with pytest.raises((TypeError, ValueError), match="max_consecutive_skips"):
            gtx.skip_nonfinite(gtx.sgd(1.0), max_consecutive_skips=bad)


def test_one_member_of_a_vmap_does_not_stop_the_others():
    tx, params = gtx.skip_nonfinite(gtx.sgd(1.0), max_consecutive_skips=0), tensors(p=[0, 0])["p"]
    state = torch.func.vmap(tx.init)(params)
    close(torch.func.vmap(tx.update)(tensors(g=[NAN, 1])["g"], state, params)[0], [0, -1])


@pytest.mark.slow
@pytest.mark.cpu_only
def test_a_compiled_update_shows_a_skipped_step_and_raises():
    tx = gtx.skip_nonfinite(gtx.chain(CLIP, gtx.sgd(1.0)), max_consecutive_skips=2)
    update, (params, grads) = torch.compile(tx.update, fullgraph=True), tensors(p=0, g=INF).values()
    state = tx.init(params)
    for _ in range(2):
        _, state = update(grads, state, params)
    assert tx.metrics(state)["grad_norm"] == INF
    with pytest.raises(RuntimeError, match="more than 2 steps in a row"):
        update(grads, state, params)
