"""Runs that change midway: another chain, other rows, a fresh start, a branch on its own."""

import copy

import optree
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import StepLR

import gradtx as gtx
from tests.adapter.training import TWINS, matrices, network, step_on, train
from tests.catalogue import ROWS
from tests.ways import Adapter, Pure, close, identical, random_tree, saved_and_loaded

HALVES = gtx.label({"a": "0.*"}, default="b")
DECAY = gtx.linear_schedule(0.1, 0.0, 10)


def reference(steps=6):
    model = network()
    opt = torch.optim.AdamW(model.parameters(), 0.1)
    return train(model, opt, range(steps), torch.optim.lr_scheduler.PolynomialLR(opt, 10).step)


ADAMW = gtx.adamw(DECAY)
MOVED = {
    "clipped": gtx.chain(gtx.clip_by_global_norm(1e9), ADAMW),
    "partition": gtx.partition({"a": ADAMW, "b": ADAMW}, HALVES),
    "labelled": gtx.chain(
        gtx.scale_by_adam(),
        gtx.add_decayed_weights(0.01),
        gtx.scale_by_lr({"a": DECAY, "b": DECAY}, HALVES),
    ),
    "wrapped": gtx.skip_nonfinite(gtx.average_params(ADAMW)),
}


@pytest.mark.parametrize("name", MOVED)
@pytest.mark.parametrize("back", [False, True])
@pytest.mark.parametrize("how", ["set_chain", "load", "carry_over"])
def test_a_stage_goes_on_wherever_it_moves(name, back, how):
    first, second = (MOVED[name], ADAMW) if back else (ADAMW, MOVED[name])
    model = network()
    opt, fresh = (gtx.Optimizer(model, tx, fused=False) for tx in (first, second))
    train(model, opt, range(3))
    if how == "set_chain":
        opt.set_chain(second)
        assert [g.get("name") for g in opt.param_groups] == [
            g.get("name") for g in fresh.param_groups
        ]
        assert not fresh.load_state_dict(opt.state_dict())
        fresh = opt
    elif how == "load":
        fresh.load_state_dict(saved_and_loaded(opt.state_dict()), strict=False)
    else:
        fresh.load_functional_state(second.carry_over(opt.functional_state(), gtx.params_of(model)))
    close(train(model, fresh, range(3, 6)), reference())


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore")
def test_every_chain_takes_all_of_its_own_state_and_of_its_branch():
    shapes = {"visual.w": (3, 2), "visual.bias": (3,), "fusion_model.w": (2, 2)}
    for row in ROWS.values():
        run = Pure(row.tx, random_tree(shapes))
        with gtx.interpreting():
            for grads in row.gradients(2, shapes, gaps=False):
                run.step(grads, **row.inputs)
        identical(row.tx.carry_over(run.state, run.params), run.state)
        branched = gtx.partition({"x": row.tx}, gtx.label({}, default="x"))
        moved = branched.carry_over(run.state, run.params)
        identical({key.removeprefix("x:"): held for key, held in moved.items()}, run.state)


@pytest.mark.parametrize(("dtype", "tol"), [("bf16", 1e-2), ("int8", 5e-2)])
def test_state_moves_into_another_storage_and_back(dtype, tol):
    run = Adapter(gtx.adam(), random_tree(), False)
    run.step(random_tree(seed=1))
    before = run.opt.functional_state()["scale_by_adam"]
    assert not run.opt.set_chain(gtx.store_state(gtx.adam(), dtype)).mismatched
    assert run.opt.functional_state()["scale_by_adam"]["m"]["visual.w"].itemsize <= 2
    run.opt.set_chain(gtx.adam())
    torch.testing.assert_close(
        run.opt.functional_state()["scale_by_adam"], before, rtol=tol, atol=1e-3
    )


