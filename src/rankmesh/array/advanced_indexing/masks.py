"""A mask as the only array in a key. Each rank selects from its own block, in place.

The source has the masked axes first. Its blocks must be consecutive along them in C order, or else
the work is done on a copy whose blocks are.
"""

from collections.abc import Iterator

import numpy as np

from rankmesh.array import flat
from rankmesh.array.advanced_indexing.owners import pick
from rankmesh.array.advanced_indexing.scattering import apart_from, own_part_of_row
from rankmesh.array.advanced_indexing.selection import Selection
from rankmesh.array.agreement import sharing_errors
from rankmesh.array.distribution import Distribution, Shape
from rankmesh.array.manipulation.broadcasting import block_of
from rankmesh.array.operands import is_split
from rankmesh.array.placing import as_runs, balanced, end_to_end, merged, raveled
from rankmesh.array.shards import Shard, allocate, fetch, move
from rankmesh.buffers.dtypes import Array

_AT_ONCE = 2**15  # Elements of a mask, whose indices then stay in the cache.


def _own_mask(source: Shard, mask: Shard, tag: int) -> Array:
    boxes = source.distribution.only_filled().with_axes(range(len(mask.shape)), mask.shape)
    return fetch(mask, boxes, tag)


def _in_runs(source: Shard, mask: Shard, tag: int) -> tuple[Shard, Array, Distribution]:
    """The source or a copy, this rank's part of the mask, and the cut of the selected rows."""
    runs = as_runs(source.distribution, len(mask.shape))
    if runs is None:
        source, mask = merged(source, len(mask.shape), tag), raveled(mask, tag)
        runs = source.distribution
    mine = _own_mask(source, mask, tag)
    counts = source.ranks.comm.all_gather(np.array([np.count_nonzero(mine)]))
    return source, mine, end_to_end(runs, 0, counts)


def _in_parts(block: Array, mask: Array) -> Iterator[tuple[Array, Array, slice]]:
    """Parts of a contiguous block, the rows chosen from each, and their places among all chosen.

    Indexing by a mask branches on every element, and an irregular one makes that slow.
    """
    rows, line, done = block.reshape(mask.size, *block.shape[mask.ndim :]), mask.reshape(-1), 0
    for start in range(0, mask.size, _AT_ONCE):
        [chosen] = line[start : start + _AT_ONCE].nonzero()
        yield rows[start : start + _AT_ONCE], chosen, slice(done, done + len(chosen))
        done += len(chosen)


def _assign(block: Array, mask: Array, data: Array) -> None:
    if not (block.flags.c_contiguous and mask.flags.c_contiguous):
        block[mask] = data
        return
    is_one_row = data.ndim == block.ndim - mask.ndim
    for part, chosen, span in _in_parts(block, mask):
        part[chosen] = data if is_one_row else data[span]


def read_masked(source: Shard, mask: Shard, place: int, tag: int) -> Shard:
    ranks, count = source.ranks, len(mask.shape)
    if not is_split(source) and mask.distribution.cuts:
        axes = [*range(count), *[None] * (len(source.shape) - count)]
        boxes = mask.distribution.with_axes(axes, source.shape)
        source = Shard(ranks, boxes, fetch(source, boxes, tag))
    source, mine, rows = _in_runs(source, mask, tag)
    if not rows.is_filled[ranks.rank]:
        result = allocate(ranks, rows, source.dtype)
    elif mine.ndim == 1 < source.local.ndim:
        result = Shard(ranks, rows, pick(source.local, mine.nonzero(), place))
    elif source.local.flags.c_contiguous and mine.flags.c_contiguous:
        result = allocate(ranks, rows, source.dtype)
        for part, chosen, span in _in_parts(source.local, mine):
            part.take(chosen, 0, result.local[span], "clip")
    else:
        result = Shard(ranks, rows, source.local[mine])
    return balanced(result, tag)


def write_masked(selection: Selection, values: Shard, tag: int) -> None:
    target, [mask], axes, place, _ = selection
    from_back = len(target.shape) - len(axes) + 1 - place
    source = target
    if values.shape[-from_back:][:1] == (1,) or len(values.shape) < from_back:
        # All rows get the same values, so neither their number nor their order matters.
        data = own_part_of_row(selection.arrange(values, (1,)), target, len(axes), tag)
        mine = _own_mask(target, mask, tag)
    else:
        source, mine, rows = _in_runs(target, mask, tag)
        data = apart_from(block_of(selection.arrange(values, rows.shape[:1]), rows, tag), source)
    with sharing_errors(target.ranks.comm):
        if source.is_filled and data.size:
            _assign(source.local, apart_from(mine, source), data)
    if source is not target:
        move(target, flat.reshaped(source, target.distribution, tag), tag)


def true_positions(mask: Shard, tag: int) -> Shard:
    """The indices into the flattened mask at which it is true."""
    ranks, line = mask.ranks, raveled(mask, tag)
    [found] = line.local.nonzero()
    found += line.distribution.starts[ranks.rank, 0]
    counts = ranks.comm.all_gather(np.array([len(found)]))
    return balanced(Shard(ranks, end_to_end(line.distribution, 0, counts), found), tag)


def true_indices(mask: Shard, tag: int) -> list[Shard]:
    """An array of indices for each axis."""
    return unraveled(true_positions(mask, tag), mask.shape)


def unraveled(positions: Shard, shape: Shape) -> list[Shard]:
    """From indices into the flattened shape, which are in bounds and are overwritten."""
    rest, indices = positions.local, []
    for length in shape[:0:-1]:
        # Division by one number is vectorised, which `np.divmod` and `np.unravel_index` are not.
        outer = np.asarray(rest // max(length, 1))
        rest -= outer * length
        indices.append(rest)
        rest = outer
    return [positions._replace(local=each) for each in (rest, *indices[::-1])]
