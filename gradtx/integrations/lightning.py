"""A callback for Lightning."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

__all__ = ["EvaluationWeights"]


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
    """

    def __init__(self) -> None:
        self._saving = _BeforeSaving()
        self._hook: RemovableHandle | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._hook = pl_module.register_state_dict_pre_hook(self._saving)

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._saving.optimizers = ()
        _set_mode(trainer.optimizers, "train")

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._saving.optimizers = trainer.optimizers

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _set_mode(trainer.optimizers, "eval")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _set_mode(trainer.optimizers, "eval")
        self._unhook()

    def on_exception(self, *_: Any, **__: Any) -> None:
        self._unhook()

    def _unhook(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        self._hook, self._saving.optimizers = None, ()
