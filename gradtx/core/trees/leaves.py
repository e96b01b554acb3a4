"""Pytrees as flat lists of leaves with dotted paths."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import optree
import torch
from torch import Tensor, nn

from gradtx.core.tensors.device import CPU, scalar_device
from gradtx.core.tensors.form import leaf_form
from gradtx.core.torch_private import constant_when_compiled
from gradtx.core.trees.layers import WeightKind

T = TypeVar("T")
#: Tensors by their leaves' paths.
Flat = dict[str, Tensor]

# torch's namespace includes optree's global one, and keeps dicts in insertion order.
NAMESPACE = "torch"


def paths_of(spec: optree.PyTreeSpec) -> list[str]:
    return [
        ".".join([str(getattr(entry, "field", entry.entry)) for entry in accessor])
        for accessor in spec.accessors()
    ]


_known_paths = functools.lru_cache(maxsize=32)(paths_of)


def leaves_of(tree: Any) -> tuple[list[Any], Any]:
    """The leaves that are not `None`, and the structure that rebuilds the tree."""
    return optree.tree_flatten(tree, namespace=NAMESPACE)


def flatten(tree: Any, what: str) -> tuple[dict[str, Any], optree.PyTreeSpec]:
    """`{path: leaf}`, with `None` as a leaf, and the structure that rebuilds the tree."""
    leaves, spec = optree.tree_flatten(tree, none_is_leaf=True, namespace=NAMESPACE)
    paths = paths_of(spec) if torch.compiler.is_compiling() else _known_paths(spec)
    flat = dict(zip(paths, leaves, strict=True))
    if len(flat) < len(paths):
        twice = next(path for path in paths if paths.count(path) > 1)
        raise ValueError(f"two leaves of {what} have the path {twice!r}; rename one")
    return flat, spec


def flatten_tensors(tree: Any, what: str) -> tuple[dict[str, Any], optree.PyTreeSpec]:
    """As `flatten`, for a tree whose leaves must be tensors or `None`."""
    flat, spec = flatten(tree, what)
    for path, leaf in flat.items():
        if not (leaf is None or isinstance(leaf, Tensor)):
            if isinstance(leaf, nn.Module):
                way_out = "pass gradtx.params_of(model)"
            else:
                way_out = (
                    "use dicts, lists or tuples of tensors, or register the class with optree "
                    f"under namespace={NAMESPACE!r}"
                )
            where = f"{what} at {path!r}" if path else what
            raise TypeError(f"{where} is a {type(leaf).__name__}, not a tensor; {way_out}")
    return flat, spec


def pair(
    tree: Any, params: dict[str, Any], what: str, other: str = "params"
) -> dict[str, Tensor | None]:
    """The leaves of `tree` under the paths of the flat `params`, whatever its containers."""
    flat, _ = flatten_tensors(tree, what)
    if list(flat) == list(params) and not any([p is None for p in params.values()]):
        return flat
    missing = [path for path, p in params.items() if path not in flat and p is not None]
    extra = [path for path, leaf in flat.items() if params.get(path) is None and leaf is not None]
    if missing or extra:
        problems = [f"lack {listing(missing)} (None skips a leaf)"] if missing else []
        if extra:
            problems.append(f"have {listing(extra)}, which {other} lack")
        order = "; the order is update(grads, state, params)" if what == "grads" and extra else ""
        raise ValueError(f"{what} do not match {other}: they {' and '.join(problems)}{order}")
    return {path: flat.get(path) for path in params}


def listing(names: Sequence[str], most: int = 8) -> str:
    """Names for an error message."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join([repr(name) for name in names[:most]]) + more


@constant_when_compiled
def nearest(name: str, names: Sequence[str]) -> str:
    """The names most like a mistyped one, for an error message."""
    by_lower = {other.lower(): other for other in names}
    close = difflib.get_close_matches(name.lower().replace("*", ""), by_lower, 3, cutoff=0)
    return ", ".join(by_lower[other] for other in close)


class Option(NamedTuple):
    """An argument that selects leaves, and is a mistake if it selects none."""

    #: The stage or function that has the argument, and the argument's name.
    owner: str
    name: str
    selector: Any
    #: The names of the leaves that it chooses among.
    offered: list[str]
    #: It has no effect on a leaf with fewer axes.
    least_rank: int = 0


