"""Callbacks for Lightning."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer, callbacks
from lightning.pytorch.callbacks import (
    BatchSizeFinder,
    GradientAccumulationScheduler,
    LearningRateFinder,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from gradtx.addons.unwrapping import chains_in, route_of
from gradtx.integrations import conflicts
from gradtx.integrations.conflicts import Setting
from gradtx.integrations.feeding import BY_HAND, Feeder, clean_monitor, missing_metric
from gradtx.integrations.metrics import plain_metrics

__all__ = ["EvaluationWeights", "GradtxCallback"]

# Older releases of Lightning lack the second.
_AVERAGING = (StochasticWeightAveraging, getattr(callbacks, "WeightAveraging", ()))


def _set_mode(optimizers: Sequence[Optimizer], mode: str) -> None:
    for optimizer in optimizers:
        if hasattr(optimizer, mode):
            getattr(optimizer, mode)()


class _BeforeSaving:
    """A hook on the module's `state_dict`. A callback is not told of a save of the weights only."""

    def __init__(self) -> None:
        #: Empty during a batch, when whoever asks for the weights must not disturb them.
        self.optimizers: Sequence[Optimizer] = ()

    def __call__(self, *_: object) -> None:
        _set_mode(self.optimizers, "eval")

    def __reduce__(self) -> tuple[type[_BeforeSaving], tuple[()]]:
        return _BeforeSaving, ()  # A copy of the module has nothing to do with the optimizers.


