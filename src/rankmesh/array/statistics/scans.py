"""Cumulative sums and other scans.

Each rank scans its block. The blocks' last elements are then scanned too, which gives each block
the carry that it folds into all its elements. A block's last element thereby has the very bits of
the next one's carry, so a sum of terms that are not negative never falls where two blocks meet.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from rankmesh.array.agreement import refusing, sharing_errors
from rankmesh.array.dispatch import implements
from rankmesh.array.elementwise import agree_on
from rankmesh.array.operands import along, as_shard, ranks_for
from rankmesh.array.ordering.lines import computed, dealt_lines
from rankmesh.array.placing import from_whole, raveled
from rankmesh.array.planner import part
from rankmesh.array.reductions import for_ufunc
from rankmesh.array.sharded import ShardedArray, check_out, deliver
from rankmesh.array.shards import Shard, allocate, fetch
from rankmesh.array.statistics.skipping_nan import without_nan
from rankmesh.buffers.dtypes import Array, DType

_ASSOCIATIVE = (
    *(np.add, np.multiply, np.minimum, np.maximum, np.fmin, np.fmax, np.logaddexp, np.logaddexp2),
    *(np.logical_and, np.logical_or, np.logical_xor, np.bitwise_and, np.bitwise_or, np.bitwise_xor),
)


class _Scan:
    """Fills `target`, which is cut as `source` is."""

    def __init__(self, ufunc: np.ufunc, source: Shard, target: Shard, axis: int, tag: int) -> None:
        self._ufunc, self._source, self._target = ufunc, source, target
        self._axis, self._tag, self._ranks = axis, tag, source.ranks
        self._blocks = source.distribution.only_filled()
        self._edges = np.unique(self._blocks.starts[self._blocks.holds, axis])

    def run(self) -> None:
        ufunc, kind = self._ufunc, self._target.dtype.kind
        if len(self._edges) == 1 or ufunc not in _ASSOCIATIVE or kind in "SU":
            self._in_turn()
        elif ufunc is np.multiply and kind in "fc":
            # A block's own product may leave the range where the whole does not, or give 0 * inf.
            with np.errstate(all="ignore"):
                self._locally(self._scan_block)
                sizes = np.abs(self._lasts())
            is_safe = (np.isfinite(sizes) & (sizes >= np.finfo(sizes.dtype).tiny)).all()
            if self._ranks.comm.all_reduce(np.array(is_safe), "and"):
                self._fold_carries()
            else:
                self._in_turn()
        else:
            self._locally(self._scan_block)
            self._fold_carries()

    def _locally(self, work: Callable[[], object], is_wanted: Any = True) -> None:
        with sharing_errors(self._ranks.comm):
            if is_wanted and self._source.is_filled:
                work()

    def _scanned(self, values: Array, out: Array | None = None) -> Array:
        return self._ufunc.accumulate(values, self._axis, for_ufunc(self._target.dtype), out)

    def _scan_block(self) -> None:
        self._scanned(self._source.local, self._target.local)

    def _lasts(self) -> Array:
        return part(self._target.local, along(self._axis, slice(-1, None)))

    def _fold_carries(self) -> None:
        ranks, axis, blocks, tag = self._ranks, self._axis, self._blocks, self._tag
        count, pieces = len(self._edges), np.searchsorted(self._edges, blocks.starts[:, axis])
        lasts = Shard(ranks, blocks.with_spans(axis, count, pieces, pieces + 1), self._lasts())
        lines = dealt_lines(ranks.size, lasts.shape, (axis,))
        own = fetch(lasts, lines, tag)
        totals = computed(lasts, lines, lasts.dtype, lambda: self._scanned(own))
        needs = blocks.with_spans(axis, count, pieces - 1, pieces, blocks.holds & (pieces > 0))
        carry, block = fetch(totals, needs, tag), self._target.local
        self._locally(lambda: self._ufunc(carry, block, out=block), needs.holds[ranks.rank])

    def _in_turn(self) -> None:
        """Each piece waits for the one before, so this is NumPy's very order of operations."""
        axis, blocks, rank = self._axis, self._blocks, self._ranks.rank
        self._locally(self._scan_block, blocks.starts[rank, axis] == 0)
        for edge in self._edges[1:].tolist():
            is_next = blocks.holds & (blocks.starts[:, axis] == edge)
            needs = blocks.with_spans(axis, blocks.shape[axis], edge - 1, edge, is_next)
            carry = fetch(self._target, needs, self._tag)

            def resume(carry: Array = carry) -> None:
                values = np.concatenate(
                    [carry, self._source.local], axis, dtype=carry.dtype, casting="unsafe"
                )
                self._target.local[...] = self._scanned(values)[along(axis, slice(1, None))]

            self._locally(resume, is_next[rank])


