"""A sparse gradient costs only the rows that it has."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import gradtx as gtx
from tests.ways import F64, Pure, close, every_way, identical, in_place_ways, random_tree

pytestmark = pytest.mark.not_simulated("sparse tensors")
ROWS, SHAPES = 3000, {"table": (3000, 3), "dense": (4, 2)}
PEERS = {
    "sgd": (gtx.sgd(0.1), lambda p: torch.optim.SGD(p, 0.1)),
    "sparse_adam": (gtx.sparse_adam(0.1), lambda p: torch.optim.SparseAdam(p, 0.1)),
    "adagrad": (gtx.adagrad(0.1, 0.1, 0, 0.5), lambda p: torch.optim.Adagrad(p, 0.1, 0.1, 0, 0.5)),
}


def sparse(rows, seed=0, dtype=F64):
    values = random_tree({"v": (len(rows), 3)}, dtype, seed)["v"]
    index = torch.tensor([list(rows)], dtype=torch.int64)
    return torch.sparse_coo_tensor(index, values, (ROWS, 3), check_invariants=True)


#: Repeated rows, none, and numbers that outgrow the room and fall far below it.
STEPS = [[5, 0, 5, 9], [1, 2, 2, 5], [], [9, 2999], range(1, 200), range(0, 600, 3), [0, 7]]


class Largest(TorchDispatchMode):
    """The most elements of any dense tensor that is made."""

    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if torch.is_tensor(result) and not (op._schema.is_mutable or op.is_view):
            self.size = max(self.size, 0 if result.is_sparse or result.is_meta else result.numel())
        return result


@in_place_ways
@pytest.mark.parametrize("name", PEERS)
def test_behind_a_clip_and_a_gate_it_is_torch_and_never_dense(way, name):
    tx, peer = PEERS[name]
    parts = gtx.partition({"a": tx, "b": gtx.adam(0.1)}, gtx.label({"a": "table"}, default="b"))
    run = way(
        gtx.skip_nonfinite(gtx.chain(gtx.clip_by_global_norm(1.0), parts)), random_tree(SHAPES)
    )
    theirs = {path: nn.Parameter(p) for path, p in random_tree(SHAPES).items()}
    optimizers = peer([theirs["table"]]), torch.optim.Adam([theirs["dense"]], 0.1)
    run.step({"table": sparse([3]) * torch.nan, "dense": None})
    for n, rows in enumerate(STEPS):
        grads = {"table": sparse(rows, n), "dense": random_tree(SHAPES, seed=n + 1)["dense"]}
        with Largest() as made:
            run.step(grads)
        assert made.size < ROWS
        norm = torch.cat([g.to_dense().flatten() for g in grads.values()]).norm()
        for path, p in theirs.items():
            p.grad = grads[path] * min(1, 1 / (norm.item() + 1e-6))
        for opt in optimizers:
            opt.step()
        close(dict(run.params), theirs, 1e-9)


class Tally(gtx.Rule):
    touched_rows_only = True

    def slots(self, param):
        return {"sum": 0.0}

    def apply(self, g, x):
        return g * (x.sum + x.position), {"sum": x.sum + g.abs()}


class Decaying(gtx.scale_by_rss):
    """Its maths is new, so its base's declaration does not hold for it."""

    def apply(self, g, x):
        return (g + x.param) / (1 + x.lr_decay) + x.eps, {"sum": x.sum + 1}


@in_place_ways
@pytest.mark.parametrize(
    "tx",
    [
        gtx.chain(Tally(), gtx.sgd(0.1)),
        gtx.chain(Decaying(), gtx.sgd(0.1)),
        gtx.sgd(0.1, maximize=True),
        gtx.chain(gtx.clip(0.5), gtx.sgd(0.1)),
        gtx.sgd(0.1, 0.9),
        gtx.accumulate(gtx.adagrad(), 2),
        gtx.store_state(gtx.sparse_adam(0.1), torch.bfloat16),
        gtx.store_state(gtx.adagrad(0.1), "int8"),
        gtx.adagrad(0.1, initial_accumulator_value=torch.tensor(0.5, device="cpu")),
    ],
    ids=repr,
)
def test_rows_or_not_the_result_is_the_dense_one(way, tx):
    reference, run = Pure(tx, random_tree(SHAPES)), way(tx, random_tree(SHAPES))
    for n, rows in enumerate(STEPS):
        grad = sparse(rows, n).to_dense() if n == 2 else sparse(rows, n)
        grads = {"table": grad, "dense": None}
        close(run.step(grads), reference.step(grads), 1e-9)


