"""Lightning, Hugging Face's Trainer and Accelerate, beside the same runs with torch.optim."""

import lightning
import pytest
import torch
import transformers
from accelerate import Accelerator
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger

import gradtx as gtx
from tests.adapter.training import batch, both_modes, loss_of, masked_adamw, network, torch_adamw
from tests.ways import close, identical

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore")]
SCHEDULE = gtx.linear_schedule(0.05, 0.0, 10)


def by_hand(model):
    opt = torch_adamw(model)
    return opt, torch.optim.lr_scheduler.LambdaLR(opt, lambda step: 1 - step / 10)


def in_chain(fused):
    def make(model):
        opt = gtx.Optimizer(model, masked_adamw(SCHEDULE), fused=fused)
        return opt, gtx.PassiveLR(opt)

    return make


class Lit(lightning.LightningModule):
    def __init__(self, make, automatic):
        super().__init__()
        self.net, self.make, self.automatic_optimization = network(), make, automatic

    def training_step(self, x):
        loss = loss_of(self.net, x)
        if self.automatic_optimization:
            return loss
        opt = self.optimizers()
        opt.zero_grad()
        self.manual_backward(loss)
        opt.step()
        self.lr_schedulers().step()
        return None

    def configure_optimizers(self):
        opt, scheduler = self.make(self)
        return [opt], [{"scheduler": scheduler, "interval": "step"}]


@both_modes
@pytest.mark.parametrize("automatic", [True, False])
def test_lightning(automatic, fused, tmp_path):
    def fit(make, epochs, resume=None):
        monitor = LearningRateMonitor("step", log_momentum=True, log_weight_decay=True)
        trainer = lightning.Trainer(
            max_epochs=epochs,
            accelerator="cpu",
            callbacks=[monitor],
            logger=CSVLogger(tmp_path),
            log_every_n_steps=1,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        module = Lit(make, automatic)
        data = torch.utils.data.DataLoader([batch(n) for n in range(4)], batch_size=None)
        trainer.fit(module, data, ckpt_path=resume, weights_only=True)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return module.state_dict(), next(iter(monitor.lrs.values()))

    (ours, rates), (theirs, their_rates) = fit(in_chain(fused), 2), fit(by_hand, 2)
    close(ours, theirs)
    assert rates == pytest.approx(their_rates)
    fit(in_chain(fused), 1)
    identical(fit(in_chain(fused), 2, tmp_path / "last.ckpt")[0], ours)


def language_model():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    return transformers.GPT2LMHeadModel(config).double()


def run_trainer(folder, options_for, resume=None, **arguments):
    model, tokens = language_model(), torch.randint(20, (16, 8))
    arguments = {"max_grad_norm": 0.0, "report_to": "none", "disable_tqdm": True, **arguments}
    args = transformers.TrainingArguments(
        folder, max_steps=8, save_steps=4, per_device_train_batch_size=4, use_cpu=True, **arguments
    )
    data = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = transformers.Trainer(model, args, train_dataset=data, **options_for(model))
    trainer.train(resume_from_checkpoint=resume)
    return model.state_dict()


@both_modes
@pytest.mark.parametrize("route", ["optimizers", "class", "class with the model"])
@pytest.mark.cases(3)
def test_hugging_face_trainer(route, fused, tmp_path):
    def factory(lr):
        return gtx.adamw(lr, weight_decay=0.1, mask="*.c_*.weight")

    def ours(model):
        if route == "optimizers":
            opt = gtx.Optimizer(model, factory(gtx.linear_schedule(0.01, 0.0, 8)), fused=fused)
            return {"optimizers": (opt, gtx.PassiveLR(opt))}
        cls = gtx.optimizer_class(factory, names=model if route == "class" else None)
        params = {} if route == "class" else {"params": model}
        return {"optimizer_cls_and_kwargs": (cls, {"lr": 0.01, "fused": fused, **params})}

    def theirs(model):
        groups = [
            {"params": p, "weight_decay": 0.1 * (".c_" in name and p.ndim > 1)}
            for name, p in model.named_parameters()
        ]
        return {"optimizers": (torch.optim.AdamW(groups, 0.01), None)}

    straight = run_trainer(tmp_path / "a", ours, weight_decay=0.1)
    close(straight, run_trainer(tmp_path / "b", theirs), 1e-7)
    resumed = run_trainer(tmp_path / "c", ours, str(tmp_path / "a/checkpoint-4"), weight_decay=0.1)
    identical(resumed, straight)


def test_trainers_default_groups_would_zero_the_decay(tmp_path):
    options = {"optimizer_cls_and_kwargs": (gtx.optimizer_class(gtx.adamw), {"weight_decay": 0.1})}
    with pytest.raises(ValueError, match="every parameter group sets weight_decay=0"):
        run_trainer(tmp_path, lambda model: options)


@pytest.mark.parametrize("route", ["optimizers", "class"])
def test_a_stock_checkpoint_of_the_trainer_resumes(route, tmp_path):
    def factory(lr):
        return gtx.adamw(lr, mask=gtx.weight_decay_mask())

    def ours(model):
        if route == "class":
            cls = gtx.optimizer_class(factory, names=model)
            return {"optimizer_cls_and_kwargs": (cls, {"lr": 0.01})}
        opt = gtx.Optimizer(model, factory(gtx.linear_schedule(0.01, 0.0, 8)))
        return {"optimizers": (opt, gtx.PassiveLR(opt))}

    options = {"learning_rate": 0.01, "weight_decay": 0.1, "optim": "adamw_torch"}
    stock = run_trainer(tmp_path / "a", lambda model: {}, **options)
    close(
        run_trainer(tmp_path / "b", ours, str(tmp_path / "a/checkpoint-4"), **options), stock, 1e-7
    )


def test_lightning_logs_numbers_for_muon(tmp_path):
    def ours(model):
        opt = gtx.Optimizer(model, gtx.muon(0.1))
        return opt, gtx.PassiveLR(opt)

    monitor = LearningRateMonitor("step", log_momentum=True, log_weight_decay=True)
    options = {"enable_checkpointing": False, "enable_progress_bar": False, "log_every_n_steps": 1}
    trainer = lightning.Trainer(
        max_steps=2, accelerator="cpu", callbacks=[monitor], logger=CSVLogger(tmp_path), **options
    )
    trainer.fit(Lit(ours, True), torch.utils.data.DataLoader([batch(0)] * 2, batch_size=None))
    assert list(monitor.last_weight_decay_values.values()) == [0.1]


@both_modes
def test_accelerate(fused, tmp_path):
    def run(make, steps, load=False):
        accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), network()
        model, opt, scheduler = accelerator.prepare(model, *make(model))
        if load:
            accelerator.load_state(tmp_path)
        for step in steps:
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, batch(step)))
                opt.step(), scheduler.step(), opt.zero_grad()
        accelerator.save_state(tmp_path)
        return model.state_dict(), opt.optimizer

    ours, opt = run(in_chain(fused), range(12))
    close(ours, run(by_hand, range(12))[0])
    close(opt.metrics()["lr"], 0.025)
    run(in_chain(fused), range(6))
    identical(run(in_chain(fused), range(6, 12), load=True)[0], ours)


