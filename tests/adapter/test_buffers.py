"""`average_params(use_buffers=True)`, beside torch's `AveragedModel`."""

import copy
import gc
import math
import pickle
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.optim.swa_utils import AveragedModel

import gradtx as gtx
from tests.adapter.training import batch, both_modes, loss_of, train
from tests.ways import F64, cloned, close, identical, placed, saved_and_loaded

pytestmark = pytest.mark.filterwarnings("error:.*changed after")


def normed(dtype=F64):
    torch.manual_seed(0)
    with torch.device("cpu"):
        layers = nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Tanh(), nn.Linear(7, 3), nn.BatchNorm1d(3)
    return placed(nn.Sequential(*layers).to(dtype))


def averaged(decay=None, tx=None, **options):
    return gtx.average_params(tx or gtx.adamw(0.05), decay, use_buffers=True, **options)


def started(tx, steps=0, **options):
    model = normed()
    opt = gtx.Optimizer(model, tx, **{"fused": False, **options})
    train(model, opt, range(steps))
    return model, opt


def floats(model):
    return cloned({k: v for k, v in model.state_dict().items() if v.is_floating_point()})


def shown(model, opt):
    with opt.evaluating():
        return floats(model)


def follows_torch(model, opt, steps, samples, step=None):
    # Off the CPU, torch fails on the integer buffer.
    theirs = AveragedModel(normed(), "cpu", use_buffers=True)
    for n in range(1, steps + 1):
        step(n) if step else train(model, opt, [n])
        if n in samples:
            theirs.update_parameters(model)
        live = cloned(dict(model.state_dict()))
        expected = floats(theirs.module if n >= samples[0] else model)
        # torch works out a sample's share in float32.
        close(shown(model, opt), {k: placed(v) for k, v in expected.items()}, 1e-7)
        identical(dict(model.state_dict()), live)


@both_modes
@pytest.mark.parametrize(
    ("options", "samples"), [({}, range(1, 10)), ({"start": 2, "every": 3}, [5, 8])]
)
def test_the_plain_mean_is_torchs(options, samples, fused):
    follows_torch(*started(averaged(**options), fused=fused), 9, samples)


@pytest.mark.parametrize("decay", [0.8, lambda step: 0.5 + step / 40], ids=["constant", "rising"])
def test_buffers_and_weights_get_the_same_shares(decay):
    model, opt = started(averaged(decay, every=2))
    total, weight = dict.fromkeys(floats(model), 0.0), 0.0
    for n in range(1, 9):
        train(model, opt, [n])
        if n % 2 == 0:
            d = decay(n - 1) if callable(decay) else decay
            total = {k: d * total[k] + (1 - d) * now for k, now in floats(model).items()}
            weight = d * weight + (1 - d)
    close(shown(model, opt), {k: v / weight for k, v in total.items()})


def test_training_and_the_groups_are_as_without_it():
    model, opt = started(averaged(), 4)
    twin, _ = started(gtx.average_params(gtx.adamw(0.05), None), 4)
    identical(model.state_dict(), twin.state_dict())
    assert [id(p) for g in opt.param_groups for p in g["params"]] == [*map(id, model.parameters())]
    assert all(isinstance(key, nn.Parameter) for key in opt.state)


def test_by_names_with_a_frozen_part():
    model = normed()
    model[:2].requires_grad_(False)
    follows_torch(
        model, gtx.Optimizer(model[3:].parameters(), averaged(), names=model), 3, [1, 2, 3]
    )


@both_modes
def test_behind_gates(fused):
    tx = gtx.skip_nonfinite(gtx.accumulate(averaged(every=2), 2))
    model, opt = started(tx, fused=fused)

    def step(n):
        opt.zero_grad()
        (loss_of(model, batch(n)) * (math.nan if n in (2, 6) else 1)).backward()
        opt.step()

    follows_torch(model, opt, 11, [5, 10], step)


@pytest.mark.cpu_only
@both_modes
def test_under_a_scaler(fused):
    model, opt = started(averaged(), fused=fused)
    scaler = torch.amp.GradScaler("cpu")

    def step(n):
        opt.zero_grad()
        scaler.scale(loss_of(model, batch(n)) * (math.inf if n in (1, 3) else 1)).backward()
        scaler.step(opt), scaler.update()

    follows_torch(model, opt, 5, [2, 4, 5], step)


def test_inside_backward():
    follows_torch(*started(averaged(every=2), in_backward=True), 5, [2, 4])


