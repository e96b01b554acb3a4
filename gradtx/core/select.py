"""Choosing leaves: selectors say which, labels say which group."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import MISSING
from typing import Any, TypeAlias, Union

import optree

from gradtx.core.record import Record, cleaned, required
from gradtx.core.torch_private import constant_when_compiled
from gradtx.core.trees.leaves import NAMESPACE, Leaves, Option, flatten, listing, nearest
from gradtx.core.trees.nameless import note_if_by_name, note_nameless


class Chooser(Record):
    """A selector or labelling that looks at all the leaves together."""

    def choose(self, leaves: Leaves, members: list[int]) -> list[Any]:
        """The answer for each of `members`."""
        raise NotImplementedError

    def has_matched(self) -> bool:
        """Whether it was made from a model in which it selects something, frozen or not."""
        return False


# The class is named so that LightningCLI builds one from its YAML.
#: A glob, a list of globs, a compiled regex, a `(path, leaf) -> bool` function or a tree of bools.
Selector: TypeAlias = Union[Chooser, Any]  # noqa: UP007
#: `label(...)`, `by_param_group`, a `(path, leaf) -> str` function or a tree of strings.
Labels: TypeAlias = Union[Chooser, Any]  # noqa: UP007


def _plain(tree: Any) -> Any:
    # Config libraries and dict subclasses have containers that optree takes for leaves.
    if isinstance(tree, Mapping):
        return {key: _plain(value) for key, value in tree.items()}
    if isinstance(tree, Sequence) and not isinstance(tree, (str, bytes, tuple)):
        return [_plain(value) for value in tree]
    return tree


def _is_function(value: Any) -> bool:
    # A tree that is also callable is a tree.
    return callable(value) and optree.tree_structure(value, namespace=NAMESPACE).is_leaf()


def clean_selector(value: Any, where: str) -> Any:
    """A selector in its stored form: globs as a tuple, a tree as a flat dict."""
    value = sorted(value) if isinstance(value, Set) else _plain(value)
    if value is None or isinstance(value, (str, re.Pattern, Chooser)) or _is_function(value):
        return value
    if type(value) in (list, tuple) and all(isinstance(v, (str, re.Pattern)) for v in value):
        return tuple(value)
    flat = {path: v for path, v in flatten(value, where)[0].items() if v is not None}
    if not all(isinstance(leaf, bool) for leaf in flat.values()):
        raise TypeError(
            f"{where} must be a glob, a list of globs, a compiled regex, a (path, leaf) -> bool "
            f"function or a tree of bools; got {value!r}"
        )
    return flat


def clean_labels(value: Any, where: str) -> Any:
    """Labels in their stored form: a tree as a flat dict."""
    value = _plain(value)
    if value is None or isinstance(value, Chooser) or _is_function(value):
        return value
    flat = {path: v for path, v in flatten(value, where)[0].items() if v is not None}
    if not all(isinstance(leaf, str) for leaf in flat.values()):
        raise TypeError(
            f"{where} must be label({{name: selector}}), a (path, leaf) -> str function or a tree "
            f"of strings; got {value!r}"
        )
    return flat


def selector_field(default: Any = None) -> Any:
    """Declare a field that holds a selector. On `x` it is whether that picks the leaf."""
    return cleaned(clean_selector, default)


def clean_selectors(value: Any, where: str) -> tuple[Any, ...]:
    if isinstance(value, str) or not isinstance(value, Sequence) or not value:
        raise TypeError(f"{where} must be a list of selectors; got {value!r}")
    return tuple([clean_selector(selector, where) for selector in value])


def selectors_field() -> Any:
    """Declare a field that holds a list of selectors.

    On `x` it is the place of the first that picks the leaf, or their number if none does.
    """
    return cleaned(clean_selectors)


def labels_field(default: Any = MISSING) -> Any:
    """Declare a field that holds labels."""
    return cleaned(clean_labels, default)


def _names_with(text: str, part: str) -> Iterator[str]:
    found = text.find(part)
    while found >= 0:
        end = text.index("\0", found)
        yield text[text.rfind("\0", 0, found) + 1 : end]
        found = text.find(part, end)


@constant_when_compiled
def _matches(pattern: str, flags: int | None, joined: str) -> list[str]:
    """Those of `Leaves.all_names` that a glob or a regex with these flags matches."""
    if flags is not None:
        find = re.compile(pattern, flags).search
        return [name for name in joined.split("\0")[:-1] if name == pattern or find(name)]
    # A scan for a literal part first, or a thousand labels would try a million names.
    literal = max(re.split(r"[*?]", pattern.partition("[")[0]), key=len)
    names = _names_with(joined, literal) if literal else joined.split("\0")[:-1]
    return [name for name in names if name == pattern or fnmatch.fnmatchcase(name, pattern)]


def is_pattern(selector: Selector) -> bool:
    return isinstance(selector, (str, re.Pattern, tuple))


def _matching(patterns: Any, leaves: Leaves, paths: Iterable[str]) -> set[str]:
    """The names that match, which will be used to choose among `paths`."""
    found: set[str] = set()
    for pattern in patterns if isinstance(patterns, tuple) else (patterns,):
        glob = isinstance(pattern, str)
        text = pattern if glob else pattern.pattern
        hits = _matches(text, None if glob else pattern.flags, leaves.all_names)
        if not hits:
            names = leaves.all_names.split("\0")[:-1]
            hint = f"nearest: {nearest(text, names)}"
            if all(name.isdigit() for name in names):
                hint = (
                    "these have no names; pass the module, its named_parameters(), or names=model"
                )
            elif glob and "*" not in text:
                hint += ". A glob must match the whole path; use * for the rest"
            raise ValueError(f"no parameter matches {text!r}; {hint}")
        found.update(hits)
    # A pattern that matches a position is meant for positions.
    if found and leaves.nameless and leaves.nameless.isdisjoint(found):
        note_nameless(patterns, leaves, paths)
    return found


def _spread(tree: dict[str, Any], leaves: Leaves) -> dict[str, Any]:
    """A flat tree's value for each name. A value for a subtree covers all its leaves."""
    values, used = {}, set()
    for names in [*leaves.names, leaves.elsewhere]:
        for name in names:
            key = name
            while key and key not in tree:
                key = key.rpartition(".")[0]
            if key in tree:
                values[name] = tree[key]
                used.add(key)
    unused = [key for key in tree if key not in used]
    if unused:
        raise ValueError(
            f"a tree of masks or labels has {listing(unused)}, which params lack; nearest: "
            f"{nearest(unused[0], leaves.paths)}. For labels by pattern use label({{name: glob}})"
        )
    return values


