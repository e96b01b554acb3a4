"""`GradScaler` unscales and skips by itself, or with `fused=True` leaves both to the step."""

import copy

import lightning
import pytest
import torch

import gradtx as gtx
from gradtx.adapter.state import flat_key
from gradtx.core.trees.leaves import Leaves
from tests.catalogue import ROWS, SAMPLE
from tests.devices.common import F32, agree, start, tolerance
from tests.ways import Adapter, case, cloned, identical

pytestmark = pytest.mark.cpu_only  # test_waits.py has it on an accelerator.


UNBATCHED = {name: row for name, row in ROWS.items() if not row.batched}  # A scaler knows `.grad`.


def what_steps_read(run):
    """The weights and all the state but the metrics, which show the last step, skipped or not."""
    stages = run.tx._routed(Leaves({})).stages
    metrics = tuple(f"{flat_key(s.name, name)}/" for s in stages for name in s.only_reported)
    entries, shared = run.state
    # A metric's key may end in a label.
    return run.params, entries, {k: shared[k] for k in shared if not f"{k}/".startswith(metrics)}


@pytest.mark.slow
@pytest.mark.parametrize(
    "row", [case(row, id=k, usual=k in SAMPLE) for k, row in UNBATCHED.items()]
)
def test_a_scaled_step_is_the_plain_one_and_an_overflow_changes_nothing(row):
    plain, run = Adapter(row.tx, start(), None), Adapter(row.tx, start(), True)
    scaler = torch.amp.GradScaler("cpu", 2.0**8)
    for step, grads in enumerate(row.gradients(4, dtype=F32, gaps=False)):
        for path, param in run.params.items():
            param.grad = scaler.scale(grads[path] / (step != 2))
        before = cloned(what_steps_read(run))
        scaler.step(run.opt, **row.inputs), scaler.update()
        if step == 2:
            identical(what_steps_read(run), before)
        else:
            agree(run.params, plain.step(grads, **row.inputs), tolerance(row))
            identical({path: param.grad for path, param in run.params.items()}, grads)


def test_an_overflow_shows_its_own_norm_and_rate_and_the_schedule_stands_still():
    param = torch.zeros(1, requires_grad=True)
    tx = gtx.chain(gtx.clip_by_global_norm(9.0), gtx.sgd(gtx.linear_schedule(1.0, 5.0, 4)))
    opt, shown = gtx.Optimizer([param], tx, fused=True), []
    for grad in (2.0, torch.inf, 3.0):
        stepped(opt, param, torch.tensor([grad]))
        shown.append((opt.metrics()["grad_norm"].item(), opt.metrics()["lr"].item()))
    assert shown == [(2.0, 1.0), (torch.inf, 2.0), (3.0, 2.0)]
    assert param.item() == -8.0


def stepped(opt, param, grad, scale=8.0):
    scaler = torch.amp.GradScaler("cpu", scale)
    param.grad = scaler.scale(grad).to(param.dtype)
    scaler.step(opt), scaler.update()
    return param.tolist()


@pytest.mark.parametrize("fused", [None, False, True])
def test_the_scaler_is_told_what_torch_tells_it(fused):
    params = [torch.zeros(1, requires_grad=True)]
    opt, theirs = (
        gtx.Optimizer(params, gtx.sgd(), fused=fused),
        torch.optim.SGD(params, fused=fused),
    )
    for ours in (opt, copy.deepcopy(opt), gtx.optimizer_class(gtx.sgd)(params, fused=fused)):
        assert ours._step_supports_amp_scaling == hasattr(theirs, "_step_supports_amp_scaling")


def test_a_wrapper_that_forwards_attributes():
    class Forwarding:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

    param = torch.zeros(1, requires_grad=True)
    opt = Forwarding(gtx.Optimizer([param], gtx.sgd(1.0)))
    assert stepped(opt, param, torch.ones(1), 4.0) == [-1.0]
    assert stepped(opt, param, torch.full((1,), torch.inf), 4.0) == [-1.0]


@pytest.mark.parametrize("fused", [None, True])
def test_scaled_and_plain_steps_may_alternate(fused):
    param = torch.zeros(1, requires_grad=True)
    opt = gtx.Optimizer([param], gtx.sgd(1.0, momentum=0.5), fused=fused)
    assert stepped(opt, param, torch.ones(1)) == [-1.0]
    opt.step()
    assert stepped(opt, param, torch.ones(1)) == [-4.25] and opt.state[param]["step"] == 3


def test_sparse_and_float16_gradients():
    param = torch.zeros(2, requires_grad=True)
    grad = torch.tensor([0.0, 2.0]).to_sparse()
    assert stepped(gtx.Optimizer([param], gtx.sgd(1.0), fused=True), param, grad) == [0.0, -2.0]
    identical(param.grad.to_dense(), grad.to_dense())
    # Unscaled, this gradient would be 0 in float16.
    half, tiny = torch.zeros(1, dtype=torch.float16, requires_grad=True), torch.full((1,), 2.0**-30)
    opt = gtx.Optimizer([half], gtx.sgd(2.0**30), fused=True)
    assert stepped(opt, half, tiny, 2.0**16) == [-1.0]


def test_hooks_and_subclasses_see_unscaled_gradients():
    seen, param = [], torch.zeros(1, requires_grad=True)

    class Peeking(gtx.Optimizer):
        def step(self):
            seen.append(param.grad.item())
            super().step()

    hooked = gtx.Optimizer([param], gtx.sgd(1.0))
    hooked.register_step_pre_hook(lambda *_: seen.append(param.grad.item()))
    for n, opt in enumerate([hooked, Peeking([param], gtx.sgd(1.0))], 1):
        assert stepped(opt, param, torch.ones(1)) == [-n]
    assert seen == [1.0, 1.0]


@pytest.mark.parametrize("scaled", [False, True])
def test_lightning_still_clips_in_mixed_precision(scaled):
    class Lit(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.zeros(2))

        def training_step(self, x):
            return (self.w * x).sum()

        def configure_optimizers(self):
            return gtx.Optimizer(self, gtx.sgd(1.0))

    scaler = torch.amp.GradScaler("cpu") if scaled else None
    precision = lightning.pytorch.plugins.MixedPrecision(
        "16-mixed" if scaled else "bf16-mixed", "cpu", scaler
    )
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, gradient_clip_val=1.0, plugins=precision, **quiet
    )
    trainer.fit(model := Lit(), torch.utils.data.DataLoader([torch.tensor([3.0, 4.0])]))
    assert model.w.tolist() == pytest.approx([-0.6, -0.8], abs=1e-5)


def test_a_refused_step_does_not_pass_its_scale_on():
    param, scaler = torch.zeros(1, requires_grad=True), torch.amp.GradScaler("cpu", 4.0)
    opt, param.grad = gtx.Optimizer([param], gtx.sgd(1.0), fused=True), scaler.scale(torch.ones(1))
    with pytest.raises(TypeError, match="no stage uses"):
        scaler.step(opt, weight=2.0)
    scaler.step(opt)
    assert param.tolist() == [-1.0]
