"""When the host waits for an accelerator that has float64. docs/devices.md lists just these."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import gradtx as gtx
from gradtx.core.tensors.device import has_float64
from tests.catalogue import ROWS
from tests.devices.common import BOTH, F32, WAYS, agree, on, start, strict, waits
from tests.ways import Adapter, Pure, five_stages, gradients, over

PAGE = (Path(__file__).parents[2] / "docs/devices.md").read_text()
TABLE = PAGE.partition("| These wait |")[2].partition("\n\n")[0]
LISTED = {
    name for line in TABLE.splitlines()[2:] for name in re.findall(r"`(\w+)`", line.split("|")[1])
}


@pytest.fixture
def device(accelerator):
    if accelerator.type not in ("cuda", "strict") or not has_float64(accelerator):
        pytest.skip(
            "only CUDA and the strict device log waits, and without float64 a step may wait"
        )
    return accelerator


def waits_by_step(run, device, steps, row=None, inputs=lambda step: {}):
    """How often each step after the first waited."""
    counts = []
    for step, grads in enumerate(
        (row.gradients if row else gradients)(steps, dtype=F32, gaps=False)
    ):
        grads, given = on(device, grads), row.inputs if row else inputs(step)
        with waits(device) as log:
            run.step(grads, **given)
        counts.append(len(log))
    return counts[1:]


@pytest.mark.parametrize("name", ROWS)
@over(BOTH, usual=["adapter"])
def test_only_what_the_docs_list_waits(name, way, device):
    run = way(ROWS[name].tx, start(device))
    waited = any(waits_by_step(run, device, 3, ROWS[name]))
    is_spared = way is Pure and name.startswith("skip_")  # It is direct.
    assert waited == (name in LISTED and not is_spared)


@pytest.mark.parametrize(("fused", "count"), [(None, 1), (False, 1), (True, 0)])
def test_foreach_reads_a_gates_flag_once_a_step(fused, count, device):
    tx = gtx.skip_nonfinite(gtx.chain(gtx.clip_by_global_norm(1.0), gtx.lamb(0.1)))
    run, reference = Adapter(tx, start(device), fused), Pure(tx, start())
    for step, grads in enumerate(gradients(6, dtype=F32)):
        grads = {k: None if g is None else g / (step != 3) for k, g in grads.items()}
        there = on(device, grads)
        with waits(device) as log:
            run.step(there)
        assert not step or len(log) == count
        agree(run.params, reference.step(grads))
    assert run.metrics()["skipped_steps"] == 1


@pytest.mark.parametrize("inner", [gtx.adam(0.1), gtx.muon(0.1, ns_dtype=None)])
def test_a_window_inside_a_gate_whose_flag_is_read(inner, device):
    tx = gtx.skip_nonfinite(gtx.accumulate(inner, 2))
    run, reference = Adapter(tx, start(device), None), Pure(tx, start())
    for step, grads in enumerate(gradients(7, dtype=F32)):
        grads = {k: None if g is None else g / (step != 3) for k, g in grads.items()}
        agree(run.step(on(device, grads)), reference.step(grads))


@over(WAYS)
@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        (gtx.galore(0.1, 2, 3), [2, 5]),
        (gtx.shampoo(0.1, precondition_every=3), [2, 5]),
        (gtx.chain(gtx.clip_by_global_norm(1.0), gtx.soap(0.1, precondition_every=3)), []),
        (gtx.accumulate(gtx.galore(0.1, 2, 2), 2), [0, 4]),
        (gtx.skip_nonfinite(gtx.soap(0.1, precondition_every=9)), list(range(6))),
    ],
)
def test_decompositions_wait_only_when_they_are_due(tx, expected, way, device):
    counts = waits_by_step(way(tx, start(device)), device, 7)
    assert [step for step, count in enumerate(counts) if count] == expected


def python_schedule(step):
    return 0.1 if step < 2 else 0.05


TENSOR_INPUTS = {
    "weight": (gtx.accumulate(gtx.adam(0.1), 2), lambda step: {"weight": step + 1.0}),
    "condition": (gtx.conditionally_mask(gtx.adam(0.1)), lambda step: {"condition": step % 2}),
    "loss": (gtx.polyak_sgd(), lambda step: {"loss": 2.0}),
}


@over(WAYS)
@pytest.mark.parametrize("name", TENSOR_INPUTS)
@pytest.mark.parametrize("where", ["device", "cpu"])
def test_inputs_that_are_tensors(name, where, way, device):
    tx, numbers = TENSOR_INPUTS[name]
    run, reference = way(tx, start(device)), Pure(tx, start())

    def inputs(step):
        place = device if where == "device" else "cpu"
        return {k: torch.tensor(v, device=place) for k, v in numbers(step).items()}

    assert not any(waits_by_step(run, device, 5, inputs=inputs))
    for step, grads in enumerate(gradients(5, dtype=F32, gaps=False)):
        reference.step(grads, **numbers(step))
    agree(run.params, reference.params)


@over({name: WAYS[name] for name in ("inplace", "adapter")})
@pytest.mark.parametrize("kind", ["function", "joined", "tensor", "table", "function of tensors"])
def test_rates_from_python(kind, way, device):
    def rate_on(place):
        table = torch.tensor([0.1, 0.1, 0.05, 0.05, 0.05], device=place)
        return {
            "function": python_schedule,
            "joined": gtx.join_schedules([python_schedule, gtx.linear_schedule(0.1, 0.0, 9)], [3]),
            "tensor": table[0],
            "table": lambda step: table[step.long()],
            "function of tensors": lambda step: table.gather(0, step.long().reshape(1)),
        }[kind]

    run, reference = (
        way(gtx.adam(rate_on(device)), start(device)),
        Pure(gtx.adam(rate_on("cpu")), start()),
    )
    assert not any(waits_by_step(run, device, 4))
    for grads in gradients(4, dtype=F32, gaps=False):
        reference.step(grads)
    agree(run.params, reference.params)


def test_torchs_schedulers_and_a_logger_of_the_chains_rate(device):
    driven = Adapter(five_stages(), start(device), None)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(driven.opt, 0.5)
    scheduled = Adapter(gtx.adam(gtx.linear_schedule(1.0, 0.0, 4)), start(device), None)
    for step, grads in enumerate(on(device, list(gradients(4, dtype=F32)))):
        with waits(device) as log:
            driven.step(grads), scheduler.step(), scheduled.step(grads)
            assert scheduled.opt.param_groups[0]["lr"].item() == 0.75 - step / 4
        assert not (step and log)


def test_wrap_waits_only_for_a_gate_that_the_device_decides(device):
    for tx, expected in (
        (gtx.accumulate(gtx.clip(1.0), 2), False),
        (gtx.skip_nonfinite(gtx.clip(1.0)), True),
    ):
        run = Adapter(gtx.sgd(), start(device))
        run.opt = gtx.wrap(torch.optim.SGD(run.params.values(), 0.1), tx)
        assert all(bool(count) == expected for count in waits_by_step(run, device, 4))


def test_a_scaler_leaves_overflows_to_the_device(device):
    tx = gtx.chain(gtx.clip_by_global_norm(1.0), gtx.adamw(gtx.linear_schedule(0.1, 0.0, 9)))
    run, reference = Adapter(tx, start(device), True), Pure(tx, start())
    scaler = torch.amp.GradScaler(device.type, 2.0**10)
    for step, grads in enumerate(gradients(5, dtype=F32, gaps=False)):
        for path, param in run.params.items():
            param.grad = scaler.scale(grads[path].to(device) / (step != 2))
        with waits(device) as log:
            scaler.step(run.opt), scaler.update()
        assert not (step and log)
        agree(run.params, reference.params if step == 2 else reference.step(grads))
    assert scaler.get_scale() == 2.0**9


def test_shards_with_a_clip(device):
    dist.init_process_group(f"{device.type}:fake", store=FakeStore(), rank=0, world_size=2)
    try:
        mesh = DeviceMesh(device.type, [0, 1])

        def sharded():
            return DTensor.from_local(torch.ones(2, 3, device=device), mesh, [Shard(0)])

        tx = gtx.chain(gtx.clip_by_global_norm(1.0), gtx.adamw(0.1))
        for way in WAYS.values():
            run = way(tx, {"a": sharded(), "b": sharded()})
            run.step({"a": sharded(), "b": sharded()})
            grads = {"a": sharded(), "b": sharded()}
            with waits(device) as log:
                run.step(grads)
            assert not log
    finally:
        dist.destroy_process_group()


def captured(work, device):
    graph = torch.cuda.CUDAGraph() if device.type == "cuda" else strict().Graph()
    with torch.cuda.graph(graph) if device.type == "cuda" else graph:
        work()
    return graph


def capturable(way, tx, device, fused=None):
    run = WAYS[way](tx, start(device))
    if way == "inplace":
        run.run = gtx.inplace_step(tx, fused=fused, capturable=True)
    else:
        run.opt = gtx.Optimizer(run.params.items(), tx, fused=fused, capturable=True)
    return run


@pytest.mark.parametrize("way", ["inplace", "adapter", "pure-fused"])
def test_a_capture_of_counts_on_the_cpu_is_refused(way, device):
    run, grads = WAYS[way](gtx.adam(0.1), start(device)), start(device)
    run.step(grads)
    with pytest.raises(RuntimeError, match="capturable=True"):
        captured(lambda: run.step(grads), device)


CAPTURED = {
    "five stages": five_stages(),
    "scheduled": gtx.adamw(gtx.linear_schedule(0.1, 0.0, 9)),
    "noise": gtx.noisy_sgd(0.1),
    "gates": gtx.accumulate(gtx.skip_nonfinite(gtx.adam(0.1)), 2),
}


@pytest.mark.parametrize("name", CAPTURED)
@pytest.mark.parametrize("way", ["inplace", "adapter"])
@pytest.mark.parametrize("fused", [None, True])
def test_a_step_can_be_captured_in_a_graph(name, way, fused, device):
    reference, run = Pure(CAPTURED[name], start()), capturable(way, CAPTURED[name], device, fused)
    static = start(device)
    for step, grads in enumerate(gradients(8, dtype=F32, gaps=False)):
        for path, grad in grads.items():
            static[path].copy_(grad)
        if step == 2:
            graph = captured(lambda: run.step(static), device)
        # Plain steps may come between replays, and before the first.
        graph.replay() if step in (3, 4, 6) else run.step(static)
        agree(run.params, reference.step(grads))


def test_a_groups_tensor_reaches_a_captured_step(device):
    run, grads = capturable("adapter", gtx.sgd(1.0), device), start(device)
    rate = run.opt.param_groups[0]["lr"] = torch.zeros((), device=device)
    run.step(grads)
    graph = captured(lambda: run.step(grads), device)
    rate.fill_(0.5)
    graph.replay()
    agree(run.params, {path: leaf / 2 for path, leaf in start().items()})


def test_a_rules_own_tensor_reaches_a_captured_step(device):
    class Scaled(gtx.Rule):
        weight: torch.Tensor
        clocked = True

        def derive(self, x):
            return {"factor": -self.weight / (1 + x.step)}

        def apply(self, g, x):
            return g * x.factor, {}

    weight, grads = torch.zeros((), device=device), start(device)
    run = capturable("adapter", Scaled(weight), device)
    run.step(grads)
    graph = captured(lambda: run.step(grads), device)
    weight.fill_(1.0)
    graph.replay()
    agree(run.params, {path: leaf / 2 for path, leaf in start().items()})


def test_a_scheduler_may_drive_a_tensor_in_a_group(device):
    run = Adapter(gtx.adam(0.1), start(device), None)
    run.opt.param_groups[0]["lr"] = torch.full((), 0.1, device=device)
    scheduler = torch.optim.lr_scheduler.StepLR(run.opt, 1, 0.5)
    for step, grads in enumerate(on(device, list(gradients(4, dtype=F32)))):
        with waits(device) as log:
            run.step(grads)
        assert not (step and log)
        scheduler.step()
    assert run.metrics()["lr"].item() == pytest.approx(0.0125)
