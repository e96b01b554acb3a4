"""Whatever a user does between steps takes effect or is refused, and nothing is kept alive."""

import contextlib
import copy
import gc
import pickle
import random
import sys
import weakref

import optree
import pytest
import torch
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

import gradtx as gtx
from tests.ways import (
    F64,
    Adapter,
    InPlace,
    case,
    close,
    every_way,
    five_stages,
    identical,
    placed,
    random_tree,
    tensors,
)

both_modes = pytest.mark.parametrize("fused", [False, True])


def scalar():
    p = nn.Parameter(torch.zeros((), dtype=F64))
    p.grad = torch.ones_like(p)
    return p


@pytest.fixture
def no_collector():
    gtx.Optimizer([scalar()], gtx.sgd()).load_state_dict(
        {"state": {}, "param_groups": [{"params": [0]}]}
    )
    gc.collect(), gc.disable()
    yield
    gc.enable()


def watch(tree):
    """A function that counts how many of these tensors, or of their storages, are alive."""
    leaves = [leaf for leaf in optree.tree_leaves(tree, namespace="torch") if torch.is_tensor(leaf)]
    references = [weakref.ref(x) for leaf in leaves for x in (leaf, leaf.untyped_storage())]
    assert references
    return lambda: sum(reference() is not None for reference in references)


CHAINS = {
    "five": five_stages,
    "whole": lambda: gtx.skip_nonfinite(gtx.adafactor(lambda step: 0.1)),
    "stored": lambda: gtx.store_state(gtx.lamb(0.1), "int8"),
}


@both_modes
@pytest.mark.parametrize("make", CHAINS.values(), ids=CHAINS)
@pytest.mark.parametrize("how", ["delete", "load", "clear"])
@pytest.mark.cases(9)
def test_an_optimizers_old_state_is_freed_at_once(how, make, fused, no_collector):
    tx = make()
    run = Adapter(tx, random_tree(), fused)
    run.step(random_tree())
    alive = watch([*run.opt.state.values(), *([run.params] if how == "delete" else [])])
    if how == "delete":
        del run
    elif how == "load":
        run.opt.load_state_dict(copy.deepcopy(run.opt.state_dict()))
    else:
        run.opt.state.clear()
    assert not alive()


@both_modes
@pytest.mark.parametrize("make", CHAINS.values(), ids=CHAINS)
def test_a_step_object_and_a_chain_keep_no_tensor(make, fused, no_collector):
    run, grads = InPlace(make(), random_tree(), fused), random_tree()
    run.step(grads)
    alive = watch([run.params, run.state, grads, run.tx.update(grads, run.state, run.params)])
    del run.params, run.state, grads
    assert not alive()


def test_a_wrap_and_its_chains_tensors_are_freed_at_once(no_collector):
    torch.optim.SGD([scalar()])  # The first imports Dynamo, which keeps the frames that called it.
    p, limit = scalar(), torch.tensor(1.0)
    opt = gtx.wrap(torch.optim.SGD([p]), gtx.chain(gtx.clip_by_global_norm(limit), gtx.trace(0.5)))
    opt.step()
    alive = watch([p, limit, opt.state_dict()["state"]])
    del p, limit, opt
    assert not alive()


@both_modes
@pytest.mark.parametrize("named", [False, True])
def test_a_parameter_moves_to_another_group(named, fused):
    a, b = scalar(), scalar()
    groups = [{"params": [("a", a), ("b", b)] if named else [a, b]}, {"params": [], "lr": 0.001}]
    opt = gtx.Optimizer(groups, gtx.sgd(1.0), fused=fused)
    opt.step()
    opt.param_groups[1]["params"].append(opt.param_groups[0]["params"].pop())
    opt.step()
    close({"a": a, "b": b}, {"a": -2, "b": -1.001})


def test_a_name_goes_with_its_parameter():
    a, b = scalar(), scalar()
    opt = gtx.Optimizer([("a", a), ("b", b)], gtx.chain(gtx.freeze("b"), gtx.sgd(1.0)))
    opt.step()
    opt.param_groups[0]["params"].reverse()
    opt.step()
    assert (a, b) == (-2, 0) and opt.param_groups[0]["param_names"] == ["b", "a"]


@pytest.mark.cpu_only
@both_modes
def test_shared_state_stays_shared(fused):
    run = Adapter(five_stages(), random_tree(), fused)
    run.step(random_tree())
    held = [tensor.share_memory_() for tensor in optree.tree_leaves(run.state)]
    run.step(random_tree())
    assert all(a is b and a.is_shared() for a, b in zip(held, optree.tree_leaves(run.state)))


