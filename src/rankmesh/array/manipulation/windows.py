"""Work on rows that need their neighbours, of which only those from other ranks are fetched."""

from __future__ import annotations

import numpy as np

from rankmesh.array.distribution import Distribution
from rankmesh.array.operands import along
from rankmesh.array.planner import Corners, Tiles, part
from rankmesh.array.shards import Shard, bind, tiled
from rankmesh.buffers.dtypes import Array


def fetch_window(
    source: Shard, boxes: Distribution, axis: int, lows: Corners, highs: Corners, tag: int
) -> Array | None:
    """This rank's box, but from its low to its high along the axis. None if that is empty.

    Unlike the boxes of a distribution, the ranks' windows may overlap.
    """
    own, rank = source.distribution, source.ranks.rank
    starts, stops = boxes.starts.copy(), boxes.stops.copy()
    starts[:, axis], stops[:, axis] = lows, highs
    wants = boxes.is_filled & (lows < highs)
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
