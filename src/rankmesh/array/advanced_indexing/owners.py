"""Which rank handles each index, and which ranks own the element that it names.

The source has its indexed axes first. A *row* is what one index picks from a block: one element
along those axes, and all of the block along the others.
"""

from collections.abc import Sequence

import numpy as np

from rankmesh.array import flat
from rankmesh.array.distribution import Distribution, Shape
from rankmesh.array.manipulation.broadcasting import block_of
from rankmesh.array.operands import is_split, leading
from rankmesh.array.placing import evened, spread
from rankmesh.array.shards import Shard
from rankmesh.buffers.dtypes import Array
from rankmesh.geometry import partition

# Up to this many blocks, a vectorised pass for each is faster than a binary search or a sort.
_FEW = 8


def place_rows(source: Shard, indices: list[Shard], shape: Shape, in_order: bool) -> Distribution:
    """The cut of the picked rows, for indices that broadcast to `shape`.

    With `in_order`, each rank's indices are consecutive in C order.
    """
    ranks, own, count = source.ranks, source.distribution, len(indices)
    others = range(count, len(own.shape))
    first_long = next((axis for axis, length in enumerate(shape) if length > 1), 0)
    if any(own.is_cut(axis) or (ranks.size == 1 and axis in own.cuts.values()) for axis in others):
        return _with_rows_cut(own, count, shape, first_long)
    for index in indices:
        placed = index.distribution
        if index.shape == shape and placed.cuts and (not in_order or flat.runs_of(placed)):
            placed = placed if in_order else evened(ranks, placed)
            break
    else:
        names = (source if is_split(source) else leading(indices)).distribution.cuts_to_inherit
        cuts = dict.fromkeys(names, first_long)
        placed = ranks.distribute(shape, cuts) if in_order else spread(ranks, shape, cuts)
    axes = [*range(len(shape)), *[None] * len(others)]
    return placed.with_axes(axes, shape + own.shape[count:])


def _with_rows_cut(own: Distribution, count: int, shape: Shape, axis: int) -> Distribution:
    """The ranks that have the same part of every row share the indices, along that axis."""
    axes = [*[None] * len(shape), *range(count, len(own.shape))]
    whole = own.with_axes(axes, shape + own.shape[count:])
    corners, piece = np.unique(own.starts[own.is_filled, :count], axis=0, return_inverse=True)
    cuts = {
        name: axis if old < count else old - count + len(shape) for name, old in own.cuts.items()
    }
    if len(corners) == 1 and all(old >= count for old in own.cuts.values()):
        return whole
    edges = np.cumsum([0, *map(len, partition(shape[axis], len(corners)))])
    starts, stops = whole.starts.copy(), whole.stops.copy()
    starts[own.is_filled, axis] = edges[piece.ravel()]
    stops[own.is_filled, axis] = edges[piece.ravel() + 1]
    return Distribution(whole.shape, starts, stops, own.is_filled, cuts)


def own_indices(indices: list[Shard], rows: Distribution, shape: Shape, tag: int) -> list[Array]:
    """Those of this rank's rows, broadcast against each other."""
    boxes = rows.only_filled().with_axes(range(len(shape)), shape)
    return [block_of(index, boxes, tag) for index in indices]


def pick(block: Array, indices: Sequence[Array], place: int = 0) -> Array:
    """`block[indices]`, for indices in bounds. In memory the indexed axis may lie at `place`."""
    # `take` is faster, but would first copy an array that is not contiguous.
    if len(indices) == 1 and (stored := np.moveaxis(block, 0, place)).flags.c_contiguous:
        [index] = indices
        taken = stored.take(index, place, mode="clip")
        return np.moveaxis(taken, range(place, place + index.ndim), range(index.ndim))
    picked: Array = block[tuple(indices)]
    return picked


class Owners:
    """The blocks that have this rank's part of every row. They form a grid."""

    def __init__(self, source: Shard, count: int, rows: Distribution) -> None:
        tiles, others = source.distribution.tiles, len(source.shape) - count
        origin = rows.starts[source.ranks.rank, len(rows.shape) - others :]
        found = np.flatnonzero((tiles.starts[:, count:] == origin).all(axis=1))
        found = found[np.lexsort(tiles.starts[found, :count].T[::-1])]
        self.holders = [tiles.holders[tile] for tile in found.tolist()]
        self._edges = [np.unique(tiles.starts[found, axis]) for axis in range(count)]
        self._dtype = np.min_scalar_type(source.ranks.size)

    def find(self, indices: Sequence[Array]) -> Array:
        """For each index, its block's place in `holders`. Small integers sort in linear time."""
        blocks = np.zeros(len(indices[0]), self._dtype)
        for index, edges in zip(indices, self._edges, strict=True):
            blocks *= len(edges)
            if len(edges) > _FEW:
                blocks += np.searchsorted(edges[1:], index, "right").astype(self._dtype)
            else:
                for edge in edges[1:]:
                    blocks += index >= edge
        return blocks


def grouped(labels: Array, count: int) -> list[Array]:
    """For each label, the places at which it occurs, in order."""
    if count <= _FEW:
        return [np.flatnonzero(labels == label) for label in range(count)]
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.bincount(labels, minlength=count).cumsum()[:-1])