def test_with_a_closure_that_runs_twice():
    model, opt = started(averaged(tx=gtx.sam(gtx.sgd(0.1))))

    def step(n):
        def closure():
            opt.zero_grad()
            (loss := loss_of(model, batch(n))).backward()
            return loss

        opt.step(closure)

    follows_torch(model, opt, 3, [1, 2, 3], step)


def test_inside_wrap():
    model, inner = started(averaged())
    opt = gtx.wrap(inner, gtx.accumulate(gtx.clip(1.0), 2))
    follows_torch(model, opt, 6, [2, 4, 6])
    new_model, inner = started(averaged())
    new = gtx.wrap(inner, opt.tx)
    new_model.load_state_dict(model.state_dict()), new.load_state_dict(opt.state_dict())
    identical(shown(new_model, new), shown(model, opt))


class Gauge(nn.Module):
    """At the n-th step its weight is n, and its buffers have what `tick` is given."""

    def __init__(self, tx=None, dtype=F64, **buffers):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros((), dtype=dtype))
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=name != "cache")
        self.opt = gtx.Optimizer(self, tx or averaged(tx=gtx.sgd(1.0)))

    def tick(self, **values):
        for name, value in values.items():
            getattr(self, name).copy_(torch.as_tensor(value))
        self.weight.grad = -torch.ones_like(self.weight)
        self.opt.step()

    def shown(self, name):
        with self.opt.evaluating():
            return getattr(self, name).clone()


def test_integers_and_caches_stay_live():
    gauge = Gauge(batches=torch.tensor(0), cache=torch.zeros(()), level=torch.zeros(()))
    for n in (2, 4):
        gauge.tick(batches=n, cache=n, level=n)
    assert [gauge.shown(name).item() for name in ("batches", "cache", "level")] == [4, 4, 3]


@pytest.mark.cpu_only
def test_buffers_of_other_kinds():
    whole = torch.zeros(2)
    gauge = Gauge(
        sparse=torch.eye(2).to_sparse(),
        expanded=torch.ones(()).expand(3),
        quantized=torch.ones(2).to(torch.float8_e4m3fn),
        absent=None,
        empty=torch.zeros(0),
        whole=whole,
        tied=whole,
        part=whole[:1],
        complex=torch.tensor(0j),
    )
    for n in (2.0, 4.0):
        gauge.tick(whole=n, complex=n * 1j)
    with gauge.opt.evaluating():
        assert gauge.tied.tolist() == [3, 3] and gauge.part == 3 and gauge.complex == 3j
    assert gauge.whole is whole and whole.tolist() == [4, 4]


