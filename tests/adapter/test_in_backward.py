"""Steps inside backward equal ordinary ones, or are refused before anything is written."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradtx as gtx
from tests.catalogue import ROWS, SAMPLE
from tests.ways import case, cloned, close, gradients, identical, placed, random_tree, torch_params


class Net(nn.Module):
    """Tied at both ends, with blocks that run twice, at odd steps, and never."""

    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(6, 4), nn.Linear(4, 6)
        self.twice, self.odd, self.never = (nn.Linear(4, 4) for _ in range(3))
        self.head.weight, self.reentrant = self.embed.weight, reentrant
        placed(self.double())

    def block(self, layer, x):
        if self.reentrant is None:
            return layer(x).tanh()
        return checkpoint(lambda x: layer(x).tanh(), x, use_reentrant=self.reentrant)

    def forward(self, step):
        x = self.block(self.twice, self.embed((torch.arange(3) + step) % 6))
        x = self.block(self.twice, self.block(self.odd, x) if step % 2 else x)
        return self.head(x).square().mean()


def weights(model):
    return cloned(dict(model.named_parameters()))


def waiting(model):
    return [name for name, param in model.named_parameters() if param.grad is not None]


def tensors_in(opt):
    saved = opt.state_dict()
    shared = saved["param_groups"][0]["gradtx"]
    return saved["state"], {k: v for k, v in shared.items() if torch.is_tensor(v)}


def train(model, opt, steps=range(5), scheduler=None):
    for step in steps:
        opt.zero_grad()
        model(step).backward()
        opt.step()
        if scheduler:
            scheduler.step()


def assert_equals_ordinary(tx, make=Net, **options):
    model, twin = make(), make()
    opt, ordinary = gtx.Optimizer(model, tx, in_backward=True, **options), gtx.Optimizer(twin, tx)
    train(model, opt), train(twin, ordinary)
    close(weights(model), weights(twin), 1e-8)
    torch.testing.assert_close(tensors_in(opt), tensors_in(ordinary), rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("fused", [None, False])
def test_it_equals_torchs_adamw_under_a_scheduler(reentrant, fused):
    model, twin = Net(reentrant), Net()
    ours = gtx.Optimizer(model, gtx.adamw(0.1), in_backward=True, fused=fused)
    for net, opt in [(model, ours), (twin, torch.optim.AdamW(twin.parameters(), 0.1))]:
        train(net, opt, scheduler=torch.optim.lr_scheduler.ExponentialLR(opt, 0.5))
    close(weights(model), weights(twin))


class Linear(nn.Module):
    """The catalogue's leaves, with a loss whose gradients are given. Some leaves have none."""

    def __init__(self):
        super().__init__()
        self.leaves = torch_params(random_tree())

    def named_parameters(self, *_, **__):
        return iter(self.leaves.items())

    def forward(self, step):
        grads = list(gradients(step + 1))[step]
        return sum((p * grads[k]).sum() for k, p in self.leaves.items() if grads[k] is not None)


#: The rows with a norm or sum over several leaves, a rule on whole trees, or an input.
REFUSED = {
    *("accumulate", "add_input", "clip_by_global_norm", "clip_by_group_norm", "clip_per_example"),
    *("differentially_private_aggregate", "dpsgd", "freeze", "masked", "mechanize", "sam"),
    *("normalize_by_update_norm", "polyak_sgd", "project_params", "scale_by_input", "stateless"),
    *("scale_by_backtracking_linesearch", "scale_by_polyak", "scale_by_zoom_linesearch"),
    *("skip_large_updates", "skip_nonfinite", "transform", "clip_spikes", "skip_spikes", "qk_clip"),
    *(
        prefix + name
        for name in (
            "dadapt_adamw",
            "dog",
            "dowg",
            "lbfgs",
            "momo",
            "momo_adam",
            "prodigy",
            "sophia",
        )
        for prefix in ("", "scale_by_")
    ),
}


@pytest.mark.parametrize("name", [case(name, id=name, usual=name in SAMPLE) for name in ROWS])
def test_every_transform_is_equal_or_refused(name):
    if name in REFUSED:
        with pytest.raises(ValueError, match=r"but \S+ needs (all the leaves first|its input)"):
            gtx.Optimizer(Linear(), ROWS[name].tx, in_backward=True)
    else:
        assert_equals_ordinary(ROWS[name].tx, Linear)


