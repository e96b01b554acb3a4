"""Other libraries' optimizers around the adapter, beside the same around torch.optim."""

import copy

import pytest
import torch
from opacus import PrivacyEngine
from pytorch_optimizer import Lookahead
from torch.utils.data import DataLoader, TensorDataset

import gradtx as gtx
from tests.adapter.training import batch, loss_of, network, train
from tests.ways import close

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore")]
PAIRS = [
    (gtx.adamw(0.05), lambda params: torch.optim.AdamW(params, 0.05)),
    (gtx.sgd(0.05, 0.9), lambda params: torch.optim.SGD(params, 0.05, 0.9)),
]


@pytest.mark.parametrize(
    ("pair", "pullback"),
    [(PAIRS[0], "none"), (PAIRS[1], "none"), (PAIRS[1], "pullback"), (PAIRS[1], "reset")],
)
def test_lookahead_through_a_resume(pair, pullback):
    def run(make):
        model, saved = network(), None
        for steps in (range(4), range(4, 9)):
            opt = Lookahead(make(model.parameters()), k=3, pullback_momentum=pullback)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, 0.9)
            opt.load_state_dict(saved) if saved else None
            train(model, opt, steps, scheduler.step)
            saved = opt.state_dict()
        return model.state_dict()

    close(run(lambda params: gtx.Optimizer(params, pair[0])), run(pair[1]))


@pytest.mark.parametrize(("tx", "theirs"), PAIRS)
def test_opacus_through_a_resume(tx, theirs, tmp_path):
    def run(make):
        for first in (True, False):
            model, engine = network(), PrivacyEngine()
            model, opt, data = engine.make_private(
                module=model,
                optimizer=make(model.parameters()),
                data_loader=DataLoader(TensorDataset(batch(0)), batch_size=4),
                noise_multiplier=0.5,
                max_grad_norm=0.1,
                poisson_sampling=False,
            )
            if not first:
                engine.load_checkpoint(path=tmp_path / "run", module=model, optimizer=opt)
            for [x] in [*data, *data]:
                opt.zero_grad()
                loss_of(model, x).backward()
                opt.step()
            engine.save_checkpoint(path=tmp_path / "run", module=model, optimizer=opt)
        return copy.deepcopy(model.state_dict()), engine.accountant.history

    ours, expected = run(lambda params: gtx.Optimizer(params, tx)), run(theirs)
    close(ours[0], expected[0])
    assert ours[1] == expected[1]