def _scanned(
    ufunc: np.ufunc, source: Shard, axis: int, dtype: DType, has_initial: bool, tag: int
) -> Shard:
    if 0 in source.shape:
        shape = [n + (has_initial and at == axis) for at, n in enumerate(source.shape)]
        return from_whole(source, np.full(shape, ufunc.identity or 0, dtype))
    blocks, rank = source.distribution, source.ranks.rank
    if not has_initial:
        result = target = allocate(source.ranks, blocks, dtype)
    else:  # The first piece grows by it.
        starts, stops = blocks.starts[:, axis], blocks.stops[:, axis]
        is_first = (starts == 0) & (stops > 0)
        length = source.shape[axis] + 1
        grown = blocks.with_spans(axis, length, (starts + 1) * ~is_first, stops + 1)
        result = allocate(source.ranks, grown, dtype)
        result.local[along(axis, slice(0, int(is_first[rank])))] = ufunc.identity
        target = source._replace(local=result.local[along(axis, slice(int(is_first[rank]), None))])
    _Scan(ufunc, source, target, axis, tag).run()
    return result


def _scan(
    name: str, ufunc: np.ufunc, x: Any, axis: Any, dtype: Any, out: Any, has_initial: bool = False
) -> Any:
    """`cumsum` and its like ravel the array if there is no axis; the others need one."""
    ranks, has_initial = ranks_for(x, out), bool(has_initial)
    with refusing(ranks.comm, name):
        source = as_shard(x, ranks)
        if name.endswith("accumulate") and not source.shape:
            raise TypeError("cannot accumulate on a scalar")
        if axis is None and len(source.shape) > 1 and not name.endswith(("cumsum", "cumprod")):
            raise ValueError(f"{name} needs an axis for an array of {len(source.shape)} axes")
        axis = None if axis is None else normalize_axis_index(axis, len(source.shape) or 1)
        # With `out`, NumPy accumulates in a dtype that depends on both.
        sample = np.zeros(1, source.dtype)
        result_dtype = ufunc.accumulate(sample, dtype=dtype).dtype
        if out is not None and dtype is None:
            result_dtype = np.result_type(result_dtype, check_out(out).dtype)
    tag = agree_on(
        ranks, name, [source], axis=axis, dtype=result_dtype, include_initial=has_initial
    )
    if axis is None or not source.shape:
        source, axis = raveled(source, tag), 0
    if name.startswith("nan"):
        source = without_nan(source, ufunc.identity)
    return deliver(_scanned(ufunc, source, axis, result_dtype, has_initial, tag), out)


def cumulative_sum(
    x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> ShardedArray:
    """The running sums along the axis, which only an array of one axis may leave out."""
    result: ShardedArray = _scan("cumulative_sum", np.add, x, axis, dtype, None, include_initial)
    return result


def cumulative_prod(
    x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> ShardedArray:
    """The running products along the axis, which only an array of one axis may leave out."""
    name = "cumulative_prod"
    result: ShardedArray = _scan(name, np.multiply, x, axis, dtype, None, include_initial)
    return result


def _implement_cumulative(name: str, ufunc: np.ufunc) -> None:
    @implements(getattr(np, name))
    def function(
        x: Any, /, *, axis: Any = None, dtype: Any = None, out: Any = None, include_initial: Any = 0
    ) -> Any:
        return _scan(name, ufunc, x, axis, dtype, out, include_initial)


if hasattr(np, "cumulative_sum"):  # Since NumPy 2.1.
    _implement_cumulative("cumulative_sum", np.add)
    _implement_cumulative("cumulative_prod", np.multiply)


@implements(np.cumsum)
def cumsum(a: Any, axis: int | None = None, dtype: Any = None, out: Any = None) -> Any:
    """The running sums along the axis, or of the raveled array."""
    return _scan("cumsum", np.add, a, axis, dtype, out)


@implements(np.cumprod)
def cumprod(a: Any, axis: int | None = None, dtype: Any = None, out: Any = None) -> Any:
    """The running products along the axis, or of the raveled array."""
    return _scan("cumprod", np.multiply, a, axis, dtype, out)


@implements(np.nancumsum)
def nancumsum(a: Any, axis: int | None = None, dtype: Any = None, out: Any = None) -> Any:
    """The running sums, in which NaN counts as 0."""
    return _scan("nancumsum", np.add, a, axis, dtype, out)


@implements(np.nancumprod)
def nancumprod(a: Any, axis: int | None = None, dtype: Any = None, out: Any = None) -> Any:
    """The running products, in which NaN counts as 1."""
    return _scan("nancumprod", np.multiply, a, axis, dtype, out)


@implements(np.ufunc.accumulate)
def _accumulate(
    ufunc: np.ufunc, array: Any, axis: int | None = 0, dtype: Any = None, out: Any = None
) -> Any:
    return _scan(f"{ufunc.__name__}.accumulate", ufunc, array, axis, dtype, out)