@pytest.mark.cpu_only
@pytest.mark.parametrize("fused", [False, True])
def test_untouched_rows_are_never_written(fused):
    """As when another worker writes them between this one's reading and its writing."""
    table = nn.Embedding(ROWS, 3, sparse=True, dtype=F64)
    opt = gtx.Optimizer(table, gtx.chain(Tally(), gtx.adagrad(0.1)), fused=fused)

    class Meanwhile(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.overloadpacket.__name__ == "index_copy_":
                args[0].numpy(force=True)[[0, 8]] = 42.0
            return op(*args, **(kwargs or {}))

    table.weight.grad = sparse([5, 7])
    with Meanwhile():
        opt.step()
    state = opt.state[table.weight]
    for tensor in (table.weight, state["Tally/sum"], state["scale_by_rss/sum"]):
        assert (tensor[[0, 8]] == 42).all() and (tensor[[5, 7]] != 42).all()


@pytest.mark.parametrize(
    "make, stays",
    [
        *((peer, True) for _, peer in PEERS.values()),
        (lambda p: gtx.Optimizer(p, gtx.sparse_adam(0.1)), True),
        (lambda p: torch.optim.Adam(p, 0.1), False),
        (lambda p: torch.optim.SGD(p, 0.1, weight_decay=0.1), False),
        (lambda p: gtx.Optimizer(p, gtx.adam(0.1)), False),
    ],
)
def test_wrap_keeps_a_gradient_sparse_for_an_optimizer_that_takes_it(make, stays):
    ours, theirs = (nn.Parameter(random_tree(SHAPES)["table"]) for _ in range(2))
    inner, peer, seen = make([ours]), make([theirs]), []
    inner.register_step_pre_hook(lambda *_: seen.append(ours.grad.is_sparse))
    opt = gtx.wrap(inner, gtx.clip_by_global_norm(1.0))
    for n, rows in enumerate(STEPS):
        ours.grad = grad = sparse(rows, n)
        opt.step()
        assert ours.grad is grad
        clipped = grad * min(1, 1 / (grad.to_dense().norm().item() + 1e-6))
        theirs.grad = clipped if stays else clipped.to_dense()
        peer.step()
        close(ours, theirs, 1e-9)
    assert seen == [stays] * len(STEPS)


def _work(table, opt, row):
    for _ in range(50):
        table.weight.grad = torch.sparse_coo_tensor(
            [[row]], [[1.0, 1.0]], (9, 2), dtype=F64, check_invariants=True
        )
        opt.step()


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore:.*fork")
def test_hogwild_workers_on_different_rows_lose_nothing():
    table = nn.Embedding.from_pretrained(torch.zeros(9, 2, dtype=F64), freeze=False, sparse=True)
    opt = gtx.Optimizer(table.share_memory(), gtx.adagrad(1.0, eps=0.0))
    opt.share_memory()
    forking = torch.multiprocessing.get_context("fork")
    workers = [forking.Process(target=_work, args=(table, opt, row)) for row in (2, 3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(60)
        worker.kill()
    touched = torch.tensor([0, 0, 1, 1, 0, 0, 0, 0, 0], dtype=F64)[:, None].expand(9, 2)
    close(table.weight, -touched * sum(t**-0.5 for t in range(1, 51)))
    close(opt.state[table.weight]["sum"], touched * 50)


def test_wrap_keeps_the_state_of_the_rows():
    ours = nn.Parameter(random_tree(SHAPES)["table"])
    reference = Pure(gtx.chain(Tally(), gtx.sgd(0.1)), {"table": ours})
    opt = gtx.wrap(torch.optim.SGD([ours], 0.1), Tally())
    for n, rows in enumerate(STEPS):
        ours.grad = sparse(rows, n)
        opt.step()
        close(ours, reference.step({"table": ours.grad})["table"], 1e-9)


@every_way
@pytest.mark.parametrize("name", PEERS)
@pytest.mark.parametrize("order", [1, -1])
def test_a_sparse_parameter_is_refused(way, name, order):
    params = dict([("dense", torch.ones(2)), ("table", torch.eye(3).to_sparse())][::order])
    with pytest.raises(TypeError, match=r"'table' is sparse.*to_dense"):
        way(PEERS[name][0], params, copy=False).step(params)
    identical(params["dense"], torch.ones(2))
