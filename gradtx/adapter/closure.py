"""An optimizer's closure: run for the step, and again by stages that need the loss elsewhere."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer

from gradtx.adapter.parameters import params_in
from gradtx.adapter.runner import Runner
from gradtx.core.rules.objective import VALUE_FN, ClosureObjective, with_objective
from gradtx.core.tensors.form import dense_gradient, to_local
from gradtx.core.trees.leaves import Flat

Closure = Callable[[], Any]


def _sparing_buffers(closure: Closure, model: nn.Module | None) -> Any:
    """Run a closure on copies of the modules' buffers, so that statistics move once a step."""
    seen, thread = set(), threading.get_ident()
    with ExitStack() as undo:

        def lend_copies(module: nn.Module, _: object = None) -> None:
            if id(module) not in seen and threading.get_ident() == thread:
                seen.add(id(module))
                for name, buffer in list(module.named_buffers(recurse=False)):
                    undo.callback(setattr, module, name, buffer)
                    setattr(module, name, buffer.clone())

        if model is None:  # Then the modules are those that the closure calls.
            undo.enter_context(register_module_forward_pre_hook(lend_copies))
        else:
            for module in model.modules():
                lend_copies(module)
        return closure()


@contextmanager
def _refusing_accumulation(closure: Closure, params: Flat) -> Iterator[None]:
    """Raise if the closure adds to other batches' gradients, since it alone will be run again."""
    # Lightning's closure clears the gradients itself, unless it is accumulating.
    is_lightning = any(type(arg).__name__ == "Closure" for arg in getattr(closure, "args", ()))
    adds: dict[str, bool] = {}
    written: list[Tensor] = []  # `autograd.grad` runs the first hook too, and adds nothing.

    def note(path: str, grad: Tensor) -> None:
        param = params[path]
        if param.grad is not None and path not in adds:
            old, new = [to_local(dense_gradient(g, param)) for g in (param.grad, grad)]
            # Many loops run the closure's batch once before the step.
            adds[path] = bool(old.any()) and (is_lightning or not torch.allclose(old, new, 1e-3))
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
    runner: Runner, opt: Optimizer, closure: Closure | None, inputs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The closure's result, and the step's inputs with those that the closure can give."""
    taken, params, loss = runner.inputs, {}, None
    if VALUE_FN in taken:
        groups = runner.groups(opt)
        params = dict(zip(runner.names.paths(groups), params_in(groups), strict=True))
    if closure is not None and params and VALUE_FN not in inputs:
        with torch.enable_grad(), _refusing_accumulation(closure, params):
            loss = closure()
        again = partial(_sparing_buffers, closure, runner.names.model)
        inputs = {VALUE_FN: ClosureObjective(again, params), **inputs}
    elif closure is not None:
        with torch.enable_grad():
            loss = closure()
    if loss is not None and "loss" in taken:
        inputs = {"loss": loss, **inputs}
    return loss, with_objective(inputs, params) if params else inputs