class EvaluationWeights(Callback):
    """Validates and saves the weights that `opt.eval()` gives, and trains on the others.

    The model keeps them after `fit`. A checkpoint holds both, so resuming is exact.
    `GradtxCallback` does this too, and more.
    """

    def __init__(self) -> None:
        self._saving = _BeforeSaving()
        self._hook: RemovableHandle | None = None

    def _swapped(self, trainer: Trainer) -> Sequence[Optimizer]:
        return trainer.optimizers

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._hook = pl_module.register_state_dict_pre_hook(self._saving)

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._saving.optimizers = ()
        _set_mode(self._swapped(trainer), "train")

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._saving.optimizers = self._swapped(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _set_mode(self._swapped(trainer), "eval")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _set_mode(self._swapped(trainer), "eval")
        self._unhook()

    def on_exception(self, *_: Any, **__: Any) -> None:
        self._unhook()

    def _unhook(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        self._hook, self._saving.optimizers = None, ()


class GradtxCallback(EvaluationWeights):
    """All that a chain needs from Lightning. Optimizers without a chain are left alone.

    - It logs `opt.metrics()` every `log_every_n_steps`, as `gradtx/grad_norm` and so on. Several
      chains are `gradtx_0/`, `gradtx_1/`, in the order of the optimizers.
    - It feeds `reduce_on_plateau` after each validation of `fit`, or without validation after each
      epoch. A checkpoint that `ModelCheckpoint` has saved earlier in that step is written again.
    - It validates and saves the evaluation weights, as `EvaluationWeights` does.
    - Before training, it refuses what fights the chain: a second clip, schedule, accumulation or
      weight average, and `lr_find` where the chain schedules the rate.

    Args:
        monitor: The name under which the module logs the plateau's metric. The ranks' values are
            averaged.
    """

    def __init__(self, monitor: str | None = None) -> None:
        super().__init__()
        self.monitor = clean_monitor(monitor)
        self._feeder: Feeder | None = None
        #: The `global_step` of the last metric. A resumed run may repeat its last validation.
        self._fed_at: int | None = None
        self._saved_at: int | None = None

    def _swapped(self, trainer: Trainer) -> Sequence[Optimizer]:
        return [optimizer for optimizer in trainer.optimizers if chains_in([optimizer])]

    def state_dict(self) -> dict[str, Any]:
        return {"fed_at": self._fed_at}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._fed_at = state_dict["fed_at"]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._fed_at = self._saved_at = None
        # Lightning puts the finders first, and they train in `on_fit_start`, without callbacks.
        if _callbacks(trainer, (LearningRateFinder, BatchSizeFinder)):
            others = [
                callback for callback in _callbacks(trainer, Callback) if callback is not self
            ]
            trainer.callbacks = [self, *others]  # type: ignore[attr-defined]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _refuse_conflicts(trainer)
        feeder = Feeder(trainer.optimizers, _schedulers(trainer))
        if feeder.is_needed and self.monitor is None:
            raise _no_monitor()
        feeder.announce(True)
        self._feeder = feeder

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        super().on_train_batch_end(trainer)
        # Lightning has no public way to ask these. Its own callbacks ask in the same way.
        if not (trainer.loggers and trainer._logger_connector.should_update_logs):
            return
        loop = trainer.fit_loop.epoch_loop
        if not loop._should_accumulate() and (
            found := plain_metrics(chains_in(trainer.optimizers))
        ):
            for logger in trainer.loggers:
                logger.log_metrics(dict(found), step=loop._batches_that_stepped)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._feed(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not (trainer.enable_validation and any(trainer.num_val_batches)):
            self._feed(trainer)

    def on_save_checkpoint(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._saved_at = trainer.global_step

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop_feeding()

    def on_exception(self, *_: Any, **__: Any) -> None:
        super().on_exception()
        self._stop_feeding()

    def _feed(self, trainer: Trainer) -> None:
        if trainer.state.fn != "fit" or self._fed_at == trainer.global_step:
            return
        if self._feeder is None or not self._feeder.is_needed:
            return
        if self.monitor is None:
            raise _no_monitor()
        if self.monitor not in trainer.callback_metrics:
            raise missing_metric(self.monitor, trainer.callback_metrics)
        metric = trainer.callback_metrics[self.monitor].to(trainer.strategy.root_device, copy=True)
        self._feeder.feed(float(trainer.strategy.reduce(metric, reduce_op="mean")))
        self._fed_at = trainer.global_step
        if self._saved_at == trainer.global_step:
            _save_again(trainer)

    def _stop_feeding(self) -> None:
        if self._feeder is not None:
            self._feeder.announce(False)
        self._feeder = None


def _save_again(trainer: Trainer) -> None:
    """A save by steps comes before that step's validation, which a resumed run would skip."""
    if trainer.fit_loop.epoch_loop._should_accumulate():
        return
    for saver in _callbacks(trainer, ModelCheckpoint):
        if saver._last_global_step_saved != trainer.global_step or saver.save_weights_only:
            continue
        newest = saver.best_model_path if saver.monitor is None and saver.save_top_k else ""
        for path in sorted({newest, saver._last_checkpoint_saved} - {""}):
            trainer.save_checkpoint(path)


def _no_monitor() -> ValueError:
    return ValueError(
        "the chain waits for a metric, as reduce_on_plateau does. Name one that the module logs, "
        f"as in GradtxCallback(monitor='val_loss'); or, {BY_HAND}"
    )


def _callbacks(trainer: Trainer, kind: Any) -> list[Any]:
    return [one for one in trainer.callbacks if isinstance(one, kind)]  # type: ignore[attr-defined]


def _schedulers(trainer: Trainer) -> list[Any]:
    return [config.scheduler for config in trainer.lr_scheduler_configs]


def _refuse_conflicts(trainer: Trainer) -> None:
    chains = chains_in(trainer.optimizers)
    if trainer.gradient_clip_val:
        name = f"Trainer(gradient_clip_val={trainer.gradient_clip_val})"
        conflicts.refuse_clip(chains, Setting(name, "leave gradient_clip_val out"))
    if trainer.accumulate_grad_batches > 1:
        name = f"Trainer(accumulate_grad_batches={trainer.accumulate_grad_batches})"
        conflicts.refuse_accumulation(chains, Setting(name, "leave accumulate_grad_batches at 1"))
    for callback in _callbacks(trainer, GradientAccumulationScheduler):
        if callback.going_to_accumulate_grad_batches():
            setting = Setting("GradientAccumulationScheduler", "drop that callback")
            conflicts.refuse_accumulation(chains, setting)
    if getattr(trainer.precision_plugin, "scaler", None) is not None:
        conflicts.refuse_scaler(chains, Setting("The GradScaler of 16-mixed", "use bf16-mixed"))
    conflicts.refuse_schedulers(_schedulers(trainer), "return gradtx.PassiveLR(opt) in its place")

    if _callbacks(trainer, LearningRateFinder) and any(map(conflicts.schedules_rate, chains)):
        raise ValueError(
            "lr_find tries rates of its own, but a schedule or plateau in the chain sets the rate. "
            "Run Tuner.lr_find on the chain with a constant rate, and build the schedule from what "
            "it suggests, in a new Trainer"
        )
    averages = [s for chain in chains for s in route_of(chain).stages if s.rule.evaluates]
    if averages and (averaging := _callbacks(trainer, _AVERAGING)):
        raise ValueError(
            f"{type(averaging[0]).__name__} puts its average in the model, and the chain's "
            f"{averages[0].name} would put its own there; drop one of the two"
        )
