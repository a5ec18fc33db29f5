"""The sharded array."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Sequence
from functools import cached_property
from types import ModuleType
from typing import Any, Literal, overload

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from rankmesh.array import elementwise, flat, reductions
from rankmesh.array.agreement import agree, refusing
from rankmesh.array.conversions import Conversions
from rankmesh.array.device import Device, DeviceLike, read_device
from rankmesh.array.distribution import Shape, whole_on
from rankmesh.array.ghosts import Margins, allocate_padded, read_widths
from rankmesh.array.indexing import is_basic
from rankmesh.array.methods import Methods
from rankmesh.array.operators import Operators, on_blocks
from rankmesh.array.ranks import Over, Ranks, Sizes, Split, read_shape
from rankmesh.array.reducing import Reducing
from rankmesh.array.shards import Shard, describe, gather, move
from rankmesh.buffers.dtypes import Array, DType
from rankmesh.comm.communicator import Communicator
from rankmesh.comm.mesh import Mesh
from rankmesh.core.arguments import rank_in
from rankmesh.core.request import Request

Periodic = bool | Sequence[bool]
Boundary = str | Sequence[str | Sequence[str]] | None
API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")


class ShardedArray(Operators, Reducing, Methods, Conversions):
    """An array whose blocks lie on the ranks of a communicator. The module's functions make one.

    Every call is collective, except for attributes, `repr`, slicing and transposing.
    """

    __module__ = "rankmesh.array"

    def __init__(self, shard: Shard, padded: Array | None = None, widths: Shape = ()) -> None:
        self._shard = shard
        if padded is not None and any(widths):
            self._margins = Margins(shard, padded, widths)

    @cached_property
    def _margins(self) -> Margins:
        return Margins(self._shard, self._shard.local, (0,) * self.ndim)

    @property
    def shape(self) -> Shape:
        """The whole array's shape."""
        return self._shard.shape

    @property
    def dtype(self) -> DType:
        """The elements' type."""
        return self._shard.dtype

    @property
    def ndim(self) -> int:
        """How many axes it has."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The whole array's count of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The whole array's bytes."""
        return self.size * self.dtype.itemsize

    @property
    def itemsize(self) -> int:
        """One element's bytes."""
        return self.dtype.itemsize

    @property
    def device(self) -> Device:
        """The ranks that hold it, as makers take them in `device`."""
        return Device(self.over)

    @property
    def over(self) -> Communicator | Mesh:
        """The communicator or mesh whose ranks hold it."""
        return self._shard.ranks.over

    @property
    def split(self) -> int | dict[str, int] | None:
        """The axis that is cut, or on a mesh the one that each mesh axis cuts. None if none is."""
        return self._shard.ranks.show_split(self._shard.distribution.cuts)

    @property
    def local(self) -> Array:
        """This rank's block, as a writable view."""
        return self._shard.local.view()

    @property
    def bounds(self) -> tuple[slice, ...] | None:
        """Where this rank's block lies in the array, or None if it has no elements."""
        shard = self._shard
        return shard.distribution.box(shard.ranks.rank) if shard.is_filled else None

    @property
    def ghost(self) -> Shape:
        """The width of the margin along each axis."""
        return self._margins.widths

    @property
    def padded(self) -> Array:
        """This rank's block with its margin of ghost cells."""
        return self._margins.padded.view()

    @property
    def real(self) -> ShardedArray:
        """The real parts, as a view."""
        return ShardedArray(self._shard._replace(local=self._shard.local.real))

    @real.setter
    def real(self, value: Any) -> None:
        self.real[...] = value

    @property
    def imag(self) -> ShardedArray:
        """The imaginary parts."""
        return ShardedArray(self._shard._replace(local=self._shard.local.imag))

    @imag.setter
    def imag(self, value: Any) -> None:
        if self.dtype.kind != "c":
            raise TypeError(f"an array of {self.dtype} has no imaginary parts to set")
        self.imag[...] = value

    @property
    def T(self) -> ShardedArray:
        """A view with its axes reversed."""
        return self.transpose()

    @property
    def mT(self) -> ShardedArray:
        """A view with its last two axes swapped."""
        if self.ndim < 2:
            raise ValueError(f"a matrix transpose needs two axes or more, not shape {self.shape}")
        return self.transpose([*range(self.ndim - 2), -1, -2])

    @property
    def flat(self) -> Any:
        """The elements in C order, to read or assign by an integer, a slice, indices or a mask."""
        from rankmesh.array.advanced_indexing.flat_view import FlatView

        return FlatView(self)

    @flat.setter
    def flat(self, values: Any) -> None:
        self.flat[:] = values

    def __repr__(self) -> str:
        return f"<ShardedArray {self._shard} over {self._shard.ranks.comm.name!r}>"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d array has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[ShardedArray]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key: Any) -> ShardedArray:
        """A view, even of a single element, whose value `item()` gives."""
        if not is_basic(key):
            from rankmesh.array.advanced_indexing.keys import read

            return read(self, key)
        return ShardedArray(self._shard.view(key))

    def __setitem__(self, key: Any, value: Any) -> None:
        if not is_basic(key):
            from rankmesh.array.advanced_indexing.keys import write

            write(self, key, value)
            return
        with refusing(self._shard.ranks.comm, "assignment"):
            target = self._shard.view(key)
        elementwise.assign(target, unwrap(value))

    def transpose(self, *axes: Any) -> ShardedArray:
        """A view with its axes in that order, or reversed."""
        given = axes[0] if len(axes) == 1 and not np.isscalar(axes[0]) else axes or None
        order = range(self.ndim)[::-1] if given is None else normalize_axis_tuple(given, self.ndim)
        if len(order) != self.ndim:
            raise ValueError(f"axes must name each of the array's {self.ndim} axes, not {given}")
        return ShardedArray(self._shard.transpose(order))

    @overload
    def gather(self, root: None = None) -> Array: ...
    @overload
    def gather(self, root: int) -> Array | None: ...
    def gather(self, root: int | None = None) -> Any:
        """The whole array as a NumPy one: on every rank, or on the root and None elsewhere."""
        ranks = self._shard.ranks
        with refusing(ranks.comm, "gather"):
            root = None if root is None else rank_in(ranks.size, root, "root")
        return gather(self._shard, root)

    def to_device(self, device: DeviceLike, /, stream: None = None) -> ShardedArray:
        """The array itself, if that device has the same ranks. A replicated one can go to fewer."""
        if stream is not None:
            raise ValueError(f"sharded arrays have no streams, so stream cannot be {stream!r}")
        ranks = Ranks(read_device(device))
        moved = self._shard.among(ranks)
        return self if ranks.size == self._shard.ranks.size else ShardedArray(moved).copy()

    def redistribute(self, split: Split, *, sizes: Sizes = None, over: Over = None) -> ShardedArray:
        """A copy that is cut another way. `over` may be another mesh of the same ranks."""
        source = self._shard
        with refusing(source.ranks.comm, "redistribute"):
            ranks = source.ranks if over is None else Ranks(over)
            moved = source.among(ranks)
            distribution = ranks.distribute(self.shape, ranks.read_split(split, self.ndim), sizes)
            target, padded = allocate_padded(ranks, distribution, self.dtype, self.ghost, np.empty)
        call = f"redistribute({source} to {describe(ranks, distribution, self.dtype)})"
        move(target, moved, agree(source.ranks.comm, call, source.key, target.key))
        return ShardedArray(target, padded, self.ghost)

    def reshape(self, *shape: Any, order: str = "C") -> ShardedArray:
        """Always a copy, which is split along the same axes, or along its last if it has fewer."""
        source = self._shard
        with refusing(source.ranks.comm, "reshape"):
            new = read_shape(shape[0] if len(shape) == 1 else shape, self.size)
            if order not in ("C", "F"):
                raise ValueError(f"blocks have no common layout, so order is C or F, not {order!r}")
            distribution = source.ranks.distribute_like(new, source.distribution.cuts_to_inherit)
        if order == "F":
            return self.T.reshape(new[::-1]).T
        tag = agree(source.ranks.comm, f"reshape({source} to {new})", source.key)
        return ShardedArray(flat.reshaped(source, distribution, tag))

    def copy(self, order: Any = "C") -> ShardedArray:
        """It has the same margin, whose cells are copied too."""
        return self.astype(self.dtype, order=order)

    def __copy__(self) -> ShardedArray:
        return self.copy()

    def __deepcopy__(self, memo: object) -> ShardedArray:
        return self.copy()

    def astype(
        self, dtype: DTypeLike, *, copy: bool = True, order: Any = "C", casting: Any = "unsafe"
    ) -> ShardedArray:
        """The same blocks with another dtype. `order` is that of each block in memory."""
        if self.dtype.kind in "SU" and np.dtype(dtype).name == "datetime64":
            raise TypeError(
                "give datetime64 a unit, since each rank might find another in its text"
            )
        own = self._margins.padded
        # The blocks' strides differ, and must not decide on which ranks it is a copy.
        if not copy and own.dtype == dtype:
            return self
        return self._with_memory(own.astype(dtype, order=order, casting=casting))

    def view(self, dtype: DTypeLike | None = None) -> ShardedArray:
        """The same memory, as elements of another dtype that has the same size."""
        dtype = np.dtype(self.dtype if dtype is None else dtype)
        if dtype.itemsize != self.itemsize or dtype.shape:
            raise ValueError(f"a view of {self.dtype} needs a dtype of its size, not {dtype}")
        return ShardedArray(self._shard._replace(local=self._shard.local.view(dtype)))

    def _with_memory(self, padded: Array) -> ShardedArray:
        """An array with the same cuts and margin."""
        elementwise.check_dtype(padded.dtype)
        interior = [slice(width, -width or None) for width in self.ghost]
        local = padded[(*interior, ...)] if any(self.ghost) else padded
        return ShardedArray(self._shard._replace(local=local), padded, self.ghost)

    def _blank(self, dtype: DType, order: Any = "C") -> ShardedArray:
        return self._with_memory(np.zeros(self._margins.padded.shape, dtype, order))

    def with_ghosts(self, ghost: int | Sequence[int] = 1) -> ShardedArray:
        """A copy with a margin of that width, which is zero until `update_ghosts`."""
        ranks, distribution, local = self._shard
        with refusing(ranks.comm, "with_ghosts"):
            widths = read_widths(ghost, self.ndim)
            target, padded = allocate_padded(ranks, distribution, self.dtype, widths, np.empty)
        agree(ranks.comm, f"with_ghosts({self._shard}, {widths})", target.key)
        target.local[...] = local
        return ShardedArray(target, padded, widths)

    @overload
    def update_ghosts(
        self,
        periodic: Periodic = ...,
        fill: Any = ...,
        *,
        async_op: Literal[True],
        boundary: Boundary = ...,
    ) -> Request[None]: ...
    @overload
    def update_ghosts(
        self,
        periodic: Periodic = ...,
        fill: Any = ...,
        async_op: bool = ...,
        *,
        boundary: Boundary = ...,
    ) -> Request[None] | None: ...
    def update_ghosts(
        self,
        periodic: Periodic = False,
        fill: Any = 0,
        async_op: bool = False,
        *,
        boundary: Boundary = None,
    ) -> Request[None] | None:
        """Refreshes the margin in place. Cells beyond the array wrap around, or get `fill`.

        In place of `periodic`, `boundary` takes `np.pad`'s modes "constant", "edge", "reflect",
        "symmetric" and "wrap": one for all, or for each axis one or a pair for its two sides.

        Until a request is done, the caller may read the block, but neither write it nor touch
        the margin.
        """
        return self._margins.update(periodic, boundary, fill, async_op)

    def _deliver(self, kept: Shard, axes: Shape, out: Any, keepdims: bool) -> Any:
        return deliver(kept if keepdims else reductions.drop_axes(kept, axes), out)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if method == "__call__" and ufunc.nout == 1 and ufunc.signature is None:
            [out] = keywords.get("out", [None])
            is_simple = len(keywords) == isinstance(out, ShardedArray)
            if is_simple and (result := on_blocks(ufunc, inputs, out)) is not None:
                if result._shard[2].dtype.hasobject:  # A ufunc from `np.frompyfunc` gives those.
                    elementwise.check_dtype(result.dtype)
                return result
        from rankmesh.array.protocols import call_ufunc

        return call_ufunc(ufunc, method, inputs, keywords)

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        from rankmesh.array.protocols import call_function

        return call_function(function, args, keywords)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version is not None and api_version not in API_VERSIONS:
            raise ValueError(f"api_version must be one of {API_VERSIONS}, not {api_version!r}")
        return sys.modules["rankmesh.array"]


