"""The makers that start from an array or a pattern. The keywords are those of `making`."""

from collections.abc import Callable
from typing import Any, Unpack

import numpy as np
from numpy.typing import DTypeLike

from rankmesh.array.agreement import refusing
from rankmesh.array.device import Device, DeviceLike, read_device
from rankmesh.array.dispatch import implements
from rankmesh.array.making import Maker, Placing, empty, linspace, shard, zeros
from rankmesh.array.operands import as_shard, ranks_of, sharded_among
from rankmesh.array.ranks import Ranks
from rankmesh.array.sharded import ShardedArray, replicated
from rankmesh.geometry import integer


def _stacked(value: Any) -> Any:
    """Nested lists that have sharded arrays, as one array."""
    if not isinstance(value, list | tuple) or not sharded_among(value):
        return value
    return np.stack([_stacked(each) for each in value])


def asarray(
    obj: Any,
    /,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike = None,
    copy: bool | None = None,
    **placing: Unpack[Placing],
) -> ShardedArray:
    """A sharded array as it is, or a copy of anything else, which every rank passes whole."""
    is_ready = isinstance(obj, ShardedArray) and (dtype is None or obj.dtype == dtype)
    if copy is False and not is_ready:
        raise ValueError("copy is False, which takes a sharded array that has the dtype already")
    if isinstance(obj, list | tuple) and (arrays := sharded_among(obj)):
        if not all(each._needs_no_gather() for each in arrays):
            obj = _stacked(obj)
        elif device is None:
            placing.setdefault("over", ranks_of(*arrays).over)
    if isinstance(obj, ShardedArray):
        if placing:
            raise TypeError("obj is sharded already; use its redistribute()")
        moved = obj if device is None else obj.to_device(device)
        return moved.astype(obj.dtype if dtype is None else dtype, copy=bool(copy))
    ranks = Ranks(read_device(device, placing.pop("over", None)))
    with refusing(ranks.comm, "asarray"):
        whole = np.asarray(obj, dtype) if not isinstance(obj, np.ma.MaskedArray) else obj
    if not whole.ndim and not placing:  # Libraries make these freely, just to ask for a dtype.
        return replicated(whole.copy(), ranks)
    placing["over"] = ranks.over
    return shard(whole, **placing)


def array(
    object: Any, dtype: DTypeLike | None = None, *, copy: bool | None = True, **keywords: Any
) -> ShardedArray:
    """As `asarray`, but a copy also of a sharded array."""
    return asarray(object, dtype, copy=copy, **keywords)


def from_dlpack(
    x: Any, /, *, device: DeviceLike = None, copy: bool | None = None, **placing: Unpack[Placing]
) -> ShardedArray:
    """As `asarray`, for another library's array on the host."""
    source = x if isinstance(x, ShardedArray) else np.from_dlpack(x)
    return asarray(source, device=device, copy=copy, **placing)


@implements(np.empty_like, np.zeros_like)
def _blank_like(
    a: Any,
    dtype: Any = None,
    order: str = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: DeviceLike = None,
) -> ShardedArray:
    if order not in ("C", "F", "A", "K"):
        raise ValueError(f"order must be C, F, A or K, not {order!r}")
    if not isinstance(a, ShardedArray):
        return zeros(np.shape(a), np.asarray(a).dtype if dtype is None else dtype, device=device)
    dtype, (ranks, distribution, _) = np.dtype(a.dtype if dtype is None else dtype), a._shard
    if (over := read_device(device)) is not None and a.device != Device(over):
        a = empty(a.shape if shape is None else shape, bool, over=over)
    elif shape is not None:
        a = empty(shape, bool, over=ranks.over, split=0 if distribution.cuts_to_inherit else None)
    blank: ShardedArray = a._blank(dtype, "F" if order == "F" else "C")
    return blank


@implements(np.full_like)
def _full_like(a: Any, fill_value: Any, *args: Any, **keywords: Any) -> ShardedArray:
    result = _blank_like(a, *args, **keywords)
    result[...] = fill_value
    return result


@implements(np.ones_like)
def _ones_like(a: Any, *args: Any, **keywords: Any) -> ShardedArray:
    return _full_like(a, 1, *args, **keywords)


def empty_like(x: Any, /, *, dtype: Any = None, device: DeviceLike = None) -> ShardedArray:
    """An array with the shape, the cuts and the margin of `x`."""
    return _blank_like(x, dtype, device=device)


