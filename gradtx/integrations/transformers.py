"""A callback for Hugging Face's `Trainer`."""

from __future__ import annotations

from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

__all__ = ["EvaluationWeights"]


class EvaluationWeights(TrainerCallback):
    """Saves the weights that `opt.eval()` gives, which are those that `Trainer` evaluates.

    The model keeps them after `train`. A checkpoint holds both, so resuming is exact. `Trainer`
    itself calls `opt.train()` before each batch.
    """

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if control.should_save or control.should_evaluate:
            kwargs["optimizer"].eval()

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # Not in on_train_end: by then the best model may have been loaded.
        kwargs["optimizer"].eval()
