"""The adapter with torch's own tools, beside the same run with torch.optim."""

import copy
import pickle

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim import lr_scheduler as lrs, swa_utils

import gradtx as gtx
from tests.adapter.training import (
    batch,
    both_modes,
    loss_of,
    masked_adamw,
    network,
    torch_adamw,
    train,
)
from tests.ways import close, identical, saved_and_loaded

SCHEDULERS = {
    "LambdaLR": lambda o: lrs.LambdaLR(o, lambda n: n / 10),
    "MultiplicativeLR": lambda o: lrs.MultiplicativeLR(o, lambda n: 0.9),
    "StepLR": lambda o: lrs.StepLR(o, 3),
    "MultiStepLR": lambda o: lrs.MultiStepLR(o, [2, 7]),
    "ConstantLR": lrs.ConstantLR,
    "LinearLR": lrs.LinearLR,
    "ExponentialLR": lambda o: lrs.ExponentialLR(o, 0.8),
    "SequentialLR": lambda o: lrs.SequentialLR(o, [lrs.LinearLR(o), lrs.StepLR(o, 2)], [4]),
    "ChainedScheduler": lambda o: lrs.ChainedScheduler([lrs.LinearLR(o), lrs.StepLR(o, 2)]),
    "CosineAnnealingLR": lambda o: lrs.CosineAnnealingLR(o, 5),
    "CosineAnnealingWarmRestarts": lambda o: lrs.CosineAnnealingWarmRestarts(o, 4),
    "PolynomialLR": lambda o: lrs.PolynomialLR(o, 8, 2),
    "ReduceLROnPlateau": lambda o: lrs.ReduceLROnPlateau(o, patience=2),
    "CyclicLR": lambda o: lrs.CyclicLR(o, 0.01, 0.1, step_size_up=3),
    "OneCycleLR": lambda o: lrs.OneCycleLR(o, 0.1, total_steps=13),
    "SWALR": lambda o: swa_utils.SWALR(o, 0.01, anneal_epochs=5),
}


def test_every_scheduler_is_covered():
    assert set(lrs.__all__) - set(SCHEDULERS) == {"LRScheduler"}


@both_modes
@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize("adaptive", [True, False])
def test_schedulers_through_a_resume(name, adaptive, fused):
    def run(make, resume):
        model, arguments = network(), [1.0] * (name == "ReduceLROnPlateau")
        opt = make(model)
        scheduler = SCHEDULERS[name](opt)
        train(model, opt, range(6), lambda: scheduler.step(*arguments))
        if resume:
            saved = saved_and_loaded(opt.state_dict()), scheduler.state_dict()
            opt = make(model)
            scheduler = SCHEDULERS[name](opt)
            opt.load_state_dict(saved[0]), scheduler.load_state_dict(saved[1])
        return train(model, opt, range(6, 12), lambda: scheduler.step(*arguments))

    tx = masked_adamw() if adaptive else gtx.sgd(0.05)
    theirs = torch_adamw if adaptive else lambda m: torch.optim.SGD(m.parameters(), 0.05)
    close(run(lambda model: gtx.Optimizer(model, tx, fused=fused), True), run(theirs, False))


@pytest.mark.not_simulated("autocast")
@both_modes
def test_grad_scaler_and_autocast(fused, default_device):
    ours, theirs = network(torch.float32), network(torch.float32)
    tx = gtx.chain(gtx.clip_by_global_norm(0.1), masked_adamw())
    opts = gtx.Optimizer(ours, tx, fused=fused), torch_adamw(theirs)
    scalers = [torch.amp.GradScaler(default_device.type, 2.0**22) for _ in opts]
    for step in range(14):
        for model, opt, scaler in zip((ours, theirs), opts, scalers):
            opt.zero_grad()
            with torch.autocast(default_device.type, torch.float16):
                loss = loss_of(model, batch(step, torch.float32))
            scaler.scale(loss).backward()
            if model is theirs:
                scaler.unscale_(opt)
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(opt), scaler.update()
        close(ours.state_dict(), theirs.state_dict(), 1e-6)
        # A last bit of difference could flip a weight's rounding to float16 in the next forward.
        ours.load_state_dict(theirs.state_dict())
    assert 0 < opts[0].state[ours[0].bias]["step"] == opts[1].state[theirs[0].bias]["step"] < 14


@pytest.mark.parametrize(
    "make",
    [
        torch_adamw,
        lambda model: gtx.Optimizer(model, masked_adamw()),
        lambda model: gtx.Optimizer(model, masked_adamw(), fused=True),
        lambda model: gtx.optimizer_class(masked_adamw)(model),
        lambda model: gtx.wrap(torch_adamw(model), gtx.clip_by_global_norm(1.0)),
    ],
)
def test_hooks_fire_once_in_order_and_the_profiler_sees_the_step(make):
    model, calls = network(), []
    opt = make(model)
    kinds = [f"{a}_{b}" for a in ("step", "state_dict", "load_state_dict") for b in ("pre", "post")]
    for kind in kinds:
        getattr(opt, f"register_{kind}_hook")(lambda *_, kind=kind: calls.append(kind))
    opt.register_state_dict_post_hook(lambda _, saved: {"inside": saved})
    opt.register_load_state_dict_pre_hook(lambda _, saved: saved["inside"])
    with torch.profiler.profile() as profile:
        train(model, opt, range(1))
    opt.load_state_dict(opt.state_dict())
    assert calls == kinds
    assert f"Optimizer.step#{type(opt).__name__}.step" in {event.name for event in profile.events()}


@both_modes
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("lr", [0.05, gtx.linear_schedule(0.1, 0.0, 9)])
def test_copies_go_on_alike_and_apart(duplicate, lr, fused):
    model = network()
    opt = gtx.optimizer_class(masked_adamw)(model, lr=lr, fused=fused)
    train(model, opt, range(3))
    twin = duplicate((model, opt))
    identical(train(*twin, range(3, 6)), train(model, opt, range(3, 6)))


@both_modes
def test_freezing_and_unfreezing(fused):
    def run(make):
        model = network()
        model[0].requires_grad_(False)
        opt = make(model)
        for phase in range(3):
            train(model, opt, range(3))
            model[0].requires_grad_(phase == 0)
        return model.state_dict()

    close(run(lambda model: gtx.Optimizer(model, masked_adamw(), fused=fused)), run(torch_adamw))


@both_modes
def test_compiled_and_checkpointed_models_share_checkpoints(fused):
    plain, model = network(), network()
    model[0] = checkpoint_wrapper(model[0])
    compiled = torch.compile(model, backend="aot_eager")
    opt = gtx.Optimizer(
        compiled, gtx.adamw(0.05, weight_decay=0.1, mask=["0.weight", "2.weight"]), fused=fused
    )

    @torch.compile(backend="aot_eager")
    def whole_step(x):
        opt.zero_grad()
        loss_of(model, x).backward()
        opt.step()

    train(compiled, opt, range(2))
    whole_step(batch(2)), whole_step(batch(3))
    close(model.state_dict(), train(plain, torch_adamw(plain), range(4)))
    assert not gtx.Optimizer(plain, masked_adamw()).load_state_dict(opt.state_dict())