def _agreed(names: list[str], answers: list[Any], what: str) -> Any:
    """The one answer that the names of a tied leaf give, or None if they give none."""
    given = [(name, one) for name, one in zip(names, answers, strict=True) if one is not None]
    for name, answer in given[1:]:
        if answer != given[0][1]:
            raise ValueError(
                f"{given[0][0]!r} and {name!r} are one tied tensor, but their {what} differ "
                f"({given[0][1]!r} and {answer!r}); give both names the same"
            )
    return given[0][1] if given else None


def _answers(chooser: Any, leaves: Leaves, members: list[int], what: str) -> list[Any]:
    tree = _spread(chooser, leaves) if isinstance(chooser, dict) else None
    leaves.inspected = leaves.inspected or tree is None
    answers = []
    for i in members:
        names = leaves.names[i]
        if tree is not None:
            found = [tree.get(name) for name in names]
        elif what == "masks":
            found = [bool(chooser(name, leaves.tensors[i])) for name in names]
        else:
            found = [chooser(name, leaves.tensors[i]) for name in names]
        answers.append(found[0] if len(found) == 1 else _agreed(names, found, what))
    if tree is None and leaves.nameless:
        note_if_by_name(chooser, leaves, members)
    return answers


def select(selector: Selector, leaves: Leaves, members: list[int]) -> list[int]:
    """Those of `members` that a cleaned selector picks. `None` picks all."""
    if selector is None:
        return members
    if not leaves.paths:
        leaves.selectors.append(selector)
        return members
    if is_pattern(selector):
        found = _matching(selector, leaves, [leaves.paths[i] for i in members])
        return [i for i in members if any(name in found for name in leaves.names[i])]
    if isinstance(selector, Chooser):
        answers = selector.choose(leaves, members)
    else:
        answers = _answers(selector, leaves, members, "masks")
    for i, answer in zip(members, answers, strict=True):
        if answer is None and i not in leaves.dormant:
            raise ValueError(f"the mask has no entry for {leaves.paths[i]!r}; add True or False")
        if isinstance(answer, str):
            raise TypeError(f"{selector!r} gives labels, but a mask is wanted here")
    return [i for i, answer in zip(members, answers, strict=True) if answer]


def assign(labels: Labels, leaves: Leaves, members: list[int]) -> dict[int, str]:
    """The label of each of `members`, from cleaned labels."""
    if not leaves.paths:
        leaves.selectors.append(labels)
        return {}
    if isinstance(labels, Chooser):
        answers = labels.choose(leaves, members)
    else:
        answers = _answers(labels, leaves, members, "labels")
    assigned = {}
    for i, answer in zip(members, answers, strict=True):
        if isinstance(answer, str):
            assigned[i] = answer
        elif answer is not None:
            raise TypeError(f"the label of {leaves.paths[i]!r} must be a string; got {answer!r}")
        elif i not in leaves.dormant:
            raise ValueError(
                f"{leaves.paths[i]!r} has no label; cover it, or give label() a default="
            )
    return assigned


