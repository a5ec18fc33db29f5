"""The transforms' arguments, as NumPy and the array API standard take them."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from rankmesh.array.agreement import refusing
from rankmesh.array.dispatch import implements
from rankmesh.array.distribution import Shape
from rankmesh.array.elementwise import agree_on
from rankmesh.array.fft.passes import Pass, dtype_after, shape_after
from rankmesh.array.fft.transposes import transform
from rankmesh.array.operands import as_shard, ranks_of
from rankmesh.array.sharded import ShardedArray, check_out, deliver
from rankmesh.geometry import integer

Norm: TypeAlias = Literal["backward", "ortho", "forward"] | None
Axes: TypeAlias = Sequence[int] | None
F = TypeVar("F", bound=Callable[..., ShardedArray])


def _passes(kind: str, shape: Shape, s: Any, axes: Any, norm: Norm) -> list[Pass]:
    """In NumPy's order. The last axis gets that kind of pass, and the others complex ones."""
    if axes is None:
        axes = range(-len(shape if s is None else s), 0)
    axes = [normalize_axis_index(axis, len(shape)) for axis in axes]
    lengths = [None] * len(axes) if s is None else list(s)
    if len(lengths) != len(axes):
        raise ValueError(f"s has {len(lengths)} lengths, and there are {len(axes)} axes")
    if not axes and kind not in ("fft", "ifft"):
        raise ValueError("a real transform needs at least one axis")
    passes = []
    for place, (axis, n) in enumerate(zip(axes, lengths, strict=True), 1):
        own = kind if place == len(axes) else "ifft" if kind.startswith("i") else "fft"
        step = Pass(own, axis, shape[axis], norm or "backward")
        if n is None:
            n = 2 * (step.n - 1) if step.gives_real else step.n
        passes.append(step._replace(n=step.n if n == -1 else integer("the length", n)))
        if passes[-1].n < 1:
            raise ValueError(f"a transform needs at least 1 point, and axis {axis} would get {n}")
    return passes if kind == "irfft" else passes[::-1]


def _transform(name: str, x: Any, s: Any, axes: Any, norm: Norm, out: Any) -> ShardedArray:
    source = as_shard(x, ranks_of(x))
    with refusing(source.ranks.comm, name):
        kind = name.rstrip("n2")
        if kind == name and s[0] == -1:
            raise ValueError("a transform needs at least 1 point, and n is -1")
        passes = _passes(kind, source.shape, s, axes, norm)
        shape, dtype = shape_after(source.shape, passes), dtype_after(source.dtype, passes)
        if out is not None and check_out(out).shape != shape:
            raise ValueError(f"out has shape {out.shape}, and the result has shape {shape}")
        if out is not None and not np.can_cast(dtype, out.dtype, "same_kind"):
            raise TypeError(f"cannot cast the result from {dtype} to out's {out.dtype}")
    lengths, order = [each.n for each in passes], [each.axis for each in passes]
    call = f"{name}[n={lengths}, axes={order}, norm={norm or 'backward'!r}]"
    tag = agree_on(source.ranks, call, [source], out is None)
    with np.errstate(all="ignore"):  # An error on one rank would leave the others waiting.
        result = transform(source, passes, tag)
    delivered: ShardedArray = ShardedArray(result) if out is None else deliver(result, out)
    return delivered


def _also_numpys(function: F) -> F:
    """NumPy's function takes the same arguments, but calls the array `a`."""
    implements(getattr(np.fft, function.__name__))(
        lambda a, *rest, **more: function(a, *rest, **more)
    )
    return function


@_also_numpys
def fft(
    x: Any, /, n: int | None = None, axis: int = -1, norm: Norm = "backward", out: Any = None
) -> ShardedArray:
    """The discrete Fourier transform along one axis."""
    return _transform("fft", x, [n], [axis], norm, out)


@_also_numpys
def ifft(
    x: Any, /, n: int | None = None, axis: int = -1, norm: Norm = "backward", out: Any = None
) -> ShardedArray:
    """The inverse of `fft`."""
    return _transform("ifft", x, [n], [axis], norm, out)


@_also_numpys
def rfft(
    x: Any, /, n: int | None = None, axis: int = -1, norm: Norm = "backward", out: Any = None
) -> ShardedArray:
    """The transform of real values, without the negative frequencies."""
    return _transform("rfft", x, [n], [axis], norm, out)


@_also_numpys
def irfft(
    x: Any, /, n: int | None = None, axis: int = -1, norm: Norm = "backward", out: Any = None
) -> ShardedArray:
    """The inverse of `rfft`."""
    return _transform("irfft", x, [n], [axis], norm, out)


@_also_numpys
def hfft(
    x: Any, /, n: int | None = None, axis: int = -1, norm: Norm = "backward", out: Any = None
) -> ShardedArray:
    """The real transform of a Hermitian signal, of which `x` is the first half."""
    return _transform("hfft", x, [n], [axis], norm, out)


@_also_numpys
def ihfft(
    x: Any, /, n: int | None = None, axis: int = -1, norm: Norm = "backward", out: Any = None
) -> ShardedArray:
    """The inverse of `hfft`."""
    return _transform("ihfft", x, [n], [axis], norm, out)


@_also_numpys
def fftn(
    x: Any, /, s: Axes = None, axes: Axes = None, norm: Norm = "backward", out: Any = None
) -> ShardedArray:
    """The transform along several axes, by default all."""
    return _transform("fftn", x, s, axes, norm, out)


@_also_numpys
def ifftn(
    x: Any, /, s: Axes = None, axes: Axes = None, norm: Norm = "backward", out: Any = None
) -> ShardedArray:
    """The inverse of `fftn`."""
    return _transform("ifftn", x, s, axes, norm, out)


@_also_numpys
def rfftn(
    x: Any, /, s: Axes = None, axes: Axes = None, norm: Norm = "backward", out: Any = None
) -> ShardedArray:
    """The transform of real values along several axes, of which the last is halved."""
    return _transform("rfftn", x, s, axes, norm, out)


@_also_numpys
def irfftn(
    x: Any, /, s: Axes = None, axes: Axes = None, norm: Norm = "backward", out: Any = None
) -> ShardedArray:
    """The inverse of `rfftn`."""
    return _transform("irfftn", x, s, axes, norm, out)


@_also_numpys
def fft2(
    x: Any, /, s: Axes = None, axes: Axes = (-2, -1), norm: Norm = "backward", out: Any = None
) -> ShardedArray:
    """`fftn`, by default along the last two axes."""
    return _transform("fft2", x, s, axes, norm, out)


@_also_numpys
def ifft2(
    x: Any, /, s: Axes = None, axes: Axes = (-2, -1), norm: Norm = "backward", out: Any = None
) -> ShardedArray:
    """The inverse of `fft2`."""
    return _transform("ifft2", x, s, axes, norm, out)


@_also_numpys
def rfft2(
    x: Any, /, s: Axes = None, axes: Axes = (-2, -1), norm: Norm = "backward", out: Any = None
) -> ShardedArray:
    """`rfftn`, by default along the last two axes."""
    return _transform("rfft2", x, s, axes, norm, out)


@_also_numpys
def irfft2(
    x: Any, /, s: Axes = None, axes: Axes = (-2, -1), norm: Norm = "backward", out: Any = None
) -> ShardedArray:
    """The inverse of `rfft2`."""
    return _transform("irfft2", x, s, axes, norm, out)