SCHEDULE = gtx.linear_schedule(0.1, 0.01, 5)
SERVED = {
    "metrics": gtx.chain(
        gtx.track_norm("g"), gtx.adamw(SCHEDULE), gtx.track_norm("p", of="params")
    ),
    "statistics of a leaf": gtx.chain(gtx.clip_by_block_rms(0.01), gtx.novograd(SCHEDULE)),
    "along axes": gtx.adafactor(SCHEDULE),
    "matrices": gtx.chain(gtx.normuon(0.1, matrices="twice.weight"), gtx.track_norm("u")),
    "micro-batches": gtx.accumulate(gtx.chain(gtx.track_norm("g"), gtx.lamb(SCHEDULE)), 2),
    "matrices behind a gate": gtx.accumulate(gtx.muon(0.1, matrices="odd.weight"), 2),
    "frozen": gtx.chain(gtx.freeze("twice.*"), gtx.add_noise(0.1, 0.5, 0), gtx.sgd(0.1)),
}


@pytest.mark.parametrize("tx", SERVED.values(), ids=SERVED)
@pytest.mark.parametrize("fused", [None, False])
def test_counts_schedules_and_metrics_advance_once(tx, fused):
    assert_equals_ordinary(tx, fused=fused)


def test_five_bytes_equal_the_ordinary_step_bit_for_bit():
    tx = gtx.chain(gtx.store_state(gtx.adamw(1e-3), "int8"), gtx.keep_master_weights(24))
    models = Net().bfloat16(), Net().bfloat16()
    opts = [gtx.Optimizer(model, tx, in_backward=model is models[0]) for model in models]
    for pair in zip(models, opts):
        train(*pair)
    identical(opts[0].master_params(), opts[1].master_params())


def test_gradients_are_freed_as_backward_goes():
    model = nn.Sequential(*[nn.Linear(8, 8, bias=False) for _ in range(8)])
    grads, most = [], []

    def note(param):
        grads.append(weakref.ref(param.grad))
        most.append(sum(grad() is not None for grad in grads))

    for param in model.parameters():
        param.register_post_accumulate_grad_hook(note)
    opt, before = gtx.Optimizer(model, gtx.adam(0.1), in_backward=True), weights(model)
    model(torch.ones(8)).sum().backward()
    assert max(most) == 2 and waiting(model) == ["7.weight"]
    assert [k for k, p in model.named_parameters() if torch.equal(p, before[k])] == ["7.weight"]
    opt.step()
    assert not waiting(model)


class Share(gtx.Rule):
    def derive(self, x):
        return {"share": 1 / x.total(x.present)}

    def apply(self, g, x):
        return g * x.share, {}


@pytest.mark.parametrize(
    ("tx", "words"),
    [
        (gtx.chain(gtx.clip_by_global_norm(1.0), gtx.sgd(0.1)), "clip_by_global_norm.*block_rms"),
        (gtx.skip_nonfinite(gtx.sgd(0.1)), "skip_nonfinite.*zero_nans"),
        (gtx.sam(gtx.sgd(0.1)), "sam needs all"),
        (gtx.chain(Share(), gtx.sgd(0.1)), "Share needs all"),
    ],
)
def test_stages_that_need_all_leaves_are_refused(tx, words):
    with pytest.raises(ValueError, match=words):
        gtx.Optimizer(Net(), tx, in_backward=True)
    opt = gtx.Optimizer(Net(), gtx.sgd(0.1), in_backward=True)
    with pytest.raises(ValueError, match=words):
        opt.set_chain(tx)
    assert opt.tx == gtx.sgd(0.1)


def pair(tx=None):
    model, twin, tx = Net(), Net(), tx or gtx.adam(0.1)
    return model, gtx.Optimizer(model, tx, in_backward=True), twin, gtx.Optimizer(twin, tx)


def test_a_second_backward_is_refused_and_the_first_still_counts():
    model, opt, twin, ordinary = pair()
    model(0).backward()
    with pytest.raises(RuntimeError, match=r"second backward.*accumulate"):
        model(1).backward()
    opt.step()
    train(twin, ordinary, range(1))
    identical(weights(model), weights(twin))
    identical(tensors_in(opt), tensors_in(ordinary))


@pytest.mark.cpu_only
@pytest.mark.parametrize("reentrant", [None, True])
@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_scaler_is_refused(reentrant, steps_before):
    model, scaler = Net(reentrant).float(), torch.amp.GradScaler("cpu")
    opt = gtx.Optimizer(model, gtx.sgd(0.1), in_backward=True)
    train(model, opt, range(steps_before))
    (scaler.scale(model(0)) / 2).backward()
    with pytest.raises(ValueError, match="GradScaler"):
        scaler.step(opt)


@pytest.mark.cpu_only
def test_another_optimizers_scaler_is_no_matter():
    (model, opt, twin, ordinary), scaler = pair(), torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    model(0).backward()
    assert len(waiting(model)) == 1
    opt.step()
    train(twin, ordinary, range(1))
    identical(weights(model), weights(twin))


CLIPS = {
    "norm": lambda params: nn.utils.clip_grad_norm_(params, 1e6),
    "value": lambda params: nn.utils.clip_grad_value_(params, 1e6),
}


