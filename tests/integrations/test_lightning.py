"""Lightning's `GradtxCallback`, finders and weight averages, beside the same with torch.optim."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import (
    GradientAccumulationScheduler,
    LearningRateFinder,
    LearningRateMonitor,
    ModelCheckpoint,
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning.pytorch.loggers import Logger
from lightning.pytorch.tuner import Tuner
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

import gradtx as gtx
from gradtx.integrations.lightning import EvaluationWeights, GradtxCallback
from tests.adapter.training import batch, loss_of, network
from tests.ways import close, identical

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore")]
SCHEDULE = gtx.linear_schedule(0.2, 0.0, 20)
#: Only a fall to a tenth counts as better, so each metric but the first halves the rate.
PLATEAU = {"factor": 0.5, "patience": 0, "threshold": 0.9}
CLIPPED = gtx.chain(gtx.clip_by_global_norm(0.1), gtx.sgd(0.1))


class Recorder(Logger):
    name, version = "recorder", 0

    def __init__(self):
        self.rows = []

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step):
        self.rows.append((step, metrics))

    def column(self, name):
        return [(step, row[name]) for step, row in self.rows if name in row]


class Lit(lightning.LightningModule):
    def __init__(self, configure, normed=False):
        super().__init__()
        self.net, self.configure, self.lr = network(), configure, 0.1
        if normed:
            self.net.insert(1, torch.nn.BatchNorm1d(7).double())

    def training_step(self, x):
        loss = loss_of(self.net, x)
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, x):
        self.log("score", loss_of(self.net, x))

    def configure_optimizers(self):
        return self.configure(self)


def each_step(opt, scheduler):
    return [opt], [{"scheduler": scheduler, "interval": "step", "name": "rate"}]


def bare(tx, **options):
    return lambda module: gtx.Optimizer(module, tx, fused=False, **options)


def passive(tx, **options):
    def configure(module):
        opt = gtx.Optimizer(module, tx, fused=False)
        return each_step(opt, gtx.PassiveLR(opt, **options))

    return configure


def torch_sgd(module):
    return torch.optim.SGD(module.parameters(), module.lr, momentum=0.9)


def torch_schedule(module):
    opt = torch.optim.SGD(module.parameters(), 0.2, momentum=0.9)
    return each_step(opt, LambdaLR(opt, lambda step: 1 - step / 20))


def torch_plateau(monitor, **config):
    def configure(module):
        opt = torch_sgd(module)
        scheduler = ReduceLROnPlateau(opt, **PLATEAU)
        return [opt], [{"scheduler": scheduler, "monitor": monitor, **config}]

    return configure


def on_plateau():
    return gtx.sgd(gtx.reduce_on_plateau(0.1, **PLATEAU), 0.9)


def loader(steps):
    return torch.utils.data.DataLoader([batch(n) for n in steps], batch_size=None)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trainer_with(*callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    options = {"max_epochs": 4, "enable_checkpointing": saves, **quiet, **options}
    return lightning.Trainer(accelerator="cpu", callbacks=list(callbacks), **options)


def fit(module, *callbacks, validates=True, resume=None, steps=range(4), **options):
    module = module if isinstance(module, Lit) else Lit(module)
    trainer = trainer_with(*callbacks, **options)
    trainer.fit(module, loader(steps), loader([9]) if validates else None, ckpt_path=resume)
    return dict(module.state_dict())


def refused(configure, match, *callbacks, **options):
    module = Lit(configure)
    with pytest.raises(ValueError, match=match):
        fit(module, *callbacks, **options)
    identical(module.net.state_dict(), network().state_dict())


def test_the_monitor_logs_torchs_rates_for_each_group_through_a_resume():
    def ours(module):
        rates = {"a": SCHEDULE, "b": gtx.linear_schedule(0.1, 0.0, 10)}
        labels = gtx.label({"a": "net.0.*"}, default="b")
        return passive(gtx.scale_by_lr(rates, labels))(module)

    def theirs(module):
        a, b = module.net[0].parameters(), module.net[2].parameters()
        groups = [{"params": a, "lr": 0.2, "name": "a"}, {"params": b, "lr": 0.1, "name": "b"}]
        opt = torch.optim.SGD(groups)
        return each_step(opt, LambdaLR(opt, [lambda n: 1 - n / 20, lambda n: 1 - n / 10]))

    def rates(configure, folder):
        options = {"logger": Recorder(), "log_every_n_steps": 1, "accumulate_grad_batches": 2}
        saver = ModelCheckpoint(folder, "last")
        fit(configure, LearningRateMonitor(), saver, max_epochs=1, **options)
        fit(configure, LearningRateMonitor(), max_epochs=2, resume=f"{folder}/last.ckpt", **options)
        return [rate for name in "ab" for _, rate in options["logger"].column(f"rate/{name}")]

    found = rates(ours, "ours")
    assert len(found) == 16 and {type(rate) for rate in found} == {float}
    assert found == pytest.approx(rates(theirs, "theirs"))


def test_metrics_are_logged_where_the_modules_own_are(monkeypatch):
    class Logging(Lit):
        def on_before_optimizer_step(self, optimizer):
            grads = [param.grad for param in self.parameters()]
            self.log("norm", torch.nn.utils.get_total_norm(grads))

    reads, metrics = [], gtx.Optimizer.metrics
    monkeypatch.setattr(gtx.Optimizer, "metrics", lambda opt: reads.append(1) or metrics(opt))
    ours, theirs = Recorder(), Recorder()
    options = {"log_every_n_steps": 3, "accumulate_grad_batches": 2}
    fit(bare(CLIPPED), GradtxCallback(), logger=ours, **options)
    plain = Logging(lambda module: torch.optim.SGD(module.parameters(), 0.1))
    fit(plain, GradtxCallback(), logger=theirs, gradient_clip_val=0.1, **options)
    assert dict(ours.column("gradtx/grad_norm")) == pytest.approx(dict(theirs.column("norm")))
    assert ours.column("gradtx/lr") == [(2, 0.1), (5, 0.1)] and len(reads) == 2


def test_several_optimizers():
    class Other(torch.optim.SGD):
        def eval(self):
            raise AssertionError("it has no chain")

    class Manual(Lit):
        automatic_optimization = False

        def training_step(self, x):
            self.zero_grad()
            self.manual_backward(loss_of(self.net, x))
            for opt in self.optimizers():
                opt.step()

    def configure(module):
        first, last = module.net[0], module.net[2]
        wrapped = gtx.wrap(torch.optim.SGD([last.weight], 0.1), gtx.track_norm("norm"))
        return [gtx.Optimizer(first, on_plateau()), Other([last.bias], 0.1), wrapped]

    logger = Recorder()
    fit(Manual(configure), GradtxCallback("score"), logger=logger, log_every_n_steps=4)
    assert logger.column("gradtx_0/lr") == [(3, 0.1), (7, 0.1), (11, 0.05), (15, 0.025)]
    assert len(logger.column("gradtx_1/norm")) == 4


@pytest.mark.parametrize(
    ("monitor", "config", "options"),
    [
        ("score", {}, {}),
        ("score", {"interval": "step", "frequency": 2}, {"val_check_interval": 2}),
        ("score", {"frequency": 2}, {"check_val_every_n_epoch": 2, "max_epochs": 5}),
        ("loss", {}, {"validates": False}),
    ],
    ids=["each epoch", "twice an epoch", "every other epoch", "no validation"],
)
def test_the_plateau_is_fed_as_torchs_and_resumes_exactly(monitor, config, options, tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)
    straight = fit(passive(on_plateau()), GradtxCallback(monitor), saver, **options)
    close(straight, fit(torch_plateau(monitor, **config), **options))
    resume = tmp_path / "step=8.ckpt"
    identical(
        fit(passive(on_plateau()), GradtxCallback(monitor), resume=resume, **options), straight
    )


@pytest.mark.parametrize(
    ("monitor", "when", "name"),
    [
        ("score", {"every_n_train_steps": 4}, "step=8"),
        ("loss", {"every_n_train_steps": 4}, "step=8"),
        ("score", {"save_on_train_epoch_end": False}, "step=8"),
        ("score", {"every_n_train_steps": 4, "save_last": True}, "step=8"),
        ("score", {"every_n_train_steps": 4, "save_last": True}, "last"),
    ],
)
def test_a_checkpoint_has_the_metric_of_its_step(monitor, when, name, tmp_path):
    def run(*callbacks, **options):
        options |= {"validates": monitor == "score"}
        return fit(bare(on_plateau()), GradtxCallback(monitor), *callbacks, **options)

    run(ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **when), max_epochs=2)
    identical(run(resume=tmp_path / f"{name}.ckpt"), run())


def test_a_checkpoint_within_an_epoch_has_it_too(tmp_path):
    def run(*callbacks, **options):
        options |= {"val_check_interval": 2, "steps": [0] * 4, "max_epochs": 3}
        return fit(bare(on_plateau()), GradtxCallback("score"), *callbacks, **options)

    straight = run(ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1))
    for step in (5, 6):
        identical(run(resume=tmp_path / f"step={step}.ckpt"), straight)


def test_a_validation_outside_fit_is_not_fed():
    module, trainer = Lit(bare(on_plateau())), trainer_with(GradtxCallback("score"), max_epochs=1)
    trainer.fit(module, loader(range(2)), loader([9]))
    trainer.validate(module, loader([9]), verbose=False)
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0.1


class ByHand(lightning.Callback):
    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            trainer.optimizers[0].observe(metric=trainer.callback_metrics["score"])


def test_a_plateau_is_fed_once_or_refused():
    refused(bare(on_plateau()), r"GradtxCallback\(monitor=", GradtxCallback())
    with pytest.raises(ValueError, match=r"'typo', but the trainer has only \['score'\]"):
        fit(bare(on_plateau()), GradtxCallback("typo"))
    with pytest.raises(ValueError, match="would never be fed"):
        fit(passive(on_plateau()))
    with pytest.raises(ValueError, match="fed twice"):
        fit(bare(on_plateau()), GradtxCallback("score"), ByHand())
    by_hand = passive(on_plateau(), metric_by_hand=True)
    close(fit(by_hand, GradtxCallback("score"), ByHand()), fit(torch_plateau("score")))


def test_the_evaluation_weights_are_swapped():
    averaged = bare(gtx.average_params(gtx.sgd(0.3), 0.8))
    identical(fit(averaged, GradtxCallback()), fit(averaged, EvaluationWeights()))


def with_scheduler(module):
    opt = gtx.Optimizer(module, gtx.sgd(SCHEDULE))
    return each_step(opt, torch.optim.lr_scheduler.StepLR(opt, 3))


ACCUMULATING = bare(gtx.accumulate(gtx.sgd(0.1), 2))
EARLY = bare(gtx.sgd(0.1), in_backward=True)
CONFLICTS = {
    "clip": (bare(CLIPPED), "leave gradient_clip_val out", [], {"gradient_clip_val": 1.0}),
    "accumulation": (ACCUMULATING, "batches at 1", [], {"accumulate_grad_batches": 2}),
    "later accumulation": (
        ACCUMULATING,
        "that callback",
        [GradientAccumulationScheduler({1: 2})],
        {},
    ),
    "scheduler": (with_scheduler, "StepLR schedules the rate.*PassiveLR", [], {}),
    "clip in backward": (EARLY, "in_backward", [], {"gradient_clip_val": 1.0}),
    "accumulation in backward": (EARLY, "in_backward", [], {"accumulate_grad_batches": 2}),
    "finder": (bare(gtx.sgd(SCHEDULE)), "lr_find tries rates", [LearningRateFinder()], {}),
    "swa": (
        bare(gtx.schedule_free_adamw(0.1)),
        "its average",
        [StochasticWeightAveraging(0.1)],
        {},
    ),
    "ema": (bare(gtx.average_params(gtx.sgd(0.1), 0.9)), "its average", [WeightAveraging()], {}),
}


@pytest.mark.parametrize("name", CONFLICTS)
def test_a_conflict_is_refused_before_training(name):
    configure, match, callbacks, options = CONFLICTS[name]
    refused(configure, match, *callbacks, GradtxCallback(), **options)


def test_evaluation_weights_refuses_nothing():
    options = {"gradient_clip_val": 1e9, "max_epochs": 1}
    close(
        fit(bare(CLIPPED), EvaluationWeights(), **options), fit(bare(CLIPPED), max_epochs=1), 1e-6
    )


def constant(module):
    return gtx.Optimizer(module, gtx.sgd(module.lr, 0.9), fused=False)


@pytest.mark.parametrize("callbacks", [[], [GradtxCallback]], ids=["alone", "with the callback"])
def test_lr_find_with_a_constant_rate(callbacks):
    def tuned(configure):
        module, trainer = Lit(configure), trainer_with(*[cls() for cls in callbacks], max_epochs=5)
        found = Tuner(trainer).lr_find(module, loader(range(4)), min_lr=1e-3, num_training=16)
        trainer.fit(module, loader(range(4)))
        return found.results["loss"], module.lr, dict(module.state_dict())

    def in_fit(configure):
        finder = LearningRateFinder(1e-3, num_training_steps=16)
        return fit(configure, *[cls() for cls in callbacks], finder, max_epochs=5, validates=False)

    ours, theirs = tuned(constant), tuned(torch_sgd)
    assert ours[0] == pytest.approx(theirs[0]) and ours[1] == theirs[1] != 0.1
    close(ours[2], theirs[2])
    close(in_fit(constant), in_fit(torch_sgd))


@pytest.mark.parametrize("callbacks", [[], [GradtxCallback]], ids=["alone", "with the callback"])
def test_lr_find_with_a_schedule_is_refused(callbacks):
    module, trainer = Lit(passive(gtx.sgd(SCHEDULE))), trainer_with(*[cls() for cls in callbacks])
    with pytest.raises(ValueError, match=r"lr_find.*build the schedule from what it suggests"):
        Tuner(trainer).lr_find(module, loader(range(4)))
    identical(module.net.state_dict(), network().state_dict())


def test_the_batch_size_finder_runs_with_a_plateau():
    class Sized(Lit):
        batch_size = 2

        def train_dataloader(self):
            return torch.utils.data.DataLoader(batch(0), self.batch_size)

        val_dataloader = train_dataloader

    module, trainer = Sized(passive(on_plateau())), trainer_with(GradtxCallback("score"))
    assert Tuner(trainer).scale_batch_size(module, max_trials=1, steps_per_trial=1) >= 2


SWA_RUNS = {
    "constant": (constant, torch_sgd, [], "cos"),
    "schedule": (passive(gtx.sgd(SCHEDULE, 0.9)), torch_schedule, [], "cos"),
    "no scheduler": (bare(gtx.sgd(SCHEDULE, 0.9)), torch_schedule, [GradtxCallback], "linear"),
}


@pytest.mark.parametrize("name", SWA_RUNS)
def test_swa_takes_over_the_rate_as_from_torchs_scheduler(name, tmp_path):
    ours, theirs, callbacks, strategy = SWA_RUNS[name]

    def run(configure, folder, resume=None):
        swa = StochasticWeightAveraging(0.03, 3, 3, annealing_strategy=strategy)
        saver = ModelCheckpoint(tmp_path / folder, "{epoch}", save_top_k=-1)
        module, others = Lit(configure, normed=True), [cls() for cls in callbacks]
        resume = resume and tmp_path / folder / resume
        return fit(module, swa, saver, *others, max_epochs=5, resume=resume, validates=False)

    close(run(ours, "ours"), run(theirs, "theirs"))
    close(run(ours, "ours", "epoch=2.ckpt"), run(theirs, "theirs", "epoch=2.ckpt"))


def test_swa_from_the_first_step_would_leave_no_schedule():
    refused(passive(gtx.sgd(SCHEDULE)), "swa_epoch_start", StochasticWeightAveraging(0.03, 1))


def test_weight_averaging_with_a_schedule():
    ours = fit(passive(gtx.sgd(SCHEDULE, 0.9)), WeightAveraging(), GradtxCallback())
    close(ours, fit(torch_schedule, WeightAveraging()))
