"""gradtx: optimizers for PyTorch as chains of pure gradient transforms."""

import typing as _typing

from gradtx import kit, recipes
from gradtx.adapter.optimizer import Optimizer
from gradtx.addons.factory import optimizer_class
from gradtx.addons.scheduler import PassiveLR
from gradtx.addons.wrap import wrap
from gradtx.api.custom import transform
from gradtx.api.evaluation import eval_params, master_params
from gradtx.api.inplace import inplace_step
from gradtx.api.routing import chain, freeze, masked, partition, store_state
from gradtx.api.rule import Descent, Follower, Gate, MatrixRule, Rule, TreeRule
from gradtx.api.transform import Transform
from gradtx.api.update import interpreting
from gradtx.bilevel.implicit import implicit
from gradtx.combine.averaging import average_params, lookahead, mechanize, schedule_free
from gradtx.combine.gates import accumulate, skip_large_updates, skip_nonfinite
from gradtx.combine.graft import graft
from gradtx.combine.insert import insert_after_clipping
from gradtx.combine.precision import keep_master_weights, round_stochastically
from gradtx.combine.qk_clip import qk_clip
from gradtx.combine.sam import sam
from gradtx.combine.selective import cautious, conditionally_mask, conditionally_transform
from gradtx.combine.spikes import skip_spikes
from gradtx.core.declarations import Along, Input
from gradtx.core.deterministic import deterministic
from gradtx.core.hidden import hidden_matrices
from gradtx.core.hyper import Hyper, Schedule, hyper
from gradtx.core.record import Record as _Record, vouch_for_subclasses as _vouch_for_subclasses
from gradtx.core.rules.maths import Norm, Sum, safe_sqrt
from gradtx.core.rules.view import View
from gradtx.core.select import by_param_group, label, weight_decay_mask
from gradtx.core.spelling import missing_name as _missing_name
from gradtx.core.trees.arithmetic import apply_updates, global_norm, incremental_update
from gradtx.core.trees.leaves import detach, params_of
from gradtx.inspection.report import Inspection
from gradtx.presets.contrib import (
    acprop,
    ademamix,
    adopt,
    cocob,
    dadapt_adamw,
    dog,
    dowg,
    dpsgd,
    madgrad,
    momo,
    momo_adam,
    prodigy,
    schedule_free_adamw,
    schedule_free_sgd,
    simplified_ademamix,
)
from gradtx.presets.curvature import lbfgs, sophia
from gradtx.presets.matrix import adafactor, adam_mini, galore, muon, normuon, shampoo, sm3, soap
from gradtx.presets.optax import (
    adabelief,
    adamaxw,
    adan,
    fromage,
    lamb,
    lars,
    lion,
    nadamw,
    noisy_sgd,
    novograd,
    optimistic_adam,
    optimistic_gradient_descent,
    polyak_sgd,
    sign_sgd,
    signum,
    yogi,
)
from gradtx.presets.stable import stable_adamw
from gradtx.presets.torch_optim import (
    adadelta,
    adagrad,
    adam,
    adamax,
    adamw,
    asgd,
    nadam,
    radam,
    rmsprop,
    rprop,
    sgd,
    sparse_adam,
)
from gradtx.projections.boxes import (
    projection_box,
    projection_hypercube,
    projection_linf_ball,
    projection_non_negative,
)
from gradtx.projections.linear import projection_halfspace, projection_hyperplane, projection_vector
from gradtx.projections.norms import (
    projection_l1_ball,
    projection_l1_sphere,
    projection_l2_ball,
    projection_l2_sphere,
    projection_simplex,
)
from gradtx.projections.stage import project_params
from gradtx.schedules.cosine import (
    cosine_decay_schedule,
    sgdr_schedule,
    warmup_cosine_decay_schedule,
)
from gradtx.schedules.exponential import exponential_decay, warmup_exponential_decay_schedule
from gradtx.schedules.onecycle import cosine_onecycle_schedule, linear_onecycle_schedule
from gradtx.schedules.piecewise import (
    join_schedules,
    piecewise_constant_schedule,
    piecewise_interpolate_schedule,
)
from gradtx.schedules.plateau import reduce_on_plateau
from gradtx.schedules.polynomial import (
    constant_schedule,
    linear_schedule,
    noam_schedule,
    polynomial_schedule,
)
from gradtx.schedules.warmup import (
    inverse_sqrt_schedule,
    warmup_constant_schedule,
    warmup_stable_decay_schedule,
)
from gradtx.state.schema import State
from gradtx.transforms.adagrad import scale_by_madgrad, scale_by_rss
from gradtx.transforms.adam import scale_by_adam, scale_by_radam
from gradtx.transforms.adam_variants import (
    scale_by_acprop,
    scale_by_adamax,
    scale_by_adopt,
    scale_by_belief,
    scale_by_nadam,
    scale_by_novograd,
    scale_by_sparse_adam,
    scale_by_stable_adamw,
    scale_by_yogi,
)
from gradtx.transforms.basic import identity, set_to_zero, stateless, track_norm
from gradtx.transforms.clipping import (
    clip,
    clip_by_block_rms,
    clip_by_global_norm,
    clip_by_group_norm,
    zero_nans,
)
from gradtx.transforms.distance import (
    scale_by_cocob,
    scale_by_dadapt_adamw,
    scale_by_dog,
    scale_by_dowg,
    scale_by_prodigy,
)
from gradtx.transforms.extra_moments import (
    scale_by_adan,
    scale_by_ademamix,
    scale_by_simplified_ademamix,
)
from gradtx.transforms.factored import scale_by_adafactor, scale_by_adam_mini, scale_by_sm3
from gradtx.transforms.inputs import add_input, scale_by_input
from gradtx.transforms.lbfgs import scale_by_lbfgs
from gradtx.transforms.linesearch import scale_by_backtracking_linesearch, scale_by_zoom_linesearch
from gradtx.transforms.low_rank import scale_by_galore
from gradtx.transforms.momentum import ema, scale_by_asgd, scale_by_optimistic_gradient, trace
from gradtx.transforms.muon import scale_by_muon, scale_by_normuon
from gradtx.transforms.noise import add_noise, clip_per_example, differentially_private_aggregate
from gradtx.transforms.penalties import (
    add_decayed_weights,
    add_proximal_term,
    keep_params_nonnegative,
    l1_proximal_step,
)
from gradtx.transforms.polyak import scale_by_momo, scale_by_momo_adam, scale_by_polyak
from gradtx.transforms.rms import scale_by_adadelta, scale_by_rms
from gradtx.transforms.scaling import (
    layerwise_lr_decay,
    normalize_by_update_norm,
    scale,
    scale_by_leaf,
    scale_by_lr,
    scale_by_schedule,
)
from gradtx.transforms.shampoo import scale_by_shampoo, scale_by_soap
from gradtx.transforms.signs import scale_by_lion, scale_by_rprop, scale_by_sign
from gradtx.transforms.sophia import scale_by_sophia
from gradtx.transforms.spikes import clip_spikes
from gradtx.transforms.trust import scale_by_fromage, scale_by_trust_ratio
from gradtx.transforms.unitwise import adaptive_grad_clip, centralize

