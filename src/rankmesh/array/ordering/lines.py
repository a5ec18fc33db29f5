"""Work on whole lines. A line is the elements that differ only in their indices along some axes.

With many lines, each rank gets some of them whole, and NumPy does the work. With too few to keep
all ranks busy, as in an array of shape (N, 3), all ranks work together on one line after another.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rankmesh.array import flat
from rankmesh.array.agreement import sharing_errors
from rankmesh.array.distribution import Distribution, Shape, cut
from rankmesh.array.shards import Shard, allocate, fetch, move, placed
from rankmesh.buffers.dtypes import Array, DType
from rankmesh.geometry import partition

SMALL_BYTES = 2**20  # For so little, more messages would cost more than the work that they share.
_IMBALANCE = 1.25


def is_small(nbytes: int) -> bool:
    return nbytes <= SMALL_BYTES


def _is_balanced(distribution: Distribution) -> bool:
    even = math.ceil(math.prod(distribution.shape) / len(distribution.holds))
    return distribution.tiles.largest <= _IMBALANCE * even


def _prime_factors(number: int) -> list[int]:
    least = next((n for n in range(2, math.isqrt(number) + 1) if number % n == 0), number)
    return [*_prime_factors(number // least), least] if number > 1 else []


def dealt_lines(size: int, shape: Shape, axes: Shape) -> Distribution:
    """Whole along the axes, and cut along the others as evenly as a grid of the ranks allows."""
    counts = {axis: 1 for axis in range(len(shape)) if axis not in axes}
    if not counts:
        return cut(shape, size, {axes[0]: ([shape[axes[0]], 0], [0] + [1] * (size - 1))}, {})
    for factor in _prime_factors(size):
        counts[max(counts, key=lambda axis: shape[axis] / counts[axis])] *= factor
    places = np.unravel_index(np.arange(size), list(counts.values()))
    pieces = {
        axis: ([len(span) for span in partition(shape[axis], count)], place.tolist())
        for (axis, count), place in zip(counts.items(), places, strict=True)
    }
    return cut(shape, size, pieces, {})


def whole_lines(source: Shard, axes: Shape) -> Distribution | None:
    """Where the lines would lie whole, or None if that leaves too much to one rank."""
    if not any(map(source.distribution.is_cut, axes)):
        return source.distribution
    lines = dealt_lines(source.ranks.size, source.shape, axes)
    fits = _is_balanced(lines) or is_small(lines.tiles.largest * source.dtype.itemsize)
    return lines if fits else None


def each_line(shape: Shape, axes: Shape) -> Iterator[tuple[Any, ...]]:
    """The index of each."""
    for place in np.ndindex(*(1 if axis in axes else n for axis, n in enumerate(shape))):
        yield tuple(slice(None) if axis in axes else at for axis, at in enumerate(place))


def spread(line: Shard, tag: int) -> Shard:
    """The same line, of which each rank has a piece of its own, of about the same length."""
    is_single = all(len(holders) == 1 for holders in line.distribution.tiles.holders)
    if is_single and _is_balanced(line.distribution):
        return line
    even = flat.even_runs(line.shape[0], line.ranks.size)
    return Shard(line.ranks, even, fetch(line, even, tag))


def in_order(line: Shard) -> list[int]:
    """All ranks, in the order of their pieces."""
    order: list[int] = np.argsort(line.distribution.starts[:, 0], kind="stable").tolist()
    return order


def start_of(line: Shard) -> int:
    return int(line.distribution.starts[line.ranks.rank, 0])


def computed(
    source: Shard, distribution: Distribution, dtype: DType, work: Callable[[], Array]
) -> Shard:
    """The array whose blocks `work` gives. It runs only for those with elements."""
    ranks = source.ranks
    with sharing_errors(ranks.comm):
        if distribution.is_filled[ranks.rank]:
            result = Shard(ranks, distribution, np.asarray(work(), dtype))
        else:
            result = allocate(ranks, distribution, dtype)
    return result


def along(
    source: Shard,
    axis: int,
    dtype: DType,
    on_block: Callable[[Array], Array],
    on_line: Callable[[Shard], Array],
    tag: int,
) -> Shard:
    """Maps each line to one as long. `on_line` gets a spread line, and gives this rank's piece."""
    if lines := whole_lines(source, (axis,)):
        result = Shard(source.ranks, lines, fetch(source, lines, tag))
        result = computed(source, lines, dtype, lambda: on_block(result.local))
        return placed(result, source.distribution, tag)

    def mapped(line: Shard) -> Shard:
        line = spread(line, tag)
        return line._replace(local=on_line(line))

    if len(source.shape) == 1:
        return placed(mapped(source), source.distribution, tag)
    result = allocate(source.ranks, source.distribution, dtype)
    for index in each_line(source.shape, (axis,)):
        move(result.view(index), mapped(source.view(index)), tag)
    return result