def test_trainer_steps_in_backward_unless_it_would_clip(tmp_path):
    def ours(model):
        return {"optimizers": (gtx.Optimizer(model, gtx.adamw(0.01), in_backward=True), None)}

    def theirs(model):
        return {"optimizers": (torch.optim.AdamW(model.parameters(), 0.01), None)}

    close(run_trainer(tmp_path, ours), run_trainer(tmp_path, theirs), 1e-7)
    with pytest.raises(ValueError, match="a trainer's max_grad_norm"):
        run_trainer(tmp_path, ours, max_grad_norm=1.0)


def test_lightning_steps_in_backward_unless_it_would_clip():
    def ours(model):
        opt = gtx.Optimizer(model, masked_adamw(SCHEDULE), in_backward=True)
        return opt, gtx.PassiveLR(opt)

    def fit(make, **options):
        options |= {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        module = Lit(make, automatic=True)
        data = torch.utils.data.DataLoader([batch(n) for n in range(4)], batch_size=None)
        lightning.Trainer(max_epochs=1, accelerator="cpu", **options).fit(module, data)
        return module.state_dict()

    close(fit(ours), fit(by_hand))
    with pytest.raises(ValueError, match="gradient_clip_val"):
        fit(ours, gradient_clip_val=0.5)


def test_accelerates_scheduler_reports_torchs_rates():
    def rates(make):
        accelerator, model, seen = (
            Accelerator(cpu=True, gradient_accumulation_steps=2),
            network(),
            [],
        )
        model, opt, scheduler = accelerator.prepare(model, *make(model))
        for step in range(6):
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, batch(step)))
                for call in (opt.step, scheduler.step, opt.zero_grad):
                    call()
                    seen.append(scheduler.get_last_lr()[0])
        return seen

    assert rates(in_chain(False)) == pytest.approx(rates(by_hand))