def test_a_new_rule_starts_afresh_and_a_new_schedule_where_the_run_is():
    model, twin = network(), network()
    opt = gtx.Optimizer(model, gtx.sgd(0.1, 0.9), fused=False)
    train(model, opt, range(3))
    report = opt.set_chain(ADAMW)
    assert "'trace/buffer' of '0.bias'" in report.unexpected and "momentum" not in opt.defaults
    train(twin, torch.optim.SGD(twin.parameters(), 0.1, 0.9), range(3))
    close(train(model, opt, [3]), train(twin, torch.optim.AdamW(twin.parameters(), 0.1 * 0.7), [3]))


def test_groups_take_the_numbers_that_the_chain_changes():
    a, b = matrices([(1, 1), (1, 1)])
    opt = gtx.Optimizer([{"params": [a]}, {"params": [b], "weight_decay": 0.0}], gtx.adamw(1.0))
    opt.param_groups[0]["lr"], held = 0.5, opt.param_groups[0]
    report = opt.set_chain(gtx.adamw(1.0, weight_decay=0.3))
    assert [(g["lr"], g["weight_decay"]) for g in opt.param_groups] == [(0.5, 0.3), (1, 0)]
    assert report.overridden == ["parameter group 1 keeps its weight_decay=0.0, not 0.3"]
    opt.set_chain(gtx.adamw(0.25))
    assert held is opt.param_groups[0] and held["lr"] == opt.defaults["lr"] == 0.25


def test_a_refused_chain_changes_nothing():
    model = network()
    opt = gtx.Optimizer(model, ADAMW, fused=False)
    train(model, opt, range(3))
    for tx in (gtx.scale_by_adam(), gtx.adamw(mask="nothing"), gtx.adam):
        with pytest.raises((ValueError, TypeError)):
            opt.set_chain(tx)
    close(train(model, opt, range(3, 6)), reference())


def test_an_anchor_from_before_the_first_step_goes_on():
    [p] = params = matrices([(1, 1)])
    opt = gtx.Optimizer(params, gtx.recipes.proximal(gtx.adam(), 1.0))
    opt.observe(anchor=[torch.full_like(p, 5)])
    opt.set_chain(gtx.recipes.proximal(gtx.sgd(1.0), 1.0))
    assert not opt.state
    p.grad = torch.zeros_like(p)
    opt.step()
    close(p, [[5]])


def with_rows(tensor, rows, fresh=0.0):
    return torch.stack([tensor[i] if i >= 0 else tensor[0] * 0 + fresh for i in rows])


@pytest.mark.parametrize("name", ["sgd", "adam", "rmsprop", "adafactor"])
@pytest.mark.parametrize("rows", [[3, 0], [2, -1, 2, 0, 1], None])
@pytest.mark.parametrize("how", ["another object", "the same object", "wrap"])
def test_rows_go_on_as_after_surgery_on_torchs_state(name, rows, how):
    tx, make = TWINS[name]
    ours, theirs = matrices([(4, 3), (2, 2)]), matrices([(4, 3), (2, 2)])
    opt, by_hand = gtx.Optimizer(ours, tx, fused=False), make(theirs)
    opt = gtx.wrap(make(ours), gtx.ema(0.0), fused=False) if how == "wrap" else opt
    step_on(ours, opt, range(2)), step_on(theirs, by_hand, range(2))
    index, old, entry = rows or [0, 1, 2, 3, -1], ours[0], by_hand.state.pop(theirs[0])
    for params in (ours, theirs):
        params[0] = nn.Parameter(with_rows(params[0].detach(), index, 1.0))
    if how == "the same object":
        old.data, old.grad, ours[0] = ours[0].data, None, old
    if how == "wrap" and name == "adafactor":
        with pytest.raises(ValueError, match="reset_state"):
            opt.replace_param(old, ours[0], rows)
        assert opt.param_groups[0]["params"][0] is old
        return
    opt.replace_param(old, ours[0], rows)
    by_hand.param_groups[0]["params"][0] = theirs[0]
    by_hand.state[theirs[0]] = {
        k: v if k in ("step", "col_var") else with_rows(v, index) for k, v in entry.items()
    }
    step_on(ours, opt, range(2, 4)), step_on(theirs, by_hand, range(2, 4))
    close(dict(enumerate(ours)), dict(enumerate(theirs)), 1e-6)


