"""Callbacks for Hugging Face's `Trainer`."""

from __future__ import annotations

from typing import Any

from accelerate.utils import broadcast_object_list  # type: ignore[import-untyped]
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from gradtx.adapter.base import ChainOptimizer
from gradtx.addons.unwrapping import chains_in
from gradtx.integrations import conflicts
from gradtx.integrations.conflicts import Setting
from gradtx.integrations.feeding import BY_HAND, Feeder, clean_monitor, missing_metric
from gradtx.integrations.metrics import plain_metrics

__all__ = ["EvaluationWeights", "GradtxCallback"]


class EvaluationWeights(TrainerCallback):
    """Saves the weights that `opt.eval()` gives, which are those that `Trainer` evaluates.

    The model keeps them after `train`. A checkpoint holds both, so resuming is exact. `Trainer`
    itself calls `opt.train()` before each batch. `GradtxCallback` does this too, and more.
    """

    def _swap(self, optimizer: Any) -> None:
        optimizer.eval()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if control.should_save or control.should_evaluate:
            self._swap(kwargs["optimizer"])

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # Not in on_train_end: by then the best model may have been loaded.
        self._swap(kwargs["optimizer"])


class GradtxCallback(EvaluationWeights):
    """All that a chain needs from `Trainer`. An optimizer without a chain is left alone.

    - It adds `opt.metrics()` to each log of the training loss, as `gradtx/grad_norm` and so on.
    - It feeds `reduce_on_plateau` after each evaluation that `Trainer` makes between steps. A
      checkpoint that was saved earlier in that step is written again.
    - It saves the evaluation weights, as `EvaluationWeights` does.
    - Before training, it refuses what fights the chain: a second clip, schedule or accumulation.

    Add it with `GradtxCallback().attach(trainer)`. `Trainer(callbacks=[...])` will do if
    `report_to` is "none", and then only the callbacks after it see the metrics.

    Args:
        monitor: The plateau's metric, with or without "eval_" in front. By default it is
            `metric_for_best_model`, or else the loss. All ranks get the first one's value.
    """

    def __init__(self, monitor: str | None = None) -> None:
        self.monitor = clean_monitor(monitor)
        self._is_attached = False
        self._feeder: Feeder | None = None
        #: The names of an evaluation's metrics, while the plateau's is not yet among them.
        self._reported: set[str] | None = None
        self._saved_at: int | None = None

    def attach(self, trainer: Trainer) -> None:
        """Add this callback to a trainer, so that all its loggers get the metrics.

        `Trainer` calls the loggers of `report_to` before the callbacks that it was given.
        """
        handler = trainer.callback_handler
        if self not in handler.callbacks:
            trainer.add_callback(self)
        # Only the logging goes first: the rest must know whether other callbacks ask for a save.
        if not any(isinstance(callback, _AddMetrics) for callback in handler.callbacks):
            handler.callbacks.insert(0, _AddMetrics())
        self._is_attached = True

    def _swap(self, optimizer: Any) -> None:
        if chains_in([optimizer]):
            optimizer.eval()

    def _metric_name(self, args: TrainingArguments) -> str:
        name = self.monitor or args.metric_for_best_model or "loss"
        return name if name.startswith("eval_") else f"eval_{name}"

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._stop_feeding()
        optimizer, scheduler = kwargs["optimizer"], kwargs["lr_scheduler"]
        scheduler = getattr(scheduler, "scheduler", scheduler)  # Accelerate may have wrapped it.
        chains = chains_in([optimizer])
        if not chains:
            return
        _refuse_conflicts(args, chains, scheduler)
        if args.report_to and not self._is_attached:
            raise ValueError(
                f"Trainer calls the loggers of report_to={args.report_to} before the callbacks "
                "that it was given, so they would miss the chain's metrics. In place of "
                "callbacks=[...], call GradtxCallback().attach(trainer)"
            )
        feeder = Feeder([optimizer], [scheduler])
        if feeder.is_needed:
            self._refuse_unfit_metric(args, feeder)
        feeder.announce(True)
        self._feeder = feeder

    def _refuse_unfit_metric(self, args: TrainingArguments, feeder: Feeder) -> None:
        if args.eval_strategy == "no":
            raise ValueError(
                "the chain waits for a metric, as reduce_on_plateau does, but Trainer will not "
                f"evaluate, so it would never be fed. Set eval_strategy; or, {BY_HAND}"
            )
        mode = "max" if args.greater_is_better and args.metric_for_best_model else "min"
        if self.monitor is None and feeder.modes() - {mode}:
            raise ValueError(
                f"the plateau would be fed {self._metric_name(args)!r}, of which Trainer seeks the "
                f"{mode}; give reduce_on_plateau mode={mode!r}, or name its metric with "
                "GradtxCallback(monitor=...)"
            )

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if not self._is_attached:
            _add_metrics(state, kwargs["logs"], kwargs["optimizer"])
        # An evaluation is logged while this flag still tells it from one that the user has called.
        if control.should_evaluate and self._feeder is not None and self._feeder.is_needed:
            self._reported = self._reported or set()

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self._feeder is None or self._reported is None:
            return
        name, metrics = self._metric_name(args), kwargs["metrics"]
        if name in metrics:
            self._reported = None
            self._feeder.feed(broadcast_object_list([float(metrics[name])])[0])
            # A save by steps comes before the evaluation that ends an epoch, and lacks the metric.
            control.should_save |= self._saved_at == state.global_step
        else:  # It may come with the next of several data sets.
            self._reported.update(metrics)

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._saved_at = state.global_step

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._refuse_missing_metric(args)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._refuse_missing_metric(args)
        self._stop_feeding()

    def _refuse_missing_metric(self, args: TrainingArguments) -> None:
        reported, self._reported = self._reported, None
        if reported:
            raise missing_metric(self._metric_name(args), reported)

    def _stop_feeding(self) -> None:
        if self._feeder is not None:
            self._feeder.announce(False)
        self._feeder = self._reported = self._saved_at = None


class _AddMetrics(TrainerCallback):
    """The part of an attached `GradtxCallback` that goes before the loggers."""

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        _add_metrics(state, kwargs["logs"], kwargs["optimizer"])


def _add_metrics(state: TrainerState, logs: dict[str, float], optimizer: Any) -> None:
    if "loss" not in logs:
        return
    chains = chains_in([optimizer])
    found = plain_metrics(chains)
    for entry in (logs, state.log_history[-1]):  # The history has a copy.
        entry.update(found)
        if any(chain._run_state.hooks is not None for chain in chains):
            entry.pop("grad_norm", None)  # Trainer took it after backward had freed the gradients.


def _refuse_conflicts(
    args: TrainingArguments, chains: list[ChainOptimizer], scheduler: Any
) -> None:
    if args.max_grad_norm > 0:
        name = f"Trainer's max_grad_norm={args.max_grad_norm}"
        conflicts.refuse_clip(chains, Setting(name, "set TrainingArguments(max_grad_norm=0)"))
    if args.gradient_accumulation_steps > 1:
        name = f"Trainer's gradient_accumulation_steps={args.gradient_accumulation_steps}"
        conflicts.refuse_accumulation(chains, Setting(name, "set gradient_accumulation_steps=1"))
    if args.fp16:
        conflicts.refuse_scaler(chains, Setting("The GradScaler of fp16=True", "use bf16=True"))
    way_out = "pass Trainer(optimizers=(opt, gradtx.PassiveLR(opt)))"
    conflicts.refuse_schedulers([scheduler], way_out)