__version__ = "0.1.0"

__all__ = [
    "Along",
    "Descent",
    "Follower",
    "Gate",
    "Hyper",
    "Input",
    "Inspection",
    "MatrixRule",
    "Norm",
    "Optimizer",
    "PassiveLR",
    "Rule",
    "Schedule",
    "State",
    "Sum",
    "Transform",
    "TreeRule",
    "View",
    "accumulate",
    "acprop",
    "adabelief",
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adam_mini",
    "adamax",
    "adamaxw",
    "adamw",
    "adan",
    "adaptive_grad_clip",
    "add_decayed_weights",
    "add_input",
    "add_noise",
    "add_proximal_term",
    "ademamix",
    "adopt",
    "apply_updates",
    "asgd",
    "average_params",
    "by_param_group",
    "cautious",
    "centralize",
    "chain",
    "clip",
    "clip_by_block_rms",
    "clip_by_global_norm",
    "clip_by_group_norm",
    "clip_per_example",
    "clip_spikes",
    "cocob",
    "conditionally_mask",
    "conditionally_transform",
    "constant_schedule",
    "cosine_decay_schedule",
    "cosine_onecycle_schedule",
    "dadapt_adamw",
    "detach",
    "deterministic",
    "differentially_private_aggregate",
    "dog",
    "dowg",
    "dpsgd",
    "ema",
    "eval_params",
    "exponential_decay",
    "freeze",
    "fromage",
    "galore",
    "global_norm",
    "graft",
    "hidden_matrices",
    "hyper",
    "identity",
    "implicit",
    "incremental_update",
    "inplace_step",
    "insert_after_clipping",
    "interpreting",
    "inverse_sqrt_schedule",
    "join_schedules",
    "keep_master_weights",
    "keep_params_nonnegative",
    "kit",
    "l1_proximal_step",
    "label",
    "lamb",
    "lars",
    "layerwise_lr_decay",
    "lbfgs",
    "linear_onecycle_schedule",
    "linear_schedule",
    "lion",
    "lookahead",
    "madgrad",
    "masked",
    "master_params",
    "mechanize",
    "momo",
    "momo_adam",
    "muon",
    "nadam",
    "nadamw",
    "noam_schedule",
    "noisy_sgd",
    "normalize_by_update_norm",
    "normuon",
    "novograd",
    "optimistic_adam",
    "optimistic_gradient_descent",
    "optimizer_class",
    "params_of",
    "partition",
    "piecewise_constant_schedule",
    "piecewise_interpolate_schedule",
    "polyak_sgd",
    "polynomial_schedule",
    "prodigy",
    "project_params",
    "projection_box",
    "projection_halfspace",
    "projection_hypercube",
    "projection_hyperplane",
    "projection_l1_ball",
    "projection_l1_sphere",
    "projection_l2_ball",
    "projection_l2_sphere",
    "projection_linf_ball",
    "projection_non_negative",
    "projection_simplex",
    "projection_vector",
    "qk_clip",
    "radam",
    "recipes",
    "reduce_on_plateau",
    "rmsprop",
    "round_stochastically",
    "rprop",
    "safe_sqrt",
    "sam",
    "scale",
    "scale_by_acprop",
    "scale_by_adadelta",
    "scale_by_adafactor",
    "scale_by_adam",
    "scale_by_adam_mini",
    "scale_by_adamax",
    "scale_by_adan",
    "scale_by_ademamix",
    "scale_by_adopt",
    "scale_by_asgd",
    "scale_by_backtracking_linesearch",
    "scale_by_belief",
    "scale_by_cocob",
    "scale_by_dadapt_adamw",
    "scale_by_dog",
    "scale_by_dowg",
    "scale_by_fromage",
    "scale_by_galore",
    "scale_by_input",
    "scale_by_lbfgs",
    "scale_by_leaf",
    "scale_by_lion",
    "scale_by_lr",
    "scale_by_madgrad",
    "scale_by_momo",
    "scale_by_momo_adam",
    "scale_by_muon",
    "scale_by_nadam",
    "scale_by_normuon",
    "scale_by_novograd",
    "scale_by_optimistic_gradient",
    "scale_by_polyak",
    "scale_by_prodigy",
    "scale_by_radam",
    "scale_by_rms",
    "scale_by_rprop",
    "scale_by_rss",
    "scale_by_schedule",
    "scale_by_shampoo",
    "scale_by_sign",
    "scale_by_simplified_ademamix",
    "scale_by_sm3",
    "scale_by_soap",
    "scale_by_sophia",
    "scale_by_sparse_adam",
    "scale_by_stable_adamw",
    "scale_by_trust_ratio",
    "scale_by_yogi",
    "scale_by_zoom_linesearch",
    "schedule_free",
    "schedule_free_adamw",
    "schedule_free_sgd",
    "set_to_zero",
    "sgd",
    "sgdr_schedule",
    "shampoo",
    "sign_sgd",
    "signum",
    "simplified_ademamix",
    "skip_large_updates",
    "skip_nonfinite",
    "skip_spikes",
    "sm3",
    "soap",
    "sophia",
    "sparse_adam",
    "stable_adamw",
    "stateless",
    "store_state",
    "trace",
    "track_norm",
    "transform",
    "warmup_constant_schedule",
    "warmup_cosine_decay_schedule",
    "warmup_exponential_decay_schedule",
    "warmup_stable_decay_schedule",
    "weight_decay_mask",
    "wrap",
    "yogi",
    "zero_nans",
]

_vouch_for_subclasses(_Record)

if not _typing.TYPE_CHECKING:  # A type checker would take it to mean that any name exists.

    def __getattr__(name):
        raise _missing_name(name)
