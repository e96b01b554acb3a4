"""All that the built-in rules, wrappers and projections are written with, for yours too."""

from gradtx.api.routing import chain, freeze, masked, partition, store_state
from gradtx.api.rule import Descent, Follower, Gate, MatrixRule, Rule, TreeRule, rules_of
from gradtx.api.transform import Transform, clean_transform
from gradtx.core.declarations import Along, Input, Role
from gradtx.core.hyper import (
    ANY,
    Adaptive,
    Hyper,
    ScheduleRecord,
    Seed,
    as_scalar,
    checked,
    choice,
    flag,
    hyper,
    hyperparameters_of,
    is_fixed,
    is_scheduled,
    is_zero,
    seed_field,
    seed_now,
    value_at,
    whole,
)
from gradtx.core.record import call_text, cleaned, replace, required, vouch_for
from gradtx.core.rules.base import Step, defines
from gradtx.core.rules.maths import Norm, Sum, finite_part, safe_div, safe_pow, safe_sqrt
from gradtx.core.rules.matrices import Blocks, blocks_field
from gradtx.core.rules.objective import Objective
from gradtx.core.rules.view import View
from gradtx.core.secret import SecretKey, secret_field, unpickled_key
from gradtx.core.select import Labels, Selector, labels_field, selector_field, selectors_field
from gradtx.core.tensors.device import CPU, moved, scalar_device
from gradtx.core.tensors.form import (
    cast,
    from_local,
    is_sharded,
    sharded_like,
    to_local,
    working,
    working_dtype,
)
from gradtx.core.tensors.noise import Noise
from gradtx.core.tensors.shards import replicas_field, shard_for
from gradtx.core.tensors.storage import dither, dither_offset, power_of_two, rounded
from gradtx.core.torch_private import is_transformed
from gradtx.core.trees.leaves import (
    Flat,
    flatten,
    flatten_tensors,
    is_trainable,
    listing,
    real_leaves_only,
)
from gradtx.core.trees.weights import copied_like
from gradtx.ranks.collectives import all_reduce, world_size

__all__ = [
    "ANY",
    "CPU",
    "Adaptive",
    "Along",
    "Blocks",
    "Descent",
    "Flat",
    "Follower",
    "Gate",
    "Hyper",
    "Input",
    "Labels",
    "MatrixRule",
    "Noise",
    "Norm",
    "Objective",
    "Role",
    "Rule",
    "ScheduleRecord",
    "SecretKey",
    "Seed",
    "Selector",
    "Step",
    "Sum",
    "Transform",
    "TreeRule",
    "View",
    "all_reduce",
    "as_scalar",
    "blocks_field",
    "call_text",
    "cast",
    "chain",
    "checked",
    "choice",
    "clean_transform",
    "cleaned",
    "copied_like",
    "defines",
    "dither",
    "dither_offset",
    "finite_part",
    "flag",
    "flatten",
    "flatten_tensors",
    "freeze",
    "from_local",
    "hyper",
    "hyperparameters_of",
    "is_fixed",
    "is_scheduled",
    "is_sharded",
    "is_trainable",
    "is_transformed",
    "is_zero",
    "labels_field",
    "listing",
    "masked",
    "moved",
    "partition",
    "power_of_two",
    "real_leaves_only",
    "replace",
    "replicas_field",
    "required",
    "rounded",
    "rules_of",
    "safe_div",
    "safe_pow",
    "safe_sqrt",
    "scalar_device",
    "secret_field",
    "seed_field",
    "seed_now",
    "selector_field",
    "selectors_field",
    "shard_for",
    "sharded_like",
    "store_state",
    "to_local",
    "unpickled_key",
    "value_at",
    "vouch_for",
    "whole",
    "working",
    "working_dtype",
    "world_size",
]
