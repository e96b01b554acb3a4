"""What the manual's worked examples compute, and its list of differences from torch.optim."""

import copy
import pickle
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, AdamW, lr_scheduler
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

import gradtx as gtx
from tests.integrations.world import launch, serve

pytestmark = pytest.mark.cpu_only
ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_reach_their_headings(page):
    for file, anchor in re.findall(r"\]\(([\w./]*)#([^)]+)\)", FENCED.sub("", page.read_text())):
        text = FENCED.sub("", (page.parent / file if file else page).read_text())
        headings = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], file


def example(heading, block=0):
    """The names after an example of training.md, and a copy of the model from before it."""
    text, names = (ROOT / "docs/training.md").read_text(), {"__name__": "docs"}
    exec(FENCED.search(text)[2], names)
    start = copy.deepcopy(names["model"])
    torch.manual_seed(1)
    exec(FENCED.findall(text[text.index(f"# {heading}\n") :])[block][1], names)
    return names, start


def assert_same_weights(model, other):
    assert_close(model.state_dict(), other.state_dict(), rtol=1e-5, atol=1e-7)


def clipped_adamw_step(model, opt):
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()
    opt.zero_grad()


def warmed_up(opt, *phases, milestones):
    warm_up = lr_scheduler.LambdaLR(opt, lambda step: step / 100)
    return lr_scheduler.SequentialLR(opt, [warm_up, *phases], milestones)