def test_infinite_values():
    least = torch.finfo(torch.float32).min
    gauge = Gauge(mask=torch.tensor([-math.inf, least, 0.0]), low=torch.tensor(math.inf))
    gauge.tick()
    assert gauge.shown("low") == math.inf
    gauge.tick(low=6.0)
    assert gauge.shown("low") == 6
    gauge.tick(low=3.0)
    assert gauge.shown("mask").tolist() == [-math.inf, least, 0]
    close(gauge.shown("low"), (6 + 6 + 3) / 3, 1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_buffers_are_averaged_in_float32(dtype):
    gauge = Gauge(averaged(0.999, gtx.sgd(1e-3)), dtype, level=torch.ones((), dtype=dtype))
    values = [100.0] * 40 + [101.0] * 40  # No single sample moves a 16-bit average.
    for value in values:
        gauge.tick(level=value)
    shares = [0.999**age for age in reversed(range(len(values)))]
    expected = sum(share * value for share, value in zip(shares, values)) / sum(shares)
    identical(gauge.shown("level"), torch.tensor(expected, dtype=dtype))


def test_buffers_that_are_replaced_or_added():
    gauge = Gauge(level=torch.zeros(2), grown=torch.zeros(1))
    for n in range(1, 6):
        gauge.level = torch.full_like(gauge.level, n)
        gauge.grown = torch.full((1 if n < 3 else 2,), float(n))
        if n == 3:
            gauge.to(F64)
        if n == 4:
            gauge.register_buffer("late", torch.zeros(()))
        gauge.tick(**({"late": n} if n >= 4 else {}))
    close(gauge.shown("level"), [3, 3], 1e-6), close(gauge.shown("grown"), [4, 4], 1e-6)
    close(gauge.shown("late"), 4.5)
    with torch.inference_mode():
        gauge.opt.eval()
        gauge.level = gauge.level + 1
    gauge.opt.train()
    assert gauge.level.tolist() == [5, 5]
    gauge.tick()
    close(gauge.shown("level"), [20 / 6] * 2, 1e-6)


def test_a_plateau_moves_the_decay_of_buffers_too():
    decay = gtx.reduce_on_plateau(0.8, factor=0.5, patience=0)
    gauge = Gauge(averaged(decay, gtx.sgd(1.0)), level=torch.zeros((), dtype=F64))
    for n, metric in enumerate([1.0, 2.0, 0.5], 1):
        gauge.tick(level=n)
        gauge.opt.observe(metric=metric)
    shares = [0.2 * 0.8 * 0.4, 0.2 * 0.4, 0.6]
    expected = sum(n * share for n, share in enumerate(shares, 1)) / sum(shares)
    close(gauge.shown("level"), expected), close(gauge.shown("weight"), expected)


def test_a_forward_during_evaluation_leaves_no_trace():
    model, opt = started(averaged(), 3)
    live = floats(model)
    with opt.evaluating():
        model(batch(9))
    identical(floats(model), live)


def test_buffers_that_are_loaded_with_weights_stay():
    model, opt = started(averaged(), 3)
    live = floats(model)
    opt.eval()
    model[1].load_state_dict(normed()[1].state_dict())
    with pytest.warns(UserWarning, match=r"'1\.running_mean', '1\.running_var' changed after"):
        opt.train()
    identical(floats(model), live | {f"1.{k}": v for k, v in floats(normed()[1]).items()})


RESUMED = averaged(gtx.linear_schedule(0.5, 0.9, 8), start=1, every=2)


def goes_on_exactly(model, opt, done):
    expected = started(RESUMED, 9)
    opt.train()
    identical(train(model, opt, range(done, 9)), expected[0].state_dict())
    identical(shown(model, opt), shown(*expected))


saved_in_each_mode = pytest.mark.parametrize("mode", ["train", "eval"])
saved_at_each_phase = pytest.mark.parametrize("done", [0, 2, 6])


@saved_in_each_mode
@saved_at_each_phase
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("into", ["new", "evaluating"])
def test_checkpoints(mode, done, order, into):
    old, new = started(RESUMED, done), started(RESUMED, 0 if into == "new" else 8)
    getattr(old[1], mode)(), new[1].eval()
    for one, other in [*zip(old, new)][::order]:
        other.load_state_dict(saved_and_loaded(one.state_dict()))
    goes_on_exactly(*new, done)


@pytest.mark.cpu_only
@saved_in_each_mode
@saved_at_each_phase
@pytest.mark.parametrize("way", [copy.deepcopy, lambda run: pickle.loads(pickle.dumps(run))])
def test_copies(mode, done, way):
    old = started(RESUMED, done)
    getattr(old[1], mode)()
    goes_on_exactly(*way(old), done)
    goes_on_exactly(*old, done)


def test_a_model_that_holds_its_optimizer_can_be_copied_and_freed():
    gauge = Gauge(level=torch.zeros(()))
    gauge.tick(level=2)
    twin, gone = copy.deepcopy(gauge), weakref.ref(gauge)
    twin.tick(level=4)
    assert (gauge.shown("level"), twin.shown("level")) == (2, 3)
    del gauge
    gc.collect()
    assert gone() is None


def test_a_container_that_only_the_optimizer_has():
    model = normed()
    follows_torch(model, gtx.Optimizer(nn.ModuleList([model]), averaged()), 2, [1, 2])


def through_distributed_checkpoint(old, new, folder, **options):
    def both(run):
        return dict(
            zip(("model", "opt"), get_state_dict(*run, options=StateDictOptions(**options)))
        )

    dcp.save(both(old), checkpoint_id=folder)
    dcp.load(found := both(new), checkpoint_id=folder)
    given = {"model_state_dict": found["model"], "optim_state_dict": found["opt"]}
    set_state_dict(*new, **given, options=StateDictOptions(**options))


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@saved_in_each_mode
@saved_at_each_phase
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("into", ["new", "evaluating"])
def test_distributed_checkpoints(mode, done, flat, into, tmp_path):
    old, new = started(RESUMED, done), started(RESUMED, 0 if into == "new" else 8)
    getattr(old[1], mode)(), new[1].eval()
    through_distributed_checkpoint(old, new, tmp_path, flatten_optimizer_state_dict=flat)
    goes_on_exactly(*new, done)


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_after_the_last_layer_was_frozen(tmp_path):
    old, new = started(averaged(), 3), started(averaged())
    for model, _ in (old, new):
        model[4].requires_grad_(False).zero_grad()
    through_distributed_checkpoint(old, new, tmp_path)
    identical(shown(*new)["4.running_var"], shown(*old)["4.running_var"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda bn: bn.register_buffer("extra", torch.ones(2)), r"missing: .* buffer '1\.extra'"),
        (lambda bn: delattr(bn, "running_var"), r"unexpected: .* buffer '1\.running_var'"),
        (lambda bn: setattr(bn, "running_var", torch.ones(2)), r"mismatched: .*'1\.running_var'"),
    ],
)
def test_a_checkpoint_with_other_buffers(change, message):
    old, (model, opt) = started(averaged(), 3), started(averaged())
    change(model[1])
    with pytest.raises(ValueError, match=message):
        opt.load_state_dict(old[1].state_dict())
    assert not opt.state
    assert opt.load_state_dict(old[1].state_dict(), strict=False)
    identical(shown(model, opt)["1.running_mean"], shown(*old)["1.running_mean"])