@every_way
def test_a_schedule_need_not_go_past_the_last_step(way):
    run = way(gtx.sgd(lambda step: [0.1, 0.05, 0.01][int(step)]), tensors(p=0))
    for _ in range(3):
        run.step(tensors(p=1))
    run.resume()
    with pytest.raises(IndexError):
        run.step(tensors(p=1))
    close(run.params["p"], -0.16)


@every_way
@pytest.mark.parametrize(
    "make",
    [
        gtx.sgd,
        lambda h: gtx.sgd(gtx.constant_schedule(h)),
        lambda h: gtx.chain(gtx.scale(h), gtx.sgd(1.0)),
        lambda h: gtx.scale_by_lr({"p": h}, lambda path, _: path),
    ],
)
def test_a_tensor_hyperparameter_changed_in_place(way, make):
    h = torch.tensor(1.0)
    run = way(make(h), tensors(p=0))
    run.step(tensors(p=1)), h.mul_(2)
    close(run.step(tensors(p=1))["p"], -3)


def test_a_groups_tensor_changed_in_place():
    p, h = scalar(), torch.tensor(1.0)
    opt = gtx.Optimizer([{"params": [p], "lr": h}, {"params": []}], gtx.sgd(0.1))
    opt.step(), opt.param_groups.reverse(), h.mul_(2), opt.step()
    assert p == -3


def test_global_hooks_see_a_step():
    opt, seen = gtx.Optimizer([scalar()], gtx.sgd(1.0)), []
    for register in (register_optimizer_step_pre_hook, register_optimizer_step_post_hook):
        with register(lambda *_: seen.append(opt.param_groups[0]["params"][0].item())):
            opt.step()
    opt.step()
    assert seen == [0, -2]


def test_equal_chains_keep_their_own_tensors():
    rates = torch.tensor(1.0), torch.tensor(1.0)
    runs = [InPlace(gtx.sgd(rate), tensors(p=0), True) for rate in rates]
    runs[0].step(tensors(p=1)), rates[0].mul_(5)
    close(runs[1].step(tensors(p=1))["p"], -1)


@contextlib.contextmanager
def interrupted_at(line):
    """Raises KeyboardInterrupt before the line of gradtx with this number, counted as they run."""
    left, hit = [line], []

    def trace(frame, event, arg):
        if not frame.f_globals.get("__name__", "").startswith("gradtx."):
            return None
        left[0] -= event == "line"
        if left[0] < 0:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    # A trace function can raise just before a `with` block's exit, where a signal cannot.
    with torch.inference_mode(False), torch.enable_grad():
        sys.settrace(trace)
        try:
            yield hit
        except KeyboardInterrupt:
            hit.append(line)
        finally:
            sys.settrace(before)


@both_modes
@pytest.mark.parametrize("scheduled", [pytest.param(False, marks=pytest.mark.exhaustive), True])
@pytest.mark.cases(1)
def test_an_interrupt_at_any_line_leaves_the_optimizer_usable(scheduled, fused):
    rate = gtx.cosine_decay_schedule(1.0, 9) if scheduled else 1.0
    for line in range(10_000):
        p = scalar()
        opt = gtx.Optimizer([p], gtx.sgd(rate, 0.5), fused=fused)
        opt.step()
        opt.param_groups[0].update({"momentum": 0.25, **({} if scheduled else {"lr": 0.125})})
        with interrupted_at(line) as hit:
            opt.step()
        steps = opt.param_groups[0]["gradtx"]["scale_by_lr/step"]
        lr = 0.5 + 0.5 * torch.cos(torch.pi * steps.double() / 9) if scheduled else 0.125
        expected = p.detach() - lr * (0.25 * opt.state[p]["trace/buffer"] + 1)
        opt.step()
        close(p, expected)
        if not hit:
            break
    assert 100 < line < 9999


def by_rank(_, param):
    return "ab"[param.ndim % 2]