class Leaves:
    """The parameters in a fixed order. Everything else refers to a leaf by its index here."""

    def __init__(
        self,
        flat: dict[str, Tensor | None],
        aliases: dict[str, list[str]] | None = None,
        groups: list[str] | None = None,
        dormant: Collection[int] = (),
        group_names: Sequence[str] = (),
        elsewhere: Sequence[str] = (),
        nameless: Collection[str] = (),
        *,
        kinds: Mapping[str, WeightKind] | None = None,
        has_params: bool = True,
    ) -> None:
        #: If not, the tensors only stand in for the parameters, and nothing may read their values.
        self.has_params = has_params
        self.paths = [path for path, leaf in flat.items() if leaf is not None]
        self.tensors = [leaf for leaf in flat.values() if leaf is not None]
        #: All the names of each leaf: several if it is tied.
        self.names = [[path, *(aliases or {}).get(path, ())] for path in self.paths]
        #: A function has seen the tensors, so another tree of this form may route otherwise.
        self.inspected = False
        #: The label of each leaf's parameter group.
        self.groups = groups or ["0"] * len(self.paths)
        #: The labels of all groups, empty ones too, and the names of leaves that other ranks hold.
        self.group_names, self.elsewhere = list(group_names), list(elsewhere)
        #: Every name that a selector may match, each followed by a NUL.
        self.all_names = "".join([f"{n}\0" for names in (*self.names, elsewhere) for n in names])
        #: The paths that are only positions, of parameters that an optimizer got without names.
        self.nameless = frozenset(nameless)
        #: The selectors that went by name on such a leaf, each with that leaf.
        self.wanting_names: list[str] = []
        #: The selectors met in routing that have to select something.
        self.options: list[Option] = []
        #: By path, what the layers say of their weights. Bare tensors have no entry.
        self.kinds = kinds or {}
        #: If there are no leaves: the selectors and labels that would have been asked about them.
        self.selectors: list[Any] = []
        self.forms = [leaf_form(tensor) for tensor in self.tensors]
        #: Leaves that are not being trained: selectors see them, but they need no label or state.
        self.dormant = dormant
        #: Where scalars live: with the first leaf, if its device has float64.
        self.device = scalar_device(self.tensors[0].device) if self.tensors else CPU

    def holding(self, tensors: list[Tensor]) -> Leaves:
        """The same leaves with other tensors of the same form."""
        other = object.__new__(Leaves)
        other.__dict__.update(self.__dict__, tensors=tensors)
        return other

    def untied(self, more: Flat | None = None) -> Leaves:
        """For selectors to choose among: a leaf for each name of each leaf, and then `more`."""
        flat: dict[str, Tensor | None] = {}
        kinds: dict[str, WeightKind] = {}
        for path, names, tensor in zip(self.paths, self.names, self.tensors, strict=True):
            flat.update({name: tensor for name in names})
            if path in self.kinds:
                kinds.update({name: self.kinds[path] for name in names})
        flat.update(more or {})
        dormant, nameless = range(len(flat)), self.nameless
        return Leaves(
            flat, dormant=dormant, elsewhere=self.elsewhere, nameless=nameless, kinds=kinds
        )

    def names_of(self, members: Iterable[int]) -> list[str]:
        return [name for i in members for name in self.names[i]]

    def __len__(self) -> int:
        return len(self.paths)

    def key(self) -> Hashable:
        """All that routing looks at, unless a function inspects the tensors."""
        names = self.all_names, tuple(self.paths), tuple(self.groups), tuple(self.group_names)
        forms = tuple(self.forms), tuple(self.kinds.items())
        return *names, *forms, frozenset(self.dormant), self.nameless, self.device, self.has_params

    def refuse_repeats(self) -> None:
        """Raise if two leaves are one tensor."""
        first: dict[int, str] = {}
        for path, tensor in zip(self.paths, self.tensors, strict=True):
            if first.setdefault(id(tensor), path) != path:
                raise stepped_twice(first[id(tensor)], path)


def stepped_twice(first: str, second: str) -> ValueError:
    return ValueError(
        f"{first!r} and {second!r} are one tensor, or overlap in memory, which would be stepped "
        "twice; give it once, as gradtx.params_of(model) does"
    )


def refuse_sparse(path: str, param: Tensor) -> None:
    if param.layout is not torch.strided:
        raise TypeError(
            f"the parameter {path!r} is sparse, but only gradients may be; make it dense with "
            "to_dense(), or train its values() as a parameter of their own"
        )


def real_leaves_only(rule: str, path: str) -> ValueError:
    """The error for a complex leaf in a rule that goes by the leaf's axes."""
    return ValueError(
        f"{rule} works on whole real leaves, but {path!r} is complex; send that leaf to an "
        "elementwise rule with partition()"
    )


def is_trainable(tensor: Tensor) -> bool:
    """Whether a tensor of this dtype can have a gradient."""
    return tensor.is_floating_point() or tensor.is_complex()


def with_marks(new: Tensor, old: Tensor) -> Tensor:
    """`new`, with the attributes that users put on `old` for a label function to read."""
    if not torch.compiler.is_compiling() and old.__dict__:
        new.__dict__.update({k: v for k, v in old.__dict__.items() if not k.startswith("_")})
    return new


def params_of(model: nn.Module) -> dict[str, Tensor]:
    """The trainable parameters, detached, under the names that `functional_call` takes.

    A tied parameter appears once, under its first name. The tensors share memory with the
    module's, so `inplace_step` on them trains the module itself.

    >>> list(gtx.params_of(torch.nn.Linear(3, 2)))
    ['weight', 'bias']
    """
    named = model.named_parameters()
    return {name: with_marks(p.detach(), p) for name, p in named if p.requires_grad}


def detach(tree: T) -> T:
    """The same tree without autograd history.

    >>> gtx.detach({"w": torch.ones(1, requires_grad=True) * 2})
    {'w': tensor([2.])}
    """
    return optree.tree_map(  # type: ignore[return-value]
        lambda leaf: with_marks(leaf.detach(), leaf) if isinstance(leaf, Tensor) else leaf,
        tree,  # type: ignore[arg-type]
        namespace=NAMESPACE,
    )
