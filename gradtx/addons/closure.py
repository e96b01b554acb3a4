"""An optimizer's closure: run for the step, and again by stages that need the loss elsewhere."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from gradtx.adapter.names import params_in
from gradtx.adapter.run_state import RunState
from gradtx.core.rules.objective import VALUE_FN, ClosureObjective, with_objective
from gradtx.core.tensors.form import to_local
from gradtx.core.tensors.resharding import dense_gradient
from gradtx.core.trees.leaves import Flat, Leaves
from gradtx.step.arguments import taken

Closure = Callable[[], Any]


def sparing_buffers(closure: Closure, model: nn.Module) -> Any:
    """Run a closure on copies of a model's buffers, so that statistics move once a step."""
    with ExitStack() as undo:
        for module in model.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                undo.callback(setattr, module, name, buffer)
                setattr(module, name, buffer.clone())
        return closure()


class _RefusingStatistics(TorchFunctionMode):
    """Without the model, a closure's running statistics could not be kept from moving again."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.batch_norm or func is F.instance_norm:
            running_mean = args[1] if len(args) > 1 else kwargs.get("running_mean")
            if running_mean is not None and (
                kwargs.get("training") or kwargs.get("use_input_stats")
            ):
                raise ValueError(
                    "the chain runs the closure again, which would move the running statistics of "
                    "its normalization layers twice; build the optimizer on the model itself, or "
                    "pass names=model"
                )
        return func(*args, **kwargs)


@contextmanager
def _refusing_accumulation(params: Flat) -> Iterator[None]:
    """Raise if the closure adds to other batches' gradients, since it alone will be run again."""
    adds: dict[str, bool] = {}
    written: list[Tensor] = []  # `autograd.grad` runs the first hook too, and adds nothing.

    def note(path: str, grad: Tensor) -> None:
        param = params[path]
        if param.grad is not None and path not in adds:
            old, new = [to_local(dense_gradient(g, param)) for g in (param.grad, grad)]
            # Many loops run the closure's batch once before the step.
            adds[path] = bool(old.any()) and not torch.allclose(old, new, 1e-3)
        adds.setdefault(path, False)

    with ExitStack() as hooks:
        for path, param in params.items():
            if param.requires_grad and param.grad is not None:
                hooks.enter_context(param.register_hook(partial(note, path)))
                hooks.enter_context(param.register_post_accumulate_grad_hook(written.append))
        yield
    if written and (added := [path for path in adds if adds[path]]):
        raise ValueError(
            f"the closure added to an earlier gradient of {added[0]!r}, but the chain runs it "
            "again for the whole loss, so only its batch would count. Let one closure call "
            "zero_grad() and run every micro-batch, or put accumulate() around the chain (but "
            "inside sam) and turn off the trainer's own accumulation"
        )


def run_closure(
    run_state: RunState, opt: Optimizer, closure: Closure | None, inputs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The closure's result, and the step's inputs with those that the closure can give."""
    wanted, params, loss = taken(run_state.tx._routed(Leaves({}))), {}, None
    if VALUE_FN in wanted:
        groups = run_state.groups(opt)
        params = dict(zip(run_state.names.paths(groups), params_in(groups), strict=True))
    if closure is not None and params and VALUE_FN not in inputs:
        model = run_state.names.model
        watch = _RefusingStatistics() if model is None else nullcontext()
        with torch.enable_grad(), _refusing_accumulation(params), watch:
            loss = closure()
        again = closure if model is None else partial(sparing_buffers, closure, model)
        inputs = {VALUE_FN: ClosureObjective(again, params), **inputs}
    elif closure is not None:
        with torch.enable_grad():
            loss = closure()
    if loss is not None and "loss" in wanted:
        inputs = {"loss": loss, **inputs}
    return loss, with_objective(inputs, params) if params else inputs
