"""Histograms. The ranks agree on the edges, each counts its block, and the counts are added up."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from rankmesh.array.agreement import refusing, sharing_errors
from rankmesh.array.dispatch import implements
from rankmesh.array.elementwise import agree_on
from rankmesh.array.operands import as_plain, as_shard, ranks_for, ranks_of
from rankmesh.array.ordering.lines import spread
from rankmesh.array.ordering.routing import Routing
from rankmesh.array.placing import from_pieces
from rankmesh.array.ranks import Ranks
from rankmesh.array.sharded import ShardedArray, replicated
from rankmesh.array.shards import Shard, fetch, own_share
from rankmesh.array.statistics.bin_widths import RULES, Data
from rankmesh.buffers.dtypes import Array

REPLICATED_BINS = 2**20  # A longer result of `bincount` is cut.
_ROWS = 2**18  # That `histogramdd` counts at a time, since NumPy's takes several copies.


def _everywhere(ranks: Ranks, values: Array) -> ShardedArray:
    return replicated(np.array(values), ranks)


def _summed(ranks: Ranks, counts: Array) -> Array:
    total: Array = ranks.comm.all_reduce(counts, np.add)  # Unlike "sum", it takes any dtype.
    return total


def _extremes(ranks: Ranks, block: Array) -> Array:
    """The least and the greatest of all ranks' elements, or nothing if there are none."""

    def ends(values: Array) -> Array:
        return np.array([values.min(), values.max()] if values.size else [], block.dtype)

    return ends(np.concatenate(ranks.comm.all_gather_object(ends(block))))


def _exactly(argument: Any) -> Any:
    """For comparing calls: an array's text leaves out digits and elements."""
    if isinstance(argument, list | tuple):
        return [_exactly(each) for each in argument]
    return argument.tolist() if isinstance(argument, np.ndarray | np.generic) else argument


def _with_weights(ranks: Ranks, a: Any, weights: Any) -> list[Shard]:
    operands = [as_shard(a, ranks), *([] if weights is None else [as_shard(weights, ranks)])]
    if operands[-1].shape != operands[0].shape:
        raise ValueError(
            f"weights have shape {operands[-1].shape}, and must have the data's {operands[0].shape}"
        )
    return operands


def _shares(operands: Sequence[Shard], tag: int) -> list[Array]:
    """This rank's matching elements of each. Every element is in one rank's share."""
    model = max(operands, key=lambda each: len(each.distribution.tiles.holders))
    return [own_share(model, fetch(each, model.distribution, tag)) for each in operands]


def _distance(low: Any, high: Any) -> Any:
    """That of two integers may be too much for their dtype."""
    if np.result_type(low, high).kind not in "iu":
        return high - low
    unsigned = np.dtype(f"u{np.result_type(low, high).itemsize}")
    return unsigned.type(int(high) - int(low))


def _estimate_bins(ranks: Ranks, block: Array, rule: str, limits: Any) -> int:
    own = block.reshape(-1)
    if limits is not None:
        limits = limits if limits[0] < limits[1] else (limits[0] - 0.5, limits[1] + 0.5)
        own = own[(own >= limits[0]) & (own <= limits[1])]
    if not len(ends := _extremes(ranks, own)):
        return 1
    np.histogram_bin_edges(ends, 1, limits)  # Which refuses what is not finite.
    values = ShardedArray(from_pieces(ranks, own))
    width = RULES[rule](
        Data(values, _distance(*ends), lambda bins: np.histogram_bin_edges(ends, bins, limits))
    )
    if not width:
        return 1
    width = max(width, 1) if own.dtype.kind in "iu" else width
    return int(np.ceil(_distance(*(ends if limits is None else limits)) / width))


def _binning(
    name: str, a: Any, bins: Any, limits: Any, weights: Any, density: bool = False
) -> tuple[Ranks, list[Array], Any, Any]:
    """This rank's data and weights, and the bins and range that give all the same edges."""
    ranks, bins, limits = ranks_for(a, weights, bins), as_plain(bins), as_plain(limits)
    with refusing(ranks.comm, name):
        operands = _with_weights(ranks, a, weights)
        nothing, *no_weights = (np.empty(0, each.dtype) for each in operands)
        count = min(bins, 1) if isinstance(bins, int | np.integer) else bins
        np.histogram_bin_edges(nothing, count, limits, *no_weights)  # Which checks the arguments.
    shown = bins if np.ndim(bins) == 0 else f"{len(bins)} edges"
    tag = agree_on(
        ranks, name, operands, _exactly([bins, limits]), bins=shown, range=limits, density=density
    )
    shares = _shares(operands, tag)
    if shares[0].dtype == bool:
        shares[0] = shares[0].view(np.uint8)
    if isinstance(bins, str):
        bins = _estimate_bins(ranks, shares[0], bins, limits)
    if limits is None and np.ndim(bins) == 0 and len(ends := _extremes(ranks, shares[0])):
        np.histogram_bin_edges(ends, 1)  # Which refuses what is not finite.
        limits = tuple(ends)
    return ranks, shares, bins, limits


@implements(np.histogram_bin_edges)
def histogram_bin_edges(
    a: Any, bins: Any = 10, range: Any = None, weights: Any = None
) -> ShardedArray:
    """The edges that `histogram` would use, replicated."""
    ranks, [block, *_], bins, limits = _binning("histogram_bin_edges", a, bins, range, weights)
    return _everywhere(ranks, np.histogram_bin_edges(np.empty(0, block.dtype), bins, limits))


