"""Reading by integer arrays: each rank asks the owners for the rows of its block of the result."""

import math

import numpy as np

from rankmesh.array.advanced_indexing.owners import Owners, grouped, own_indices, pick, place_rows
from rankmesh.array.distribution import Distribution, Shape
from rankmesh.array.operands import leading
from rankmesh.array.placing import spread
from rankmesh.array.shards import Shard, allocate, fetch
from rankmesh.buffers.dtypes import Array

# What a rank asks for in a round, so that it stays in the cache while it passes through.
ROUND_BYTES = 4 * 2**20
# What all ranks ask for together, since they may all ask one owner.
TOTAL_BYTES = 32 * 2**20


def gather_rows(source: Shard, indices: list[Shard], shape: Shape, place: int, tag: int) -> Shard:
    """`source[indices]`, for indices that are in bounds and broadcast to `shape`."""
    ranks, count = source.ranks, len(indices)
    if 0 in (whole := shape + source.shape[count:]):
        cuts = dict.fromkeys(leading([source, *indices]).distribution.cuts_to_inherit, 0)
        return allocate(ranks, spread(ranks, whole, cuts), source.dtype)
    rows = place_rows(source, indices, shape, in_order=False)
    mine = own_indices(indices, rows, shape, tag)
    axes = [*[None] * count, *range(len(shape), len(whole))]
    every_row = rows.only_filled().with_axes(axes, source.shape)
    # A table that is no larger than a block of the result is best fetched whole.
    if source.distribution.covers(every_row) or every_row.tiles.largest <= rows.tiles.largest:
        block = fetch(source, every_row, tag)
        if not rows.is_filled[ranks.rank]:
            return allocate(ranks, rows, source.dtype)
        return Shard(ranks, rows, pick(block, mine, place))
    return _ask_owners(source, mine, rows, len(shape))


def _ask_owners(source: Shard, indices: list[Array], rows: Distribution, ndim: int) -> Shard:
    """The first `ndim` axes of the rows are the indices' own."""
    ranks, count = source.ranks, len(indices)
    channel, rank = ranks.channel, ranks.rank
    result = allocate(ranks, rows, source.dtype)
    row_shape = result.local.shape[ndim:]
    answers = result.local.reshape(indices[0].size, *row_shape)
    row_bytes, own_row_bytes = (
        math.prod(each) * source.dtype.itemsize for each in (row_shape, source.local.shape[count:])
    )
    owners = Owners(source, count, rows)
    peers = np.array(
        [rank if rank in each else each[rank % len(each)] for each in owners.holders],
        np.min_scalar_type(ranks.size),
    )
    is_in_rank_order = np.array_equal(peers, np.arange(len(peers)))
    origin = source.distribution.starts[rank, :count]
    lines = [each.reshape(-1) if each.flags.c_contiguous else each.flat for each in indices]

    extents = rows.stops - rows.starts
    widest = int(extents[:, ndim:].prod(axis=1).max()) * source.dtype.itemsize
    step = max(min(ROUND_BYTES, TOTAL_BYTES // ranks.size) // (widest + 8 * count), 1)
    for start in range(0, int(extents[:, :ndim].prod(axis=1).max()), step):
        wanted = [line[start : start + step] for line in lines]
        blocks = owners.find(wanted)
        groups = grouped(blocks if is_in_rank_order else peers.take(blocks), ranks.size)
        order, counts = np.concatenate(groups), np.array([len(each) for each in groups])
        requests = np.stack([each.take(order, mode="clip") for each in wanted], axis=1)
        asked, asked_counts = channel.all_to_all(requests, counts=counts, return_counts=True)
        asked -= origin
        found = pick(source.local, list(asked.T)) if len(asked) else np.empty(0, source.dtype)
        arrived = channel.all_to_all(
            found.ravel().view(np.uint8),
            counts=np.multiply(asked_counts, own_row_bytes),
            recv_counts=counts * row_bytes,
        )
        del found  # Before the next round's is made.
        if len(order):
            places = np.empty_like(order)
            places[order] = np.arange(len(order))
            arrived = arrived.view(source.dtype).reshape(len(order), *row_shape)
            arrived.take(places, 0, answers[start : start + step], "clip")
    return result
