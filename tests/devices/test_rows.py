"""Every row of the catalogue on an accelerator, on several, and moving between them."""

import pytest
import torch
from accelerate.optimizer import move_to_device
from torch.func import grad, vmap

import gradtx as gtx
from tests.catalogue import sampled_rows
from tests.devices.common import BOTH, F32, WAYS, agree, on, second, start, tolerance
from tests.functional.test_every_transform import train
from tests.ways import Adapter, Pure, over, saved_and_loaded


@sampled_rows
@over({**BOTH, "pure-fused": WAYS["pure-fused"]}, usual=BOTH)
def test_it_gives_the_results_of_the_cpu(row, way, accelerator):
    reference, run = Pure(row.tx, start()), way(row.tx, start(accelerator))
    for step, grads in enumerate(row.gradients(4, dtype=F32)):
        if step == 2 and row.events(grads):
            reference.observe(**row.events(start()))
            run.observe(**row.events(start()))
        after = run.step(on(accelerator, grads), **row.inputs)
        agree(after, reference.step(grads, **row.inputs), tolerance(row))
    agree(run.metrics(), reference.metrics(), tolerance(row))


@sampled_rows
@pytest.mark.parametrize("mapped", [False, True])
def test_and_the_derivatives_of_the_cpu(row, mapped, accelerator):
    if {"grad", "vmap"}.intersection(row.refuses):
        return  # test_every_transform.py has their refusals.

    def loss(params, scale):
        data = {path: p.cos() * scale for path, p in params.items()}
        return sum([p.sin().sum() for p in train(row, 0.2, params, data, steps=2)[0].values()])

    def slopes(device):
        scales = torch.tensor([0.5, 1.0], device=device)
        if mapped:
            return grad(lambda p: vmap(loss, (None, 0))(p, scales).sum())(start(device))
        return grad(loss)(start(device), scales[0])

    with gtx.interpreting():
        expected = slopes("cpu")
    agree(slopes(accelerator), expected, 1e-3)


def move(run, devices):
    """As `Module.to` does: the same parameters, where torch allows, with other memory."""
    for (path, param), device in zip(run.params.items(), devices):
        if isinstance(run, Adapter):
            param.grad = None
            torch.utils.swap_tensors(param, torch.nn.Parameter(param.detach().to(device)))
        else:
            run.params[path] = param.to(device)


@sampled_rows
@over(BOTH, usual=["adapter"])
def test_the_state_follows_a_model_that_moves_and_spreads(row, way, accelerator):
    reference, run, other = Pure(row.tx, start()), way(row.tx, start()), second(accelerator)
    places = [["cpu"], [accelerator], [other, "cpu", accelerator], ["cpu", accelerator]]
    for devices, grads in zip(places, row.gradients(4, dtype=F32, gaps=False)):
        move(run, devices * 5)
        agree(run.evaluated(), reference.evaluated(), tolerance(row))
        given = {path: g.to(run.params[path].device) for path, g in grads.items()}
        agree(run.step(given, **row.inputs), reference.step(grads, **row.inputs), tolerance(row))


def test_inplace_steps_state_follows_too(accelerator):
    tx, grads = gtx.chain(gtx.clip_by_global_norm(1.0), gtx.adafactor(0.1)), start()
    reference, run = Pure(tx, start()), WAYS["inplace"](tx, start())
    for device in ("cpu", accelerator, "cpu"):
        move(run, [device] * 5)
        agree(run.step(on(device, grads)), reference.step(grads))
        assert run.state["scale_by_adafactor"]["rows"]["text.w"].device == torch.device(device)


