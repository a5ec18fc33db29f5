"""Finding the elements at given positions of the sorted order, without sorting or moving any.

It is a quickselect that all ranks run together. An interval is a range of positions, whose
elements each rank has side by side. In a round, the ranks pool a sample of each interval that has
wanted positions, take a pivot from it, and partition their elements around that. As in Floyd and
Rivest's algorithm, the pivot lies just beside a wanted position, so that little is left after two
rounds. Equal elements count in the order of their ranks, so any position splits the elements
exactly, however many are the same.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rankmesh.buffers.dtypes import Array
from rankmesh.comm.communicator import Communicator

SAMPLE_SIZE = 2**16  # Of all ranks and intervals together.
_CHUNK = 2**16  # Elements that stay in the cache between two passes.
_NARROW = 0.1  # To pick out a larger share of the elements is slower than to copy all.


class _Interval(NamedTuple):
    span: range  # Positions among all ranks' elements.
    own: range  # Places in this rank's array.
    wanted: Array  # Positions, ascending.


def chunks_of(block: Array) -> Iterator[Array]:
    """All elements, in the order of memory. A chunk is valid until the next is taken."""
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    yield from np.nditer(block, flags, buffersize=_CHUNK)


def _precede(values: Array, pivot: Array, or_equal: bool) -> Array:
    """In the order of `np.sort`, which has NaN last. The pivot is an array of one element."""
    if values.dtype.kind in "biuf" and not np.isnan(pivot[0]):
        return np.asarray(values <= pivot[0] if or_equal else values < pivot[0])
    return np.asarray(np.searchsorted(pivot, values, "left" if or_equal else "right") == 0)


def _sample_size(total: int, intervals: int) -> int:
    return min(max(int(total ** (2 / 3)), 2**10), max(SAMPLE_SIZE // intervals, 2))


def _sample(block: Array, total: int, size: int) -> Array:
    """This rank's share of a sample of about `size` of all `total` elements, or of all."""
    if total <= size or not block.size:
        return block.flatten()
    rng = np.random.default_rng([total, block.size])
    sample: Array = block.flat[rng.integers(block.size, size=-(-size * block.size // total))]
    return sample


def _pooled(comm: Communicator, samples: list[Array]) -> list[Array]:
    return [
        np.sort(np.concatenate(parts, dtype=parts[0].dtype))
        for parts in zip(*comm.all_gather_object(samples), strict=True)
    ]


def _bracket(sample: Array, share: float) -> tuple[int, int]:
    """Places in a sorted sample, between whose values that quantile lies almost surely."""
    margin = 3 * math.sqrt(len(sample) * share * (1 - share)) + 3
    return math.floor(share * len(sample) - margin), math.ceil(share * len(sample) + margin)


def _pivot(interval: _Interval, sample: Array, is_complete: bool) -> Array:
    place = int(interval.wanted[len(interval.wanted) // 2]) - interval.span.start
    if not is_complete:  # The position should end up on the shorter side.
        share = place / len(interval.span)
        place = min(max(_bracket(sample, share)[share < 0.5], 0), len(sample) - 1)
    return sample[place : place + 1]


def _partition(values: Array, pivot: Array, is_sorted: bool) -> tuple[int, int]:
    """In place. Returns how many elements are less than the pivot, and how many equal it."""
    if is_sorted:
        less, most = (int(values.searchsorted(pivot, side)[0]) for side in ("left", "right"))
        return less, most - less
    less = most = 0
    for chunk in chunks_of(values):
        less += int(np.count_nonzero(_precede(chunk, pivot, False)))
        most += int(np.count_nonzero(_precede(chunk, pivot, True)))
    # NumPy's partition is vectorized only for one position at a time.
    if most and less < len(values):
        values.partition(less)
    if less + 1 < most < len(values):
        values[less:].partition(most - less)
    return less, most - less


def split(
    comm: Communicator,
    values: Array,
    total: int,
    positions: Any,
    order: Sequence[int],
    *,
    is_sorted: bool = False,
) -> tuple[Array, Array]:
    """For each position, how many of this rank's values come before it, and the element there.

    The positions ascend and are less than `total`, the count of all ranks' values. Unless `values`
    is sorted, it is partitioned in place at those counts. `order` ranks the ranks, for ties.
    """
    positions = np.asarray(positions, np.int64)
    counts, found = np.empty(len(positions), np.int64), np.empty(len(positions), values.dtype)
    intervals = [_Interval(range(total), range(len(values)), positions)]
    earlier = list(order[: order.index(comm.rank)])
    while intervals := [each for each in intervals if len(each.wanted)]:
        parts = [values[each.own.start : each.own.stop] for each in intervals]
        sizes = [_sample_size(len(each.span), len(intervals)) for each in intervals]
        samples = _pooled(comm, list(map(_sample, parts, (len(i.span) for i in intervals), sizes)))
        pivots = [
            _pivot(each, sample, len(each.span) <= size)
            for each, sample, size in zip(intervals, samples, sizes, strict=True)
        ]
        own = [_partition(*pair, is_sorted) for pair in zip(parts, pivots, strict=True)]
        table = comm.all_gather(np.array([own], np.int64))
        totals, ties_before = table.sum(axis=0).tolist(), table[earlier, :, 1].sum(axis=0)
        left = []
        for at, (span, places, wanted) in enumerate(intervals):
            (less, equal), (own_less, own_equal) = totals[at], own[at]
            offsets = wanted - span.start - less
            is_hit = (offsets >= 0) & (offsets < equal)
            hits = np.searchsorted(positions, wanted[is_hit])
            own_ties = np.clip(offsets[is_hit] - ties_before[at], 0, own_equal)
            counts[hits], found[hits] = places.start + own_less + own_ties, pivots[at]
            left += [
                _Interval(span[:less], places[:own_less], wanted[offsets < 0]),
                _Interval(
                    span[less + equal :], places[own_less + own_equal :], wanted[offsets >= equal]
                ),
            ]
        intervals = left
    return counts, found


def _candidates(
    comm: Communicator, block: Array, total: int, first: int, last: int
) -> tuple[Array, int, int]:
    """A copy of this rank's elements that may lie between those positions.

    With it come two counts over all ranks: of the elements before the copies, and of those in them.
    """
    size = _sample_size(total, 1)
    if total > size and last - first < _NARROW * total:
        [sample] = _pooled(comm, [_sample(block, total, size)])
        low, high = _bracket(sample, first / total)[0], _bracket(sample, last / total)[1]
        before, kept = 0, [np.empty(0, block.dtype)]
        for chunk in chunks_of(block):
            is_kept = np.full(len(chunk), True)
            if high < len(sample):
                is_kept = _precede(chunk, sample[high : high + 1], True)
            if low >= 0:
                is_before = _precede(chunk, sample[low : low + 1], False)
                before += int(np.count_nonzero(is_before))
                is_kept ^= is_before
            kept.append(chunk[is_kept])
        before, inside = comm.all_reduce(np.array([before, sum(map(len, kept))])).tolist()
        if before <= first and last < before + inside:  # Or else the sample was an unlucky one.
            return np.concatenate(kept), before, inside
    return block.flatten("K"), 0, total


def select(comm: Communicator, block: Array, total: int, positions: Array) -> Array:
    """The elements at those positions, in any order and shape, if all blocks were sorted as one."""
    wanted = np.unique(positions)
    values, before, inside = _candidates(comm, block, total, int(wanted[0]), int(wanted[-1]))
    _, found = split(comm, values, inside, wanted - before, range(comm.size))
    return found[np.searchsorted(wanted, positions)]
