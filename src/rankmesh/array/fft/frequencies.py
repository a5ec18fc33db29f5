"""The frequencies of a transform's elements, and their order."""

from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from rankmesh.array.agreement import refusing
from rankmesh.array.device import DeviceLike
from rankmesh.array.dispatch import implements
from rankmesh.array.making import Maker, Placing
from rankmesh.array.operands import as_shard, ranks_of
from rankmesh.array.sharded import ShardedArray
from rankmesh.geometry import integer

Axes = int | Sequence[int] | None


def fftfreq(
    n: int,
    /,
    d: float = 1.0,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike = None,
    **placing: Unpack[Placing],
) -> ShardedArray:
    """The frequencies of `fft`'s elements, for `n` samples that lie `d` apart."""
    return _frequencies("fftfreq", n, d, dtype, device, placing)


def rfftfreq(
    n: int,
    /,
    d: float = 1.0,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike = None,
    **placing: Unpack[Placing],
) -> ShardedArray:
    """The frequencies of `rfft`'s elements, for `n` samples that lie `d` apart."""
    return _frequencies("rfftfreq", n, d, dtype, device, placing)


def _frequencies(
    name: str, n: int, d: float, dtype: Any, device: DeviceLike, placing: Placing
) -> ShardedArray:
    maker = Maker(name, device=device, **placing)
    with maker.checking():
        if (n := integer("n", n)) < 1:
            raise ValueError(f"n must be at least 1, not {n}")
        if dtype is not None and np.dtype(dtype).kind != "f":
            raise ValueError(f"dtype must be a real floating-point type, not {np.dtype(dtype)}")
        spacing = d.item() if isinstance(d, ShardedArray) else d
        distribution = maker.distribute(n if name == "fftfreq" else n // 2 + 1)
        [own] = maker.box(distribution)
        index = np.arange(own.start, own.stop)
        if name == "fftfreq":
            index[max((n + 1) // 2 - own.start, 0) :] -= n
        array = maker.holding(distribution, index * (1.0 / (n * spacing)), dtype)
    maker.finish(array, n, spacing)
    return array


def fftshift(x: Any, /, axes: Axes = None) -> ShardedArray:
    """A copy with the zero frequency in the middle of those axes, by default all."""
    return _shifted("fftshift", x, axes, 1)


def ifftshift(x: Any, /, axes: Axes = None) -> ShardedArray:
    """The inverse of `fftshift`."""
    return _shifted("ifftshift", x, axes, -1)


implements(np.fft.fftshift)(lambda x, axes=None: fftshift(x, axes))
implements(np.fft.ifftshift)(lambda x, axes=None: ifftshift(x, axes))


def _shifted(name: str, x: Any, axes: Axes, sign: int) -> ShardedArray:
    source = as_shard(x, ranks_of(x))
    ndim = len(source.shape)
    with refusing(source.ranks.comm, name):
        chosen = normalize_axis_tuple(range(ndim) if axes is None else axes, ndim, "axes", True)
    shifts = tuple(sign * (source.shape[axis] // 2) for axis in chosen)
    array: Any = ShardedArray(source)
    shifted: ShardedArray = np.roll(array, shifts, chosen) if chosen else array.copy()
    return shifted
