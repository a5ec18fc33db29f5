"""Medians and quantiles. Lines that lie whole are sorted. In the others, selection finds them."""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rankmesh.array.agreement import refusing, sharing_errors
from rankmesh.array.dispatch import implements
from rankmesh.array.distribution import Distribution, whole_on
from rankmesh.array.elementwise import agree_on
from rankmesh.array.operands import as_plain, as_shard, ranks_for
from rankmesh.array.ordering import lines, sorting
from rankmesh.array.ordering.selection import chunks_of, select
from rankmesh.array.placing import from_pieces, from_whole
from rankmesh.array.reductions import Axes, drop_axes, read_axes
from rankmesh.array.sharded import ShardedArray, deliver
from rankmesh.array.shards import Shard, allocate, fetch, own_share, placed, stand_in
from rankmesh.array.statistics.averages import aligned
from rankmesh.array.statistics.quantile_methods import interpolate, locate
from rankmesh.array.statistics.weighted_quantiles import fill_weighted
from rankmesh.buffers.dtypes import Array, DType
from rankmesh.diagnostics.user_warnings import warn_caller

Select = Callable[[Array], Array]
_FEW_POSITIONS = 32  # To select more takes longer than a sort.


def _pick_by_sorting(line: Shard, positions: Array, tag: int) -> Array:
    """The line's pieces lie in the order of the ranks."""
    wanted, piece = np.unique(positions), sorting.sort(line, 0, False, tag).local
    places = wanted - lines.start_of(line)
    own = piece[places[(places >= 0) & (places < len(piece))]]
    return np.concatenate(line.ranks.comm.all_gather_object(own))[wanted.searchsorted(positions)]