def zeros_like(x: Any, /, *, dtype: Any = None, device: DeviceLike = None) -> ShardedArray:
    """Zeros with the shape, the cuts and the margin of `x`."""
    return _blank_like(x, dtype, device=device)


def ones_like(x: Any, /, *, dtype: Any = None, device: DeviceLike = None) -> ShardedArray:
    """Ones with the shape, the cuts and the margin of `x`."""
    return _ones_like(x, dtype, device=device)


def full_like(
    x: Any, /, fill_value: Any, *, dtype: Any = None, device: DeviceLike = None
) -> ShardedArray:
    """An array of `fill_value` with the shape, the cuts and the margin of `x`."""
    return _full_like(x, fill_value, dtype, device=device)


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    k: int = 0,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike = None,
    **placing: Unpack[Placing],
) -> ShardedArray:
    """A matrix with ones on the diagonal that lies `k` above the main one."""
    maker = Maker("eye", device=device, **placing)
    with maker.checking():
        k = integer("k", k)
        distribution = maker.distribute((n_rows, n_rows if n_cols is None else n_cols))
        array, (rows, columns) = (
            maker.allocate(distribution, dtype, np.zeros),
            maker.box(distribution),
        )
        shift = k + rows.start - columns.start
        np.fill_diagonal(array.local[max(-shift, 0) :, max(shift, 0) :], 1)
    maker.finish(array, k)
    return array


def identity(n: int, dtype: DTypeLike | None = None, **placing: Unpack[Placing]) -> ShardedArray:
    """The identity matrix."""
    return eye(n, dtype=dtype, **placing)


def logspace(
    start: float,
    stop: float,
    num: int = 50,
    endpoint: bool = True,
    base: float = 10.0,
    dtype: DTypeLike | None = None,
    **placing: Unpack[Placing],
) -> ShardedArray:
    """`base` to the powers of `linspace`."""
    powers = linspace(start, stop, num, endpoint, **placing)
    np.power(base, powers.local, out=powers.local)
    return powers if dtype is None else powers.astype(dtype, copy=False)


@implements(np.meshgrid)
def _meshgrid(
    *xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy"
) -> tuple[ShardedArray, ...]:
    if not xi:
        return ()
    ranks = ranks_of(*xi)
    with refusing(ranks.comm, "meshgrid"):
        if indexing not in ("xy", "ij"):
            raise ValueError(f"indexing must be 'xy' or 'ij', not {indexing!r}")
        arrays = [ShardedArray(as_shard(x, ranks)) for x in xi]
    axes = list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    lines = [
        (a if a.ndim == 1 else a.reshape(-1))[
            tuple(slice(None) if each == axis else None for each in range(len(xi)))
        ]
        for a, axis in zip(arrays, axes, strict=True)
    ]
    if sparse:
        return tuple(line.copy() if copy else line for line in lines)
    shape = np.broadcast_shapes(*(line.shape for line in lines))
    grids = tuple(empty(shape, line.dtype, over=ranks.over) for line in lines)
    for grid, line in zip(grids, lines, strict=True):
        grid[...] = line
    return grids


def meshgrid(*arrays: Any, indexing: str = "xy") -> tuple[ShardedArray, ...]:
    """The coordinates of a grid's points, each split along the first axis."""
    return _meshgrid(*arrays, indexing=indexing)


def _triangle(keep: Callable[..., Any], m: Any, k: int) -> ShardedArray:
    a = replicated(m)
    if not a.ndim:
        raise ValueError(f"{keep.__name__} needs a matrix, not a 0-d array")
    if a.ndim == 1:  # NumPy repeats it as the rows of a square.
        a = _meshgrid(a, a)[0]
    ranks, distribution, local = a._shard
    *_, row, column = distribution.starts[ranks.rank].tolist()
    return ShardedArray(a._shard._replace(local=keep(local, integer("k", k) + row - column)))


@implements(np.tril)
def tril(x: Any, /, k: int = 0) -> ShardedArray:
    """A copy with zeros above the diagonal `k` of the last two axes."""
    return _triangle(np.tril, x, k)


@implements(np.triu)
def triu(x: Any, /, k: int = 0) -> ShardedArray:
    """A copy with zeros below the diagonal `k` of the last two axes."""
    return _triangle(np.triu, x, k)


@implements(np.copy)
def copy(a: Any, order: str = "C", subok: bool = False) -> ShardedArray:
    """A copy with the same cuts and margin."""
    return replicated(a).copy(order)