def test_the_option_must_match_the_checkpoints():
    with_it, without = started(averaged(), 2), started(gtx.average_params(gtx.adamw(0.05), None), 2)
    for (_, one), (_, other) in [(with_it, without), (without, with_it)]:
        with pytest.raises(ValueError, match="had use_buffers="):
            one.load_state_dict(other.state_dict())


def test_a_new_chain_adds_keeps_and_drops_the_averages():
    gauge = Gauge(gtx.sgd(1.0), level=torch.zeros(()))
    gauge.tick(level=1)
    gauge.opt.set_chain(tx := averaged(tx=gtx.sgd(1.0), every=2))
    for n in range(2, 6):
        gauge.tick(level=n)
    with gauge.opt.evaluating():
        gauge.opt.set_chain(gtx.skip_nonfinite(tx))
        assert gauge.level == gauge.weight == (2 + 4) / 2
    gauge.tick(level=6)
    close(gauge.shown("level"), (2 + 4 + 6) / 3, 1e-6)
    with gauge.opt.evaluating():
        gauge.opt.set_chain(gtx.average_params(gtx.sgd(1.0), None))
        assert gauge.level == 6
    assert not any("level" in key for key in gauge.opt.state[gauge.weight])


@pytest.mark.parametrize(("mask", "afresh"), [(None, "14"), ("4.*", "4"), ("*.bias", "")])
def test_buffers_start_afresh_with_their_module(mask, afresh):
    model, opt = started(averaged(), 3)
    before = shown(model, opt)
    opt.reset_state(mask)
    for name in ("1.running_mean", "4.running_var"):
        identical(shown(model, opt)[name], (floats(model) if name[0] in afresh else before)[name])


def test_it_is_refused_without_the_model():
    model = normed()
    with pytest.raises(ValueError, match="pass names=model"):
        gtx.Optimizer(model.named_parameters(), averaged())
    opt = gtx.Optimizer(model.parameters(), gtx.sgd(0.1))
    with pytest.raises(ValueError, match="pass names=model"):
        opt.set_chain(averaged())
    with pytest.raises(ValueError, match=r"use gradtx\.Optimizer"):
        gtx.wrap(torch.optim.SGD(model.parameters()), averaged(tx=gtx.identity()))


@pytest.mark.parametrize(
    "tx",
    [
        gtx.partition({"a": averaged(), "b": gtx.sgd(0.1)}, gtx.label({"a": "1.*"}, "b")),
        gtx.average_params(averaged()),
    ],
)
def test_it_is_refused_unless_it_has_all_the_trained_weights(tx):
    with pytest.raises(ValueError, match=r"'0\.weight'.*one average around the whole chain"):
        gtx.Optimizer(normed(), tx)


def test_it_is_refused_where_another_optimizer_could_swap_the_buffers_too():
    model = normed()
    with pytest.raises(ValueError, match=r"'0\.weight'.*only the module that it trains"):
        gtx.Optimizer(model[3:].parameters(), averaged(), names=model)


def test_a_step_of_one_branch_is_refused():
    parts = gtx.partition({"a": gtx.sgd(0.1), "b": gtx.sgd(0.1)}, gtx.label({"a": "1.*"}, "b"))
    model, opt = started(averaged(tx=parts), 2)
    before = floats(model), shown(model, opt)
    with pytest.raises(ValueError, match="give each branch an optimizer of its own"):
        opt.step(only="a")
    identical((floats(model), shown(model, opt)), before)
