"""What Hugging Face's Trainer logs, and its `GradtxCallback`, beside the same with torch.optim."""

import json

import pytest
import torch
import transformers
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau
from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK

import gradtx as gtx
from gradtx.integrations.transformers import EvaluationWeights, GradtxCallback
from tests.adapter.training import batch, loss_of, network
from tests.ways import close, identical

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore")]
DATA = [{"labels": row} for row in batch(0)]
#: Only a fall to a tenth counts as better, so each metric but the first halves the rate.
PLATEAU = {"factor": 0.5, "patience": 0, "threshold": 0.9}
EVALUATES = {"eval_strategy": "steps", "eval_steps": 2}
CLIPPED = gtx.chain(gtx.clip_by_global_norm(0.1), gtx.sgd(0.1))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, labels):
        return {"loss": loss_of(self.net, labels), "logits": self.net(labels)}


def passive(tx, **options):
    def make(model):
        opt = gtx.Optimizer(model, tx, fused=False)
        return opt, gtx.PassiveLR(opt, **options)

    return make


def bare(tx, **options):
    return lambda model: (gtx.Optimizer(model, tx, fused=False, **options), None)


def on_plateau(**options):
    return gtx.sgd(gtx.reduce_on_plateau(0.1, **PLATEAU, **options))


def torch_sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1), None


def torch_plateau(model):
    opt = torch.optim.SGD(model.parameters(), 0.1)
    return opt, ReduceLROnPlateau(opt, **PLATEAU)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trainer_with(make, *callbacks, folder="run", held_out=DATA[:2], **arguments):
    usual = {"max_steps": 8, "max_grad_norm": 0.0, "logging_steps": 1, "save_strategy": "no"}
    usual |= {"use_cpu": True, "report_to": "none", "disable_tqdm": True}
    args = transformers.TrainingArguments(
        folder, per_device_train_batch_size=2, **usual | arguments
    )
    model = Model()
    options = {"optimizers": make(model), "callbacks": list(callbacks)}
    return transformers.Trainer(model, args, train_dataset=DATA, eval_dataset=held_out, **options)


def train(make, *callbacks, resume=None, **arguments):
    trainer = trainer_with(make, *callbacks, **arguments)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def refused(make, match, *callbacks, **arguments):
    trainer = trainer_with(make, *callbacks, **arguments)
    with pytest.raises(ValueError, match=match):
        trainer.train()
    identical(trainer.model.net.state_dict(), network().state_dict())


@pytest.mark.parametrize("accumulation", [1, 2])
def test_the_log_has_torchs_rates_and_norms_through_a_resume(accumulation):
    def theirs(model):
        opt = torch.optim.SGD(model.parameters(), 1.0)
        return opt, LambdaLR(opt, lambda step: 1 - step / 4)

    ours = passive(gtx.sgd(gtx.linear_schedule(1, 0, 4)))
    options = {"max_steps": 4, "gradient_accumulation_steps": accumulation}
    straight = train(ours, save_strategy="steps", save_steps=2, **options)
    resumed, expected = train(ours, resume="run/checkpoint-2", **options), train(theirs, **options)
    for trainer in (straight, resumed, expected):
        assert logged(trainer, "learning_rate") == [1, 0.75, 0.5, 0.25]
        assert logged(trainer, "grad_norm") == pytest.approx(logged(expected, "grad_norm"))


