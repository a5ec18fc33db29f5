"""Reading a key by NumPy's rules. Its basic part becomes a view, and arrays index what remains."""

import operator
from typing import Any, NamedTuple

import numpy as np

from rankmesh.array.agreement import sharing_errors
from rankmesh.array.distribution import Shape
from rankmesh.array.elementwise import assignable
from rankmesh.array.indexing import Index, parse_index
from rankmesh.array.operands import as_shard, with_ndim
from rankmesh.array.ranks import Ranks
from rankmesh.array.sharded import ShardedArray
from rankmesh.array.shards import Shard, allocate
from rankmesh.buffers.dtypes import Array

_ALL = slice(None)


class Selection(NamedTuple):
    source: Shard  # A view that has the indexed axes first.
    indices: list[Shard]  # Masks and integer arrays, for those axes in turn.
    axes: list[int]  # The indexed axes as the user numbers them.
    place: int  # How many of the other axes precede the indices' own in the result.
    basic: Index  # What made the view. The ranks compare it.

    def to_result(self, picked: Shard) -> Shard:
        """From an array that has the indices' own axes first."""
        return picked.transpose(self._order(len(picked.shape)))

    def arrange(self, values: Shard, shape: Shape) -> Shard:
        """Values to assign, with the indices' own axes first. Those have the `shape`."""
        picked = shape + self.source.shape[len(self.axes) :]
        order = self._order(len(picked))
        values = fitted(values, tuple(picked[axis] for axis in order))
        return values.transpose(np.argsort(order).tolist())

    def _order(self, ndim: int) -> list[int]:
        own = ndim - len(self.source.shape) + len(self.axes)
        return [*range(own, own + self.place), *range(own), *range(own + self.place, ndim)]


def fitted(values: Shard, shape: Shape) -> Shard:
    """A view with as many axes as the shape, to which it must broadcast."""
    return with_ndim(assignable(values, shape), len(shape))


def is_mask(item: Any) -> bool:
    return isinstance(item, Shard) and item.dtype == np.bool


def as_index(item: Any, ranks: Ranks) -> Shard:
    """An array of integers or a mask."""
    if not isinstance(item, ShardedArray | np.ndarray):
        item = np.asarray(item)
        item = item if item.size else item.astype(np.intp)
    if item.dtype.kind not in "iub":
        raise IndexError(
            "an index must be an integer, a slice, None, ... or an array of integers or booleans, "
            f"not of {item.dtype}"
        )
    return as_shard(item, ranks)


def _read_item(item: Any, ranks: Ranks) -> Any:
    if item is None or item is ... or isinstance(item, slice):
        return item
    if isinstance(item, ShardedArray) and not item.shape:
        item = item.item()
    is_typed = isinstance(item, bool | np.generic | np.ndarray | ShardedArray)
    if not is_typed and hasattr(item, "__index__") and not np.ndim(item):
        return operator.index(item)
    index = as_index(item, ranks)
    return index if index.shape or is_mask(index) else index.local.item()


def _axes_used(item: Any) -> int:
    return 0 if item is None or item is ... else len(item.shape) if is_mask(item) else 1


def _field(array: Shard, name: str) -> Shard:
    local = array.local[name]
    extra = local.shape[array.local.ndim :]  # A field may be an array itself.
    axes = [*range(len(array.shape)), *[None] * len(extra)]
    placed = array.distribution.with_axes(axes, array.shape + extra)
    if not placed.holds[array.ranks.rank]:
        return allocate(array.ranks, placed, local.dtype)
    return Shard(array.ranks, placed, local)


def select(array: Shard, key: tuple[Any, ...]) -> Selection:
    if array.dtype.names and len(key) == 1 and isinstance(key[0], str):
        return Selection(_field(array, key[0]), [], [], 0, ())
    items = [_read_item(item, array.ranks) for item in key]
    ndim, used = len(array.shape), sum(map(_axes_used, items))
    if sum(item is ... for item in items) > 1:
        raise IndexError("an index can have only one ellipsis")
    if used > ndim:
        raise IndexError(f"the array has {ndim} axes, and {used} were indexed")

    basic: list[Any] = []
    indices: list[Shard] = []
    axes: list[int] = []
    in_view: list[int] = []
    axis = 0
    for item in items:
        count = ndim - used if item is ... else _axes_used(item)
        if isinstance(item, Shard):
            if is_mask(item) and item.shape != array.shape[axis : axis + count]:
                raise IndexError(
                    f"a mask of shape {item.shape} does not fit shape {array.shape} at axis {axis}"
                )
            # True and False are masks of length 1, for a new axis.
            indices.append(with_ndim(item, 1))
            kept = sum(not isinstance(each, int) for each in basic)
            in_view += range(kept, kept + max(count, 1))
            axes += range(axis, axis + max(count, 1))
            basic += [_ALL] * count or [None]
        else:
            basic += [_ALL] * count if item is ... else [item]
        axis += count

    view, parsed = array.view(tuple(basic)), parse_index(tuple(basic), array.shape)
    others = [each for each in range(len(view.shape)) if each not in in_view]
    # Beside an array, an integer counts as one. Unless all are adjacent, their axes come first.
    spots = [spot for spot, item in enumerate(items) if isinstance(item, Shard | int)]
    place = in_view[0] if indices and spots[-1] - spots[0] < len(spots) else 0
    return Selection(view.transpose(in_view + others), indices, axes, place, parsed)


def common_shape(shapes: list[Shape]) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise IndexError(f"indices of shapes {shapes} cannot be broadcast together") from None


def _in_bounds(index: Array, axis: int, length: int) -> Array:
    if not index.size:
        return index.astype(np.intp)
    least, greatest = int(index.min()), int(index.max())
    if least < -length or greatest >= length:
        bad = least if least < -length else greatest
        raise IndexError(f"index {bad} is out of bounds for axis {axis} with size {length}")
    index = index.astype(np.intp, copy=False)
    return np.where(index < 0, index + length, index) if least < 0 else index


def in_bounds(indices: list[Shard], axes: list[int], lengths: Shape) -> list[Shard]:
    """As `intp`, and counted from the start. If any is out of bounds, all ranks raise."""
    with sharing_errors(indices[0].ranks.comm):
        checked = [
            index._replace(local=_in_bounds(index.local, axis, length))
            for index, axis, length in zip(indices, axes, lengths, strict=False)
        ]
    return checked
