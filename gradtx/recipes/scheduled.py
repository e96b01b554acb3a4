"""An optimizer from a translation toolkit's flags, with plateau or Noam decay."""

from __future__ import annotations

import logging
from typing import Any

from torch import Tensor

from gradtx.adapter.optimizer import Optimizer
from gradtx.api.routing import chain
from gradtx.api.transform import Transform
from gradtx.core.record import vouch_for
from gradtx.presets.torch_optim import adam, adamw, sgd
from gradtx.program.choice import Fused
from gradtx.recipes.flags import number, numbers, truth, word
from gradtx.schedules.plateau import reduce_on_plateau
from gradtx.schedules.polynomial import noam_schedule
from gradtx.transforms.clipping import clip_by_global_norm

logger = logging.getLogger("gradtx.recipes")


@vouch_for
def _not_a_bias(path: str, leaf: Tensor) -> bool:
    return "bias" not in path


def scheduled_chain(
    name: str,
    lr: float = 0,
    momentum: float = 0.0,
    nesterov: bool = False,
    weight_decay: float = 0,
    gclip: float = 0,
    lr_decay: bool | str = False,
    lr_decay_factor: float = 0.1,
    lr_decay_mode: str = "min",
    lr_decay_patience: int = 10,
    lr_decay_min: float = 1e-6,
    tf_model_dim: int = 512,
    lr_warmup_steps: int = 4000,
    adam_betas: tuple[float, float] = (0.9, 0.999),
) -> Transform:
    """The chain of `ScheduledOptimizer`, for use with `functional_call`.

    >>> tx = gtx.recipes.scheduled_chain("AdamW", gclip=1.0, lr_decay="noam")
    """
    if word(name) not in ("adam", "adamw", "sgd"):
        raise ValueError(f"name must be 'adam', 'adamw' or 'sgd'; got {name!r}")
    lr, gclip = number(lr or 0, "lr"), number(gclip or 0, "gclip")
    rate: Any = lr or 1e-3  # torch's default for all three.
    if word(lr_decay) == "plateau":
        rate = reduce_on_plateau(
            rate,
            factor=number(lr_decay_factor, "lr_decay_factor"),
            patience=number(lr_decay_patience, "lr_decay_patience"),  # type: ignore[arg-type]
            mode=word(lr_decay_mode),
            min_lr=number(lr_decay_min, "lr_decay_min"),
        )
    elif word(lr_decay) == "noam":
        sizes: Any = (
            number(tf_model_dim, "tf_model_dim"),
            number(lr_warmup_steps, "lr_warmup_steps"),
        )
        rate = noam_schedule(sizes[0], sizes[1], scale=lr or 1.0)
    elif word(lr_decay) not in ("false", "none", "0", ""):
        raise ValueError(f"lr_decay must be False, 'plateau' or 'noam'; got {lr_decay!r}")

    decay: Any = {"weight_decay": number(weight_decay, "weight_decay"), "mask": _not_a_bias}
    if word(name) == "sgd":
        tx = sgd(rate, number(momentum, "momentum"), nesterov=truth(nesterov, "nesterov"), **decay)
    else:
        betas: Any = numbers(adam_betas, "adam_betas")
        tx = (adam if word(name) == "adam" else adamw)(rate, betas, **decay)
    return chain(clip_by_global_norm(gclip), tx) if gclip else tx


class ScheduledOptimizer(Optimizer):
    """Adam, AdamW or SGD by `name`, with global clipping and a decaying rate.

    `lr=0` means the optimizer's default and `gclip=0` no clipping. Names that contain `bias` get
    no decay. `lr_decay` is `False`, `"plateau"`, or `"noam"`, where `lr`, if given, is the scale.

    `momentum` and `nesterov` are for `sgd`, and `adam_betas` for the others. The `lr_decay_*` flags
    are those of `reduce_on_plateau`, and `tf_model_dim` and `lr_warmup_steps` those of
    `noam_schedule`. `lr_step(metric)` reports a validation result, returns whether the rate
    changed, and logs a change to the logger `gradtx.recipes`. `get_lr()` is the rate of the next
    update.

    >>> model = torch.nn.Linear(2, 2)
    >>> opt = gtx.recipes.ScheduledOptimizer("adam", model, lr_decay="plateau", lr_decay_patience=0)
    >>> opt.lr_step(2.5), opt.lr_step(2.5), opt.get_lr()
    (False, True, 0.0001)
    """

    def __init__(
        self,
        name: str,
        model: Any,
        lr: float = 0,
        momentum: float = 0.0,
        nesterov: bool = False,
        weight_decay: float = 0,
        gclip: float = 0,
        lr_decay: bool | str = False,
        lr_decay_factor: float = 0.1,
        lr_decay_mode: str = "min",
        lr_decay_patience: int = 10,
        lr_decay_min: float = 1e-6,
        tf_model_dim: int = 512,
        lr_warmup_steps: int = 4000,
        adam_betas: tuple[float, float] = (0.9, 0.999),
        *,
        fused: Fused = None,
    ) -> None:
        plateau = lr_decay_factor, lr_decay_mode, lr_decay_patience, lr_decay_min
        base = name, lr, momentum, nesterov, weight_decay, gclip, lr_decay
        tx = scheduled_chain(*base, *plateau, tf_model_dim, lr_warmup_steps, adam_betas)
        super().__init__(model, tx, fused=fused)
        if float(weight_decay) and "param_names" not in self.param_groups[0]:
            raise ValueError("biases are found by name; pass the model or its named_parameters()")
        self._on_plateau = word(lr_decay) == "plateau"

    def get_lr(self) -> float:
        """The rate of the next update."""
        return float(self.param_groups[0]["lr"])

    def lr_step(self, metric: float | Tensor) -> bool:
        """Report a validation result. Returns whether the rate changed."""
        before = self.get_lr()
        if self._on_plateau:
            self.observe(metric=metric)
        if self.get_lr() != before:
            logger.info("learning rate changed from %g to %g", before, self.get_lr())
        return self.get_lr() != before
