"""A load changes and loses nothing, or is refused."""

import copy
import io
import pickle
import pickletools

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_state_dict,
)

import gradtx as gtx
from gradtx.core.trees.leaves import Leaves
from tests.adapter.training import masked_adamw, network, train
from tests.catalogue import ROWS, every_row
from tests.ways import Adapter, cloned, close, identical, random_tree, saved_and_loaded, tensors

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def trained(tx, steps=3):
    model = network()
    opt = gtx.Optimizer(model, tx, fused=False)
    train(model, opt, range(steps))
    return model, opt


def checkpoint_of(tx):
    model, opt = trained(tx)
    return model, saved_and_loaded(opt.state_dict())


def after(stage):
    return gtx.chain(stage, gtx.sgd(0.1))


def two_traces(momentum):
    return gtx.chain(gtx.trace(0.9), gtx.trace(momentum), gtx.scale_by_lr(0.1))


def frozen(where):
    return gtx.chain(gtx.adam(0.1), gtx.freeze(where))


def by_layer(first):
    return gtx.scale_by_lr({"a": 0.1, "b": 0.1}, gtx.label({"a": first}, default="b"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (gtx.sgd(0.1, 0.9, nesterov=True), gtx.sgd(0.1, 0.9), "trace had nesterov=True"),
        (masked_adamw(), gtx.adamw(mask="0.*"), "add_decayed_weights has another mask.*'0.bias'"),
        (after(gtx.ema(0.9)), after(gtx.ema(0.5)), "ema had decay=0.9, and now has 0.5"),
        (gtx.accumulate(gtx.sgd(0.1), 2), gtx.accumulate(gtx.sgd(0.1), 3), "accumulate had .*=2"),
        (by_layer("0.*"), by_layer("2.*"), "scale_by_lr has another mask, label"),
        (gtx.sgd(0.1), after(gtx.scale(2.0)), "the stages were"),
        (gtx.muon(weight_decay=0.1), gtx.muon(weight_decay=0.5), "had weight_decay=0.1"),
        (two_traces(0.5), two_traces(0.1), "trace_2 had momentum=0.5"),
        (frozen("0.*"), frozen("2.*"), "freeze has another mask for '0.weight'"),
        (frozen("0.*"), gtx.adam(0.1), "freeze has another mask"),
    ],
)
def test_another_recipe_is_refused(old, new, message):
    model, saved = checkpoint_of(old)
    opt = gtx.Optimizer(model, new)
    with pytest.raises(ValueError, match=f"(?s)set_chain.*strict=False.*{message}"):
        opt.load_state_dict(saved)
    assert not opt.state
    assert opt.load_state_dict(saved, strict=False).mismatched


def test_another_number_in_a_wrapped_chain_is_refused():
    model = network()
    old, new = (
        gtx.wrap(torch.optim.SGD(model.parameters(), 0.1), gtx.add_decayed_weights(decay))
        for decay in (0.1, 0.5)
    )
    train(model, old, range(2))
    with pytest.raises(ValueError, match=r"had weight_decay=0\.1, and now has 0.5"):
        new.load_state_dict(old.state_dict())


@every_row
def test_every_chain_loads_its_own_checkpoint_on_another_back_end(row):
    run = Adapter(row.make(0.2), random_tree())
    run.step(next(iter(row.gradients(1))), **row.inputs)
    other = Adapter(row.make(0.2), random_tree(), fused=None)
    assert not other.opt.load_state_dict(saved_and_loaded(run.opt.state_dict()))


def test_another_schedule_for_the_rate_loads_and_is_reported():
    model, saved = checkpoint_of(gtx.adam(gtx.linear_schedule(0.1, 0.0, 10)))
    opt = gtx.Optimizer(model, gtx.adam(gtx.linear_schedule(0.1, 0.0, 30)))
    assert "transition_steps=30" in opt.load_state_dict(saved).overridden[0]
    assert float(opt.param_groups[0]["lr"]) == pytest.approx(0.09)


HARMLESS = {
    "track_norm": lambda tx: gtx.chain(gtx.track_norm("g"), tx),
    "clip_by_global_norm": lambda tx: gtx.chain(gtx.clip_by_global_norm(1e9), tx),
    "clip_2": lambda tx: gtx.chain(gtx.clip(1e9), tx),
    "skip_nonfinite": gtx.skip_nonfinite,
}


