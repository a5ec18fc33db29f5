"""The names of gradients, and nested containers as named leaves and back."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

Name: TypeAlias = "str | int | tuple[Name, ...]"

_CONTAINERS = (dict, list, tuple, Mapping)


def plain_name(name: object) -> Name:
    """An equal name of built-in types, which any checkpoint can hold."""
    if isinstance(name, str):
        return str.__str__(name)
    if isinstance(name, int | np.integer):
        return int(name)
    if isinstance(name, tuple):
        return tuple(map(plain_name, name))
    raise TypeError(
        f"a gradient's name must be a string, an integer or a tuple of those, not {name!r:.80}"
    )


def leaves_of(tree: Any) -> list[tuple[Any, Any]]:
    """Each with its name: its key if it is at the top, and otherwise the tuple of keys to it."""
    if not isinstance(tree, _CONTAINERS):
        return [((), tree)]
    leaves: list[tuple[Any, Any]] = []
    _collect(tree, (), leaves)
    return leaves


def _collect(tree: Any, path: tuple[Any, ...], leaves: list[tuple[Any, Any]]) -> None:
    for key, child in _items_of(tree):
        # The first test only spares most leaves the second, which is slow.
        if type(child) is np.ndarray or not isinstance(child, _CONTAINERS):
            leaves.append(((*path, key) if path else key, child))
        else:
            _collect(child, (*path, key), leaves)


def _items_of(tree: Any) -> Iterable[tuple[Any, Any]]:
    if not isinstance(tree, list | tuple):
        items: Iterable[tuple[Any, Any]] = tree.items()
        return items
    return zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True)


def with_leaves(tree: Any, leaves: Iterator[Any]) -> Any:
    """The same containers around other leaves, which come in the order of `leaves_of`."""
    if not isinstance(tree, _CONTAINERS):
        return next(leaves)
    children = [
        next(leaves) if type(child) is np.ndarray else with_leaves(child, leaves)
        for child in (tree if isinstance(tree, list | tuple) else tree.values())
    ]
    kind: Any = type(tree)
    if isinstance(tree, list | tuple):
        return kind(*children) if hasattr(tree, "_fields") else kind(children)
    items = dict(zip(tree, children, strict=True))
    if kind is dict:
        return items
    if not isinstance(tree, dict):
        return kind(items)
    made = copy.copy(tree)  # A subclass's constructor may want more, as defaultdict's does.
    made.update(items)
    return made