SCHEDULERS = {
    "cosine": lambda opt: warmed_up(
        opt, lr_scheduler.CosineAnnealingLR(opt, 900), milestones=[100]
    ),
    "linear": lambda opt: warmed_up(opt, lr_scheduler.LinearLR(opt, 1, 0, 900), milestones=[100]),
    "wsd": lambda opt: lr_scheduler.LambdaLR(opt, lambda t: min(t / 100, 1, (1000 - t) / 200)),
    "stepped": lambda opt: lr_scheduler.MultiStepLR(opt, [500, 750], 0.1),
    # torch's peaks and ends one step earlier, so it is given one more step to rise.
    "one_cycle": lambda opt: lr_scheduler.OneCycleLR(opt, 1e-3, 1001, pct_start=301 / 1001),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_schedule_gives_the_rates_of_torchs(name):
    names, start = example("Learning rate schedules")
    opt = AdamW(start.parameters(), 1e-3)
    scheduler = SCHEDULERS[name](opt)
    for step in range(1000):
        rate = names[name](torch.tensor(step, dtype=torch.float64))
        assert float(rate) == pytest.approx(opt.param_groups[0]["lr"], rel=1e-9, abs=1e-15)
        opt.step()
        scheduler.step()


def test_training_with_a_schedule():
    names, start = example("Learning rate schedules")
    opt = AdamW(start.parameters(), 1e-3)
    scheduler = SCHEDULERS["cosine"](opt)
    for _ in range(5):
        names["train"](start, opt, steps=1)
        scheduler.step()
    assert_same_weights(names["model"], start)


def test_reduce_on_plateau():
    names, start = example("Reduce on plateau")
    opt = AdamW(start.parameters(), 1e-3)
    scheduler = lr_scheduler.ReduceLROnPlateau(opt, factor=0.5, patience=1)
    for _ in range(3):
        names["train"](start, opt)
        scheduler.step(0.9)
    names["train"](start, opt)
    names["train"](names["model"], names["opt"])
    assert_same_weights(names["model"], start)


def test_ema_of_weights_is_debiased():
    names, start = example("EMA of weights")
    opt, history = AdamW(start.parameters(), 1e-3), []
    for _ in range(5):
        names["train"](start, opt, steps=1)
        history.append(nn.utils.parameters_to_vector(start.parameters()).detach())
    assert_same_weights(names["model"], start)
    shares = 0.99 ** torch.arange(4.0, -1, -1)
    nn.utils.vector_to_parameters(shares @ torch.stack(history) / shares.sum(), start.parameters())
    assert_close(names["averaged"], start(names["x"]), rtol=1e-5, atol=1e-6)


def test_autocast():
    names, start = example("Mixed precision: autocast and bfloat16")
    with torch.autocast("cpu", dtype=torch.bfloat16):
        loss = mse_loss(start(names["x"]), names["y"])
    loss.backward()
    clipped_adamw_step(start, AdamW(start.parameters(), 1e-3))
    assert_same_weights(names["model"], start)


def test_bfloat16_weights_follow_float32():
    names, _ = example("Mixed precision: autocast and bfloat16", block=1)
    torch.manual_seed(1)
    theirs = nn.Linear(8, 1).bfloat16().float()
    for ours, param in zip(names["half"].parameters(), theirs.parameters()):
        param.grad = ours.grad.float()
    AdamW(theirs.parameters(), 1e-4).step()
    assert_close(names["weights"], theirs.state_dict(), rtol=0, atol=1e-7)
    assert names["opt"].state[ours]["exp_avg"].dtype == torch.float32


@pytest.mark.parametrize(("chain", "rate_of_b"), [("lora", 1e-4), ("lora_plus", 16e-4)])
def test_lora(chain, rate_of_b):
    names, _ = example("LoRA and LoRA+")
    ours, theirs = names["tuned"], copy.deepcopy(names["tuned"])
    opt = gtx.Optimizer(ours, names[chain])
    names["train"](ours, opt)
    groups = [{"params": [theirs.lora_A]}, {"params": [theirs.lora_B], "lr": rate_of_b}]
    names["train"](theirs, AdamW(groups, 1e-4))
    assert_same_weights(ours, theirs)
    assert not opt.state.get(ours.base.weight)


def assert_steps_on_the_whole_batch(names, start, opt):
    """Adam's first step hides the gradient's size, so its moment is compared too."""
    theirs = AdamW(start.parameters(), 1e-3)
    mse_loss(start(names["x"]), names["y"]).backward()
    norm = nn.utils.get_total_norm([param.grad for param in start.parameters()])
    clipped_adamw_step(start, theirs)
    assert_same_weights(names["model"], start)
    assert float(opt.metrics()["grad_norm"]) == pytest.approx(float(norm), rel=1e-5)
    for ours, param in zip(names["model"].parameters(), start.parameters()):
        assert_close(opt.state[ours]["exp_avg"], theirs.state[param]["exp_avg"])


def test_gradient_accumulation():
    names, start = example("Gradient accumulation")
    assert_steps_on_the_whole_batch(names, start, names["opt"])


def accumulate_under_ddp(folder):
    torch.manual_seed(0)
    names, start = example("Gradient accumulation under DDP")
    ddp, exchanges = DistributedDataParallel(names["model"]), []

    def average(_, bucket):
        exchanges.append(bucket.index())
        work = dist.all_reduce(bucket.buffer().div_(dist.get_world_size()), async_op=True)
        return work.get_future().then(lambda done: done.value()[0])

    ddp.register_comm_hook(None, average)
    opt = gtx.Optimizer(ddp, gtx.chain(gtx.clip_by_global_norm(1.0), gtx.adamw(1e-3)))
    batches = list(zip(names["x"].split(4), names["y"].split(4)))
    names["train_step"](ddp, opt, batches[dist.get_rank() :: dist.get_world_size()])
    assert exchanges == [0]
    assert_steps_on_the_whole_batch(names, start, opt)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_gradient_accumulation_under_ddp(ranks, tmp_path):
    assert launch(sys.modules[__name__], ranks, tmp_path) == 1


# The differences from torch.optim, in the order of coming_from.md.


def stepped(opt):
    for group in opt.param_groups:
        for param in group["params"]:
            param.grad = torch.ones_like(param)
    opt.step()
    return opt


def linear():
    return nn.Linear(3, 2)


def test_an_infinite_weight_stays():
    ours, theirs = (nn.Parameter(torch.tensor([-torch.inf])) for _ in range(2))
    stepped(gtx.Optimizer([ours], gtx.sgd(weight_decay=0.1)))
    stepped(SGD([theirs], weight_decay=0.1))
    assert ours.isneginf() and theirs.isnan()


def test_muon_gives_embeddings_and_vectors_to_adamw():
    model = nn.Sequential(nn.Embedding(4, 3), linear())
    opt = stepped(gtx.Optimizer(model, gtx.muon()))
    assert ["exp_avg" in opt.state[p] for p in model.parameters()] == [True, False, True]
    torch.optim.Muon(model[0].parameters())
    with pytest.raises(ValueError, match="2D"):
        torch.optim.Muon(model.parameters())


def test_a_scheduled_beta_is_debiased_by_its_history():
    ours, theirs = (nn.Parameter(torch.zeros(1)) for _ in range(2))
    opt = gtx.Optimizer([ours], gtx.adam(1.0, (lambda step: 0.5 + 0.25 * step, 0.999)))
    stepped(stepped(opt))
    old = stepped(torch.optim.Adam([theirs], 1.0, (0.5, 0.999)))
    old.param_groups[0]["betas"] = (0.75, 0.999)
    stepped(old)
    assert ours.item() == pytest.approx(-2)
    assert theirs.item() == pytest.approx(-1 - (1 - 0.5 * 0.75) / (1 - 0.75**2))


def test_torchs_ema_starts_from_the_first_weights():
    model = nn.ParameterList([torch.zeros(1)])
    opt = gtx.Optimizer(model, gtx.average_params(gtx.sgd(1.0), decay=0.5))
    theirs = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    for _ in range(2):
        stepped(opt)
        theirs.update_parameters(model)
    opt.eval()
    assert theirs.module[0].item() == pytest.approx(-1.5)
    assert model[0].item() == pytest.approx((0.5 * -1 + -2) / 1.5)


def test_a_negative_metric_reaches_a_plateau():
    ours = gtx.Optimizer(linear(), gtx.sgd(gtx.reduce_on_plateau(1.0, patience=0)))
    theirs = SGD(linear().parameters(), 1.0)
    scheduler = lr_scheduler.ReduceLROnPlateau(theirs, patience=0)
    for _ in range(2):
        ours.observe(metric=-1.0)
        scheduler.step(-1.0)
    assert (ours.param_groups[0]["lr"], theirs.param_groups[0]["lr"]) == (0.1, 1.0)


def test_a_clip_leaves_the_gradients():
    model = linear()
    stepped(gtx.Optimizer(model, gtx.chain(gtx.clip_by_global_norm(0.1), gtx.sgd())))
    assert (model.weight.grad == 1).all()


def test_a_sparse_parameter_is_refused():
    param = nn.Parameter(torch.eye(2).to_sparse())
    param.grad = torch.eye(2).to_sparse()
    SGD([param]).step()
    with pytest.raises(TypeError, match="is sparse"):
        gtx.Optimizer([param], gtx.sgd()).step()


def test_group_dicts_are_copied_and_keep_the_mask():
    model = nn.ParameterDict({"weight": torch.ones(1), "bias": torch.ones(1)})
    group = {"params": list(model.named_parameters()), "weight_decay": 0.5}
    opt = stepped(gtx.Optimizer([group], gtx.sgd(1.0, weight_decay=0.1, mask="weight")))
    assert (model["weight"].item(), model["bias"].item()) == (-0.5, 0)
    assert opt.param_groups[0] is not group and SGD([group]).param_groups[0] is group


FIXED_BETAS = [gtx.prodigy(), gtx.dadapt_adamw(), gtx.momo_adam(), gtx.schedule_free_adamw()]


@pytest.mark.parametrize(
    ("tx", "key", "value"),
    [
        (gtx.adamw(), "amsgrad", True),
        (gtx.adamw(), "maximize", True),
        (gtx.sgd(0.1, 0.9), "nesterov", True),
        (gtx.sgd(gtx.linear_schedule(1.0, 0.0, 9)), "lr", 0.3),
        (gtx.adafactor(), "eps", (1e-3, 1e-2)),
        *[(tx, "betas", (0.5, 0.6)) for tx in FIXED_BETAS],
    ],
    ids=str,
)
def test_what_a_group_cannot_change(tx, key, value):
    opt = gtx.Optimizer(linear(), tx)
    opt.param_groups[0][key] = value
    with pytest.raises(ValueError, match=f"{key}="):
        stepped(opt)


def test_cycling_momentum():
    for tx in FIXED_BETAS:
        with pytest.raises(ValueError, match="cycle_momentum"):
            lr_scheduler.OneCycleLR(gtx.Optimizer(linear(), tx), 1.0, 10)
    opt = gtx.Optimizer(linear(), gtx.muon())
    lr_scheduler.OneCycleLR(opt, 1.0, 10, max_momentum=0.87)
    assert (opt.param_groups[0]["betas"][0], opt.param_groups[0]["momentum"]) == (0.87, 0.95)


def test_a_group_shows_the_first_of_its_values():
    shown = gtx.Optimizer(linear(), gtx.muon(weight_decay=0.3)).param_groups[0]["weight_decay"]
    assert pickle.loads(pickle.dumps(float(shown))) == 0.3


def test_the_state_of_a_parameter_without_a_gradient():
    model = linear()
    opt = gtx.Optimizer(model, gtx.adamw())
    model.weight.grad = torch.ones(2, 3)
    opt.step()
    state = opt.state[model.bias]
    assert list(state) == ["step", "scale_by_adam/m", "scale_by_adam/v"]
    assert state["step"].dtype == torch.int64 and not state["exp_avg"].any()


@pytest.mark.parametrize(
    ("tx", "key"),
    [
        (gtx.store_state(gtx.adamw(), "int8"), "exp_avg"),
        (gtx.chain(gtx.trace(0.9), gtx.sgd(0.1, 0.9)), "momentum_buffer"),
        (gtx.asgd(), "mu"),
    ],
    ids=str,
)
def test_names_of_torchs_that_raise(tx, key):
    model = linear()
    with pytest.raises((KeyError, TypeError), match=key):
        stepped(gtx.Optimizer(model, tx)).state[model.weight][key]


def test_torch_cannot_resume_a_checkpoint():
    model = linear()
    theirs = AdamW(model.parameters())
    theirs.load_state_dict(stepped(gtx.Optimizer(model, gtx.adamw())).state_dict())
    with pytest.raises(KeyError):
        stepped(theirs)


if __name__ == "__main__":
    serve({"accumulate": accumulate_under_ddp})
