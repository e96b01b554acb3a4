"""Runs the real Optax on the same numbers as a gradtx chain."""

import jax
import numpy as np
import optax
import torch

from tests.ways import Together, gradients, placed, random_tree

jax.config.update("jax_enable_x64", True)
# On leaves this small, optimizing the code takes far longer than running it.
jax.config.update("jax_disable_most_optimizations", True)

RANKS = {"scalar": (), "vector": (5,), "matrix": (4, 6), "cube": (3, 4, 2), "conv": (4, 3, 2, 2)}


def to_jax(tree):
    return {path: jax.device_put(leaf.detach().cpu().numpy().copy()) for path, leaf in tree.items()}


def to_torch(tree):
    return {path: placed(torch.from_numpy(np.array(leaf))) for path, leaf in tree.items()}


def matches_optax(way, ours, theirs, shapes=RANKS, loss=False):
    runs, state, params = all_match_optax({"ours": way}, ours, theirs, shapes, loss)
    return runs["ours"], state, params


def all_match_optax(ways, ours, theirs, shapes=RANKS, loss=False):
    """50 float64 steps on a noisy bowl, within 1e-9. With `loss`, both get its value."""

    @jax.jit
    def step(grads, state, params, **inputs):
        updates, state = theirs.update(grads, state, params, **inputs)
        return optax.apply_updates(params, updates), state

    together, params = Together(ways, ours, random_tree(shapes)), to_jax(random_tree(shapes))
    # From an int32 count, JAX would work out schedules and roots in float32.
    state = jax.tree.map(lambda t: t.astype(int) if t.dtype == "int32" else t, theirs.init(params))
    for noise in gradients(50, shapes, gaps=False):
        grads = {path: p + 0.3 * noise[path] for path, p in to_torch(params).items()}
        value = float(sum(g.square().sum() for g in grads.values()) / 2)
        together.step(grads, **({"loss": value} if loss else {}))
        params, state = step(to_jax(grads), state, params, **({"value": value} if loss else {}))
    together.reached(to_torch(params), 1e-9)
    return together.runs, state, params
