"""Each set-up against a hand-written torch.optim loop: 50 steps, resumed half-way."""

import math

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

import gradtx as gtx
from gradtx import recipes
from tests.ways import (
    Adapter,
    close,
    every_way,
    give,
    gradients,
    random_tree,
    tensors,
    torch_params,
    unfused_ways,
)


def fifty_steps(run, shapes, params):
    for step, grads in enumerate(gradients(50, shapes)):
        if step == 25:
            run.resume()
        give(params, grads)
        yield step, grads
    close(run.params, params)


def clip(params, max_norm, norm_type=2.0):
    live = [p for p in params if p.grad is not None]
    if live:
        clip_grad_norm_(live, max_norm, norm_type)


@every_way
@pytest.mark.parametrize("apart", [True, False])
def test_two_optimizers(way, apart):
    shapes = {"enc.w": (9, 8), "vae.beta": (), "dec.w": (3,)}
    options = {"betas": (0.9, 0.998), "weight_decay": 1e-6, "decoupled_weight_decay": True}
    primary = gtx.radam(gtx.linear_schedule(0.1, 0.05, 50), **options)
    primary = gtx.chain(gtx.clip_by_global_norm(5.0), primary)
    run = way(recipes.dual_optimizer(primary, gtx.sgd(1e-5, 0.9), "vae.beta"), random_tree(shapes))
    params = torch_params(random_tree(shapes))
    main = [params["enc.w"], params["dec.w"]]
    first, second = (
        torch.optim.RAdam(main, **options),
        torch.optim.SGD([params["vae.beta"]], 1e-5, 0.9),
    )
    for step, grads in fifty_steps(run, shapes, params):
        first.param_groups[0]["lr"] = 0.1 - 0.001 * step
        clip(main, 5.0)
        second.step(), first.step()
        for only in ("secondary", "primary") if apart else (None,):
            run.step(grads, only=only)


@every_way
def test_only_holds_for_the_whole_chain(way):
    labels = gtx.label({"a": "a", "b": "b"})
    tx = gtx.chain(
        gtx.clip_by_global_norm(10.0),
        gtx.partition({"a": gtx.trace(0.5), "b": gtx.chain()}, labels),
        gtx.scale_by_lr(gtx.linear_schedule(1.0, 0.0, 2), labels),
    )
    run = way(tx, tensors(a=0, b=0))
    close(run.step(tensors(a=3, b=400), only="a"), tensors(a=-3, b=0))
    close(run.step(tensors(a=300, b=4), only="b"), tensors(a=-3, b=-4))
    with pytest.raises(ValueError, match="only='c' names no branch; the branches are 'a', 'b'"):
        run.step(tensors(a=1, b=1), only="c")


def test_zero_grad_of_one_branch_keeps_the_others_gradients():
    run = Adapter(recipes.dual_optimizer(gtx.sgd(), gtx.sgd(), "b"), tensors(a=0, b=0))
    run.step(tensors(a=1, b=2), only="secondary")
    run.opt.zero_grad(only="secondary")
    assert (run.params["a"].grad, run.params["b"].grad) == (1, None)
    run.opt.zero_grad(set_to_none=False, only="primary")
    assert run.params["a"].grad == 0


@every_way
@pytest.mark.parametrize(
    ("name", "decay"), [("Adam", "plateau"), ("ADAMW", "noam"), ("sgd", False)]
)
def test_an_optimizer_from_flags(way, name, decay):
    shapes = {"w": (4, 4), "bias_ih": (4, 2), "norm": (4,)}
    flags = {"weight_decay": 0.1, "gclip": 1.0, "adam_betas": (0.8, 0.9), "momentum": 0.9}
    flags |= {"nesterov": True, "lr_decay_patience": 3, "tf_model_dim": 16, "lr_warmup_steps": 9}
    run = way(recipes.scheduled_chain(name, lr_decay=decay, **flags), random_tree(shapes))
    params = torch_params(random_tree(shapes))
    groups = [{"params": p, "weight_decay": 0.1 * ("bias" not in k)} for k, p in params.items()]
    opt = {
        "Adam": lambda: torch.optim.Adam(groups, betas=(0.8, 0.9)),
        "ADAMW": lambda: torch.optim.AdamW(groups, betas=(0.8, 0.9)),
        "sgd": lambda: torch.optim.SGD(groups, momentum=0.9, nesterov=True),
    }[name]()
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(opt, patience=3, min_lr=1e-6)
    for step, grads in fifty_steps(run, shapes, params):
        for group in opt.param_groups if decay == "noam" else ():
            group["lr"] = min((step + 1) ** -0.5, (step + 1) / 27) / 4
        clip(params.values(), 1.0)
        opt.step(), run.step(grads)
        if decay == "plateau" and step % 2:
            plateau.step(max(1, 9 - step)), run.observe(metric=max(1, 9 - step))


def test_scheduled_optimizer_reports_logs_and_resumes(caplog, capsys):
    def make():
        return recipes.ScheduledOptimizer(
            "AdamW", model, lr="0.5", lr_decay="plateau", lr_decay_patience=2
        )

    model = nn.Linear(1, 1)
    opt, before = make(), model.bias.item()
    assert [opt.lr_step(1.0) for _ in range(3)] == [False] * 3
    resumed = make()
    resumed.load_state_dict(opt.state_dict())
    with caplog.at_level("INFO"):
        assert resumed.lr_step(1.0) and resumed.get_lr() == 0.05
    assert "0.05" in caplog.text and not capsys.readouterr().out
    assert "adamw(reduce_on_plateau(0.5" in repr(resumed)
    model.bias.grad = torch.zeros(1)
    resumed.step()
    assert model.bias == before
    assert not recipes.ScheduledOptimizer("sgd", model).lr_step(1.0)