def _clean_rules(rules: Any, where: str) -> dict[str, Any]:
    if not isinstance(rules, Mapping):
        raise TypeError(f"{where} must be a dict of {{name: selector}}; got {rules!r}")
    return {str(name): clean_selector(s, f"{where}[{name!r}]") for name, s in rules.items()}


class label(Chooser):
    """Labels from `{name: selector}`. The first match wins; the rest get `default`.

    >>> towers = gtx.label({"visual": "*visual*", "fusion": "*fusion*"}, default="text")
    """

    rules: Mapping[str, Selector] = required(cleaned(_clean_rules))
    default: str | None = None

    def __eq__(self, other: Any) -> bool:
        return super().__eq__(other) and list(self.rules) == list(other.rules)

    def __hash__(self) -> int:
        return hash((*self.rules, self.default))

    def declared(self) -> list[str]:
        """Every label that this can give."""
        extra = [] if self.default is None or self.default in self.rules else [self.default]
        return [*self.rules, *extra]

    def choose(self, leaves: Leaves, members: list[int]) -> list[Any]:
        # Each name of a tied leaf is labelled on its own, so that a conflict shows.
        apart = leaves
        if any(len(names) > 1 for names in leaves.names):
            apart = leaves.untied()
            apart.wanting_names, apart.options = leaves.wanting_names, leaves.options
        wanted = set(leaves.names_of(members))
        found: dict[str, str] = {}
        for name, selector in self.rules.items():
            if is_pattern(selector):
                hits: Iterable[str] = _matching(
                    selector, apart, sorted(wanted - found.keys()) if apart.nameless else ()
                )
            else:
                left = [i for i, p in enumerate(apart.paths) if p in wanted and p not in found]
                hits = [apart.paths[i] for i in select(selector, apart, left)]
            found.update({path: name for path in hits if path not in found})
        leaves.inspected = leaves.inspected or apart.inspected
        named = [leaves.names[i] for i in members]
        return [_agreed(ns, [found.get(n, self.default) for n in ns], "labels") for ns in named]


class _ByParamGroup(Chooser):
    """Labels each leaf by its parameter group: the group's `name`, else its index.

    Outside the adapter there is one group, `"0"`.
    """

    def choose(self, leaves: Leaves, members: list[int]) -> list[Any]:
        return [leaves.groups[i] for i in members]

    def __repr__(self) -> str:
        return "by_param_group"

    def __reduce__(self) -> str:
        return "by_param_group"


by_param_group = _ByParamGroup()


class weight_decay_mask(Chooser):
    """Selects all but leaves of rank 0 or 1, leaves named `bias`, and the selector `skip`.

    >>> tx = gtx.adamw(1e-3, mask=gtx.weight_decay_mask(skip="*pos_embed"))
    """

    skip: Selector = selector_field(())

    def choose(self, leaves: Leaves, members: list[int]) -> list[Any]:
        skipped = set() if self.skip is None else set(select(self.skip, leaves, members))
        return [
            i not in skipped
            and leaves.tensors[i].ndim > 1
            and not any(name == "bias" or name.endswith(".bias") for name in leaves.names[i])
            for i in members
        ]


class nonempty(Chooser):
    """The argument `name` of `owner`: a selector that is a mistake if it selects nothing."""

    owner: str
    name: str
    selector: Selector

    def __repr__(self) -> str:
        return repr(self.selector)

    def validate(self) -> None:
        if self.selector == ():
            raise ValueError(f"{self.owner}: {self.name} is empty; select at least one leaf")

    def choose(self, leaves: Leaves, members: list[int]) -> list[Any]:
        offered = leaves.names_of(members)
        leaves.options.append(Option(self.owner, self.name, self.selector, offered))
        picked = set(select(self.selector, leaves, members))
        return [i in picked for i in members]


class has_label(Chooser):
    """Selects the leaves for which a label function does not return `None`."""

    labels: Labels

    def choose(self, leaves: Leaves, members: list[int]) -> list[Any]:
        found = self._among(leaves, members)
        # Asked at every routing, since the attributes that it reads may be lost during a run.
        if members and not any(found) and not leaves.elsewhere:
            if not any(self._among(leaves, list(range(len(leaves))))):
                raise ValueError(
                    f"{self.labels!r} gives no parameter a label, so nothing would be clipped. "
                    "Attributes on parameters do not survive copy.deepcopy, vmap or grad: mark the "
                    "copy, or use label({name: selector}). An Optimizer that has only a part of "
                    "the model needs names=model"
                )
        return found

    def _among(self, leaves: Leaves, members: list[int]) -> list[bool]:
        return [name is not None for name in _answers(self.labels, leaves, members, "labels")]