@sampled_rows
def test_a_checkpoint_moves_there_and_back(row, accelerator):
    reference, run = Pure(row.tx, start()), Adapter(row.tx, start(), None)
    for device, grads in zip(["cpu", accelerator, "cpu"], row.gradients(3, dtype=F32)):
        # As Accelerate does, the checkpoint first goes to its own model's device.
        saved = move_to_device(run.opt.state_dict(), run.params["text.s"].device)
        saved = saved_and_loaded(move_to_device(saved, "cpu"))
        run = Adapter(row.tx, on(device, run.params), None)
        run.opt.load_state_dict(saved)
        after = run.step(on(device, grads), **row.inputs)
        agree(after, reference.step(grads, **row.inputs), tolerance(row))


@pytest.mark.parametrize("wrapped", [False, True])
def test_accelerate_can_move_a_fresh_checkpoint_to_the_device(wrapped, accelerator):
    param, clip = torch.zeros(2, device=accelerator, requires_grad=True), gtx.clip_by_global_norm(1)
    opt = gtx.Optimizer([param], gtx.chain(clip, gtx.sgd(0.5)))
    opt = gtx.wrap(torch.optim.SGD([param], 0.5), clip) if wrapped else opt
    opt.load_state_dict(move_to_device(opt.state_dict(), accelerator))
    param.grad = torch.tensor([3.0, 4.0], device=accelerator)
    opt.step()
    agree(param, torch.tensor([-0.3, -0.4]))


@over(WAYS)
@pytest.mark.parametrize("count", [999, 10**6, 2**24 + 1])
def test_counts_and_bias_corrections_stay_exact(count, way, accelerator):
    b1, b2 = 1 - 1e-6, 1 - 1e-7
    tx, params = gtx.adam(1.0, (b1, b2), eps=0.0), {"w": torch.zeros(1, device=accelerator)}
    run, state = way(tx, params), tx.init(params)
    state["scale_by_adam"]["count"]["w"].fill_(count - 1)
    if isinstance(run, Adapter):
        run.opt.load_functional_state(state)
    else:
        run.state = state
    after = run.step({"w": torch.ones(1, device=accelerator)})["w"].item()
    step = (1 - b1) / (1 - b1**count) / ((1 - b2) / (1 - b2**count)) ** 0.5
    assert after == pytest.approx(-step, rel=1e-6)
    state = run.opt.functional_state() if isinstance(run, Adapter) else run.state
    assert state["scale_by_adam"]["count"]["w"].item() == count


@over(WAYS)
def test_an_edited_count_takes_effect(way, accelerator):
    tx = gtx.accumulate(gtx.sgd(1.0), 3)
    run, ones = (
        way(tx, {"w": torch.zeros(1, device=accelerator)}),
        torch.ones(1, device=accelerator),
    )

    def taken():
        if isinstance(run, Adapter):
            return run.opt.param_groups[0]["gradtx"], "accumulate/taken"
        return run.state["accumulate"], "taken"

    run.step({"w": ones})
    home, key = taken()
    home[key].fill_(2)
    assert run.step({"w": ones})["w"].item() == -1
    home, key = taken()
    home[key] = home[key] + 2
    assert run.step({"w": ones})["w"].item() == -2


@over(WAYS)
def test_mixed_dtypes_and_layouts(way, accelerator):
    def tree(seed):
        torch.manual_seed(seed)
        return {
            "channels_last": torch.randn(3, 4, 5, 2).contiguous(memory_format=torch.channels_last),
            "transposed": torch.randn(9, 20).T,
            "half": torch.randn(70).half(),
            "bfloat16": torch.randn(5, 3).bfloat16(),
            "complex": torch.randn(7, dtype=torch.complex64),
            "empty": torch.randn(0, 2),
        }

    tx = gtx.chain(gtx.clip_by_global_norm(3.0, norm_type=1), gtx.add_noise(0.1, 1), gtx.lamb(0.1))
    run = way(tx, on(accelerator, tree(0)))
    masters = [gtx.keep_master_weights()] if isinstance(run, Adapter) else []
    reference = Pure(gtx.chain(tx, *masters), tree(0))
    for seed in (1, 2):
        after = on("cpu", run.step(on(accelerator, tree(seed))))
        torch.testing.assert_close(after, reference.step(tree(seed)))
