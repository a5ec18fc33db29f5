"""The functions that work element by element, and are no ufuncs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from rankmesh.array.dispatch import implements
from rankmesh.array.elementwise import apply
from rankmesh.array.operands import as_plain, as_shard, ranks_for
from rankmesh.array.sharded import ShardedArray, check_out, deliver, replicated, unwrap


def _on_elements(function: Callable[..., Any], *operands: Any, **keywords: Any) -> ShardedArray:
    work = partial(function, **keywords)
    if not any(isinstance(each, ShardedArray) for each in operands):
        return replicated(work(*operands))
    return ShardedArray(apply(function.__name__, work, [unwrap(each) for each in operands])[0])


def _into(out: Any, result: ShardedArray) -> Any:
    return result if out is None else deliver(result._shard, out, "same_kind")


def real(x: Any, /) -> ShardedArray:
    """The real parts, as a view."""
    return replicated(x).real


def imag(x: Any, /) -> ShardedArray:
    """The imaginary parts."""
    return replicated(x).imag


implements(np.real)(lambda val: val.real)
implements(np.imag)(lambda val: val.imag)


@implements(np.round, np.around)
def around(a: Any, decimals: int = 0, out: Any = None) -> Any:
    """Each element rounded to that many decimals, and halves to the even one."""
    result = _on_elements(np.round, a, decimals=decimals)
    # NumPy may give integers back uncopied.
    return _into(out, result.copy() if result.dtype.kind in "iu" and out is None else result)


def round(x: Any, /, decimals: int = 0) -> ShardedArray:
    """Each element rounded, and halves to the even one."""
    return replicated(around(x, decimals))


@implements(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, **keywords: Any) -> Any:
    low, high = keywords.pop("min", a_min), keywords.pop("max", a_max)
    if out is None:
        return _on_elements(np.clip, a, low, high, **keywords)

    def clip(a: Any, low: Any, high: Any, mask: Any, out: Any) -> Any:
        return np.clip(a, low, high, out[0], where=mask, **keywords)

    operands = map(unwrap, (a, low, high, keywords.pop("where", True)))
    apply("clip", clip, list(operands), [check_out(out)._shard])
    return out


def clip(x: Any, /, min: Any = None, max: Any = None) -> ShardedArray:
    """Each element brought within the bounds. The result has the dtype of `x`."""
    array = replicated(x)
    if min is None and max is None:
        return array.copy()
    return _on_elements(np.clip, array, min, max).astype(array.dtype, copy=False)


@implements(np.where)
def where(condition: Any, /, *choices: Any) -> Any:
    """The first choice where the condition holds, or else the second. With none, `nonzero`."""
    return (
        _on_elements(np.where, condition, *choices)
        if choices
        else np.nonzero(replicated(condition))
    )


@implements(np.select)
def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> ShardedArray:
    """The element of the first choice whose condition holds, or else `default`."""

    def select(*parts: Any) -> Any:
        return np.select(parts[: len(condlist)], parts[len(condlist) : -1], parts[-1])

    return _on_elements(select, *condlist, *choicelist, default)


@implements(np.choose)
def choose(a: Any, choices: Sequence[Any], out: Any = None, mode: Any = "raise") -> Any:
    """For each element of `a`, that of the choice which it numbers."""
    a = ShardedArray(as_shard(a, ranks_for(a, *choices)))
    if mode == "raise" and ((a < 0) | (a >= len(choices))).any():
        raise ValueError(f"each element of a must number one of the {len(choices)} choices")

    def choose(index: Any, *parts: Any) -> Any:
        return np.choose(index, parts, mode=mode)

    return _into(out, _on_elements(choose, a, *choices))


@implements(np.copyto)
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    """Copies into `dst` where the mask holds."""

    def copy(source: Any, mask: Any, out: Any) -> Any:
        np.copyto(out[0], source, casting, mask)
        return out[0]

    apply("copyto", copy, [unwrap(src), unwrap(where)], [check_out(dst)._shard])


@implements(np.nan_to_num)
def nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    """Numbers in place of NaN and the infinities."""

    def nan_to_num(x: Any, nan: Any, posinf: Any, neginf: Any) -> Any:
        return np.nan_to_num(x, True, nan, posinf, neginf)

    result = _on_elements(nan_to_num, x, nan, posinf, neginf)
    return _into(None if copy or not isinstance(x, ShardedArray) else x, result)


@implements(np.polyval)
def polyval(p: Any, x: Any) -> ShardedArray:
    """A polynomial's values. Every rank gets all its coefficients, which are highest first."""
    coefficients = np.asarray(as_plain(p))

    def polyval(part: Any) -> Any:
        return np.polyval(coefficients, part)

    return _on_elements(polyval, x)


@implements(np.angle)
def angle(z: Any, deg: bool = False) -> ShardedArray:
    """The argument of each complex number."""
    return _on_elements(np.angle, z, deg=deg)


@implements(np.sinc)
def sinc(x: Any) -> ShardedArray:
    """`sin(pi * x) / (pi * x)` of each element."""
    return _on_elements(np.sinc, x)


@implements(np.isreal)
def isreal(x: Any) -> ShardedArray:
    """Where the imaginary part is zero."""
    return _on_elements(np.isreal, x)


@implements(np.iscomplex)
def iscomplex(x: Any) -> ShardedArray:
    """Where the imaginary part is not zero."""
    return _on_elements(np.iscomplex, x)


@implements(np.isposinf)
def isposinf(x: Any, out: Any = None) -> Any:
    """Where the element is plus infinity."""
    return _into(out, _on_elements(np.isposinf, x))


@implements(np.isneginf)
def isneginf(x: Any, out: Any = None) -> Any:
    """Where the element is minus infinity."""
    return _into(out, _on_elements(np.isneginf, x))


@implements(np.isclose)
def isclose(
    a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> ShardedArray:
    """Where the elements are equal within the tolerances."""
    return _on_elements(np.isclose, a, b, rtol, atol, equal_nan=equal_nan)


@implements(np.allclose)
def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> bool:
    """Whether all elements are equal within the tolerances."""
    return bool(isclose(a, b, rtol, atol, equal_nan).all())


@implements(np.array_equal)
def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> bool:
    """Whether the shapes and all elements are equal."""
    if np.shape(a1) != np.shape(a2):
        return False
    same = a2 == a1 if isinstance(a2, ShardedArray) else replicated(a1) == a2
    return bool((same | (np.isnan(a1) & np.isnan(a2)) if equal_nan else same).all())


@implements(np.ufunc.outer)
def _outer(ufunc: np.ufunc, a: Any, b: Any, /, **keywords: Any) -> Any:
    a, b = (each if isinstance(each, ShardedArray) else np.asarray(each) for each in (a, b))
    return ufunc(a[(..., *[None] * b.ndim)], b, **keywords)
