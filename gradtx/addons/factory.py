"""A real optimizer class, for trainers and config systems that want one."""

from __future__ import annotations

import copy
import inspect
import pickle
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from torch import nn

from gradtx.adapter.counterparts import order_flags
from gradtx.adapter.groups.chain import as_number, defaults_of, users
from gradtx.adapter.optimizer import Optimizer
from gradtx.api.transform import Transform, clean_transform
from gradtx.core.hyper import is_scheduled
from gradtx.core.record import same
from gradtx.core.secret import keys_in
from gradtx.core.trees.leaves import Leaves
from gradtx.program.choice import Fused

# torch's switches between its implementations, of which gradtx has its own.
_SWITCHES = ("foreach", "differentiable")


def _is_chains(tx: Transform, key: str, value: Any) -> bool:
    """Whether a keyword only says what the chain does anyway, as those from `defaults` may."""
    route = tx._routed(Leaves({}))
    scheduled = any(is_scheduled(getattr(stage.rule, key)) for stage in users(route).get(key, ()))
    flags = order_flags(route.stages, users(route).get("weight_decay", ()))
    return scheduled or same(as_number(value), (flags | defaults_of(route)).get(key))


def _secrets(tx: Transform, keywords: Mapping[str, Any]) -> list[str]:
    """The keywords that are a private stage's seed, or are named as one."""
    keys = keys_in(tx)
    return [
        name
        for name, value in keywords.items()
        if value is not None and any("seed" in name or key.is_from(value) for key in keys)
    ]


class _Arguments:
    """A class's arguments, divided between the factory and the rest."""

    def __init__(
        self, factory: Callable[..., Transform], args: Any, kwargs: dict[str, Any]
    ) -> None:
        signature = inspect.signature(factory)
        takes = signature.parameters
        switches = {key: kwargs.pop(key) for key in _SWITCHES if key in kwargs and key not in takes}
        if switches.get("differentiable"):
            raise ValueError(
                "differentiable=True is not offered, as a step works in place; differentiate "
                "through tx.update instead"
            )
        takes_any = any(p.kind is p.VAR_KEYWORD for p in takes.values())
        own = {key: value for key, value in kwargs.items() if takes_any or key in takes}
        extra = {key: value for key, value in kwargs.items() if key not in own}
        try:
            bound = signature.bind(*args, **own)
        except TypeError:
            factory(*args, **kwargs)  # Its own complaint may name the right spelling.
            raise
        self.tx = clean_transform(factory(*args, **own), "the factory's result")
        if not all(_is_chains(self.tx, key, value) for key, value in extra.items()):
            factory(*args, **kwargs)
        bound.apply_defaults()
        #: The keywords that make this optimizer again.
        self.keywords: dict[str, Any] = switches
        for name, value in bound.arguments.items():
            if takes[name].kind is inspect.Parameter.VAR_KEYWORD:
                self.keywords |= value
            elif takes[name].kind in (takes[name].KEYWORD_ONLY, takes[name].POSITIONAL_OR_KEYWORD):
                self.keywords[name] = value
        #: The keywords that would give away the key of private noise. They are kept nowhere.
        self.secrets = _secrets(self.tx, self.keywords)
        self.keywords = {k: v for k, v in self.keywords.items() if k not in self.secrets}