class _Statistic(NamedTuple):
    """One of NumPy's functions, with its arguments."""

    function: Any
    q: Any = None
    method: str = "linear"

    @property
    def skips_nan(self) -> bool:
        return bool(self.function.__name__.startswith("nan"))

    @property
    def fractions(self) -> Array:
        is_percent = "percentile" in self.function.__name__
        return np.asarray(np.true_divide(self.q, 100) if is_percent else self.q)

    def by_numpy(self, values: Array, axes: Axes, keepdims: bool = False) -> Array:
        arguments = {} if self.q is None else {"q": self.q, "method": self.method}
        return np.asarray(self.function(values, axis=axes, keepdims=keepdims, **arguments))

    def _of_selected(self, count: Any, select: Select) -> Any:
        """From elements of the sorted order of `count`. The last axis of all is that of lines."""
        if self.q is None:
            middle = select(np.reshape([(count - 1) // 2, count // 2], (2, -1)))
            with np.errstate(over="ignore"):
                return np.where(count % 2, np.mean(middle[:1], 0), np.mean(middle, 0))
        positions, fraction = locate(count, self.fractions[..., None], self.method)
        found = select(positions)
        is_weak = type(self.q) in (int, float)
        return found if fraction is None else interpolate(found[0], found[1], fraction, is_weak)

    def of_block(self, block: Array, axes: Axes) -> tuple[Array, bool]:
        """For each of its whole lines, along a last axis, and whether any is all NaN."""
        length = math.prod(block.shape[axis] for axis in axes)
        rows = np.moveaxis(block, axes, range(-len(axes), 0)).copy().reshape(-1, length)
        rows.sort()
        has_nan = np.isnan(rows[:, -1]) if rows.dtype.kind in "fcmM" else np.False_
        count: Any = length
        if self.skips_nan and has_nan.any():
            count = length - np.count_nonzero(np.isnan(rows), axis=1)
            has_nan, count = count == 0, np.maximum(count, 1)
        values = self._of_selected(count, lambda at: rows[np.arange(len(rows)), at])
        if has_nan.any():
            values = np.where(has_nan, rows[:, -1], values)
        return values, bool(has_nan.any())

    def of_line(self, line: Shard, tag: int) -> tuple[Array, bool]:
        """The same for one line, which any of the ranks have parts of."""
        comm, block, total = line.ranks.comm, own_share(line), math.prod(line.shape)
        missing = 0
        if line.dtype.kind in "fcmM":
            own = sum(int(np.count_nonzero(np.isnan(chunk))) for chunk in chunks_of(block))
            missing = int(comm.all_reduce(np.array(own)))

        def pick(positions: Array) -> Array:
            if len(np.unique(positions)) > _FEW_POSITIONS:
                return _pick_by_sorting(from_pieces(line.ranks, block.reshape(-1)), positions, tag)
            return select(comm, block, total, positions)

        if missing == total or (missing and not self.skips_nan):
            return pick(np.full((*np.shape(self.q), 1), total - 1)), True
        return self._of_selected(total - missing, pick), False


def _reduced(
    blocks: Distribution, axes: Axes, leading: tuple[int, ...], keepdims: bool
) -> Distribution:
    """The result is cut along the axes that remain, and has those of `q` before them."""
    kept = [None if at in axes else at for at in range(len(blocks.shape))]
    kept = [at for at in kept if keepdims or at is not None]
    shape = (*leading, *(1 if at is None else blocks.shape[at] for at in kept))
    if len(axes) == len(blocks.shape):
        return whole_on(len(blocks.holds), shape)
    return blocks.with_axes([*[None] * len(leading), *kept], shape)


def _of_lines(
    statistic: _Statistic, source: Shard, axes: Axes, keepdims: bool, dtype: DType, tag: int
) -> Shard:
    ranks, leading = source.ranks, np.shape(statistic.q)
    wanted, has_nan = _reduced(source.distribution, axes, leading, keepdims), False
    if len(axes) < len(source.shape) and (blocks := lines.whole_lines(source, axes)):
        block = fetch(source, blocks, tag)
        result = allocate(ranks, _reduced(blocks.only_filled(), axes, leading, keepdims), dtype)
        with sharing_errors(ranks.comm):
            if result.is_filled:
                values, has_nan = statistic.of_block(block, axes)
                result.local[...] = values.reshape(result.local.shape)
    elif 0 in leading:
        result = allocate(ranks, wanted, dtype)
    else:
        found = [
            statistic.of_line(source.view(at), tag) for at in lines.each_line(source.shape, axes)
        ]
        values = np.concatenate([each for each, _ in found], -1).astype(dtype)
        result, has_nan = as_shard(values.reshape(wanted.shape), ranks), any(n for _, n in found)
    if statistic.skips_nan and ranks.comm.all_reduce(np.array(has_nan), "or"):
        warn_caller("All-NaN slice encountered")
    return placed(result, wanted, tag)


def _compute(
    statistic: _Statistic, a: Any, axis: Any, out: Any, keepdims: bool, weights: Any = None
) -> Any:
    ranks, name = ranks_for(a, weights, out), statistic.function.__name__
    with refusing(ranks.comm, name), warnings.catch_warnings(action="ignore"):
        source = as_shard(a, ranks)
        axes = read_axes(axis, len(source.shape))
        dtype = statistic.by_numpy(stand_in(source), axes).dtype
        if weights is not None:
            if statistic.method != "inverted_cdf":
                raise ValueError(f"only 'inverted_cdf' takes weights, not {statistic.method!r}")
            weights = aligned(ShardedArray(as_shard(weights, ranks)), ShardedArray(source), axis)
    q, keepdims = np.asarray(statistic.q), bool(keepdims)
    shown = {} if statistic.q is None else {"q": q, "method": statistic.method}
    operands = [source] if weights is None else [source, weights._shard]
    tag = agree_on(ranks, name, operands, q.tolist(), dtype, **shown, axis=axes, keepdims=keepdims)
    if 0 in source.shape:
        whole = statistic.by_numpy(np.empty(source.shape, source.dtype), axes, keepdims)
        result = from_whole(source, whole)
    elif weights is None:
        result = _of_lines(statistic, source, axes, keepdims, dtype, tag)
    else:
        result = allocate(ranks, _reduced(source.distribution, axes, q.shape, keepdims), dtype)
        target = drop_axes(result, tuple(q.ndim + at for at in axes)) if keepdims else result
        fill_weighted(target, source, weights, statistic.fractions, axes, statistic.skips_nan, tag)
    return ShardedArray(result) if keepdims and out is None else deliver(result, out)


def _median_like(original: Any, summary: str) -> Callable[..., Any]:
    @implements(original)
    def function(
        a: Any,
        axis: Any = None,
        out: Any = None,
        overwrite_input: bool = False,
        keepdims: bool = False,
    ) -> Any:
        return _compute(_Statistic(original), a, axis, out, keepdims)

    function.__name__ = function.__qualname__ = original.__name__
    function.__doc__ = summary
    return function


def _quantile_like(original: Any, summary: str) -> Callable[..., Any]:
    @implements(original)
    def function(
        a: Any,
        q: Any,
        axis: Any = None,
        out: Any = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
        *,
        weights: Any = None,
    ) -> Any:
        statistic = _Statistic(original, as_plain(q), method)
        return _compute(statistic, a, axis, out, keepdims, weights)

    function.__name__ = function.__qualname__ = original.__name__
    function.__doc__ = summary
    return function


median = _median_like(np.median, "The median, of all elements or along some axes.")
nanmedian = _median_like(np.nanmedian, "The median of the elements that are not NaN.")
quantile = _quantile_like(np.quantile, "The quantiles `q`, from 0 to 1, by any of NumPy's methods.")
nanquantile = _quantile_like(np.nanquantile, "The quantiles of the elements that are not NaN.")
percentile = _quantile_like(np.percentile, "The percentiles `q`, from 0 to 100.")
nanpercentile = _quantile_like(np.nanpercentile, "The percentiles of all elements but NaN.")
