"""Reductions that skip NaN. Each is a plain reduction of a copy in which NaN is replaced."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rankmesh.array.agreement import refusing
from rankmesh.array.dispatch import implements
from rankmesh.array.elementwise import agree_on
from rankmesh.array.operands import as_shard, ranks_for
from rankmesh.array.sharded import ShardedArray, deliver, replicated
from rankmesh.array.shards import Shard
from rankmesh.diagnostics.user_warnings import warn_caller

# Only recent releases of NumPy skip NaT too.
_KINDS = "fc" if np.isnat(np.nansum(np.array(["NaT"], "m8[s]"))) else "fcmM"


def without_nan(source: Shard, value: Any) -> Shard:
    if source.dtype.kind not in _KINDS:
        return source
    stand_in = np.array(value, source.dtype)
    return source._replace(local=np.where(np.isnan(source.local), stand_in, source.local))


def as_sharded(name: str, a: Any, *others: Any, **arguments: object) -> ShardedArray:
    """Begins a call that is made of others. The ranks compare the `arguments`."""
    ranks = ranks_for(a, *others)
    with refusing(ranks.comm, name):
        source = as_shard(a, ranks)
    agree_on(ranks, name, [source], **arguments)
    return ShardedArray(source)


def _replaced(a: ShardedArray, value: Any) -> ShardedArray:
    return ShardedArray(without_nan(a._shard, value))


def _finished(a: ShardedArray, result: Any, dtype: Any, out: Any) -> Any:
    """The result of reducing `a`, which is a sharded array or a scalar, as NumPy returns it."""
    shard = replicated(result, a._shard.ranks)._shard
    return deliver(shard._replace(local=shard.local.astype(dtype, copy=False)), out)


def _warn_if(condition: Any, message: str) -> None:
    if np.any(condition):
        warn_caller(message)


def _given(**keywords: Any) -> dict[str, Any]:
    return {key: value for key, value in keywords.items() if value is not None}


@implements(np.nansum)
def nansum(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = None,
) -> Any:
    """The sum, in which NaN counts as 0."""
    terms = _replaced(as_sharded("nansum", a, where), 0)
    return terms.sum(axis, dtype, out, keepdims, **_given(initial=initial, where=where))


@implements(np.nanprod)
def nanprod(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = None,
) -> Any:
    """The product, in which NaN counts as 1."""
    factors = _replaced(as_sharded("nanprod", a, where), 1)
    return factors.prod(axis, dtype, out, keepdims, **_given(initial=initial, where=where))


def _extreme(name: str, ufunc: np.ufunc, a: Any, axis: Any, **keywords: Any) -> Any:
    result = ufunc.reduce(as_sharded(name, a, keywords["where"]), axis, **_given(**keywords))
    if result.dtype.kind in "fcmM":
        _warn_if(np.isnan(result), "All-NaN slice encountered")
    return result


@implements(np.nanmin)
def nanmin(
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = None,
) -> Any:
    """The least element that is not NaN."""
    rest = {"out": out, "keepdims": keepdims, "initial": initial, "where": where}
    return _extreme("nanmin", np.fmin, a, axis, **rest)


@implements(np.nanmax)
def nanmax(
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = None,
) -> Any:
    """The greatest element that is not NaN."""
    rest = {"out": out, "keepdims": keepdims, "initial": initial, "where": where}
    return _extreme("nanmax", np.fmax, a, axis, **rest)


def _place(pick: Callable[..., Any], worst: float, a: Any, axis: Any, **keywords: Any) -> Any:
    a = as_sharded(f"nan{pick.__name__}", a)
    if a.dtype.kind in _KINDS and a.size and np.any(np.isnan(a).all(axis)):
        raise ValueError("All-NaN slice encountered")
    if a.dtype.kind in "mM" and a.dtype.kind in _KINDS:
        # NaT is the least int64, and one less than that wraps around to the greatest.
        a = a.astype(np.int64) - (worst > 0)
    return pick(_replaced(a, worst), axis, **keywords)


@implements(np.nanargmin)
def nanargmin(a: Any, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Any:
    """The index of the first least element, where NaN counts as infinity."""
    return _place(np.argmin, np.inf, a, axis, out=out, keepdims=keepdims)


@implements(np.nanargmax)
def nanargmax(a: Any, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Any:
    """The index of the first greatest element, where NaN counts as minus infinity."""
    return _place(np.argmax, -np.inf, a, axis, out=out, keepdims=keepdims)


class _Counted:
    """The elements that are neither NaN nor left out by `where`."""

    def __init__(self, a: ShardedArray, axis: Any, dtype: Any, out: Any, where: Any) -> None:
        with refusing(a._shard.ranks.comm, "a reduction that skips NaN"):
            for name, kind in (("dtype", dtype), ("out", getattr(out, "dtype", None))):
                if kind is not None and np.dtype(kind).kind not in "fc" and a.dtype.kind != "m":
                    raise TypeError(f"If a is inexact, then {name} must be inexact")
        self._axis, self._dtype, self._mask = axis, dtype, ~np.isnan(a)
        if where is not None:
            self._mask &= where

    def count(self, keepdims: bool) -> Any:
        return self._mask.sum(self._axis, np.intp, keepdims=keepdims)

    def kept(self, values: Any) -> Any:
        return np.where(self._mask, values, np.zeros((), values.dtype))

    def quotient(self, terms: Any, divisor: Any, keepdims: bool) -> Any:
        """The sum of the terms over the divisor, in the dtype of the sum."""
        total = terms.sum(self._axis, self._dtype, keepdims=keepdims)
        with np.errstate(invalid="ignore", divide="ignore"):
            return (total / divisor).astype(total.dtype)


@implements(np.nanmean)
def nanmean(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    where: Any = None,
) -> Any:
    """The mean of the elements that are not NaN."""
    a = as_sharded("nanmean", a, where)
    if a.dtype.kind not in _KINDS:
        return a.mean(axis, dtype, out, keepdims, **_given(where=where))
    counted = _Counted(a, axis, dtype, out, where)
    count = counted.count(keepdims)
    _warn_if(count == 0, "Mean of empty slice")
    result = counted.quotient(counted.kept(a), count, keepdims)
    return _finished(a, result, result.dtype, out)


def _variance(
    a: ShardedArray,
    axis: Any,
    dtype: Any,
    out: Any,
    ddof: float,
    keepdims: bool,
    where: Any = None,
    mean: Any = None,
    correction: Any = None,
) -> Any:
    """`out` is only checked."""
    if correction is not None and ddof:
        raise ValueError("ddof and correction can't be provided simultaneously.")
    ddof = ddof if correction is None else correction
    if a.dtype.kind not in "fc":
        return a.var(axis, dtype, None, ddof, keepdims, **_given(where=where, mean=mean))
    counted = _Counted(a, axis, dtype, out, where)
    if mean is None:
        mean = counted.quotient(counted.kept(a), counted.count(True), True)
    deviations = counted.kept((a - mean).astype(a.dtype, copy=False))
    deviations *= np.conj(deviations) if a.dtype.kind == "c" else deviations
    freedom = counted.count(keepdims) - ddof
    _warn_if(freedom <= 0, "Degrees of freedom <= 0 for slice.")
    return counted.quotient(deviations.real, np.where(freedom > 0, freedom, np.nan), keepdims)


@implements(np.nanvar)
def nanvar(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    **keywords: Any,
) -> Any:
    """The variance of the elements that are not NaN. It takes `where`, `mean` and `correction`."""
    a = as_sharded("nanvar", a, *keywords.values(), ddof=(ddof, keywords.get("correction")))
    result = _variance(a, axis, dtype, out, ddof, keepdims, **keywords)
    return _finished(a, result, result.dtype, out)


@implements(np.nanstd)
def nanstd(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    **keywords: Any,
) -> Any:
    """The square root of `nanvar`."""
    a = as_sharded("nanstd", a, *keywords.values(), ddof=(ddof, keywords.get("correction")))
    result = _variance(a, axis, dtype, out, ddof, keepdims, **keywords)
    return _finished(a, np.sqrt(result), result.dtype, out)
