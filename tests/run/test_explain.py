"""`explain`, and the choice of back end that it shows."""

import re

import pytest
import torch
from torch import nn

import gradtx as gtx
from tests.catalogue import sampled_rows
from tests.ways import Adapter, InPlace, close, five_stages, random_tree, torch_params


def passes(text):
    return re.findall(r"^pass (\d+): .*? (llvm|foreach) ", text, re.MULTILINE)


@pytest.mark.cpu_only
def test_the_default_on_cpu_is_the_kernel_and_a_clip_is_a_second_pass():
    params = torch_params(random_tree())
    opt = gtx.Optimizer(params.items(), five_stages())
    assert passes(gtx.adamw().explain(params)) == [("1", "llvm")]
    for text in (five_stages().explain(params), opt.explain()):
        assert passes(text) == [("1", "llvm"), ("2", "llvm")] and repr(text) == text
    assert not opt.state
    assert passes(five_stages().explain(params, fused=False)) == [
        ("1", "foreach"),
        ("2", "foreach"),
    ]
    assert passes(gtx.adamw().explain(torch.ones(2, device="meta"))) == [("1", "foreach")]
    assert "llvm.sqrt" in opt.explain(code=True) and "llvm.sqrt" not in opt.explain()
    wrapped = gtx.wrap(torch.optim.SGD(params.values()), gtx.clip_by_global_norm(1.0))
    assert passes(wrapped.explain()) == [("1", "llvm"), ("2", "llvm")]


@pytest.mark.cpu_only
@sampled_rows
@pytest.mark.parametrize(
    "dtype", [pytest.param(torch.float32, marks=pytest.mark.exhaustive), torch.bfloat16]
)
def test_all_that_is_elementwise_runs_compiled(row, dtype):
    text = Adapter(row.tx, random_tree(dtype=dtype), None).opt.explain()
    assert "foreach" not in text and "not compiled" not in text
    reasons = set(re.findall(r"does not fuse: it (.*)\.", text))
    declared = {"takes whole trees", "declares elementwise = False", "takes statistics along axes"}
    assert reasons <= declared


def test_built_in_schedules_are_compiled_and_functions_are_called():
    assert "Python" not in gtx.sgd(gtx.cosine_decay_schedule(1.0, 9)).explain(torch.ones(2))
    assert "'scale_by_lr.lr'" in gtx.sgd(lambda step: 1.0).explain(torch.ones(2))


@pytest.mark.cpu_only
def test_an_operation_that_the_kernel_lacks_runs_by_foreach():
    class Special(gtx.Rule):
        counts = True

        def derive(self, x):
            return {"six": (x.count + 3).lgamma().exp()}

        def apply(self, g, x):
            return g.digamma() * x.six, {}

    run = InPlace(Special(), {"p": torch.zeros(3)}, True)
    close(run.step({"p": torch.ones(3)})["p"], [-0.5772157 * 6] * 3, 1e-6)
    text = run.tx.explain(run.params)
    assert passes(text) == [("1", "foreach")] and "no digamma" in text and "no lgamma" in text


@pytest.mark.cpu_only
def test_a_leaf_that_the_kernel_cannot_walk_is_named():
    a, b = nn.Parameter(torch.ones(3, 3)), nn.Parameter(torch.ones(3, 3))
    b.grad = torch.ones(3, 6)[:, ::2]
    text = gtx.Optimizer([("a", a), ("b", b)], gtx.adam()).explain()
    assert passes(text) == [("1", "llvm"), ("1", "foreach")]
    assert "the gradient of 'b' has gaps" in text


@pytest.mark.parametrize("fused", ["true", "False", 1, 0, "llvm"])
def test_fused_takes_only_its_own_values(fused):
    params = [torch.ones(1)]
    for make in (
        lambda: gtx.Optimizer(params, gtx.sgd(), fused=fused),
        lambda: gtx.inplace_step(gtx.sgd(), fused=fused),
        lambda: gtx.optimizer_class(gtx.sgd)(params, fused=fused),
        lambda: gtx.wrap(torch.optim.SGD(params), gtx.chain(), fused=fused),
        lambda: gtx.sgd().explain(params, fused=fused),
    ):
        with pytest.raises(ValueError, match="fused must be None"):
            make()