@implements(np.histogram)
def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[ShardedArray, ShardedArray]:
    """The count or the density of the elements in each bin, and the edges, both replicated."""
    ranks, shares, bins, limits = _binning("histogram", a, bins, range, weights, bool(density))
    with sharing_errors(ranks.comm):
        counts, edges = np.histogram(shares[0], bins, limits, False, *shares[1:])
    counts = _summed(ranks, counts)
    if density:
        counts = counts / np.diff(edges).astype(float) / counts.sum()
    return _everywhere(ranks, counts), _everywhere(ranks, edges)


def _histogramdd(
    name: str, sample: Any, bins: Any, limits: Any, density: Any, weights: Any
) -> tuple[ShardedArray, list[ShardedArray]]:
    is_list = isinstance(sample, list | tuple) and any(map(np.ndim, sample))
    ranks = ranks_of(*(sample if is_list else [sample]), weights)
    with refusing(ranks.comm, name):
        given = [as_shard(each, ranks) for each in (sample if is_list else [sample])]
        if not is_list and len(given[0].shape) == 2:
            columns = [given[0].view((..., at)) for at in range(given[0].shape[1])]
        else:
            columns = list(given)
        if len(shapes := {each.shape for each in columns}) != 1 or len(columns[0].shape) != 1:
            raise ValueError(f"{name} needs coordinates of one axis and length, not {shapes}")
        columns += _with_weights(ranks, ShardedArray(columns[0]), weights)[1:]
    count = len(columns) - (weights is not None)
    tag = agree_on(
        ranks, name, given + columns[count:], _exactly([bins, limits]), density=bool(density)
    )
    shares = _shares([spread(columns[0], tag), *columns[1:]], tag)
    ends = np.array([_extremes(ranks, each) for each in shares[:count]]).T
    counts, edges = np.histogramdd(ends, bins, limits)  # The extremes alone decide the edges.
    counts[...] = 0
    with sharing_errors(ranks.comm):
        for start in range(0, len(shares[0]), step := max(_ROWS, counts.size)):
            rows = [each[start : start + step] for each in shares]
            counts += np.histogramdd(rows[:count], edges, None, False, *rows[count:])[0]
    counts = _summed(ranks, counts)
    if density:
        counts = reduce(np.divide, np.ix_(*map(np.diff, edges)), counts) / counts.sum()
    return _everywhere(ranks, counts), [_everywhere(ranks, each) for each in edges]


@implements(np.histogramdd)
def histogramdd(
    sample: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[ShardedArray, list[ShardedArray]]:
    """The histogram of points, given as rows or as a list of coordinates, and its edges."""
    return _histogramdd("histogramdd", sample, as_plain(bins), as_plain(range), density, weights)


@implements(np.histogram2d)
def histogram2d(
    x: Any, y: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[ShardedArray, ShardedArray, ShardedArray]:
    """The histogram of the points `(x, y)`, and its edges along each axis."""
    bins = as_plain(bins)
    if hasattr(bins, "__len__") and len(bins) > 2:  # The edges along both.
        bins = [bins, bins]
    counts, edges = _histogramdd("histogram2d", [x, y], bins, as_plain(range), density, weights)
    return counts, edges[0], edges[1]


def _counts_by_owner(ranks: Ranks, shares: list[Array], length: int, tag: int) -> Shard:
    """Each rank counts the values that it has, and sends the counts to where their bins lie."""
    bins = ranks.distribute((length,), {None: 0})
    values, inverse = np.unique(shares[0].astype(np.intp, copy=False), return_inverse=True)
    edges = np.searchsorted(values, [*bins.starts[:, 0], length]).tolist()
    routing = Routing(ranks, tag, edges, range(ranks.size), range(ranks.size))
    counts = routing.forward(_bincount([inverse, *shares[1:]], 0))
    with sharing_errors(ranks.comm):  # One outlier can ask for more memory than there is.
        own = np.zeros(bins.block_shape(ranks.rank), counts.dtype)
    np.add.at(own, routing.forward(values) - bins.starts[ranks.rank, 0], counts)
    return Shard(ranks, bins, own)


def _bincount(shares: list[Array], length: int) -> Array:
    """Of the same dtype on every rank, also on one that has no values."""
    counts = np.bincount(*shares, minlength=length)  # type: ignore[misc]
    return counts.astype(float if len(shares) > 1 else np.intp, copy=False)


@implements(np.bincount)
def bincount(x: Any, /, weights: Any = None, minlength: int = 0) -> ShardedArray:
    """How often each integer from 0 up occurs in `x`, or the sum of its weights."""
    ranks = ranks_for(x, weights)
    with refusing(ranks.comm, "bincount"):
        operands, minlength = _with_weights(ranks, x, weights), operator.index(minlength)
        if len(operands[0].shape) != 1:
            raise ValueError(f"bincount takes an array of one axis, not {operands[0].shape}")
        samples = [np.zeros(1, each.dtype) for each in operands]
        np.bincount(*samples, minlength=min(minlength, 0))  # type: ignore[misc]
    tag = agree_on(ranks, "bincount", operands, minlength=minlength)
    shares = _shares(operands, tag)
    ends = [int(each) for each in _extremes(ranks, shares[0])]
    if ends and ends[0] < 0:
        raise ValueError(f"bincount takes no negative elements, and the least is {ends[0]}")
    length = max(ends[1] + 1 if ends else 0, minlength)
    shares = shares if ends else shares[:1]  # NumPy then gives integers, even with weights.
    if length > REPLICATED_BINS:
        return ShardedArray(_counts_by_owner(ranks, shares, length, tag))
    return _everywhere(ranks, _summed(ranks, _bincount(shares, length)))