def test_rows_of_int8_state_and_of_an_average():
    tx = gtx.average_params(gtx.store_state(gtx.adam(), "int8"), decay=0.5)
    run = Pure(tx, random_tree({"w": (5, 50)}))
    run.step(random_tree({"w": (5, 50)}, seed=1)), run.step(random_tree({"w": (5, 50)}, seed=2))
    new = {"w": with_rows(run.params["w"], [4, -1, 1], 7.0)}
    state = tx.carry_over(run.state, new, rows={"w": [4, -1, 1]})
    before, after = (
        gtx.adam().carry_over(*pair)["scale_by_adam"]
        for pair in ((run.state, run.params), (state, new))
    )
    close(after["m"]["w"], with_rows(before["m"]["w"], [4, -1, 1]), 1e-2)
    assert after["count"]["w"] == 2
    average = gtx.eval_params(tx, run.state, run.params)["w"]
    close(gtx.eval_params(tx, state, new)["w"], with_rows(average, [4, -1, 1], 7.0))


@pytest.mark.parametrize(
    ("shape", "rows", "message"),
    [
        ((4, 2), None, "first axis only"),
        ((2, 3), [0], "rows has 1 entries"),
        ((2, 3), [0, 4], "had only 4 rows"),
        ((2, 3), [0, -2], "-1 for a fresh row"),
    ],
)
def test_a_refused_replacement_changes_nothing(shape, rows, message):
    [p] = params = matrices([(4, 3)])
    opt = gtx.Optimizer(params, gtx.adam(), fused=False)
    step_on(params, opt, range(1))
    before = copy.deepcopy(opt.state_dict()["state"])
    with pytest.raises(ValueError, match=message):
        opt.replace_param(p, matrices([shape])[0], rows)
    assert opt.param_groups[0]["params"][0] is p
    identical(opt.state_dict()["state"], before)


@pytest.mark.parametrize(
    ("tx", "rows"), [(gtx.shampoo(0.1), [0, 1, 2, 3, 4, 5, -1]), (gtx.galore(0.1, 2), [4, 1, 2])]
)
def test_a_preconditioner_starts_afresh_with_a_warning(tx, rows):
    params = matrices([(6, 4)])
    opt = gtx.Optimizer(params, tx, fused=False)
    step_on(params, opt, range(1))
    with pytest.warns(UserWarning, match="has state without rows"):
        opt.replace_param(params[0], new := matrices([(len(rows), 4)])[0], rows)
    step_on([new], opt, range(1))
    assert opt.state[new]["step"] == 1


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("mask", [lambda m: "0.*", lambda m: m[0], lambda m: m[0].parameters()])
def test_reset_state_is_forgetting_in_torch(mask, wrapped):
    model, twin = network(), network()
    theirs = torch.optim.Adam(twin.parameters(), 0.1)
    opt = gtx.Optimizer(model, gtx.adam(0.1), fused=False)
    if wrapped:
        opt = gtx.wrap(torch.optim.Adam(model.named_parameters(), 0.1), gtx.ema(0.0), fused=False)
    train(model, opt, range(2)), train(twin, theirs, range(2))
    opt.reset_state(mask(model))
    opt.load_state_dict(opt.state_dict())
    del theirs.state[twin[0].weight], theirs.state[twin[0].bias]
    close(train(model, opt, range(2, 4)), train(twin, theirs, range(2, 4)))


def test_reset_state_keeps_schedules_and_clears_what_was_learnt_from_all_leaves():
    run = Adapter(gtx.prodigy(DECAY), random_tree(), False)
    first = run.opt.functional_state()
    for _ in range(3):
        run.step(random_tree(seed=1))
    rate = run.opt.param_groups[0]["lr"]
    run.opt.reset_state()
    assert run.opt.param_groups[0]["lr"] == rate < 0.1
    shared = [
        {
            key: v
            for key, v in state["scale_by_prodigy"].items()
            if torch.is_tensor(v) and key not in ("step", "lr")
        }
        for state in (run.opt.functional_state(), first)
    ]
    assert optree.tree_leaves(shared[1])
    identical(*shared)


