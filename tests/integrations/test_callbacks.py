"""Evaluation weights under trainers, Lightning's accumulation, and LightningCLI."""

import subprocess
import sys

import lightning
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.strategies import ModelParallelStrategy
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard

import gradtx as gtx
from gradtx.integrations import lightning as for_lightning, transformers as for_transformers
from tests.adapter.training import batch, loss_of, network, train
from tests.integrations.test_trainers import language_model
from tests.ways import close, identical

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore")]
AVERAGES = [gtx.average_params(gtx.sgd(0.3), 0.8), gtx.schedule_free_adamw(0.05)]


class Lit(lightning.LightningModule):
    def __init__(self, tx: gtx.Transform):
        super().__init__()
        self.net, self.tx = network(), tx

    def training_step(self, x):
        return loss_of(self.net, x)

    def validation_step(self, x):
        self.log("score", loss_of(self.net, x))

    def configure_optimizers(self):
        return gtx.Optimizer(self, self.tx, fused=False)


def loader(steps):
    return torch.utils.data.DataLoader([batch(n) for n in steps], batch_size=None)


def fit(tx, epochs, *callbacks, resume=None, validates=True, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        max_epochs=epochs,
        accelerator="cpu",
        callbacks=list(callbacks),
        enable_checkpointing=len(callbacks) > 1,
        **quiet,
        **options,
    )
    module = Lit(tx)
    trainer.fit(module, loader(range(4)), loader([9]) if validates else None, ckpt_path=resume)
    return module


def averaged(tx, steps):
    model = network()
    opt = gtx.Optimizer(model, tx, fused=False)
    train(model, opt, [step % 4 for step in range(steps)])
    opt.eval()
    return {f"net.{name}": values for name, values in model.state_dict().items()}


@pytest.mark.parametrize("tx", AVERAGES)
def test_lightning_saves_what_it_scored_and_resumes_exactly(tx, tmp_path):
    best = ModelCheckpoint(tmp_path, monitor="score")
    fit(tx, 2, for_lightning.EvaluationWeights(), best)
    module = Lit.load_from_checkpoint(best.best_model_path, tx=tx)
    close(loss_of(module.net, batch(9)), best.best_model_score.double(), 1e-6)
    resumed = fit(tx, 3, for_lightning.EvaluationWeights(), resume=best.best_model_path)
    identical(dict(resumed.state_dict()), averaged(tx, 12))


def test_lightning_saves_evaluation_weights_between_validations_too(tmp_path):
    every = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_weights_only=True)
    module = fit(AVERAGES[0], 1, for_lightning.EvaluationWeights(), every, validates=False)
    saved = torch.load(tmp_path / "step=3.ckpt", weights_only=False)["state_dict"]
    identical(dict(saved), averaged(AVERAGES[0], 3))
    identical(dict(module.state_dict()), averaged(AVERAGES[0], 4))


def test_lightnings_accumulation_is_refused_where_the_closure_runs_again():
    sam, plain = gtx.sam(gtx.sgd(0.1), rho=1e-9), gtx.sgd(0.1)
    with pytest.raises(ValueError, match="put accumulate"):
        fit(sam, 1, accumulate_grad_batches=2)
    close(fit(sam, 1).state_dict(), fit(plain, 1).state_dict(), 1e-8)


@pytest.mark.parametrize("tx", AVERAGES)
@pytest.mark.cases(1)
def test_trainer_saves_what_it_scored_and_resumes_exactly(tx, tmp_path):
    def run(folder, resume=None, **arguments):
        model, tokens = language_model(), torch.randint(20, (16, 8))
        for module in model.modules():  # Evaluating draws from the generator that dropout uses.
            module.p = 0.0
        data = [{"input_ids": row, "labels": row} for row in tokens]
        arguments |= {"max_steps": 6, "save_steps": 2, "per_device_train_batch_size": 4}
        arguments |= {"use_cpu": True, "report_to": "none", "disable_tqdm": True}
        opt = gtx.Optimizer(model, tx, fused=False)
        trainer = transformers.Trainer(
            model,
            transformers.TrainingArguments(tmp_path / folder, **arguments),
            train_dataset=data,
            eval_dataset=data[:4],
            optimizers=(opt, gtx.PassiveLR(opt)),
            callbacks=[for_transformers.EvaluationWeights()],
        )
        trainer.train(resume_from_checkpoint=resume)
        return trainer

    scored = run("a", eval_strategy="steps", eval_steps=2, load_best_model_at_end=True)
    assert scored.evaluate()["eval_loss"] == pytest.approx(scored.state.best_metric, rel=1e-6)
    straight, resumed = run("b"), run("c", str(tmp_path / "b/checkpoint-2"))
    identical(resumed.model.state_dict(), straight.model.state_dict())
    identical(*(load_file(tmp_path / f"{run}/checkpoint-4/model.safetensors") for run in "ab"))


def test_importing_gradtx_imports_no_trainer():
    code = "import gradtx, sys; assert not {'lightning', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


CHAIN = """
class_path: gradtx.chain
init_args:
  stages:
    - {class_path: gradtx.clip_by_global_norm, init_args: {max_norm: 1}}
    - class_path: gradtx.partition
      init_args:
        labels: {class_path: gradtx.label, init_args: {rules: {a: "*.bias"}, default: b}}
        txs:
          a:
            class_path: gradtx.sgd
            init_args:
              lr: {class_path: gradtx.noam_schedule, init_args: {model_dim: 4, warmup_steps: 3}}
          b:
            class_path: gradtx.store_state
            init_args:
              dtype: bfloat16
              tx:
                class_path: gradtx.adamw
                init_args:
                  lr: 1e-3
                  betas: [0.9, 0.98]
                  mask: {class_path: gradtx.weight_decay_mask}
"""


def test_a_chain_in_lightning_clis_yaml(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    config = tmp_path / "config.yaml"
    config.write_text("model:\n  tx:" + CHAIN.replace("\n", "\n    "))
    adamw = gtx.adamw(1e-3, (0.9, 0.98), mask=gtx.weight_decay_mask())
    branches = {"a": gtx.sgd(gtx.noam_schedule(4, 3)), "b": gtx.store_state(adamw, torch.bfloat16)}
    labels = gtx.label({"a": "*.bias"}, default="b")
    for _ in range(2):  # Then from the file that the CLI saves beside its logs.
        cli = LightningCLI(
            Lit, run=False, args=["--config", str(config), "--seed_everything=false"]
        )
        assert cli.model.tx == gtx.chain(
            gtx.clip_by_global_norm(1), gtx.partition(branches, labels)
        )
        config.write_text(cli.parser.dump(cli.config))


class Sharded(Lit):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


@pytest.mark.parametrize("distributed_checkpoint", [True, False])
def test_lightnings_model_parallel_strategy(distributed_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    tx, path = AVERAGES[0], tmp_path / "saved.ckpt"

    def sharded_fit(epochs, resume=None):
        trainer = lightning.Trainer(
            max_epochs=epochs,
            accelerator="cpu",
            strategy=ModelParallelStrategy(save_distributed_checkpoint=distributed_checkpoint),
            callbacks=[for_lightning.EvaluationWeights()],
            use_distributed_sampler=False,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        module = Sharded(tx)
        trainer.fit(module, loader(range(4)), loader([9]), ckpt_path=resume)
        if resume is None:
            trainer.save_checkpoint(path)
        return {name: weights.full_tensor() for name, weights in module.state_dict().items()}

    try:
        sharded_fit(1)
        resumed = sharded_fit(2, path)
    finally:
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
    close(resumed, averaged(tx, 8))
