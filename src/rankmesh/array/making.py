"""The functions that make a sharded array. All are collective.

`over` is a communicator or a mesh, by default the world. `split` is the axis to cut, None to
replicate, or on a mesh a mapping such as `{"dp": 0, "tp": 1}`. Blocks are cut as `np.array_split`
does, or by `sizes`. `ghost` is the width of a margin around each block. `device` is the array API
standard's name for `over`.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from rankmesh.array.agreement import agree, refusing
from rankmesh.array.device import DeviceLike, read_device
from rankmesh.array.distribution import Cuts, Distribution, Shape, whole_on
from rankmesh.array.elementwise import check_dtype
from rankmesh.array.ghosts import allocate_padded, read_widths
from rankmesh.array.planner import part
from rankmesh.array.ranks import Over, Ranks, Sizes, Split, read_shape
from rankmesh.array.sharded import ShardedArray
from rankmesh.array.shards import Shard, allocate, move
from rankmesh.buffers.array_kinds import array_kind_of, view_of
from rankmesh.buffers.buffer import describe_array
from rankmesh.buffers.dtypes import Array, DType, dtype_named
from rankmesh.core.arguments import rank_in
from rankmesh.diagnostics.wording import name_ranks, table
from rankmesh.errors import MismatchError
from rankmesh.geometry import integer

ShapeLike: TypeAlias = int | Sequence[int]
Ghost: TypeAlias = int | Sequence[int]


class Placing(TypedDict, total=False):
    over: Over
    split: Split
    sizes: Sizes
    ghost: Ghost


class Maker:
    """Takes the steps of any maker. Until `finish`, an error is also told to the other ranks."""

    def __init__(
        self,
        name: str,
        over: Over = None,
        split: Split = 0,
        sizes: Sizes = None,
        ghost: Ghost = 0,
        device: DeviceLike = None,
    ) -> None:
        self.ranks = Ranks(read_device(device, over))
        self._name, self._split, self._sizes, self._ghost = name, split, sizes, ghost

    def checking(self) -> AbstractContextManager[None]:
        return refusing(self.ranks.comm, self._name)

    def distribute(self, shape: Any) -> Distribution:
        shape = read_shape(shape)
        return self.ranks.distribute(
            shape, self.ranks.read_split(self._split, len(shape)), self._sizes
        )

    def box(self, distribution: Distribution) -> tuple[slice, ...]:
        return distribution.box(self.ranks.rank)

    def allocate(
        self, distribution: Distribution, dtype: Any, make: Any = np.empty
    ) -> ShardedArray:
        dtype = check_dtype(dtype_named(dtype) if isinstance(dtype, str) else np.dtype(dtype))
        widths = read_widths(self._ghost, len(distribution.shape))
        return ShardedArray(*allocate_padded(self.ranks, distribution, dtype, widths, make), widths)

    def holding(self, distribution: Distribution, values: Any, dtype: Any = None) -> ShardedArray:
        array = self.allocate(distribution, values.dtype if dtype is None else dtype)
        array.local[...] = values
        return array

    def finish(self, array: ShardedArray, *arguments: object) -> int:
        """The ranks compare `arguments` too."""
        shown = [str(array._shard), *map(str, arguments)] + [f"ghost={array.ghost}"] * any(
            array.ghost
        )
        return agree(self.ranks.comm, f"{self._name}({', '.join(shown)})", array._shard.key)


def _as_array(x: Any, argument: str) -> Array:
    if isinstance(x, ShardedArray):
        raise TypeError(f"{argument} is sharded already; use its redistribute()")
    array = view_of(x, array_kind_of(x), argument)
    check_dtype(array.dtype)
    return array


def _as_number(x: Any) -> Any:
    return np.asarray(x)[()] if isinstance(x, ShardedArray) and not x.ndim else x


def empty(
    shape: ShapeLike,
    dtype: DTypeLike | None = float,
    *,
    device: DeviceLike = None,
    **placing: Unpack[Placing],
) -> ShardedArray:
    """An array whose elements are not initialised."""
    return _blank(Maker("empty", device=device, **placing), np.empty, shape, dtype)


def zeros(
    shape: ShapeLike,
    dtype: DTypeLike | None = float,
    *,
    device: DeviceLike = None,
    **placing: Unpack[Placing],
) -> ShardedArray:
    """An array of zeros."""
    return _blank(Maker("zeros", device=device, **placing), np.zeros, shape, dtype)


def _blank(maker: Maker, make: Any, shape: ShapeLike, dtype: Any) -> ShardedArray:
    with maker.checking():
        array = maker.allocate(maker.distribute(shape), dtype, make)
    maker.finish(array)
    return array


def ones(
    shape: ShapeLike,
    dtype: DTypeLike | None = float,
    *,
    device: DeviceLike = None,
    **placing: Unpack[Placing],
) -> ShardedArray:
    """An array of ones."""
    return full(shape, 1, float if dtype is None else dtype, device=device, **placing)


def full(
    shape: ShapeLike,
    fill_value: ArrayLike,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike = None,
    **placing: Unpack[Placing],
) -> ShardedArray:
    """An array of `fill_value`, which is broadcast to the shape."""
    maker, fill_value = Maker("full", device=device, **placing), _as_number(fill_value)
    with maker.checking():
        distribution = maker.distribute(shape)
        dtype = dtype_named(dtype) if isinstance(dtype, str) else dtype
        whole = np.broadcast_to(np.asarray(fill_value, dtype), distribution.shape)
        array = maker.holding(distribution, part(whole, maker.box(distribution)))
    maker.finish(array)
    return array


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike = None,
    **placing: Unpack[Placing],
) -> ShardedArray:
    """What `np.arange` gives. Each rank computes only its own block."""
    maker = Maker("arange", device=device, **placing)
    start, stop, step = map(_as_number, (start, stop, step))
    if stop is None:
        start, stop = 0, start
    with maker.checking():
        if step == 0:
            raise ValueError("step must not be 0")
        dtype = np.dtype(
            np.result_type(np.intp, *map(np.asarray, (start, stop, step)))
            if dtype is None
            else dtype
        )
        if dtype.kind not in "iuf":
            raise TypeError(f"arange makes integers and floats, not {dtype}")
        distribution = maker.distribute(max(math.ceil((stop - start) / step), 0))
        [own] = maker.box(distribution)
        # As NumPy does, it steps by the difference of its first two elements.
        carry = np.dtype(np.float32) if dtype == np.float16 else dtype
        first_two = np.array([start, start + step][: distribution.shape[0]], dtype).astype(carry)
        values: Array = np.arange(own.start, own.stop).astype(carry)
        if values.size:
            values *= np.subtract(first_two[-1:], first_two[:1])
            values += first_two[:1]
        values[: len(first_two[own])] = first_two[own]
        array = maker.holding(distribution, values, dtype)
    maker.finish(array, start, stop, step)
    return array


def linspace(
    start: complex,
    stop: complex,
    num: int = 50,
    endpoint: bool = True,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike = None,
    **placing: Unpack[Placing],
) -> ShardedArray:
    """What `np.linspace` gives for two numbers."""
    maker = Maker("linspace", device=device, **placing)
    start, stop = _as_number(start), _as_number(stop)
    with maker.checking():
        if np.ndim(start) or np.ndim(stop):
            raise TypeError("start and stop must be numbers, not arrays")
        num = integer("num", num)
        distribution = maker.distribute(num)
        [own], steps = maker.box(distribution), max(num - bool(endpoint), 1)
        carry = np.linspace(start, stop, 2).dtype
        low, high = np.array([start, stop], carry)
        values, step = np.arange(own.start, own.stop).astype(carry), (high - low) / steps
        values = (values * step if step else values / steps * (high - low)) + low
        if endpoint and own.start < own.stop == num > 1:
            values[-1] = high
        is_integer = dtype is not None and np.dtype(dtype).kind in "iu"
        array = maker.holding(distribution, np.floor(values) if is_integer else values, dtype)
    maker.finish(array, start, stop, endpoint)
    return array


def fromfunction(
    function: Callable[..., ArrayLike],
    shape: ShapeLike,
    *,
    dtype: DTypeLike = float,
    **placing: Unpack[Placing],
) -> ShardedArray:
    """Each rank calls `function` once, with its own block's indices as arrays of that dtype."""
    maker = Maker("fromfunction", **placing)
    with maker.checking():
        distribution = maker.distribute(shape)
        spans = [np.arange(own.start, own.stop).astype(dtype) for own in maker.box(distribution)]
        array = maker.holding(
            distribution, np.asarray(function(*np.meshgrid(*spans, indexing="ij")))
        )
    maker.finish(array)
    return array


