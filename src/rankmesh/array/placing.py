"""How a result of a new shape is cut."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankmesh.array import flat
from rankmesh.array.distribution import Cuts, Distribution, Shape
from rankmesh.array.planner import part
from rankmesh.array.ranks import Ranks
from rankmesh.array.shards import Shard, moved_to
from rankmesh.buffers.dtypes import Array

# Blocks stay where they are unless the largest is this many times that of an even cut.
_IMBALANCE = 1.5


def spread(ranks: Ranks, shape: Shape, cuts: Cuts) -> Distribution:
    """An even cut. Where an axis is too short to give each piece a part, the longest is cut."""
    if not shape:
        return ranks.distribute(shape, {})
    longest = shape.index(max(shape))

    def is_long_enough(axis: int) -> bool:
        pieces, _ = ranks.pieces_along(cuts, axis)
        return axis < len(shape) and shape[axis] >= min(pieces, shape[longest])

    return ranks.distribute(
        shape, {name: axis if is_long_enough(axis) else longest for name, axis in cuts.items()}
    )


def evened(ranks: Ranks, distribution: Distribution) -> Distribution:
    """The distribution itself, if it is balanced well enough."""
    even = spread(ranks, distribution.shape, distribution.cuts_to_inherit)
    return distribution if distribution.tiles.largest <= _IMBALANCE * even.tiles.largest else even


def balanced(shard: Shard, tag: int) -> Shard:
    wanted = evened(shard.ranks, shard.distribution)
    return shard if wanted is shard.distribution else moved_to(shard, wanted, tag)


def stretched(own: Distribution, shape: Shape) -> Distribution | None:
    """The same boxes in a shape of as many axes, if only axes that are not cut change."""
    axes = [axis if n == own.shape[axis] else None for axis, n in enumerate(shape)]
    is_whole = ((own.stops - own.starts)[own.holds] == own.shape).all(axis=0)
    changed = [axis for axis, kept in enumerate(axes) if kept is None]
    if 0 in own.shape or any(axis in own.cuts.values() or not is_whole[axis] for axis in changed):
        return None
    return own.with_axes(axes, shape)


def placed_like(lead: Shard, shape: Shape) -> Distribution:
    """For a result with the axes of `lead`, and other lengths."""
    if kept := stretched(lead.distribution, shape):
        return evened(lead.ranks, kept)
    return spread(lead.ranks, shape, lead.distribution.cuts_to_inherit)


def cut_like(source: Shard, shape: Shape) -> Distribution:
    return source.ranks.distribute_like(shape, source.distribution.cuts_to_inherit)


def from_whole(like: Shard, whole: Any) -> Shard:
    """For a result that every rank can compute whole, as when the source has no elements."""
    whole = np.asarray(whole)
    distribution = cut_like(like, whole.shape)
    return Shard(like.ranks, distribution, part(whole, distribution.box(like.ranks.rank)))


def from_pieces(ranks: Ranks, piece: Array) -> Shard:
    """Collective: the ranks' pieces, joined along the first axis."""
    lengths = ranks.comm.all_gather(np.array([len(piece)])).tolist()
    shape = (sum(lengths), *piece.shape[1:])
    return Shard(ranks, ranks.distribute(shape, {None: 0}, lengths), piece)


def end_to_end(
    own: Distribution, axis: int, lengths: Sequence[int] | NDArray[np.int64]
) -> Distribution:
    """The blocks in the same order along the axis, each with its rank's new length."""
    filled, lengths = own.is_filled, np.asarray(lengths)
    _, firsts, places = np.unique(own.starts[filled, axis], return_index=True, return_inverse=True)
    edges = np.cumsum([0, *lengths[filled][firsts]])
    starts, stops = np.zeros((2, len(filled)), np.int64)
    starts[filled], stops[filled] = edges[places], edges[places + 1]
    return own.with_spans(axis, int(edges[-1]), starts, stops)


def as_runs(own: Distribution, count: int) -> Distribution | None:
    """The boxes with the first `count` axes merged into one, if they are still boxes then."""
    runs = flat.runs_of(own.only_filled().with_axes(range(count), own.shape[:count]))
    if runs is None:
        return None
    return Distribution(
        runs.shape + own.shape[count:],
        np.hstack([runs.starts, own.starts[:, count:]]),
        np.hstack([runs.stops, own.stops[:, count:]]),
        own.holds if count else own.is_filled,
        {name: max(axis - count + 1, 0) for name, axis in own.cuts.items()},
    )


def merged(source: Shard, count: int, tag: int) -> Shard:
    """With the first `count` axes as one. It may be a view, so it is only for reading."""
    ranks = source.ranks
    if runs := as_runs(source.distribution, count):
        return Shard(ranks, runs, source.local.reshape(runs.block_shape(ranks.rank)))
    shape = (math.prod(source.shape[:count]), *source.shape[count:])
    cuts = dict.fromkeys(source.distribution.cuts_to_inherit, 0)
    return flat.reshaped(source, ranks.distribute(shape, cuts), tag)


def raveled(source: Shard, tag: int) -> Shard:
    return source if len(source.shape) == 1 else merged(source, len(source.shape), tag)
