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
        starts, stops = blocks.starts.copy(), blocks.stops.copy()
        starts[:, axis] += done
        stops[:, axis] = np.minimum(stops[:, axis], starts[:, axis] + step)
        holds = blocks.is_filled & (starts[:, axis] < stops[:, axis])
        yield Distribution(blocks.shape, starts, stops, holds, blocks.cuts)
