"""What people write in place of gradtx's own spelling: Optax's names, and numbers as text."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

#: What to use in place of each of Optax's functions.
_NAMES = {
    "MultiSteps": "accumulate(tx, every)",
    "apply_every": "accumulate(tx, every)",
    "multi_transform": "partition(txs, labels)",
    "named_chain": "chain(*txs), whose state has the stages' names as keys",
    "apply_if_finite": "skip_nonfinite(tx)",
    "skip_not_finite": "skip_nonfinite(tx)",
    "selective_transform": "chain(freeze(mask), tx)",
    "scale_by_learning_rate": "scale_by_lr(lr)",
    "inject_hyperparams": "a schedule or a 0-d tensor, which any hyperparameter takes",
    "amsgrad": "chain(scale_by_adam(amsgrad=True, max_after_correction=True), scale_by_lr(lr))",
    "scale_by_amsgrad": "scale_by_adam(amsgrad=True, max_after_correction=True)",
    "scale_by_stddev": "scale_by_rms(centered=True, eps_in_sqrt=True)",
    "scale_by_factored_rms": "scale_by_adafactor(lr)",
    "scale_by_distance_over_gradients": "scale_by_dog()",
    "optimistic_adam_v2": "optimistic_adam(lr)",
    "per_example_global_norm_clip": "clip_per_example(l2_norm_clip)",
    "stateless_with_tree_map": "stateless(fn), or a Rule with only apply",
    "with_extra_args_support": "any transform, since all take inputs by keyword",
    "value_and_grad_from_state": "deterministic(value_fn).value_and_grad",
    "LookaheadParams": "eval_params, with lookahead(tx, evaluate_slow=True)",
    "schedule_free_eval_params": "eval_params(tx, state, params)",
    "GradientTransformation": "transform(init, update), or the type Transform",
    "GradientTransformationExtraArgs": "transform(init, update), or the type Transform",
    "OptState": "State",
    "EmptyState": "{}",
    "ScalarOrSchedule": "Hyper",
    "contrib": "the same names at the top level, as in gradtx.muon",
    "tree_utils": "optree.tree_map, or global_norm",
}
#: For each of Optax's keywords, ours. The first that the callee takes is the one.
_KEYWORDS = {
    "learning_rate": ("lr",),
    "max_learning_rate": ("lr",),
    "b1": ("betas", "momentum"),
    "b2": ("betas", "beta2"),
    "b3": ("betas", "beta3"),
    "beta1": ("betas", "momentum"),
    "beta2": ("betas",),
    "beta": ("momentum",),
    "decay": ("momentum", "alpha"),
    "decay_rate": ("beta2_decay",),
    "every_k_schedule": ("every",),
    "transforms": ("txs",),
    "param_labels": ("labels",),
    "inner": ("tx",),
    "opt": ("tx",),
    "fast_optimizer": ("tx",),
    "base_optimizer": ("tx",),
    "weight_decay_mask": ("mask", "decay_mask"),
    "weight_decay_rate": ("weight_decay",),
    "key": ("seed",),
    "value": ("loss",),
}


def missing_name(name: str) -> AttributeError:
    """The error for a name that gradtx does not have."""
    ours = f"; for Optax's {name}, use {_NAMES[name]}" if name in _NAMES else ""
    return AttributeError(f"module 'gradtx' has no attribute {name!r}{ours}")


def keyword_hints(given: Iterable[str], taken: Collection[str]) -> str:
    """The end of an error message: our spelling of each of Optax's keywords among those given."""
    hints = ""
    for name in [name for name in given if name not in taken]:
        if ours := next((ours for ours in _KEYWORDS.get(name, ()) if ours in taken), None):
            form = "part of the tuple " if ours == "betas" else ""
            hints += f"; Optax's {name}= is {form}{ours}= here"
    return hints


class TextForNumber(TypeError, ValueError):
    """A number has come as text."""


def refuse_text(value: object, where: str) -> None:
    if isinstance(value, str) and re.fullmatch(r"\s*[-+]?\.?\d[\d_.]*([eE][-+]?\d+)?\s*", value):
        raise TextForNumber(
            f"{where} must be a number, but got the text {value!r}. YAML reads 1e-3 as text: "
            "write 1.0e-3, without quotes, or pass float(...)"
        )