@pytest.mark.parametrize("name", HARMLESS)
@pytest.mark.parametrize("added", [True, False])
def test_a_probe_or_a_guard_may_come_and_go(name, added):
    plain = gtx.chain(gtx.clip(1e9), gtx.adam(gtx.linear_schedule(0.1, 0.0, 10)))
    old, new = (plain, HARMLESS[name](plain))[:: 1 if added else -1]
    model, saved = checkpoint_of(old)
    opt = gtx.Optimizer(model, new)
    report = opt.load_state_dict(saved)
    assert [name in line for line in (report.missing if added else report.unexpected)] == [True]
    twin = network()
    theirs = torch.optim.Adam(twin.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(theirs, lambda step: 1 - step / 10)
    close(train(model, opt, range(3, 6)), train(twin, theirs, range(6), scheduler.step))


def header(saved):
    return saved["param_groups"][0]["gradtx"]


def without_record(saved):
    header(saved)["chain"] = header(saved)["chain"].partition("\n")[0]


@pytest.mark.parametrize(
    ("spoil", "message", "needs_record"),
    [
        (lambda saved: header(saved).pop("scale_by_lr/step"), "scale_by_lr/step", False),
        (lambda saved: header(saved)["scale_by_lr/step"].fill_(-1), "0 or more", False),
        (lambda saved: saved["state"][1]["scale_by_adam/count"].fill_(-5), "0 or more", False),
        (lambda saved: saved["state"][1].pop("scale_by_adam/count"), "scale_by_adam/count", False),
        (lambda saved: saved["param_groups"][0].pop("lr"), "a group's lr", True),
        (lambda saved: saved["state"].pop(1), "the state of '0.bias'", True),
        (lambda saved: header(saved).update(chain=header(saved)["chain"][:-9]), "damaged", True),
    ],
)
def test_a_damaged_checkpoint_is_refused(spoil, message, needs_record):
    for has_record in [True] if needs_record else [True, False]:
        model, saved = checkpoint_of(gtx.adam(0.1))
        if not has_record:
            without_record(saved)
        spoil(saved)
        with pytest.raises(ValueError, match=message):
            gtx.Optimizer(model, gtx.adam(0.1)).load_state_dict(saved)


def test_a_checkpoint_without_a_record_takes_the_new_options():
    model, saved = checkpoint_of(gtx.sgd(0.1, 0.9, nesterov=True))
    without_record(saved)
    assert not gtx.Optimizer(model, gtx.sgd(0.1, 0.9)).load_state_dict(saved)


def test_a_step_that_is_edited_in_the_checkpoint_counts_as_in_torch():
    ends = []
    for make in (lambda ps: gtx.Optimizer(ps, gtx.adam(0.1)), lambda ps: torch.optim.Adam(ps, 0.1)):
        p = torch.nn.Parameter(tensors(p=0)["p"])
        opt, p.grad = make([p]), torch.ones_like(p)
        opt.step(), opt.step(), opt.step()
        saved = copy.deepcopy(opt.state_dict())
        saved["state"][0]["step"].fill_(1000)
        opt.load_state_dict(saved)
        p.data.zero_()
        opt.step()
        ends.append(p)
    close(*ends)


FORMS = {
    "sharded": StateDictOptions(),
    "flattened": StateDictOptions(flatten_optimizer_state_dict=True),
    "full": StateDictOptions(full_state_dict=True),
    "flattened, by torch.save": StateDictOptions(flatten_optimizer_state_dict=True),
}


def through(form, old, new, folder):
    """Resumes the model and optimizer `new` from `old`."""
    if form == "plain":
        for source, target in zip(old, new):
            target.load_state_dict(saved_and_loaded(source.state_dict()))
        return
    options = FORMS[form]
    states = dict(zip("mo", get_state_dict(*old, options=options)))
    if form in ("full", "flattened, by torch.save"):
        states = saved_and_loaded(states)
    else:
        dcp.save(states, checkpoint_id=folder)
        states = dict(zip("mo", get_state_dict(*new, options=options)))
        dcp.load(states, checkpoint_id=folder)
    set_state_dict(
        *new, model_state_dict=states["m"], optim_state_dict=states["o"], options=options
    )


def evaluates(tx):
    return any(stage.rule.evaluates for stage in tx._routed(Leaves({})).stages)


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", [name for name, row in ROWS.items() if evaluates(row.tx)])
@pytest.mark.parametrize("form", ["plain", *FORMS])
@pytest.mark.parametrize("evaluating", [False, True])
def test_evaluation_weights_resume_from_either_mode(name, form, evaluating, tmp_path):
    (model, opt), new = trained(ROWS[name].tx), trained(ROWS[name].tx, 0)
    training = cloned(model.state_dict())
    if evaluating:
        opt.eval()
    through(form, (model, opt), new, tmp_path)
    new[1].train(), opt.train()
    identical(new[0].state_dict(), training)
    identical(train(*new, range(3, 5)), train(model, opt, range(3, 5)))


@pytest.mark.cpu_only
@pytest.mark.parametrize("form", FORMS)
def test_a_run_of_skips_goes_on_without_a_key_that_older_files_lack(form, tmp_path):
    tx = gtx.skip_large_updates(gtx.adam(0.1), 0.0, max_consecutive_skips=4)
    old, new = trained(tx, 3), trained(tx, 0)
    assert not [key for key in old[1].state_dict()["param_groups"][0]["gradtx"] if "consec" in key]
    through(form, old, new, tmp_path)
    train(*new, range(1))
    with pytest.raises(RuntimeError, match="more than 4 steps in a row"):
        train(*new, range(1))


@pytest.mark.cpu_only
@pytest.mark.parametrize("form", FORMS)
def test_counts_that_the_state_does_not_list_resume(form, tmp_path):
    tx = gtx.accumulate(gtx.chain(gtx.trace(0.5), gtx.adam(0.1)), 2)
    old, new = trained(tx, 5), trained(tx, 0)
    through(form, old, new, tmp_path)
    identical(train(*new, range(5, 9)), train(*old, range(5, 9)))


@pytest.mark.cpu_only
@pytest.mark.parametrize("form", ["sharded", "flattened"])
def test_a_distributed_load_that_leaves_the_state_out_is_refused(form, tmp_path):
    old, new = trained(gtx.adam(0.1)), trained(gtx.adam(0.1), 0)
    for param in new[0].parameters():
        param.grad = torch.ones_like(param)
    with pytest.raises(ValueError, match=r"call zero_grad\(\) before"):
        through(form, old, new, tmp_path)


@pytest.mark.cpu_only
@pytest.mark.parametrize("form", ["sharded", "flattened"])
@pytest.mark.parametrize("name", HARMLESS)
def test_a_probe_or_a_guard_may_go_from_a_distributed_checkpoint(name, form, tmp_path):
    old, new = trained(HARMLESS[name](gtx.adam(0.1))), trained(gtx.adam(0.1), 0)
    through(form, old, new, tmp_path)
    close(train(*new, range(3, 5)), train(*old, range(3, 5)))


@pytest.mark.cpu_only
def test_a_constant_in_place_of_a_schedule_is_not_lost_by_a_distributed_load(tmp_path):
    tx = gtx.adamw(0.1, weight_decay=gtx.linear_schedule(0.1, 0.5, 10))
    old, new = trained(tx), trained(tx, 0)
    old[1].param_groups[0]["weight_decay"] = 0.9
    dcp.save({"o": get_state_dict(*old)[1]}, checkpoint_id=tmp_path)
    states = {"o": get_state_dict(*new)[1]}
    dcp.load(
        states, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True)
    )
    with pytest.raises(ValueError, match="put a constant there in the new optimizer too"):
        set_state_dict(*new, model_state_dict={}, optim_state_dict=states["o"])
    new[1].param_groups[0]["weight_decay"] = 0.0
    through("sharded", old, new, tmp_path / "again")
    assert new[1].param_groups[0]["weight_decay"] == 0.9
    identical(train(*new, range(3, 5)), train(*old, range(3, 5)))