class Twin:
    """An optimizer, ours or torch's, and the edits that a user might make to it."""

    def __init__(self, make):
        self.params = [nn.Parameter(t) for t in random_tree(dict(enumerate(SHAPES))).values()]
        self.opt = make([{"params": self.params[:3]}, {"params": self.params[3:5], "lr": 0.01}])

    def some(self, rng):
        return rng.choice([p for group in self.opt.param_groups for p in group["params"]])

    def moment(self, rng):
        """A stepped parameter's state and the key of a moment in it, or an empty stand-in."""
        p, name = self.some(rng), rng.choice(["exp_avg", "exp_avg_sq"])
        return (self.opt.state[p], name) if self.has_stepped(p) else ({0: torch.zeros(())}, 0)

    def has_stepped(self, p):
        return self.opt.state.get(p, {}).get("step", 0) > 0

    def swap(self, p, twin, in_groups=True):
        for holder in (self.params, *(g["params"] for g in self.opt.param_groups if in_groups)):
            holder[:] = [twin if other is p else other for other in holder]

    @property
    def is_ours(self):
        return isinstance(self.opt, gtx.Optimizer)

    def step(self, rng):
        generator = torch.Generator().manual_seed(rng.randrange(1000))
        for p in self.params:
            grad = placed(torch.randn(p.shape, dtype=F64, generator=generator, device="cpu"))
            p.grad = grad if p.requires_grad and rng.random() < 0.9 else None
        self.opt.step()

    def set_a_number(self, rng):
        key = rng.choice(["lr", "weight_decay", "betas", "eps"])
        value = rng.choice([0.0, 0.02, 0.3])
        value = {"betas": (value, 0.9), "eps": value + 0.1}.get(key, value)
        rng.choice(self.opt.param_groups)[key] = value

    def rate_as_a_tensor(self, rng):
        group = rng.choice(self.opt.param_groups)
        if torch.is_tensor(group["lr"]):
            group["lr"].mul_(0.5)
        else:
            group["lr"] = torch.tensor(0.03, dtype=F64)

    def move_a_parameter(self, rng):
        source, target = (rng.choice(self.opt.param_groups)["params"] for _ in range(2))
        if source:
            target.insert(0, source.pop(rng.randrange(len(source))))

    def reorder_groups(self, rng):
        self.opt.param_groups.reverse()

    def add_a_group(self, rng):
        known = {p for group in self.opt.param_groups for p in group["params"]}
        if self.params[-1] not in known:
            self.opt.add_param_group({"params": [self.params[-1]], "lr": 0.2})

    def freeze_or_thaw(self, rng):
        p = self.some(rng)
        p.requires_grad_(not p.requires_grad)

    def new_data(self, rng):
        p = self.some(rng)
        p.data = rng.choice([lambda t: t * 2, lambda t: t.t().contiguous().t()])(p.data)

    def new_object(self, rng):
        p, twin = (p := self.some(rng)), nn.Parameter(p.detach() + 1)
        self.swap(p, twin)
        if p in self.opt.state:
            self.opt.state[twin] = self.opt.state.pop(p)

    def edit_a_moment(self, rng):
        held, name = self.moment(rng)
        held[name].mul_(0.5)

    def replace_a_moment(self, rng):
        held, name = self.moment(rng)
        held[name] = held[name].t().contiguous().t() * 3

    def share_a_moment(self, rng):
        held, name = self.moment(rng)
        held[name].share_memory_()

    def set_the_count(self, rng):
        p, count = self.some(rng), rng.randrange(1, 9)
        if self.has_stepped(p):
            self.opt.state[p]["step"] = torch.tensor(float(count), device="cpu")

    def rebuild_an_entry(self, rng):
        p, torchs_names = self.some(rng), rng.random() < 0.5
        if self.has_stepped(p):
            held = self.opt.state[p]
            keys = ("step", "exp_avg", "exp_avg_sq") if torchs_names else held
            self.opt.state[p] = {key: held[key] * 2 for key in keys}

    def note_in_an_entry(self, rng):
        p = self.some(rng)
        if self.has_stepped(p):  # A key that is lost would change the weights.
            self.opt.state[p]["mine"] = self.opt.state[p].get("mine", torch.zeros_like(p)) + 0.5
            p.data += self.opt.state[p]["mine"]

    def ask_for_what_the_chain_lacks(self, rng):
        group, key = rng.choice(self.opt.param_groups), rng.choice(["maximize", "amsgrad"])
        if self.is_ours and group["params"] and any(p.requires_grad for p in group["params"]):
            group[key] = True
            with pytest.raises(ValueError, match=key):
                self.opt.step()
            group[key] = False

    def replace_rows(self, rng):
        p = self.some(rng)
        if not p.ndim or "mine" in self.opt.state.get(p, ()):
            return
        rows = torch.tensor([rng.randrange(-1, len(p)) for _ in range(rng.randrange(1, 6))])
        twin = nn.Parameter(p.detach()[rows], p.requires_grad)
        if self.is_ours:
            self.opt.replace_param(p, twin, rows)
        elif p in self.opt.state:
            held = self.opt.state[twin] = self.opt.state.pop(p)
            for name in ("exp_avg", "exp_avg_sq"):
                held[name] = held[name][rows]
                held[name][rows < 0] = 0
        self.swap(p, twin, in_groups=not self.is_ours)

    def reset_a_parameter(self, rng):
        p = self.some(rng)
        self.opt.state.get(p, {}).pop("mine", None)
        self.opt.reset_state([p]) if self.is_ours else self.opt.state.pop(p, None)

    def change_the_chain(self, rng):
        adamw = gtx.adamw(0.1)
        inner = gtx.chain(gtx.scale_by_adam(), gtx.add_decayed_weights(0.01))
        branches = gtx.chain(gtx.partition({"a": inner, "b": inner}, by_rank), gtx.scale_by_lr(0.1))
        tx = rng.choice([adamw, gtx.skip_nonfinite(adamw), branches])
        self.opt.set_chain(tx) if self.is_ours else None

    def through_torch(self, rng):
        if self.is_ours and all(group["params"] for group in self.opt.param_groups):
            old = torch.optim.AdamW([{"params": g["params"]} for g in self.opt.param_groups])
            for ours, theirs in zip(self.opt.param_groups, old.param_groups):
                theirs.update({key: ours[key] for key in ("lr", "betas", "eps", "weight_decay")})
                for p in filter(self.has_stepped, ours["params"]):
                    old.state[p] = {
                        k: self.opt.state[p][k] for k in ("step", "exp_avg", "exp_avg_sq")
                    }
            self.opt.reset_state(), self.opt.from_torch(old)

    def forget_a_parameter(self, rng):
        self.opt.state.pop(self.some(rng), None)

    def forget_all(self, rng):
        self.opt.state.clear()

    def reload(self, rng):
        self.opt.load_state_dict(copy.deepcopy(self.opt.state_dict()))

    def reload_with_another_step(self, rng):
        saved, count = copy.deepcopy(self.opt.state_dict()), rng.randrange(1, 9)
        if self.is_ours and "skip_nonfinite" in repr(self.opt.tx):
            self.opt.set_chain(gtx.adamw(0.1))
            saved = copy.deepcopy(self.opt.state_dict())
        for entry in saved["state"].values():
            if entry.get("step", 0) > 0:
                entry["step"] = torch.full_like(entry["step"], count)
        self.opt.load_state_dict(saved)

    def load_into_another_recipe(self, rng):
        if self.is_ours:
            groups = [{"params": group["params"]} for group in self.opt.param_groups]
            other = gtx.Optimizer(groups, gtx.adamw(0.1, amsgrad=True))
            with pytest.raises(ValueError, match="another chain"):
                other.load_state_dict(self.opt.state_dict())

    def load_with_a_probe(self, rng):
        if self.is_ours:
            saved, tx = copy.deepcopy(self.opt.state_dict()), self.opt.tx
            self.opt.set_chain(gtx.chain(gtx.track_norm("g"), tx))
            assert self.opt.load_state_dict(saved).missing
            self.opt.set_chain(tx)

    def export(self, rng):
        if self.is_ours and "skip_nonfinite" in repr(self.opt.tx):
            with pytest.raises(ValueError, match="would lack skip_nonfinite"):
                self.opt.to_torch()

    def log_the_numbers(self, rng):
        for group in self.opt.param_groups:
            assert all(float(n) >= 0 for n in (group["lr"], group["weight_decay"], *group["betas"]))

    def pickle_whole(self, rng):
        self.params, self.opt = pickle.loads(pickle.dumps((self.params, self.opt)))

    def copy_whole(self, rng):
        self.params, self.opt = copy.deepcopy((self.params, self.opt))


