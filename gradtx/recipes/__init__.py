"""Whole training set-ups, each a few lines of the public stages."""

from gradtx.recipes.chains import clipped_adam, clipped_adamw, dual_optimizer, marked, proximal
from gradtx.recipes.scheduled import ScheduledOptimizer, scheduled_chain
from gradtx.recipes.towers import create_optimizer, tower_chain

__all__ = [
    "ScheduledOptimizer",
    "clipped_adam",
    "clipped_adamw",
    "create_optimizer",
    "dual_optimizer",
    "marked",
    "proximal",
    "scheduled_chain",
    "tower_chain",
]
