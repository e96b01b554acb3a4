"""`tx.update` under `torch.compile`.

Dynamo interprets Python about a hundred times slower than it runs. So a chain with no code of a
user's is one call in its graph, of which only the tensor operations are traced.
"""

from __future__ import annotations

import base64
import pickle
import re
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from gradtx.api.update import Result, Router, UpdateArguments, update_directly
from gradtx.core.record import Record, is_vouched
from gradtx.core.torch_private import call_outside_dynamo, constant_when_compiled
from gradtx.core.trees.leaves import flatten_tensors, pair
from gradtx.routing.route import Routable, Route

_CONSTANTS = (bool, str, type(None), torch.dtype, re.Pattern)
_NUMBERS = (int, float, Tensor)


@constant_when_compiled
def _is_gradtxs(item: Any) -> bool:
    return is_vouched(item) and item.__module__.startswith("gradtx.")


def _outline(item: Any, numbers: list[Any]) -> tuple[Any, Any] | None:
    """Nested pairs of a kind and its content, all constants; or None if there is a user's code.

    The numbers may differ from call to call, so they go in `numbers`.
    """
    if isinstance(item, _CONSTANTS) or (isinstance(item, FunctionType) and _is_gradtxs(item)):
        return "constant", item
    if isinstance(item, _NUMBERS):
        numbers.append(item)
        return "number", len(numbers) - 1
    named: list[tuple[Any, Any]]
    if isinstance(item, Record) and _is_gradtxs(type(item)):
        compared = [name for name, field in item._fields.items() if field.compare]
        named = [(name, getattr(item, name)) for name in compared]
    elif type(item) in (tuple, dict):
        named = list(item.items() if type(item) is dict else enumerate(item))
    else:
        return None
    parts = tuple([(name, _outline(part, numbers)) for name, part in named])
    return None if any([part is None for _, part in parts]) else (type(item), parts)


def _built(outline: tuple[Any, Any], numbers: list[Any]) -> Any:
    kind, content = outline
    if kind == "constant":
        return content
    if kind == "number":
        return _concrete(numbers[content])
    parts = {name: _built(part, numbers) for name, part in content}
    if kind in (tuple, dict):
        return parts if kind is dict else tuple(parts.values())
    record = object.__new__(kind)
    vars(record).update(dict.fromkeys(kind._fields), **parts)
    return record


def _concrete(number: Any) -> Any:
    """A symbolic number's present value. The step is compiled again for another."""
    if isinstance(number, torch.SymFloat):
        return float(number)
    return int(number) if isinstance(number, torch.SymInt) else number


@constant_when_compiled
def _as_text(outline: Any) -> str:
    """The call's arguments can be text, but not classes."""
    return base64.b64encode(pickle.dumps(outline)).decode()


def _present(tree: dict[str, Any]) -> dict[str, Any]:
    """The call can neither take nor return a None."""
    return {key: value for key, value in tree.items() if value is not None}


def _update(outline: str, numbers: list[Any], *arguments: Any) -> Result:
    tx = _built(pickle.loads(base64.b64decode(outline)), numbers)
    given = UpdateArguments(*arguments)
    grads = {path: None for path in given.params} | given.grads
    inputs = {name: _concrete(value) for name, value in given.inputs.items()}
    given = given._replace(grads=grads, inputs=inputs)
    updates, state = update_directly(lambda leaves: Route(tx, leaves), given)
    return _present(updates), state


def update_compiled(tx: Routable, router: Router, arguments: UpdateArguments) -> Result:
    numbers: list[Any] = []
    outline, inputs = _outline(tx, numbers), _present(arguments.inputs)
    if outline is None or not all([isinstance(one, (str, *_NUMBERS)) for one in inputs.values()]):
        return update_directly(router, arguments)
    params, spec = flatten_tensors(arguments.params, "params")
    grads = _present(pair(arguments.grads, params, "grads"))
    flat = grads, arguments.state, _present(params), inputs, arguments.has_params
    text = _as_text(outline) + ""  # Dynamo cannot guard the result of a constant function itself.
    updates, state = call_outside_dynamo(_update, text, numbers, *flat, arguments.elsewhere())
    return spec.unflatten([updates.get(path) for path in params]), state
