"""What can be checked without an accelerator. On the meta device, reading any value raises."""

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

import gradtx as gtx
from tests.catalogue import every_row
from tests.ways import Adapter, InPlace, five_stages, random_tree


def on_meta(tree):
    return {path: None if leaf is None else leaf.to("meta") for path, leaf in tree.items()}


@every_row
@pytest.mark.parametrize("way", [InPlace, Adapter])
def test_a_step_never_waits_for_the_device(row, way):
    run = way(row.tx, on_meta(random_tree()))
    if row.waits:
        with pytest.raises(RuntimeError, match="meta"):
            run.step(on_meta(next(row.gradients(1, gaps=False))), **row.inputs)
        return
    for grads in row.gradients(3):
        assert all(p.is_meta for p in run.step(on_meta(grads), **row.inputs).values())


class Calls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not func.is_view
        return func(*args, **(kwargs or {}))


def calls_in_a_step(leaves, fused, device):
    towers = ("visual", "fusion_model", "text")
    shapes = {f"{towers[n % 3]}.{n}": [(16, 16), (16,)][n % 2] for n in range(leaves)}
    tree = {path: leaf.to(device) for path, leaf in random_tree(shapes).items()}
    rates = {"visual": gtx.linear_schedule(0.1, 0.0, 9), "fusion": 0.1, "text": 0.2}
    run = Adapter(five_stages(rates), tree, fused)
    run.step(tree)
    with Calls() as calls:
        run.step(tree)
    return calls.count


@pytest.mark.parametrize(("fused", "device"), [(False, "meta"), (True, "cpu")])
def test_the_number_of_calls_does_not_grow_with_the_leaves(fused, device):
    assert calls_in_a_step(6, fused, device) == calls_in_a_step(600, fused, device) < 130
