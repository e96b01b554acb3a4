"""On several ranks, a trainer's callback feeds all the plateaus one metric."""

import os

import torch.distributed as dist
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.optim import ZeroRedundancyOptimizer

import gradtx as gtx
from gradtx.integrations import lightning as for_lightning, transformers as for_transformers
from tests.integrations import test_lightning, test_transformers
from tests.integrations.world import serve


def plateau(lr=0.1):
    return gtx.sgd(gtx.reduce_on_plateau(lr, factor=0.5, patience=0))


def score(step):
    """It falls on the first rank, and rises faster on the second."""
    return 100.0 + step * (-1, 3)[dist.get_rank()]


def as_launched():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")


def trainer_takes_the_first_ranks_metric(folder):
    as_launched()
    make, callback = test_transformers.passive(plateau()), for_transformers.GradtxCallback("score")
    trainer = test_transformers.trainer_with(make, callback, folder=folder, eval_strategy="epoch")
    trainer.compute_metrics = lambda _: {"score": score(trainer.state.global_step)}
    trainer.train()
    assert trainer.args.world_size == 2 and "eval_score" in trainer.state.log_history[-2]
    assert trainer.lr_scheduler.get_last_lr() == [0.1]


class Scoring(test_lightning.Lit):
    def validation_step(self, x):
        self.log("score", score(self.global_step))


def lightning_takes_the_mean(folder):
    as_launched()

    def zero(module):
        cls = gtx.optimizer_class(plateau, names=module)
        return ZeroRedundancyOptimizer(module.parameters(), cls, lr=0.1)

    for configure in (test_lightning.bare(plateau()), zero):
        module = Scoring(configure)
        test_lightning.fit(
            module,
            for_lightning.GradtxCallback("score"),
            devices=2,
            strategy=DDPStrategy(cluster_environment=TorchElasticEnvironment()),
            default_root_dir=folder,
        )
        assert module.trainer.optimizers[0].param_groups[0]["lr"] == 0.1 / 2**3


SCENARIOS = {
    f.__name__: f for f in (trainer_takes_the_first_ranks_metric, lightning_takes_the_mean)
}

if __name__ == "__main__":
    serve(SCENARIOS)
