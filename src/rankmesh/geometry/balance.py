"""Even shares: of items over parts, and of ranks over the axes of a grid."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import SupportsIndex

from rankmesh.geometry import _checks


def partition(n: SupportsIndex, parts: SupportsIndex) -> list[range]:
    """Cut `range(n)` into `parts` consecutive ranges, longer ones first, as `np.array_split` does.

    `partition(10, 4)` has lengths 3, 3, 2 and 2. With more parts than items, the last are empty.
    """
    count = _checks.at_least("parts", parts, 1)
    length, longer = divmod(_checks.at_least("n", n, 0), count)
    edges = (part * length + min(part, longer) for part in range(count + 1))
    return [range(start, stop) for start, stop in pairwise(edges)]


def balanced_dims(n: SupportsIndex, ndim: SupportsIndex) -> tuple[int, ...]:
    """The most even grid of `n` ranks in `ndim` dimensions, largest extent first.

    It has the least difference between its largest and smallest extents. Of several such grids,
    it has the smallest first extent, then the smallest second, and so on.
    """
    size = _checks.at_least("n", n, 1)
    axes = _checks.at_least("ndim", ndim, 0 if size == 1 else 1)
    small = [d for d in range(1, math.isqrt(size) + 1) if size % d == 0]
    divisors = sorted({*small, *(size // d for d in small)} - {1})
    best: tuple[int, ...] = ()
    spread = size

    def improvements(dims: tuple[int, ...], rest: int) -> Iterator[tuple[int, ...]]:
        """Grids that start with `dims` and might beat `spread`, in lexicographic order."""
        left = axes - len(dims)
        if rest == 1:
            yield dims + (1,) * left
            return
        for extent in divisors:
            if extent > (dims[-1] if dims else size):
                return
            if rest % extent or extent**left < rest:
                continue
            # To do better, every later extent must be at least `floor`.
            floor = (dims[0] if dims else extent) - spread + 1
            if floor > 1 and floor ** (left - 1) > rest // extent:
                return
            yield from improvements((*dims, extent), rest // extent)

    for dims in improvements((), size):
        if dims and dims[0] - dims[-1] < spread:
            best, spread = dims, dims[0] - dims[-1]
    return best