def shard(x: Any, *, root: int | None = None, **placing: Unpack[Placing]) -> ShardedArray:
    """A copy of `x`, which every rank passes whole. With `root`, only that rank's is used."""
    maker = Maker("shard", **placing)
    ranks = maker.ranks
    with maker.checking():
        root = None if root is None else rank_in(ranks.size, root, "root")
        whole = _as_array(x, "x") if root in (None, ranks.rank) else np.empty(0)
        if root is None:
            distribution = maker.distribute(whole.shape)
            array = maker.holding(distribution, part(whole, maker.box(distribution)))
    if root is None:
        maker.finish(array)
        return array

    agree(ranks.comm, f"shard(root={root})")
    shape, dtype = ranks.comm.broadcast_object((whole.shape, whole.dtype), root)
    with maker.checking():
        array = maker.allocate(maker.distribute(shape), dtype)
    on_root = whole_on(ranks.size, shape, root)
    source = Shard(ranks, on_root, whole) if ranks.rank == root else allocate(ranks, on_root, dtype)
    move(array._shard, source, maker.finish(array))
    return array


def from_local(
    block: Any, *, over: Over = None, split: Split = 0, ghost: Ghost = 0
) -> ShardedArray:
    """The array of which each rank passes its block. Without a margin, it shares that memory."""
    maker = Maker("from_local", over, split, None, ghost)
    ranks = maker.ranks
    with maker.checking():
        local = _as_array(block, "block")
        cuts = ranks.read_split(split, local.ndim)
        widths = read_widths(ghost, local.ndim)
    agree(ranks.comm, f"from_local(split={ranks.show_split(cuts)}, ghost={ghost})")
    distribution = _fit_together(
        ranks, cuts, ranks.comm.all_gather_object((local.shape, local.dtype))
    )
    if any(widths) or not local.flags.writeable:
        return maker.holding(distribution, local)
    return ShardedArray(Shard(ranks, distribution, local.view()))


def _fit_together(ranks: Ranks, cuts: Cuts, blocks: Sequence[tuple[Shape, DType]]) -> Distribution:
    shape, dtype = list(blocks[0][0]), blocks[0][1]
    if all((len(other), kind) == (len(shape), dtype) for other, kind in blocks):
        sizes = {}
        for axis in set(cuts.values()):
            count, piece_of_rank = ranks.pieces_along(cuts, axis)
            sizes[axis] = [blocks[piece_of_rank.index(piece)][0][axis] for piece in range(count)]
            shape[axis] = sum(sizes[axis])
        distribution = ranks.distribute(tuple(shape), cuts, sizes or None)
        if all(distribution.block_shape(rank) == block[0] for rank, block in enumerate(blocks)):
            return distribution
    alike: dict[str, list[int]] = {}
    for rank, (extents, kind) in enumerate(blocks):
        alike.setdefault(describe_array(kind, extents), []).append(rank)
    raise MismatchError(
        f"the blocks of from_local do not fit together with split={ranks.show_split(cuts)}\n"
        + table([(name_ranks(members), form) for form, members in alike.items()])
    )
