"""The plain reductions, as the standard and as NumPy name their arguments."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from rankmesh.array.agreement import refusing
from rankmesh.array.dispatch import implements
from rankmesh.array.operands import ranks_for
from rankmesh.array.reducing import Axis
from rankmesh.array.reductions import reduce_in_order
from rankmesh.array.sharded import ShardedArray, replicated

# Their result does not depend on the order of the elements, apart from rounding.
_REORDERABLE = (
    *(np.add, np.multiply, np.minimum, np.maximum, np.fmin, np.fmax, np.gcd),
    *(np.logical_and, np.logical_or, np.logical_xor, np.bitwise_and, np.bitwise_or, np.bitwise_xor),
    *(np.hypot, np.logaddexp, np.logaddexp2),
)


def _as_array(function: Callable[..., Any], x: Any, **keywords: Any) -> ShardedArray:
    """The standard has no scalars."""
    return replicated(
        function(x, **keywords), x._shard.ranks if isinstance(x, ShardedArray) else None
    )


def sum(x: Any, /, axis: Axis = None, *, dtype: Any = None, keepdims: bool = False) -> ShardedArray:
    """The sum."""
    return _as_array(np.sum, x, axis=axis, dtype=dtype, keepdims=keepdims)


def prod(
    x: Any, /, axis: Axis = None, *, dtype: Any = None, keepdims: bool = False
) -> ShardedArray:
    """The product."""
    return _as_array(np.prod, x, axis=axis, dtype=dtype, keepdims=keepdims)


def min(x: Any, /, axis: Axis = None, *, keepdims: bool = False) -> ShardedArray:
    """The least element."""
    return _as_array(np.min, x, axis=axis, keepdims=keepdims)


def max(x: Any, /, axis: Axis = None, *, keepdims: bool = False) -> ShardedArray:
    """The greatest element."""
    return _as_array(np.max, x, axis=axis, keepdims=keepdims)


def mean(x: Any, /, axis: Axis = None, *, keepdims: bool = False) -> ShardedArray:
    """The mean."""
    return _as_array(np.mean, x, axis=axis, keepdims=keepdims)


def var(
    x: Any, /, axis: Axis = None, *, correction: float = 0.0, keepdims: bool = False
) -> ShardedArray:
    """The variance. `correction` is NumPy's `ddof`."""
    return _as_array(np.var, x, axis=axis, ddof=correction, keepdims=keepdims)


def std(
    x: Any, /, axis: Axis = None, *, correction: float = 0.0, keepdims: bool = False
) -> ShardedArray:
    """The standard deviation. `correction` is NumPy's `ddof`."""
    return _as_array(np.std, x, axis=axis, ddof=correction, keepdims=keepdims)


def all(x: Any, /, axis: Axis = None, *, keepdims: bool = False) -> ShardedArray:
    """Whether all elements are true."""
    return _as_array(np.all, x, axis=axis, keepdims=keepdims)


def any(x: Any, /, axis: Axis = None, *, keepdims: bool = False) -> ShardedArray:
    """Whether any element is true."""
    return _as_array(np.any, x, axis=axis, keepdims=keepdims)


def argmin(x: Any, /, axis: int | None = None, *, keepdims: bool = False) -> ShardedArray:
    """The index of the first least element."""
    return _as_array(np.argmin, x, axis=axis, keepdims=keepdims)


def argmax(x: Any, /, axis: int | None = None, *, keepdims: bool = False) -> ShardedArray:
    """The index of the first greatest element."""
    return _as_array(np.argmax, x, axis=axis, keepdims=keepdims)


def count_nonzero(x: Any, /, axis: Axis = None, *, keepdims: bool = False) -> ShardedArray:
    """How many elements are not zero."""
    return _as_array(np.count_nonzero, x, axis=axis, keepdims=keepdims)


@implements(np.count_nonzero)
def _count_nonzero(a: ShardedArray, axis: Axis = None, *, keepdims: bool = False) -> Any:
    return a.astype(bool, copy=False).sum(axis, np.intp, keepdims=keepdims)


@implements(np.ptp)
def ptp(a: Any, axis: Axis = None, out: Any = None, keepdims: bool = False) -> Any:
    """The greatest element less the least."""
    high, low = (pick(a, axis, keepdims=keepdims) for pick in (np.max, np.min))
    return np.subtract(high, low, out=out)


def _by_method(name: str) -> Callable[..., Any]:
    def function(a: Any, *args: Any, **keywords: Any) -> Any:
        if name in ("var", "std") and "correction" in keywords:
            if keywords.get("ddof"):
                raise ValueError("give either ddof or correction, not both")
            keywords["ddof"] = keywords.pop("correction")
        array = replicated(a, ranks_for(a, *keywords.values()))
        return getattr(array, name)(*args, **keywords)

    return function


for _name in ("sum", "prod", "min", "max", "mean", "var", "std", "any", "all", "argmin", "argmax"):
    implements(getattr(np, _name))(_by_method(_name))
implements(np.amin)(_by_method("min"))
implements(np.amax)(_by_method("max"))


@implements(np.ufunc.reduce)
def _reduce(
    ufunc: np.ufunc,
    array: ShardedArray,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    name, array = ufunc.__name__, replicated(array, ranks_for(array, where))
    if ufunc in _REORDERABLE:
        return array._reduce_by(name, ufunc, axis, dtype, out, keepdims, initial, where)
    with refusing(array._shard.ranks.comm, name):
        if where is not True:
            raise TypeError(f"{name}.reduce of a sharded array takes no where")
        axes = range(array.ndim) if axis is None else np.atleast_1d(axis).tolist()
        if len(axes) != 1:
            raise ValueError(f"{name} is not reorderable, so it reduces exactly one axis")
        axis = normalize_axis_index(axes[0], array.ndim)
    kept = reduce_in_order(array._shard, ufunc, axis, dtype, initial)
    return array._deliver(kept, (axis,), out, keepdims)
