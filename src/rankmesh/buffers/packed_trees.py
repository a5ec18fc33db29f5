"""A tree as one array of bytes, which a rank can receive without knowing that it is a tree.

The bytes are a zero, the length of a pickle, that pickle, and the leaves' data. A tree of plain
numbers is only its own pickle, which native code writes and mostly reads.
"""

from __future__ import annotations

import contextlib
import pickle
from typing import Any

from rankmesh.buffers.array_kinds import array_kind_of, restore
from rankmesh.buffers.buffer import ArraySpec, as_input, pickle_fully
from rankmesh.buffers.dtypes import Array
from rankmesh.buffers.trees import flatten, name_path, unflatten
from rankmesh.deferred import np

_HEAD_BYTES = 8
_ALIGNMENT = 64
_NO_LIMIT = 2**63  # The whole is checked.


def pack_tree(tree: Any) -> Array:
    leaves, skeleton = flatten(tree)
    names = [name_path(path) for path, _ in leaves]
    buffers = [
        None if leaf is None else as_input(leaf, _NO_LIMIT, name)
        for name, (_, leaf) in zip(names, leaves, strict=True)
    ]
    index = pickle.dumps(
        (_pickled(skeleton), names, [each and tuple(each.spec) for each in buffers])
    )
    starts = _starts(len(index), [each.array.nbytes if each else 0 for each in buffers])
    packed = np.zeros(starts[-1], np.uint8)
    head = (len(index) << 8).to_bytes(_HEAD_BYTES, "little") + index
    packed.data[: len(head)] = head
    for each, start in zip(buffers, starts, strict=False):
        if each:
            np.ndarray(each.array.shape, each.array.dtype, packed, start)[...] = each.array
    return packed


def unpack_tree(packed: Array, like: Any) -> Any:
    """If `like` has the same keys, it gives the containers, and each leaf's kind of array."""
    if packed[0]:
        return pickle.loads(packed.data)
    length = int.from_bytes(packed.data[1:_HEAD_BYTES], "little")
    containers, names, fields = pickle.loads(packed.data[_HEAD_BYTES:][:length])
    specs = [each and ArraySpec(*each) for each in fields]
    starts = _starts(length, [int(np.prod(s.shape)) * s.dtype.itemsize if s else 0 for s in specs])
    leaves, skeleton = flatten(like)
    own = {name_path(path): leaf for path, leaf in leaves}
    if own.keys() != set(names) or skeleton is None:
        if not containers:
            raise TypeError(
                "the root's tree has a container that cannot be pickled; pass a tree with the "
                "same keys as x on every rank"
            )
        own, skeleton = dict.fromkeys(names), pickle.loads(containers)
    for name, spec, start in zip(names, specs, starts, strict=False):
        array = spec and np.ndarray(spec.shape, spec.dtype, packed, start)
        own[name] = spec and _restore_leaf(array, spec.array_kind, own[name])
    return unflatten(skeleton, iter(own.values()))


def _pickled(skeleton: object) -> bytes:
    """By name if it can be, so that the classes are the receiver's own. Empty if it cannot be."""
    for dumps in (pickle.dumps, pickle_fully):
        with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
            return dumps(skeleton)
    return b""


def _restore_leaf(array: Array, senders_kind: int, like: Any) -> Any:
    if like is not None and (hasattr(like, "shape") or array_kind_of(like) == senders_kind):
        return restore(array, array_kind_of(like), like)
    return restore(array, senders_kind)


def _starts(index_bytes: int, sizes: list[int]) -> list[int]:
    """Of each leaf, and then the end."""
    starts = [0]
    for size in [_HEAD_BYTES + index_bytes, *sizes]:
        starts.append(starts[-1] + size + -size % _ALIGNMENT)
    return starts[1:]
