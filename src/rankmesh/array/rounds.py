"""Handling the blocks a slab at a time, so that what passes between two layouts stays small."""

from collections.abc import Iterator

import numpy as np

from rankmesh.array import exchange
from rankmesh.array.distribution import Distribution


def in_rounds(blocks: Distribution, itemsize: int, axis: int = 0) -> Iterator[Distribution]:
    """For each round, every rank's next slab along that axis. Ranks that are done have none."""
    extents = (blocks.stops - blocks.starts)[blocks.is_filled]
    if not extents.size:
        return
    row = int(np.delete(extents, axis, 1).prod(axis=1).max()) * itemsize
    step = max(exchange.SLAB_BYTES // max(row, 1), 1)
    for done in range(0, extents[:, axis].max(), step):
        starts = blocks.starts[:, axis] + done
        stops = np.minimum(blocks.stops[:, axis], starts + step)
        holds = blocks.is_filled & (starts < stops)
        yield blocks.with_spans(axis, blocks.shape[axis], starts, stops, holds)
