"""gradtx: optimizers for PyTorch as chains of pure gradient transforms."""

from gradtx import recipes
from gradtx.adapter.factory import optimizer_class
from gradtx.adapter.optimizer import Optimizer
from gradtx.adapter.scheduler import PassiveLR
from gradtx.adapter.wrap import wrap
from gradtx.combine.gates import accumulate, skip_nonfinite
from gradtx.combine.insert import insert_after_clipping
from gradtx.combine.routing import chain, freeze, masked, partition
from gradtx.core.custom import transform
from gradtx.core.hyper import Hyper, hyper
from gradtx.core.maths import Norm, Sum, safe_sqrt
from gradtx.core.rule import Rule
from gradtx.core.select import by_param_group, label, weight_decay_mask
from gradtx.core.transform import Transform
from gradtx.core.tree import apply_updates, detach, params_of
from gradtx.engine.inplace import inplace_step
from gradtx.presets.torch_optim import adadelta, adam, adamw, radam, rmsprop, sgd
from gradtx.schedules.cosine import cosine_decay_schedule, warmup_cosine_decay_schedule
from gradtx.schedules.plateau import reduce_on_plateau
from gradtx.schedules.polynomial import linear_schedule, noam_schedule
from gradtx.transforms.adam import scale_by_adam, scale_by_radam
from gradtx.transforms.clipping import clip_by_global_norm, clip_by_group_norm
from gradtx.transforms.momentum import trace
from gradtx.transforms.penalties import add_decayed_weights, add_proximal_term
from gradtx.transforms.rms import scale_by_adadelta, scale_by_rms
from gradtx.transforms.scaling import scale, scale_by_lr

__version__ = "0.1.0"

__all__ = [
    "Hyper",
    "Norm",
    "Optimizer",
    "PassiveLR",
    "Rule",
    "Sum",
    "Transform",
    "accumulate",
    "adadelta",
    "adam",
    "adamw",
    "add_decayed_weights",
    "add_proximal_term",
    "apply_updates",
    "by_param_group",
    "chain",
    "clip_by_global_norm",
    "clip_by_group_norm",
    "cosine_decay_schedule",
    "detach",
    "freeze",
    "hyper",
    "inplace_step",
    "insert_after_clipping",
    "label",
    "linear_schedule",
    "masked",
    "noam_schedule",
    "optimizer_class",
    "params_of",
    "partition",
    "radam",
    "recipes",
    "reduce_on_plateau",
    "rmsprop",
    "safe_sqrt",
    "scale",
    "scale_by_adadelta",
    "scale_by_adam",
    "scale_by_lr",
    "scale_by_radam",
    "scale_by_rms",
    "sgd",
    "skip_nonfinite",
    "trace",
    "transform",
    "warmup_cosine_decay_schedule",
    "weight_decay_mask",
    "wrap",
]
