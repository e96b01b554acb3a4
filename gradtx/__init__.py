"""gradtx: optimizers for PyTorch as chains of pure gradient transforms."""

from gradtx.adapter.optimizer import Optimizer
from gradtx.adapter.scheduler import PassiveLR
from gradtx.combine.gates import accumulate, skip_nonfinite
from gradtx.combine.routing import chain, freeze, masked, partition
from gradtx.core.custom import transform
from gradtx.core.hyper import Hyper, hyper
from gradtx.core.maths import Norm, Sum, safe_sqrt
from gradtx.core.rule import Rule
from gradtx.core.select import by_param_group, label, weight_decay_mask
from gradtx.core.transform import Transform
from gradtx.core.tree import apply_updates, detach, params_of
from gradtx.engine.inplace import inplace_step
from gradtx.presets.torch_optim import adam, adamw, sgd
from gradtx.schedules.cosine import cosine_decay_schedule, warmup_cosine_decay_schedule
from gradtx.schedules.polynomial import linear_schedule
from gradtx.transforms.adam import scale_by_adam
from gradtx.transforms.clipping import clip_by_global_norm, clip_by_group_norm
from gradtx.transforms.momentum import trace
from gradtx.transforms.penalties import add_decayed_weights, add_proximal_term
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
    "label",
    "linear_schedule",
    "masked",
    "params_of",
    "partition",
    "safe_sqrt",
    "scale",
    "scale_by_adam",
    "scale_by_lr",
    "sgd",
    "skip_nonfinite",
    "trace",
    "transform",
    "warmup_cosine_decay_schedule",
    "weight_decay_mask",
]