def two_branches(one_rate):
    if one_rate:
        parts = gtx.partition({"a": gtx.scale_by_adam(), "b": gtx.trace(0.9)}, HALVES)
        return gtx.chain(parts, gtx.scale_by_lr(0.1))
    return gtx.partition({"a": gtx.adam(0.1), "b": gtx.sgd(0.1, 0.9)}, HALVES)


@pytest.mark.filterwarnings("error:Detected call")
@pytest.mark.parametrize("one_rate", [False, True])
@pytest.mark.parametrize("apart", [False, True])
def test_a_scheduler_drives_one_branch_alone(one_rate, apart):
    def schedulers(first, second):
        return StepLR(first, 2, 0.5), torch.optim.lr_scheduler.OneCycleLR(second, 0.1, 9)

    def build():
        opt = gtx.Optimizer(model, two_branches(one_rate), fused=False)
        branches = opt.branch("a"), opt.branch("b")
        return opt, branches, schedulers(*branches)

    model, twin = network(), network()
    theirs = (
        torch.optim.Adam(twin[0].parameters(), 0.1),
        torch.optim.SGD(twin[2].parameters(), 0.1, 0.9),
    )
    (opt, branches, ours), by_hand = build(), schedulers(*theirs)
    for step in range(6):
        if step == 3:
            saved = saved_and_loaded([one.state_dict() for one in (*branches, *ours)])
            opt, branches, ours = build()
            for one, checkpoint in zip((*branches, *ours), saved):
                one.load_state_dict(checkpoint)
        for one in (*(branches if apart else [opt]), *theirs):
            step_on([p for g in one.param_groups for p in g["params"]], one, [step])
        for scheduler in (*ours, *by_hand):
            scheduler.step()
    close(model.state_dict(), twin.state_dict())


def test_a_branch_leaves_the_others_alone():
    model = network()
    opt = gtx.Optimizer(model, two_branches(False), fused=False)
    train(model, opt, range(1))
    saved, branch = copy.deepcopy(opt.state_dict()), opt.branch("a")
    train(model, opt, range(2))
    branch.load_state_dict(saved), branch.zero_grad()
    assert [opt.state[layer.bias]["step"] for layer in model[::2]] == [1, 3]
    assert [layer.bias.grad is None for layer in model[::2]] == [True, False]
    with pytest.raises(ValueError, match="'c' names no branch; the branches are 'a', 'b'"):
        opt.branch("c")
    driven = gtx.Optimizer(model, two_branches(True))
    StepLR(driven, 1)
    with pytest.raises(ValueError, match="before building any"):
        driven.branch("a")


def test_merged_groups_that_differ_take_the_chains_number():
    opt = gtx.Optimizer(network(), gtx.partition({"a": gtx.adam(0.1), "b": gtx.adam(0.1)}, HALVES))
    for group, lr in zip(opt.param_groups, (0.0, 0.2)):
        group.update(lr=lr, eps=0.5)
    assert not opt.set_chain(gtx.adam(0.1))
    assert [(group["lr"], group["eps"]) for group in opt.param_groups] == [(0.1, 0.5)]


def test_a_new_plateau_does_not_inherit_another_labels_cuts():
    plateau = gtx.reduce_on_plateau(0.1, factor=0.5, patience=0)
    opt = gtx.Optimizer(network(), gtx.scale_by_lr({"a": plateau, "b": 0.1}, HALVES))
    opt.observe(metric=1.0), opt.observe(metric=1.0)
    opt.set_chain(gtx.scale_by_lr({"a": plateau, "b": plateau}, HALVES))
    assert [group["lr"] for group in opt.param_groups] == [0.05, 0.1]


@pytest.mark.parametrize("tx", [gtx.sgd(0.1), gtx.chain(gtx.trace(0.5), gtx.sgd(0.1))])
def test_a_stage_that_is_off_is_no_difference(tx):
    model = network()
    opt = gtx.Optimizer(model, tx, fused=False)
    train(model, opt, range(1))
    assert not opt.set_chain(tx) and not opt.load_state_dict(opt.state_dict())
