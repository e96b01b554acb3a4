"""What holds for every transform."""

import copy
import inspect
import pickle

import optree
import pytest
import torch

import gradtx as gtx
from tests.catalogue import MODULES, ROWS, every_row, sampled_rows
from tests.ways import (
    F64,
    SHAPES,
    WAYS,
    Pure,
    cloned,
    close,
    identical,
    over,
    over_sets,
    random_tree,
)

BY_PROGRAM = {name: way for name, way in WAYS.items() if name != "pure"}
NOT_TRANSFORMS = {
    *("apply_updates", "by_param_group", "detach", "deterministic", "eval_params", "global_norm"),
    *("hyper", "incremental_update", "inplace_step", "insert_after_clipping", "interpreting"),
    *("hidden_matrices", "implicit", "kit", "label", "master_params"),
    *("optimizer_class", "params_of", "recipes", "safe_sqrt", "weight_decay_mask", "wrap"),
    *(name for name in gtx.__all__ if name[0].isupper()),
}


def test_the_catalogue_is_complete():
    functions = {name for name in gtx.__all__ if name.startswith("projection_")}
    assert set(gtx.__all__) - NOT_TRANSFORMS - functions == {k.partition("-")[0] for k in ROWS}


@sampled_rows
def test_update_is_pure(row):
    run = Pure(row.tx, random_tree())
    for grads in row.gradients(4):
        arguments = grads, run.state, run.params
        before = cloned(arguments)
        identical(row.tx.update(*arguments, **row.inputs), row.tx.update(*before, **row.inputs))
        identical(arguments, before)
        run.step(grads, **row.inputs)


@every_row
def test_state_does_not_alias_the_arguments(row):
    run = Pure(row.tx, random_tree())
    for grads in row.gradients(2, gaps=False):
        params = run.params = cloned(run.params)
        run.step(grads, **row.inputs)
        before = cloned(run.state)
        for tensor in (*grads.values(), *params.values()):
            tensor.mul_(2)
        identical(run.state, before)


@every_row
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.cases(200)
def test_state_keeps_its_structure_and_is_16_bit_only_if_asked(row, dtype):
    def forms(state):
        return optree.tree_map(lambda t: (t.shape, t.dtype), state)

    run = Pure(row.tx, random_tree(dtype=dtype))
    first = forms(run.state)
    for grads in row.gradients(3, dtype=dtype):
        assert all(p.dtype == dtype for p in run.step(grads, **row.inputs).values())
        assert forms(run.state) == first
    narrow = {t.dtype for t in optree.tree_leaves(run.state)} & {torch.bfloat16, torch.float16}
    assert narrow == ({torch.bfloat16} if row.narrow else set())


@sampled_rows
def test_the_default_dtype_plays_no_part(row):
    def final():
        run = Pure(row.tx, random_tree(dtype=torch.float32))
        return [run.step(g, **row.inputs) for g in grads][-1]

    grads = list(row.gradients(7, dtype=torch.float32))
    expected = final()
    torch.set_default_dtype(F64)
    try:
        identical(final(), expected)
    finally:
        torch.set_default_dtype(torch.float32)


@every_row
@over_sets(BY_PROGRAM, usual=("adapter", "adapter-fused", "pure-fused"))
def test_a_program_follows_the_direct_way(row, ways):
    shapes = {**SHAPES, "text.big": (131, 129)}
    reference = Pure(row.tx, random_tree(shapes))
    runs = {name: way(row.tx, random_tree(shapes)) for name, way in ways.items()}
    for grads in row.gradients(8, shapes):
        before = cloned(grads)
        expected, metrics = reference.step(grads, **row.inputs), reference.metrics()
        for name, run in runs.items():
            close(run.step(grads, **row.inputs), expected, 1e-9, name)
            close(run.metrics(), metrics, 1e-9, name)
        identical(grads, before)


@every_row
@over(WAYS, usual=["adapter-fused"])
def test_resume_is_bit_exact(row, way):
    straight, resumed = (way(row.tx, random_tree(dtype=torch.float32)) for _ in range(2))
    for step, grads in enumerate(row.gradients(7, dtype=torch.float32)):
        if step in (0, 3):
            resumed.resume()
        identical(resumed.step(grads, **row.inputs), straight.step(grads, **row.inputs))
    identical(resumed.state, straight.state)


@every_row
def test_a_transform_is_immutable_data(row):
    tx = row.tx
    for twin in (row.make(0.2), copy.deepcopy(tx), pickle.loads(pickle.dumps(tx))):
        assert twin == tx and hash(twin) == hash(tx) and repr(twin) == repr(tx)
    assert row.make(0.3) != tx
    assert row.make(torch.tensor(0.2)) == row.make(torch.tensor(0.2))
    with pytest.raises(AttributeError, match="immutable"):
        tx.anything = 1
    source = repr(tx)
    functions = {k: f for m in MODULES for k, f in inspect.getmembers(m, inspect.isfunction)}
    for name, function in functions.items():
        source = source.replace(repr(function), name)
    source = source.replace("<secret>", "5" if "aggregate" in source else "0")  # The rows' seeds.
    assert eval(source, {**vars(gtx), **functions, "inf": float("inf")}) == tx


@every_row
def test_describe_names_every_leaf(row):
    table = row.tx.describe(random_tree())
    assert all(path in table for path in SHAPES)