def test_metrics_reach_the_history_and_the_loggers(monkeypatch):
    reported, reads, metrics = [], [], gtx.Optimizer.metrics

    class Reporter(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            reported.append(dict(logs))

    monkeypatch.setitem(INTEGRATION_TO_CALLBACK, "tensorboard", Reporter)
    monkeypatch.setattr(gtx.Optimizer, "metrics", lambda opt: reads.append(1) or metrics(opt))
    options = {"logging_steps": 3, **EVALUATES}
    refused(passive(CLIPPED), r"attach\(trainer\)", GradtxCallback(), report_to="tensorboard")
    trainer = trainer_with(passive(CLIPPED), report_to="tensorboard", **options)
    GradtxCallback().attach(trainer)
    trainer.train()
    assert len(reads) == 2

    theirs = train(
        torch_sgd, GradtxCallback(), max_grad_norm=0.1, lr_scheduler_type="constant", **options
    )
    norms = pytest.approx(logged(theirs, "grad_norm"))
    assert [logs["gradtx/grad_norm"] for logs in reported if "loss" in logs] == norms
    assert logged(trainer, "gradtx/grad_norm") == norms
    listed = train(passive(CLIPPED), GradtxCallback(), **options)
    assert logged(listed, "gradtx/grad_norm") == norms
    assert json.dumps(logged(listed, "gradtx/lr")) == "[0.1, 0.1]"


def test_a_wrap_logs_and_keeps_the_trainers_scheduler():
    def wrapped(model):
        return gtx.wrap(torch_sgd(model)[0], gtx.clip_by_global_norm(0.1)), None

    ours, theirs = train(wrapped, GradtxCallback()), train(torch_sgd, max_grad_norm=0.1)
    assert logged(ours, "gradtx/grad_norm") == pytest.approx(logged(theirs, "grad_norm"))
    refused(wrapped, "max_grad_norm=0", GradtxCallback(), max_grad_norm=1.0)


def test_in_backward_only_the_chain_knows_the_norm():
    tx = gtx.chain(gtx.track_norm("norm"), gtx.sgd(0.1))
    ours, theirs = train(bare(tx, in_backward=True), GradtxCallback()), train(torch_sgd)
    assert logged(ours, "gradtx/norm") == pytest.approx(logged(theirs, "grad_norm"))
    assert not logged(ours, "grad_norm")


@pytest.mark.parametrize(
    "options",
    [
        {**EVALUATES, "eval_on_start": True},
        {"eval_strategy": "epoch", "max_steps": 12},
        {
            **EVALUATES,
            "held_out": {"a": DATA[:2], "b": DATA[2:4]},
            "metric_for_best_model": "b_loss",
        },
    ],
    ids=["steps", "epochs", "two data sets"],
)
def test_the_plateau_is_fed_as_torchs_and_resumes_exactly(options):
    ours = passive(on_plateau())
    straight = train(ours, GradtxCallback(), save_strategy="steps", save_steps=4, **options)
    theirs = train(torch_plateau, **{"metric_for_best_model": "loss", **options})
    assert logged(straight, "learning_rate") == logged(theirs, "learning_rate")
    assert logged(straight, "learning_rate")[-1] < 0.1
    close(straight.model.state_dict(), theirs.model.state_dict())
    resumed = train(ours, GradtxCallback(), resume="run/checkpoint-4", **options)
    identical(resumed.model.state_dict(), straight.model.state_dict())


def test_an_evaluation_that_the_user_calls_is_not_fed():
    class Evaluating(transformers.TrainerCallback):
        def on_optimizer_step(self, *args, **kwargs):
            trainer.evaluate()

    trainer = trainer_with(passive(on_plateau()), GradtxCallback(), Evaluating(), **EVALUATES)
    trainer.evaluate(), trainer.train(), trainer.evaluate()
    assert trainer.lr_scheduler.get_last_lr() == [0.1 / 2**3]


class ByHand(transformers.TrainerCallback):
    def on_evaluate(self, args, state, control, metrics, optimizer, **kwargs):
        optimizer.optimizer.observe(metric=metrics["eval_loss"])


def test_a_plateau_is_fed_once_or_refused():
    ours = passive(on_plateau())
    refused(ours, "Set eval_strategy", GradtxCallback())
    refused(ours, "mode='max'", GradtxCallback(), metric_for_best_model="accuracy", **EVALUATES)
    with pytest.raises(ValueError, match=r"'eval_typo', but the trainer has only .*'eval_loss'"):
        train(ours, GradtxCallback("typo"), **EVALUATES)
    with pytest.raises(ValueError, match="would never be fed"):
        train(ours, **EVALUATES)
    with pytest.raises(ValueError, match="fed twice"):
        train(ours, GradtxCallback(), ByHand(), **EVALUATES)
    rates = [0.1] * 4 + [0.05] * 2 + [0.025] * 2
    for callbacks in ([ByHand()], [ByHand(), GradtxCallback()]):
        trainer = train(passive(on_plateau(), metric_by_hand=True), *callbacks, **EVALUATES)
        assert logged(trainer, "learning_rate") == rates


@pytest.mark.parametrize("kind", ["linear", "constant", "reduce_lr_on_plateau"])
def test_trainers_own_scheduler_over_a_plateau(kind):
    options = {"lr_scheduler_type": kind, **EVALUATES}
    refused(bare(on_plateau()), r"optimizers=\(opt, gradtx.PassiveLR", GradtxCallback(), **options)
    if kind == "reduce_lr_on_plateau":  # It leaves no trace in the groups until its first cut.
        with pytest.raises(ValueError, match="Drop one of the two"):
            train(bare(on_plateau()), lr_scheduler_kwargs=PLATEAU, **options)
    else:
        refused(bare(on_plateau()), "Drop one of the two", **options)


def test_conflicts_are_refused_before_training():
    refused(passive(CLIPPED), r"max_grad_norm=0\)", GradtxCallback(), max_grad_norm=1.0)
    accumulating, twice = (
        passive(gtx.accumulate(gtx.sgd(0.1), 2)),
        {"gradient_accumulation_steps": 2},
    )
    refused(accumulating, "gradient_accumulation_steps=1", GradtxCallback(), **twice)
    assert train(passive(CLIPPED), EvaluationWeights(), max_grad_norm=1.0).state.global_step == 8


def test_the_evaluation_weights_are_swapped():
    averaged = passive(gtx.average_params(gtx.sgd(0.3), 0.8))
    ours, expected = train(averaged, GradtxCallback()), train(averaged, EvaluationWeights())
    identical(ours.model.state_dict(), expected.model.state_dict())