SHAPES = [(3, 4), (5,), (), (5,), (17, 9), (2, 2)]
EDITS = [name for name in list(vars(Twin))[list(vars(Twin)).index("step") :] if name[0] != "_"]


@both_modes
@pytest.mark.parametrize("seed", [case(s, id=str(s), usual=s < 10) for s in range(40)])
def test_random_edits_act_as_in_torch(seed, fused):
    ours = Twin(lambda groups: gtx.Optimizer(groups, gtx.adamw(0.1), fused=fused))
    theirs = Twin(lambda groups: torch.optim.AdamW(groups, 0.1))
    rng = random.Random(seed)
    for _ in range(40):
        edit, draw = rng.choice(EDITS + ["step"] * 14), rng.random()
        for twin in (ours, theirs):
            getattr(twin, edit)(random.Random(draw))
        close(dict(enumerate(ours.params)), dict(enumerate(theirs.params)))


def test_a_refused_number_changes_nothing_and_can_be_put_right():
    run = Adapter(gtx.adam(0.1), tensors(p=0), True)
    run.step(tensors(p=1))
    before, run.opt.param_groups[0]["betas"] = copy.deepcopy(run.state), (1.5, 0.9)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"betas\[0\] must be in"):
            run.step(tensors(p=1))
    identical(run.state, before)
    run.opt.param_groups[0]["betas"] = (0.9, 0.999)
    close(run.step(tensors(p=1))["p"], -0.2, 1e-7)