def classes_in(value):
    strings = [arg for _, arg, _ in pickletools.genops(pickle.dumps(value, 2)) if arg]
    return {text.split()[1] for text in strings if str(text).startswith("gradtx.")}


PICKLED = {
    "plain": lambda model: gtx.Optimizer(model, gtx.muon(torch.tensor(0.1))),
    "in backward": lambda model: gtx.Optimizer(model, gtx.adamw(0.1), in_backward=True),
    "wrap": lambda model: gtx.wrap(torch.optim.SGD(model.parameters(), 0.1), gtx.trace(0.5)),
    "class": lambda model: gtx.optimizer_class(gtx.adamw)(model, 0.1),
    "branch": lambda model: gtx.Optimizer(model, gtx.muon(0.1)).branch("muon"),
}


@pytest.mark.parametrize("name", PICKLED)
def test_a_pickle_adds_no_internal_name_to_those_of_its_chain(name):
    model = network()
    opt = PICKLED[name](model)
    train(model, opt, range(2))
    assert all(
        hasattr(gtx, one) for one in classes_in(opt) - classes_in(getattr(opt, "whole", opt).tx)
    )
    twin, copied = torch.load(io.BytesIO(_saved((model, opt))), weights_only=False)
    assert repr(copied.param_groups[0]["lr"]) == repr(opt.param_groups[0]["lr"])
    identical(train(twin, copied, range(2, 4)), train(model, opt, range(2, 4)))


def _saved(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


@pytest.mark.parametrize("factory", [gtx.adamw, lambda lr, amsgrad: gtx.adamw(lr, amsgrad=amsgrad)])
def test_a_pickled_instance_of_a_class_is_built_again_from_its_defaults(factory):
    opt = gtx.optimizer_class(factory)(network().parameters(), lr=0.1, amsgrad=True)
    copied = pickle.loads(pickle.dumps(opt))
    assert type(copied)(network().parameters(), **copied.defaults).tx == opt.tx
