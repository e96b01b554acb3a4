"""What the default back end off the CPU moves and holds, and leaves of any size or class."""

import pytest
import torch
from torchao import quantize_
from torchao.prototype.quantized_training import int8_weight_only_quantized_training

import gradtx as gtx
from benchmarks.traffic import ADAMW, CHAINS, traffic_of
from gradtx.backends.foreach import batches
from gradtx.core.tensors.noise import positions_from, random_bits
from tests.ways import InPlace, Pure, close, identical, random_tree, saved_and_loaded

pytestmark = pytest.mark.cpu_only
MOST_BYTES = dict(zip(CHAINS, (80, 96, 120, 205, 150, 260, 250, 940)))


@pytest.mark.slow
@pytest.mark.parametrize("name", CHAINS)
def test_the_traffic_and_the_temporaries_are_bounded(name):
    tx, dtype = CHAINS[name]
    moved, calls, held = traffic_of(lambda params: gtx.Optimizer(params, tx), dtype)
    assert moved <= MOST_BYTES[name] and held <= 512 and "repeat_interleave" not in calls


@pytest.mark.parametrize("shape", [(20_000_000, 128), (2**32 + 7,)])
@pytest.mark.parametrize("tx", [ADAMW, gtx.store_state(gtx.lamb(0.1), torch.bfloat16)])
def test_a_leaf_of_more_than_two_billion_elements_steps(shape, tx):
    params = [torch.empty(own, device="meta", requires_grad=True) for own in (shape, (8,))]
    for param in params:
        param.grad = torch.empty_like(param)
    gtx.Optimizer(params, tx).step()
    assert all(param._version for param in params)


def test_positions_wrap_around_alike_in_torch_and_in_the_kernel():
    class Hashed(gtx.Rule):
        def apply(self, g, x):
            return random_bits(x.position + (2**31 - 2), torch.tensor(7)).to(g.dtype), {}

    wrapped = positions_from(2**31 - 2, 4, "cpu")
    assert wrapped.tolist() == [2**31 - 2, 2**31 - 1, -(2**31), 1 - 2**31]
    found = InPlace(Hashed(), {"p": torch.zeros(4)}, True).step({"p": torch.zeros(4)})
    identical(found["p"], random_bits(wrapped, torch.tensor(7)).float())


@pytest.mark.parametrize("storage", [torch.bfloat16, "int8"])
def test_pieces_that_are_padded_to_long_rows(storage, monkeypatch):
    monkeypatch.setattr(batches, "_PADDED_FROM", 0)
    tx = gtx.chain(gtx.add_noise(0.1, 0.5), gtx.store_state(gtx.lamb(0.1), storage))
    shapes = {"a": (3, 70), "b": (), "c": (128,), "d": (65,)}
    reference, run = Pure(tx, random_tree(shapes)), InPlace(tx, random_tree(shapes))
    for seed in (1, 2):
        close(
            run.step(random_tree(shapes, seed=seed)), reference.step(random_tree(shapes, seed=seed))
        )


def quantized(dtype=torch.float32):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(32, 32, False), torch.nn.Linear(32, 4, False))
    quantize_(model.to(dtype), int8_weight_only_quantized_training())
    return model


def quantized_run(make):
    """The losses. The weights round at random, by torch's generator."""
    model = quantized()
    x, opt, losses = torch.randn(16, 32), make(model.parameters()), []
    for _ in range(20):
        opt.zero_grad()
        losses.append(model(x).square().mean())
        losses[-1].backward()
        opt.step()
    return torch.stack(losses).detach()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("tx", "theirs"),
    [
        (gtx.sgd(0.1, 0.9), lambda params: torch.optim.SGD(params, 0.1, 0.9)),
        (gtx.adam(0.01), lambda params: torch.optim.Adam(params, 0.01)),
    ],
)
def test_torchaos_int8_weights_train_as_with_torch(tx, theirs, fused):
    ours = quantized_run(lambda params: gtx.Optimizer(params, tx, fused=fused))
    close(ours, quantized_run(theirs), 1e-4)


@pytest.mark.parametrize("tx", [gtx.adamw(0.01), gtx.adafactor(), gtx.soap(0.01)])
def test_and_by_rules_that_torch_has_not_for_them(tx):
    losses = quantized_run(lambda params: gtx.Optimizer(params, tx))
    assert losses[-1] < losses[0] / 4


def test_and_inside_backward():
    losses = quantized_run(lambda params: gtx.Optimizer(params, gtx.adam(0.01), in_backward=True))
    assert losses[-1] < losses[0] / 4


def stepped(tx, dtype):
    model = quantized(dtype)
    opt = gtx.Optimizer(model, tx)
    for _ in range(3):
        model(torch.ones(32, dtype=dtype)).sum().backward()
        opt.step()
    return model, opt


def test_their_masters_can_be_set():
    model, opt = stepped(gtx.adam(0.01), torch.bfloat16)
    opt.load_master_params({path: 2 * t for path, t in opt.master_params().items()})
    close(opt.master_params()["0.weight"], model[0].weight.dequantize(), 2**-8)


def test_their_averages_are_saved_and_read_but_not_swapped_in():
    tx = gtx.average_params(gtx.adam(0.01))
    model, opt = stepped(tx, torch.float32)
    opt.load_state_dict(saved_and_loaded(opt.state_dict()))
    with pytest.raises(RuntimeError, match="rounds what is copied"):
        opt.eval()
    averages = gtx.eval_params(tx, opt.functional_state(), gtx.params_of(model))
    close(averages["0.weight"], model[0].weight.dequantize(), 0.05)
