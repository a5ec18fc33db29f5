"""Work on rows that need their neighbours, of which only those from other ranks are fetched."""

from __future__ import annotations

from typing import Any

import numpy as np

from rankmesh.array.agreement import refusing
from rankmesh.array.dispatch import implements
from rankmesh.array.distribution import Distribution
from rankmesh.array.elementwise import agree_on
from rankmesh.array.operands import along, as_shard, ranks_of
from rankmesh.array.placing import cut_like
from rankmesh.array.planner import Corners, Tiles, part
from rankmesh.array.ranks import read_shape
from rankmesh.array.sharded import ShardedArray
from rankmesh.array.shards import Shard, allocate, bind, tiled
from rankmesh.buffers.dtypes import Array

_windows = np.lib.stride_tricks.sliding_window_view


def fetch_window(
    source: Shard, boxes: Distribution, axis: int, lows: Corners, highs: Corners, tag: int
) -> Array | None:
    """This rank's box, but from its low to its high along the axis. None if that is empty.

    Unlike the boxes of a distribution, the ranks' windows may overlap.
    """
    starts, stops = boxes.starts.copy(), boxes.stops.copy()
    starts[:, axis], stops[:, axis] = lows, highs
    return _fetch_box(source, starts, stops, boxes.is_filled & (lows < highs), tag)


def _fetch_box(
    source: Shard, starts: Corners, stops: Corners, wants: Array, tag: int
) -> Array | None:
    own, rank = source.distribution, source.ranks.rank
    lacks = wants & ~((own.starts <= starts) & (stops <= own.stops)).all(axis=1)
    arrays = [np.empty(stops[rank] - starts[rank], source.dtype)] if lacks[rank] else []
    if lacks.any():
        tiles = Tiles(starts[lacks], stops[lacks], np.argwhere(lacks).tolist())
        bind(source.ranks, tag, (tiles, arrays), tiled(source), source.dtype).run()
    if arrays or not wants[rank]:
        return arrays[0] if arrays else None
    origin = own.starts[rank]
    return part(source.local, list(map(slice, starts[rank] - origin, stops[rank] - origin)))


def slide(
    target: Shard, source: Shard, axis: int, before: int, after: int, tag: int
) -> list[tuple[Array, Array, int]]:
    """For a target whose row i follows from the source's rows i - before to i + after.

    Each item has a window of the source, the target's rows that it determines, and the index of the
    window's first row. The target has the source's boxes. Rows too near the ends are left out.
    """
    boxes, rank = target.distribution, target.ranks.rank
    own_starts, own_stops = (c[:, axis] for c in (boxes.starts, source.distribution.stops))
    first = np.maximum(own_starts, before)
    last = np.maximum(np.minimum(own_stops, source.shape[axis] - after), first)
    inner_first = np.clip(own_starts + before, first, last)
    inner_last = np.clip(own_stops - after, inner_first, last)
    pieces = []
    for lows, highs in ((first, inner_first), (inner_first, inner_last), (inner_last, last)):
        ends = np.where(lows < highs, highs + after, lows - before)
        window = fetch_window(source, boxes, axis, lows - before, ends, tag)
        if window is not None:
            rows = slice(lows[rank] - own_starts[rank], highs[rank] - own_starts[rank])
            pieces.append((window, target.local[along(axis, rows)], int(lows[rank]) - before))
    return pieces


@implements(_windows)
def sliding_window_view(
    x: Any, window_shape: Any, axis: Any = None, *, subok: bool = False, writeable: bool = False
) -> ShardedArray:
    """Every window of that shape, along new last axes. It is a read-only view of a copy."""
    ranks = ranks_of(x)
    with refusing(ranks.comm, "sliding_window_view"):
        source, window = as_shard(x, ranks), read_shape(window_shape)
        if writeable:
            raise ValueError("the windows of a sharded array view a copy, so are not writeable")
        shape = _windows(np.broadcast_to(False, source.shape), window, axis).shape
    tag = agree_on(ranks, "sliding_window_view", [source], window_shape=window, axis=axis)
    if 0 in shape:
        return ShardedArray(allocate(ranks, cut_like(source, shape), source.dtype))
    corners = shape[: len(source.shape)]
    firsts = source.view(tuple(map(slice, corners))).distribution
    placed = firsts.with_axes([*range(len(corners)), *[None] * len(window)], shape)
    stops = firsts.stops + np.subtract(source.shape, corners)
    block = _fetch_box(source, firsts.starts, stops, firsts.is_filled, tag)
    if block is None:
        local = np.broadcast_to(np.empty((), source.dtype), placed.block_shape(ranks.rank))
    else:  # A copy on every rank, or later writes to the source would show on some.
        local = _windows(
            block.copy() if np.may_share_memory(block, source.local) else block, window, axis
        )
    return ShardedArray(Shard(ranks, placed, local))
