"""NumPy's own functions on sharded arrays. One that is not listed here raises TypeError."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from rankmesh.array.dispatch import FUNCTIONS
from rankmesh.array.elementwise import apply
from rankmesh.array.sharded import ShardedArray, check_out, deliver, unwrap

_REDUCIBLE = (
    *(np.add, np.multiply, np.minimum, np.maximum, np.fmin, np.fmax),
    *(np.logical_and, np.logical_or, np.bitwise_and, np.bitwise_or, np.bitwise_xor),
)


def _unsupported(name: str) -> TypeError:
    return TypeError(
        f"{name} is not supported on sharded arrays; apply it to the whole array, which gather() "
        "gives"
    )


def _check_not_only_out(name: str, inputs: Sequence[Any]) -> None:
    if not any(isinstance(each, ShardedArray) for each in inputs):
        raise TypeError(f"{name} of plain arrays takes no sharded out; assign its result instead")


def call_ufunc(
    ufunc: np.ufunc, method: str, inputs: Sequence[Any], keywords: dict[str, Any]
) -> Any:
    name, outs = ufunc.__name__, keywords.pop("out", ())
    if method != "__call__" or ufunc.signature:
        _check_not_only_out(f"numpy.{name}", inputs)
    if (
        method == "reduce"
        and ufunc in _REDUCIBLE
        and keywords.keys() <= {"axis", "dtype", "keepdims"}
    ):
        axis, dtype, keepdims = (
            keywords.get("axis", 0),
            keywords.get("dtype"),
            keywords.get("keepdims"),
        )
        return inputs[0]._reduce_by(name, ufunc, axis, dtype, outs[0] if outs else None, keepdims)
    given = {**keywords, "out": outs[0]} if outs else keywords
    if method == "__call__" and ufunc in FUNCTIONS:
        return FUNCTIONS[ufunc](*inputs, **given)
    if method != "__call__" and getattr(np.ufunc, method) in FUNCTIONS:
        return FUNCTIONS[getattr(np.ufunc, method)](ufunc, *inputs, **given)
    if method != "__call__" or ufunc.signature:
        raise _unsupported(f"numpy.{name}" + f".{method}" * (method != "__call__"))

    def call(*parts: Any, **out: Any) -> Any:
        masks = {"where": parts[-1]} if len(parts) > ufunc.nin else {}
        return ufunc(*parts[: ufunc.nin], **out, **masks, **keywords)

    operands = [*inputs, keywords.pop("where")] if "where" in keywords else inputs
    targets = [None if out is None else check_out(out)._shard for out in outs]
    shards = apply(name, call, [unwrap(each) for each in operands], targets)
    results = [
        ShardedArray(shard) if out is None else out
        for shard, out in zip(shards, outs or [None] * len(shards), strict=True)
    ]
    return results[0] if len(results) == 1 else tuple(results)


def _on_elements(function: Callable[..., Any], *operands: Any, **keywords: Any) -> ShardedArray:
    work = partial(function, **keywords)
    return ShardedArray(apply(function.__name__, work, [unwrap(each) for each in operands])[0])


def _clip(a: Any, a_min: Any = None, a_max: Any = None, **keywords: Any) -> Any:
    low, high, out = (
        keywords.pop("min", a_min),
        keywords.pop("max", a_max),
        keywords.pop("out", None),
    )
    result = _on_elements(np.clip, a, low, high, **keywords)
    return result if out is None else deliver(result._shard, out, "same_kind")


def _where(condition: Any, *choices: Any) -> ShardedArray:
    if not choices:
        raise _unsupported("numpy.where with one argument")
    return _on_elements(np.where, condition, *choices)


def _copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    def copy(source: Any, mask: Any, out: Any) -> Any:
        np.copyto(out[0], source, casting, mask)
        return out[0]

    apply("copyto", copy, [unwrap(src), unwrap(where)], [check_out(dst)._shard])


def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    return _on_elements(np.isclose, a, b, rtol, atol, equal_nan=equal_nan)


def _array_equal(a: Any, b: Any, equal_nan: bool = False) -> bool:
    if np.shape(a) != np.shape(b):
        return False
    same = np.equal(a, b)
    return bool((same | (np.isnan(a) & np.isnan(b)) if equal_nan else same).all())


def _full_like(a: ShardedArray, fill_value: Any, dtype: Any = None) -> ShardedArray:
    """It has the same margin too."""
    result = _empty_like(a, dtype)
    result[...] = fill_value
    return result


def _empty_like(a: ShardedArray, dtype: Any = None) -> ShardedArray:
    return a._blank(a.dtype if dtype is None else np.dtype(dtype))


def _flip(a: ShardedArray, axis: Any = None) -> ShardedArray:
    axes = range(a.ndim) if axis is None else normalize_axis_tuple(axis, a.ndim)
    return a[tuple(slice(None, None, -1 if each in axes else 1) for each in range(a.ndim))]


def _rearranged(function: Callable[..., Any], a: ShardedArray, *args: Any, **kw: Any) -> Any:
    """For functions that only permute axes. An empty array whose extents are its axes shows how."""
    return a.transpose(function(np.empty(range(a.ndim)), *args, **kw).shape)


_METHODS = "sum prod min max mean var std any all argmin argmax astype copy"
_FUNCTIONS: Mapping[Any, Callable[..., Any]] = {
    **{getattr(np, name): getattr(ShardedArray, name) for name in _METHODS.split()},
    **{each: partial(_rearranged, each) for each in (np.transpose, np.swapaxes, np.moveaxis)},
    np.amin: ShardedArray.min,
    np.amax: ShardedArray.max,
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: lambda a, axis=None: a.size if axis is None else a.shape[axis],
    np.result_type: lambda *xs: np.result_type(
        *(getattr(x, "dtype", x) if isinstance(x, ShardedArray) else x for x in xs)
    ),
    np.real: lambda a: a.real,
    np.imag: lambda a: a.imag,
    np.reshape: lambda a, shape: a.reshape(shape),
    np.ravel: lambda a: a.reshape(-1),
    np.flip: _flip,
    np.where: _where,
    np.clip: _clip,
    np.round: lambda a, decimals=0: _on_elements(np.round, a, decimals=decimals),
    np.copyto: _copyto,
    np.isclose: _isclose,
    np.allclose: lambda *args, **keywords: bool(_isclose(*args, **keywords).all()),
    np.array_equal: _array_equal,
    np.count_nonzero: lambda a, axis=None, **keywords: a.astype(bool).sum(
        axis, np.intp, **keywords
    ),
    np.empty_like: _empty_like,
    np.zeros_like: _empty_like,
    np.ones_like: lambda a, dtype=None: _full_like(a, 1, dtype),
    np.full_like: _full_like,
}


def call_function(function: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    ours = FUNCTIONS.get(function) or _FUNCTIONS.get(function)
    if ours is None:
        raise _unsupported(f"{function.__module__}.{function.__name__}")
    if isinstance(keywords.get("out"), ShardedArray):
        _check_not_only_out(f"numpy.{function.__name__}", args[:1])
    return ours(*args, **keywords)