MARKS = {"a": ["backbone", "task"], "b": ["backbone"], "c": ["neck"], "d": ["task"], "e": []}


def mark(params):
    for path, parts in MARKS.items():
        for part in parts:
            setattr(params[path], f"{part}_specific", True)
    return params


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("recipe", "cls", "labels", "clipped", "max_norm", "norm_type"),
    [
        (recipes.clipped_adam, torch.optim.Adam, gtx.by_param_group, "a b c d e", 0.5, 2.0),
        (recipes.clipped_adamw, torch.optim.AdamW, recipes.marked(), "ab c d", 0.5, math.inf),
        (recipes.clipped_adamw, torch.optim.AdamW, recipes.marked("backbone"), "ab", 0.5, 1.5),
        (recipes.clipped_adam, torch.optim.Adam, gtx.by_param_group, "", None, 2.0),
    ],
)
def test_clipping_by_group(recipe, cls, labels, clipped, max_norm, norm_type, fused):
    def groups(params):
        pairs = enumerate(params.values(), 1)
        return [{"params": [p], "lr": 0.1 / n, "weight_decay": 0.01 * n} for n, p in pairs]

    shapes = dict.fromkeys(MARKS, (3, 2))
    ours, theirs = mark(torch_params(random_tree(shapes))), torch_params(random_tree(shapes))
    tx = recipe(1e-3, max_norm, labels, norm_type=norm_type, amsgrad=True)
    opt, by_hand = (
        gtx.Optimizer(groups(ours)[:3], tx, fused=fused),
        cls(groups(theirs)[:3], amsgrad=True),
    )
    for step, grads in enumerate(gradients(50, shapes)):
        for n in (3, 4) if step == 10 else ():
            opt.add_param_group(groups(ours)[n]), by_hand.add_param_group(groups(theirs)[n])
        if step == 25:
            saved, opt = opt.state_dict(), gtx.Optimizer(groups(ours), tx, fused=fused)
            opt.load_state_dict(saved)
        give(theirs, grads)
        for paths in clipped.split():
            clip([theirs[path] for path in paths], max_norm, norm_type)
        by_hand.step()
        assert opt.step(lambda grads=grads: give(ours, grads) or 7) == 7
    close(ours, theirs)


def test_marks_reach_functional_training():
    shapes = dict.fromkeys(MARKS, (3, 2))
    theirs = torch_params(random_tree(shapes))
    params = gtx.params_of(mark(nn.ParameterDict(torch_params(theirs))))
    tx, by_hand = (
        recipes.clipped_adamw(0.1, 0.5, recipes.marked()),
        torch.optim.AdamW(theirs.values(), 0.1),
    )
    state = tx.init(params)
    for grads in gradients(50, shapes):
        updates, state = tx.update(grads, state, params)
        params = gtx.apply_updates(params, updates)
        give(theirs, grads)
        for paths in ("ab", "c", "d"):
            clip([theirs[path] for path in paths], 0.5)
        by_hand.step()
    close(params, theirs)


@every_way
def test_a_proximal_term(way):
    shapes = {"a": (3, 4), "b": (5,)}
    base = gtx.chain(gtx.clip_by_global_norm(1.0), gtx.sgd(0.1, 0.9))
    run, params = (
        way(recipes.proximal(base, 0.5), random_tree(shapes)),
        torch_params(random_tree(shapes)),
    )
    opt = torch.optim.SGD(params.values(), 0.1, 0.9)
    for step, grads in fifty_steps(run, shapes, params):
        if step % 12 == 0:
            anchor = None if step == 24 else random_tree(shapes, seed=step + 7)
            run.observe(anchor=anchor)
        clip(params.values(), 1.0)
        for path, p in params.items():
            if anchor and p.grad is not None:
                p.grad += 0.5 * (p.detach() - anchor[path])
        opt.step(), run.step(grads)


@unfused_ways
@pytest.mark.parametrize(
    "around",
    [
        lambda tx: tx,
        gtx.skip_nonfinite,
        lambda tx: gtx.partition({"p": tx}, lambda path, _: path),
        lambda tx: gtx.chain(gtx.chain(), gtx.chain(tx)),
    ],
)
def test_the_term_is_not_clipped_or_negated(way, around):
    base = gtx.chain(gtx.clip_by_global_norm(1.0), gtx.sgd(1.0, maximize=True))
    run = way(recipes.proximal(around(base), 1.0), tensors(p=10))
    run.observe(anchor=tensors(p=0))
    close(run.step(tensors(p=5))["p"], 10 + 1 - 10, 1e-6)


@pytest.mark.parametrize("fused", [False, True])
def test_no_anchor_takes_no_memory(fused):
    shapes = {"large": (300, 300), "small": (50,)}
    run = Adapter(recipes.proximal(gtx.sgd(1.0), 1.0), random_tree(shapes), fused)
    run.step(random_tree(shapes))
    run.observe(anchor=None)
    run.resume()
    close(run.step(random_tree(shapes)), random_tree(shapes, scale=-1))
    leaves = torch.utils._pytree.tree_leaves(run.state)
    assert sum(leaf.untyped_storage().nbytes() for leaf in leaves) < 100
