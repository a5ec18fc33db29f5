"""An array as a run of elements in C order, which is how it is reshaped, saved and loaded.

A run of consecutive elements is at most two boxes an axis, so the planner serves here too.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

import numpy as np

from rankmesh.array.distribution import Distribution, Shape, cut
from rankmesh.array.planner import Tiles
from rankmesh.array.shards import Shard, allocate, bind, tiled
from rankmesh.buffers.dtypes import Array
from rankmesh.geometry import partition

Box = list[tuple[int, int]]


def _boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """In order, those that make up the run."""
    if start >= stop:
        return
    if not shape:
        yield []
        return
    row = math.prod(shape[1:])
    first, last = -(-start // row), stop // row  # The whole rows.
    if first > last:
        yield from ([(last, first), *box] for box in _boxes(shape[1:], start % row, stop % row))
        return
    for box in _boxes(shape[1:], start % row or row, row):
        yield [(first - 1, first), *box]
    if first < last:
        yield [(first, last), *((0, extent) for extent in shape[1:])]
    for box in _boxes(shape[1:], 0, stop % row):
        yield [(last, last + 1), *box]


@lru_cache(maxsize=256)
def _tiles_of(runs: Distribution, shape: Shape) -> Tiles:
    tiles = runs.tiles
    found = [
        (box, holders)
        for [start], [stop], holders in zip(
            tiles.starts.tolist(), tiles.stops.tolist(), tiles.holders, strict=True
        )
        for box in _boxes(shape, start, stop)
    ]
    corners = np.array([box for box, _ in found], np.int64).reshape(len(found), len(shape), 2)
    return Tiles(corners[..., 0], corners[..., 1], [holders for _, holders in found])


def _as_boxes(flat: Shard, shape: Shape) -> tuple[Tiles, list[Array]]:
    [own] = flat.distribution.box(flat.ranks.rank)
    shapes = [[b - a for a, b in box] for box in _boxes(shape, own.start, own.stop)]
    ends = pairwise(np.cumsum([0, *map(math.prod, shapes)]).tolist())
    arrays = [flat.local[a:b].reshape(each) for (a, b), each in zip(ends, shapes, strict=True)]
    return _tiles_of(flat.distribution, shape), arrays


def runs_of(distribution: Distribution) -> Distribution | None:
    """The same boxes as runs, if that is what they all are."""
    shape, filled = distribution.shape, distribution.is_filled
    strides = np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], np.int64)
    starts, stops = distribution.starts @ strides, (distribution.stops - 1) @ strides + 1
    counts = (distribution.stops - distribution.starts).prod(axis=1)
    if (stops - starts != counts)[filled].any():
        return None
    return Distribution([math.prod(shape)], starts[:, None], stops[:, None], filled, {})


def even_runs(total: int, size: int) -> Distribution:
    lengths = [len(span) for span in partition(total, size)]
    return cut((total,), size, {0: (lengths, range(size))}, {})


def flattened(source: Shard, runs: Distribution, tag: int) -> Shard:
    flat = allocate(source.ranks, runs, source.dtype)
    bind(source.ranks, tag, _as_boxes(flat, source.shape), tiled(source), source.dtype).run()
    return flat


def unflatten(target: Shard, flat: Shard, tag: int) -> None:
    bind(target.ranks, tag, tiled(target), _as_boxes(flat, target.shape), target.dtype).run()


def reshaped(source: Shard, distribution: Distribution, tag: int) -> Shard:
    """It takes one move if either side's blocks are runs, and otherwise two."""
    ranks = source.ranks
    if runs := runs_of(distribution):
        local = flattened(source, runs, tag).local
        return Shard(ranks, distribution, local.reshape(distribution.block_shape(ranks.rank)))
    if runs := runs_of(source.distribution):
        flat = Shard(ranks, runs, source.local.reshape(-1))
    else:
        flat = flattened(source, even_runs(math.prod(source.shape), ranks.size), tag)
    target = allocate(ranks, distribution, source.dtype)
    unflatten(target, flat, tag)
    return target
