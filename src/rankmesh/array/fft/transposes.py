"""Running passes on a sharded array.

The passes along axes that are whole on each rank come first. A transpose then moves the cuts to
other axes, and so on. The cuts stay where the last transpose left them. Only if no other axis is
long enough to take the cuts is an axis transformed while it is cut, by `four_step`.
"""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np

from rankmesh.array.distribution import Distribution, Shape, whole_on
from rankmesh.array.fft.four_step import transform_cut_axis
from rankmesh.array.fft.passes import Pass, dtype_after, ready_among, run_locally, shape_after
from rankmesh.array.placing import spread
from rankmesh.array.ranks import Ranks
from rankmesh.array.rounds import in_rounds
from rankmesh.array.shards import Shard, allocate, fetch, move, moved_to
from rankmesh.buffers.dtypes import DType

SMALL = 2**14  # One rank transforms a line of this length faster than several do.
_CANDIDATE_AXES = 4  # The longest ones. It bounds the search on an array of many axes.


def transform(source: Shard, passes: Sequence[Pass], tag: int) -> Shard:
    """Always a new array."""
    ranks, cuts = source.ranks, source.distribution.cuts_to_inherit
    shape, dtype = shape_after(source.shape, passes), dtype_after(source.dtype, passes)
    if not math.prod(source.shape):
        blank = allocate(ranks, ranks.distribute(shape, cuts), dtype)
        blank.local[...] = 0
        return blank
    if not passes:
        return moved_to(source, source.distribution, tag)

    padded = _padded_if_on_few_ranks(source, passes, tag)
    source, is_own = padded or source, bool(padded)  # Whether it may be overwritten.
    while passes:
        ready, passes = ready_among(passes, _whole_axes(source.distribution))
        shape = shape_after(source.shape, ready)
        turned = _next_layout(ranks, source.distribution, shape, passes) if passes else None
        if turned:
            source = _run_and_move(source, ready, turned, is_own, tag)
        elif ready:
            source = _run(source, ready, is_own)
        else:
            source, passes = _run_along_cut(source, passes[0], tag), passes[1:]
        is_own = True
    return source


def _padded_if_on_few_ranks(source: Shard, passes: Sequence[Pass], tag: int) -> Shard | None:
    """The ranks that have a short source would otherwise get all of a long result."""
    taken = {p.axis: p.n // 2 + 1 if p.gives_real else p.n for p in reversed(passes)}
    shape = tuple(max(taken.get(axis, 0), n) for axis, n in enumerate(source.shape))
    if shape == source.shape or math.prod(shape) <= SMALL:
        return None
    even = spread(source.ranks, shape, source.distribution.cuts_to_inherit)
    if 2 * len(source.distribution.tiles.holders) > len(even.tiles.holders):
        return None
    padded = Shard(source.ranks, even, np.zeros(even.block_shape(source.ranks.rank), source.dtype))
    move(padded.view(tuple(map(slice, source.shape))), source, tag)
    return padded


def _whole_axes(distribution: Distribution) -> list[int]:
    return [axis for axis in range(len(distribution.shape)) if not distribution.is_cut(axis)]


def _next_layout(
    ranks: Ranks, present: Distribution, shape: Shape, passes: Sequence[Pass]
) -> Distribution | None:
    """The balanced one in which most passes can run, and then the one nearest to the present."""
    cuts = present.cuts_to_inherit
    counts = [ranks.pieces_along({name: 0}, 0)[0] for name in cuts]
    longest = sorted(range(len(shape)), key=lambda axis: -shape[axis])[:_CANDIDATE_AXES]
    is_short = max(passes[0].n, shape[passes[0].axis]) <= SMALL
    options = []
    for axes in product(sorted({*longest, *cuts.values()}), repeat=len(cuts)):
        ready, waiting = ready_among(passes, [a for a in range(len(shape)) if a not in axes])
        excess = 1.0  # The largest block over the mean.
        for axis in set(axes):
            pieces = math.prod(n for n, each in zip(counts, axes, strict=True) if each == axis)
            excess *= -(-shape[axis] // pieces) * pieces / shape[axis]
        if ready and (excess < 2 or is_short):
            changes = sum(old != new for old, new in zip(cuts.values(), axes, strict=True))
            options.append((int(excess), len(waiting), excess > 1.25, changes, axes))
    if not options:
        return None
    return ranks.distribute(shape, dict(zip(cuts, min(options)[-1], strict=True)))


def _resized(distribution: Distribution, shape: Shape) -> Distribution:
    """The same boxes, where axes that are whole have other lengths."""
    changed = np.not_equal(shape, distribution.shape)
    starts = np.where(changed, 0, distribution.starts)
    stops = np.where(changed, np.outer(distribution.is_filled, shape), distribution.stops)
    return Distribution(shape, starts, stops, distribution.holds, distribution.cuts)


def _run(source: Shard, passes: Sequence[Pass], is_own: bool) -> Shard:
    if not passes:
        return source
    distribution = _resized(source.distribution, shape_after(source.shape, passes))
    if not source.is_filled:
        return allocate(source.ranks, distribution, dtype_after(source.dtype, passes))
    return Shard(source.ranks, distribution, run_locally(source.local, passes, is_own))


def _run_and_move(
    source: Shard, passes: Sequence[Pass], layout: Distribution, is_own: bool, tag: int
) -> Shard:
    """Each slab is sent while it is still in the cache, and no block is made for the slabs."""
    ranks, blocks = source.ranks, source.distribution
    target = _allocate_by_planes(ranks, layout, dtype_after(source.dtype, passes))
    if not passes:
        move(target, source, tag)
        return target
    spare = set(range(len(blocks.shape))) - {each.axis for each in passes}
    along = max(sorted(spare), key=lambda axis: (blocks.stops - blocks.starts)[:, axis].max())
    for slabs in in_rounds(blocks, target.dtype.itemsize, along):
        move(target, _run(Shard(ranks, slabs, fetch(source, slabs, tag)), passes, is_own), tag)
    return target


def _allocate_by_planes(ranks: Ranks, layout: Distribution, dtype: DType) -> Shard:
    """With the cut axes outermost in memory, a pass along the first axis takes half the time."""
    *outer, last = range(len(layout.shape))
    order = [*sorted(outer, key=lambda axis: axis not in layout.cuts.values()), last]
    extents = layout.block_shape(ranks.rank)
    block = np.empty([extents[axis] for axis in order], dtype)
    return Shard(ranks, layout, block.transpose(np.argsort(order)))


def _run_along_cut(source: Shard, step: Pass, tag: int) -> Shard:
    ranks, shape = source.ranks, shape_after(source.shape, [step])
    cuts = dict.fromkeys(source.distribution.cuts_to_inherit, step.axis)
    if step.n > SMALL:
        return transform_cut_axis(source, step, cuts, tag)
    # The lines are few, or there would have been an axis to move the cuts to.
    used = source.view((*[slice(None)] * step.axis, slice(step.n)))
    whole = moved_to(used, whole_on(ranks.size, used.shape), tag)
    return moved_to(_run(whole, [step], True), ranks.distribute(shape, cuts), tag)
