"""Regions: so many items of a datatype at a place in a program's memory."""

from __future__ import annotations

from typing import Any

from rankmesh.deferred import np
from rankmesh.MPI.buffers.exports import is_host_memory, memory_at, require_inside
from rankmesh.MPI.constants import ERR_BUFFER, ERR_COUNT, ERR_TRUNCATE
from rankmesh.MPI.datatypes.datatype import Datatype, require_committed
from rankmesh.MPI.datatypes.layout import Array
from rankmesh.MPI.datatypes.state import TypeState
from rankmesh.MPI.exceptions import MPIException


class Region:
    """It keeps its memory alive, and stays valid after the program frees the datatype."""

    __slots__ = ("_memory", "_origin", "_type", "_writable", "count", "dtype", "nbytes", "view")

    count: int
    nbytes: int
    """The size of the data, without gaps."""
    dtype: np.dtype[Any]
    """That of all the elements, or uint8 if they differ or are bytes or characters."""
    view: Array | None
    """The memory, with the elements in C index order; 1-D if it is contiguous. None if the
    datatype is no strided view, or if the region is writable and may overlap itself."""

    def __init__(
        self, memory: Array | None, origin: int, count: int, state: TypeState, writable: bool
    ) -> None:
        """The items start `origin` bytes into `memory`, or at that address if it is None."""
        signature, layout = state.typemap.signature, state.typemap.items(count)
        if count:
            require_committed(state)
        low, high = layout.bounds()
        if memory is None:
            memory, origin = _absolute(origin + low, high - low), -low
        require_inside((origin + low, origin + high), memory.nbytes, count)
        self._memory, self._origin, self._type, self._writable = memory, origin, state, writable
        self.count, self.nbytes, self.dtype = count, count * signature.size, signature.dtype
        if layout.runs is not None or (writable and layout.dims and layout.may_overlap()):
            self.view = None
        else:
            self.view = layout.view(memory, origin, signature.dtype)

    @property
    def datatype(self) -> Datatype:
        return Datatype._of(self._type)

    def read(self) -> Array:
        """The view, or else a packed copy."""
        if self.view is not None:
            return self.view
        layout = self._type.typemap.items(self.count)
        return layout.gather(self._memory, self._origin).view(self.dtype)

    def packed(self) -> Array:
        """The data as contiguous bytes, which are the program's own if they lie so."""
        return np.ascontiguousarray(self.read()).reshape(-1).view(np.uint8)

    def write(self, data: Array) -> None:
        """Store the bytes of a C-contiguous array, which may be too few to fill the region."""
        if data.nbytes > self.nbytes:
            raise MPIException(
                ERR_TRUNCATE, f"{data.nbytes} bytes do not fit in a buffer for {self.nbytes}"
            )
        packed, view = data.reshape(-1).view(np.uint8), self.view
        if view is not None and view.flags.c_contiguous:
            view.reshape(-1).view(np.uint8)[: len(packed)] = packed
        else:
            self._type.typemap.items(self.count).scatter(self._memory, self._origin, packed)

    def first(self, count: int) -> Region:
        if not 0 <= count <= self.count:
            raise MPIException(ERR_COUNT, f"{count} items are needed of a buffer of {self.count}")
        return self if count == self.count else self._items(0, count)

    def split(self, n: int) -> list[Region]:
        """`n` equal blocks, in order."""
        count = self.count // n if n else 0
        if count * n != self.count:
            raise MPIException(ERR_COUNT, f"{self.count} items do not make {n} equal blocks")
        return [self._items(block * count, count) for block in range(n)]

    def _items(self, start: int, count: int) -> Region:
        origin = self._origin + start * self._type.typemap.extent
        return items_at(self._memory, origin, count, self._type, self._writable)


def items_at(
    memory: Array | None, origin: int, count: int, state: TypeState, writable: bool
) -> Region:
    """`Region(...)`, but quicker for a plain type."""
    dtype = state.plain_dtype
    if dtype is not None and memory is not None:
        nbytes = count * dtype.itemsize
        if 0 <= origin <= memory.nbytes - nbytes:
            return whole(np.ndarray(count, dtype, memory, origin), state, writable)
    return Region(memory, origin, count, state, writable)


def whole(array: Array, state: TypeState, writable: bool) -> Region:
    """The quick case: all of a contiguous 1-D array that has the dtype of a predefined type."""
    region = object.__new__(Region)
    region.view = region._memory = array
    region.count = len(array)
    region.nbytes = array.nbytes
    region.dtype = array.dtype
    region._origin = 0
    region._type = state
    region._writable = writable
    return region


def _absolute(address: int, nbytes: int) -> Array:
    if not nbytes:
        return memory_at(0, 0)
    if address > 0 and is_host_memory(memory := memory_at(address, nbytes)):
        return memory
    raise MPIException(
        ERR_BUFFER,
        f"there is no memory at address {address:#x}, or not {nbytes} bytes of it. With BOTTOM, "
        "a datatype's displacements are addresses from Get_address",
    )
