"""Trees: nested containers of arrays and numbers, as leaves and back.

A *path* is the tuple of keys that lead to a leaf. native/calls/tree.cpp does the same more quickly.
"""

from __future__ import annotations

import contextlib
import copy
import pickle
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from rankmesh.buffers.array_kinds import is_array
from rankmesh.buffers.buffer import pickle_fully
from rankmesh.deferred import np

_DEEPEST = 100

Path: TypeAlias = tuple[Any, ...]
Rebuild: TypeAlias = Callable[[list[Any]], Any]


class Names(str):
    """The key of a None that stands for the strings in a pytree's auxiliary data."""


class Node(NamedTuple):
    keys: Sequence[Any]
    children: Sequence[Any]
    rebuild: Rebuild  # The same container around other children.
    static: Any = None  # What a pytree holds beside its children.


class Skeleton(NamedTuple):
    """A container without its leaves, each of which is None here."""

    rebuild: Rebuild
    children: list[Skeleton | None]


def open_node(x: Any) -> Node | None:
    """None for a leaf."""
    kind = type(x)
    if isinstance(x, list | tuple):
        if hasattr(x, "_fields"):
            return Node(x._fields, x, partial(_named_tuple, kind))
        return Node(range(len(x)), x, kind)
    if isinstance(x, Mapping):
        keys = list(x)
        if kind is dict or not isinstance(x, dict):
            return Node(keys, list(x.values()), partial(_mapping, kind, keys))
        return Node(keys, list(x.values()), partial(_refilled, x, keys))
    # A program that has registered a pytree has imported JAX.
    if (jax := sys.modules.get("jax")) is None or x is None or is_array(x):
        return None
    sparse = sys.modules.get("jax.experimental.sparse")
    if sparse and isinstance(x, sparse.JAXSparse):  # Its indices are no values to reduce.
        return None
    is_first = iter([False])
    pairs, treedef = jax.tree_util.tree_flatten_with_path(x, lambda _: next(is_first, True))
    if pairs and not pairs[0][0]:
        return None
    keys = [_name_of(entry) for (entry,), _ in pairs]
    children, static = [child for _, child in pairs], treedef.node_data()
    if keys == list(range(len(keys))) and (names := _strings_in(static[1])):
        # Only those tell which child is which, so the ranks compare them as one more key.
        keys, children = [*keys, Names(f"the names {names}")], [*children, None]
        return Node(keys, children, lambda given: treedef.unflatten(given[:-1]), static)
    return Node(keys, children, treedef.unflatten, static)


def _strings_in(data: Any) -> list[str]:
    if isinstance(data, list | tuple):
        return [text for each in data for text in _strings_in(each)]
    return [data] if isinstance(data, str) else []


def describe_static(node: Node) -> bytes:
    """The same in every process for equal data, as far as its repr tells."""
    return re.sub(r" at 0x\w+", "", ascii(node.static)).encode()


def _name_of(entry: Any) -> Any:
    return next(
        (getattr(entry, each) for each in ("key", "name", "idx") if hasattr(entry, each)), entry
    )


def _named_tuple(kind: Any, children: list[Any]) -> Any:
    return kind(*children)


def _mapping(kind: Any, keys: list[Any], children: list[Any]) -> Any:
    return kind(dict(zip(keys, children, strict=True)))


def _refilled(like: Any, keys: list[Any], children: list[Any]) -> Any:
    made = copy.copy(like)  # A subclass's constructor may want more, as defaultdict's does.
    attributes = getattr(made, "__dict__", {})
    for key, child in zip(keys, children, strict=True):
        if key in attributes and attributes[key] is like[key]:  # Its items are attributes too.
            attributes[key] = child
        made[key] = child
    if getattr(like, "__dict__", None) is like:
        made.__dict__ = made
    return made


def plain_key(key: object) -> Any:
    """An equal key of built-in types, where there is one."""
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, int | np.integer):
        return int(key)
    if isinstance(key, float | np.floating):
        return float(key)
    if isinstance(key, frozenset):  # The order in its repr differs between processes.
        return (frozenset, *sorted(map(plain_key, key), key=repr))
    return tuple(map(plain_key, key)) if isinstance(key, tuple) else key


def flatten(tree: Any) -> tuple[list[tuple[Path, Any]], Skeleton | None]:
    """Each leaf with its path, and what `unflatten` needs. A None is a leaf."""
    leaves: list[tuple[Path, Any]] = []
    return leaves, _collect(tree, (), leaves)


def _collect(x: Any, path: Path, leaves: list[tuple[Path, Any]]) -> Skeleton | None:
    """As a closure it would refer to itself, and keep the leaves until the next collection."""
    if type(x) is np.ndarray or not (node := open_node(x)):
        leaves.append((path, x))
        return None
    if len(path) >= _DEEPEST:
        raise ValueError(f"the tree is over {_DEEPEST} levels deep, or holds itself")
    pairs = zip(node.keys, node.children, strict=True)
    return Skeleton(node.rebuild, [_collect(child, (*path, key), leaves) for key, child in pairs])


def unflatten(skeleton: Skeleton | None, leaves: Iterator[Any]) -> Any:
    if skeleton is None:
        return next(leaves)
    return skeleton.rebuild([unflatten(child, leaves) for child in skeleton.children])


def pickle_containers(tree: object) -> bytes:
    """By name if it can be, so that the classes are the receiver's own. Empty if it cannot be."""
    for dumps in (pickle.dumps, pickle_fully):
        with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
            return dumps(tree)
    return b""


def name_path(path: Path, argument: str = "x") -> str:
    """ "x['layers'][0]", which is the same for equal paths."""
    return argument + "".join(f"[{plain_key(key)!r}]" for key in path)