def unwrap(value: Any) -> Any:
    return value._shard if isinstance(value, ShardedArray) else value


def replicated(values: Any, ranks: Ranks | None = None) -> ShardedArray:
    """Of what every rank has, by default over the world. It neither copies nor communicates."""
    if isinstance(values, ShardedArray):
        return values
    ranks, local = ranks or Ranks(None), np.asarray(elementwise.as_operand(values))
    elementwise.check_dtype(local.dtype)
    return ShardedArray(Shard(ranks, whole_on(ranks.size, local.shape), local))


def check_out(out: Any) -> ShardedArray:
    if not isinstance(out, ShardedArray):
        raise TypeError(
            f"out must be a sharded array too, not {type(out).__name__}; to update a plain array, "
            "as in x += a, use a.gather()"
        )
    return out


def deliver(result: Shard, out: Any, casting: Any = "unsafe") -> Any:
    """A 0-d result, which every rank has, is a NumPy scalar."""
    if out is None:
        return ShardedArray(result) if result.shape else result.local[()]
    if check_out(out).shape != result.shape:
        raise ValueError(f"out has shape {out.shape}, and the result has shape {result.shape}")
    if not np.can_cast(result.dtype, out.dtype, casting):
        raise TypeError(f"cannot cast the result from {result.dtype} to out's {out.dtype}")
    elementwise.assign(out._shard, result)
    return out
