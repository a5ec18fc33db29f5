"""The layout in which large matrices are factored.

A *panel* is a few neighbouring columns. Panels are dealt to the ranks in turn, so that all keep
working while a factorization moves from left to right. The owner factors a panel with LAPACK and
broadcasts it, and each rank then updates its own columns. No column is cut, so pivots and signs are
those of LAPACK.
"""

from typing import Any

import numpy as np

from rankmesh.array.distribution import Distribution, Shape
from rankmesh.array.planner import Tiles
from rankmesh.array.products import stacks
from rankmesh.array.ranks import Ranks
from rankmesh.array.shards import Shard, allocate, bind, move, tiled
from rankmesh.buffers.dtypes import Array, DType

_MOST_COLUMNS = 192
_LEAST_PANELS = 4  # For each rank.
_UPDATE_BYTES = 2**23


def lapack(name: str, dtype: DType) -> Any:
    from scipy.linalg import get_lapack_funcs

    return get_lapack_funcs(name, dtype=dtype)


def solve_triangular(a: Array, b: Array, **keywords: Any) -> Any:
    import scipy.linalg

    return scipy.linalg.solve_triangular(a, b, check_finite=False, **keywords) if b.size else b


def subtract_product(target: Array, left: Array, right: Array) -> None:
    """A few rows at a time, so that the product needs little memory."""
    step = max(_UPDATE_BYTES // max(target[:1].nbytes, 1), len(right))
    scratch = np.empty(target[:step].shape, target.dtype)
    for start in range(0, len(target), step):
        rows = target[start : start + step]
        rows -= np.matmul(left[start : start + step], right, out=scratch[: len(rows)])


def cut_by_columns(ranks: Ranks, shape: Shape) -> Distribution:
    return ranks.distribute(shape, {None: 1})


def copy_by_columns(source: Shard, dtype: DType, tag: int) -> Shard:
    target = allocate(source.ranks, cut_by_columns(source.ranks, source.shape), dtype)
    move(target, source, tag)
    return target


class Panels:
    """A copy of a matrix. Each rank's own panels lie side by side in `local`."""

    def __init__(self, source: Shard, dtype: DType, tag: int) -> None:
        self.ranks, self.shape, self.dtype, self.tag = source.ranks, source.shape, dtype, tag
        (rows, columns), size = source.shape, self.ranks.size
        small = stacks.SMALL_BYTES // (rows * dtype.itemsize)
        self._width = width = min(max(columns // (_LEAST_PANELS * size), small, 1), _MOST_COLUMNS)
        self.spans = [slice(at, min(at + width, columns)) for at in range(0, columns, width)]
        self.own = range(self.ranks.rank, len(self.spans), size)
        count = sum(self.spans[number].stop - self.spans[number].start for number in self.own)
        self.local = np.empty((rows, count), dtype)
        bind(self.ranks, tag, self._tiled(rows), tiled(source), dtype).run()

    def __getitem__(self, number: int) -> Array:
        start = self.own.index(number) * self._width
        return self.local[:, start : start + self._width]

    def after(self, number: int) -> Array:
        """This rank's columns to the right of that panel."""
        done = range(self.ranks.rank, number + 1, self.ranks.size)
        return self.local[:, len(done) * self._width :]

    def share(self, number: int, rows: slice) -> Any:
        """Those rows of a panel, on every rank."""
        return self.broadcast(number, self[number][rows] if number in self.own else None)

    def broadcast(self, number: int, value: Any) -> Any:
        """What the panel's owner passes."""
        return self.ranks.channel.broadcast(value, number % self.ranks.size)

    def copy_to(self, target: Shard) -> None:
        """As many of the first rows as the target has."""
        bind(self.ranks, self.tag, tiled(target), self._tiled(target.shape[0]), target.dtype).run()

    def _tiled(self, rows: int) -> tuple[Tiles, list[Array]]:
        starts = np.array([(0, span.start) for span in self.spans])
        stops = np.array([(rows, span.stop) for span in self.spans])
        owners = [[number % self.ranks.size] for number in range(len(self.spans))]
        return Tiles(starts, stops, owners), [self[number][:rows] for number in self.own]