@pytest.mark.parametrize("clip", CLIPS.values(), ids=CLIPS)
@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_clip_after_backward_is_refused(clip, steps_before):
    model, opt, twin, ordinary = pair()
    train(model, opt, range(steps_before))
    model(steps_before).backward()
    clip(model.parameters())
    with pytest.raises(ValueError, match="clip_grad_norm_"):
        opt.step()
    opt.zero_grad(), opt.step()
    train(twin, ordinary, range(steps_before + 1))
    identical(weights(model), weights(twin))


def test_a_clip_at_infinity_is_none():
    model, opt, twin, ordinary = pair()
    for step in range(3):
        model(step).backward()
        nn.utils.clip_grad_norm_(model.parameters(), torch.inf)
        opt.step()
    train(twin, ordinary, range(3))
    identical(weights(model), weights(twin))


def test_a_multiplied_loss_is_no_scaler():
    model, opt, _, _ = pair()
    (model(0) * 2).backward()
    assert model.twice.weight.grad is None
    opt.step()


@pytest.mark.parametrize(
    "call",
    [
        lambda opt: opt.state_dict(),
        lambda opt: opt.reset_state(),
        lambda opt: opt.set_chain(gtx.sgd(0.1)),
        lambda opt: opt.step(flush=True),
        copy.deepcopy,
    ],
)
def test_a_half_written_step_can_only_be_ended(call):
    model, opt, twin, ordinary = pair(gtx.accumulate(gtx.adam(0.1), 1))
    model(0).backward()
    with pytest.raises((RuntimeError, ValueError), match=r"call step\(\)"):
        call(opt)
    opt.step()
    train(twin, ordinary, range(1))
    identical(tensors_in(opt), tensors_in(ordinary))


def test_a_rate_that_comes_too_late_is_refused():
    model, opt, _, _ = pair()
    model(0).backward()
    opt.param_groups[0]["lr"] = 0.5
    with pytest.raises(ValueError, match="too late"):
        opt.step()
    opt.param_groups[0]["lr"] = 0.1
    opt.step()


def test_hooks_go_with_the_optimizer_and_yield_to_a_newer_one():
    model, old, twin, _ = pair()
    train(model, old, range(1))
    twin.load_state_dict(model.state_dict())
    new = gtx.Optimizer(model, gtx.sgd(0.1), in_backward=True)
    train(model, new), train(twin, torch.optim.SGD(twin.parameters(), 0.1))
    close(weights(model), weights(twin))
    with pytest.raises(RuntimeError, match="a newer optimizer"):
        old.step()
    gc.disable()
    try:
        last = gtx.Optimizer(model, gtx.sgd(0.1), in_backward=True)
        train(model, last, range(1))
        del last
        assert not model.twice.weight._post_accumulate_grad_hooks
    finally:
        gc.enable()
    before = weights(model)
    model(0).backward()
    assert model.twice.weight.grad is not None
    identical(weights(model), before)


def test_an_ordinary_optimizer_for_a_part_ends_the_hooks_on_all():
    model, old, twin, _ = pair()
    new = gtx.Optimizer(model.twice, gtx.sgd(0.1))
    train(model, new), train(twin, torch.optim.SGD(twin.twice.parameters(), 0.1))
    close(weights(model), weights(twin))
    with pytest.warns(UserWarning, match="a newer optimizer"):
        old.step()
    assert model.twice.weight.grad is not None


def test_zero_grad_gives_up_a_failed_backward_that_has_stepped_nothing():
    def fail(grad):
        raise MemoryError

    model, x = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 1)), torch.ones(64)
    twin = copy.deepcopy(model)
    opt, hidden = gtx.Optimizer(model, gtx.sgd(0.1), in_backward=True), model[0](x)
    hidden.register_hook(fail)
    with pytest.raises(MemoryError):
        model[1](hidden).backward()
    for net, own in [(model, opt), (twin, torch.optim.SGD(twin.parameters(), 0.1))]:
        own.zero_grad()
        net(x).backward()
        own.step()
    close(weights(model), weights(twin), 1e-6)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_steps_its_own_model(copied):
    model, opt, twin, ordinary = pair()
    train(model, opt, range(2))
    model, opt = copied((model, opt))
    model(2).backward()
    assert model.twice.weight.grad is None
    opt.step()
    train(twin, ordinary, range(3))
    identical(weights(model), weights(twin))


def test_unfreezing_closures_and_checkpoints():
    model, twin = Net(), Net()
    for net in (model, twin):
        net.twice.requires_grad_(False)
        opt = gtx.optimizer_class(gtx.adam)(net, 0.1, in_backward=net is model)
        train(net, opt, range(2))
        net.twice.requires_grad_(True)
        train(net, opt, range(2))
        opt.load_state_dict(opt.state_dict())
        opt.zero_grad()
        opt.step(lambda net=net: net(1).backward())
    identical(weights(model), weights(twin))