def optimizer_class(
    factory: Callable[..., Transform], *, names: nn.Module | None = None, whole_model: bool = False
) -> type[Optimizer]:
    """A subclass of `Optimizer` that is built as `cls(params, **kwargs)`.

    Its `defaults` hold the arguments, so `cls(params, **opt.defaults)` is the same optimizer, but
    for the seed of private noise, which they never hold. It also takes `fused`, `in_backward`,
    `master_weights` and `capturable`, and torch's `foreach` and `differentiable=False`, which
    change nothing.

    Args:
        factory: Makes the chain from `kwargs`. A preset will do.
        names: The model, if the class will get its parameters without names, as from Hugging
            Face's `Trainer` or `ZeroRedundancyOptimizer`, and the chain selects by name.
        whole_model: On several ranks, says that each instance gets all the parameters, as under
            DDP, and not one rank's share, as under `ZeroRedundancyOptimizer`. A chain that takes a
            norm over all of them is refused without it, unless `names` shows that.

    >>> AdamW = gtx.optimizer_class(gtx.adamw)
    >>> opt = AdamW(torch.nn.Linear(2, 2).parameters(), lr=0.1)
    """
    if not callable(factory):
        raise TypeError(
            f"optimizer_class takes a function that makes a chain; got {factory!r}. For a fixed "
            "chain pass lambda: tx"
        )

    class Built(Optimizer):
        _is_built_by_others = True

        def __init__(
            self,
            params: Any,
            *args: Any,
            fused: Fused = None,
            in_backward: bool = False,
            master_weights: bool = True,
            capturable: bool = False,
            **kwargs: Any,
        ) -> None:
            params = list(params) if isinstance(params, Iterator) else params
            arguments = _Arguments(factory, args, dict(kwargs))
            if isinstance(params, list):
                _refuse_secrets(params, arguments.secrets)
                params = [_without(item, kwargs) for item in params]
            super().__init__(
                params,
                arguments.tx,
                fused=fused,
                names=names,
                in_backward=in_backward,
                master_weights=master_weights,
                whole_model=whole_model,
                capturable=capturable,
            )
            own = {"fused": fused} if fused is not None else {}
            if in_backward:
                own["in_backward"] = True
            if not master_weights:
                own["master_weights"] = False
            if capturable:
                own["capturable"] = True
            for defaults in (self.defaults, self._run_state.defaults):
                defaults.update(arguments.keywords | own)

        def __reduce_ex__(self, protocol: Any) -> Any:
            if type(self) is not Built:  # A subclass has a name that pickle can find.
                return super().__reduce_ex__(protocol)
            state, maker = self.__getstate__(), factory
            if not _can_be_pickled(factory):  # The copy's class makes this chain alone.
                maker = partial(copy.copy, self.tx)
                keywords = set(inspect.signature(factory).parameters)
                keywords -= defaults_of(self.tx._routed(Leaves({}))).keys()
                state["defaults"] = {k: v for k, v in self.defaults.items() if k not in keywords}
            return object.__new__, (_ClassOf(maker, whole_model),), state

        def __copy__(self) -> Optimizer:
            twin = object.__new__(type(self))
            twin.__setstate__(self.__getstate__())
            return twin

        def __deepcopy__(self, memo: dict[int, Any]) -> Optimizer:
            twin = memo[id(self)] = object.__new__(type(self))
            twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
            return twin

    Built.__name__ = Built.__qualname__ = getattr(factory, "__name__", "Optimizer").strip("<>")
    return Built


class _ClassOf:
    """It is pickled as the call of `optimizer_class` that makes a class again."""

    def __init__(self, factory: Callable[..., Transform], whole_model: bool) -> None:
        self._factory, self._whole_model = factory, whole_model

    def __reduce__(self) -> Any:
        return partial(optimizer_class, whole_model=self._whole_model), (self._factory,)


def _can_be_pickled(factory: object) -> bool:
    try:
        pickle.dumps(factory)
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
    return True


def _refuse_secrets(groups: list[Any], secrets: list[str]) -> None:
    for name in secrets:
        if any(isinstance(group, Mapping) and name in group for group in groups):
            raise ValueError(
                f"the parameter groups hold {name!r}, as ZeroRedundancyOptimizer's do, so their "
                "checkpoints would give the noise away; leave it out, or give it inside the factory"
            )


def _without(group: Any, kwargs: Mapping[str, Any]) -> Any:
    # ZeroRedundancyOptimizer copies the keywords into every group. They are the factory's.
    if not isinstance(group, Mapping):
        return group
    return {k: v for k, v in group.items() if not (k in kwargs and kwargs[k] is v)}
