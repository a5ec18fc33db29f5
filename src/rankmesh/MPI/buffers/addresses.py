"""Raw memory: allocation, addresses, and the constants that stand in for a buffer."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any, ClassVar, Self

from rankmesh.MPI.constants import ERR_ARG, ERR_NO_MEM
from rankmesh.MPI.exceptions import MPIException

if TYPE_CHECKING:
    from rankmesh.MPI.buffers.byte_buffer import buffer

__all__ = [
    "BOTTOM",
    "BUFFER_AUTOMATIC",
    "IN_PLACE",
    "Aint_add",
    "Aint_diff",
    "Alloc_mem",
    "BottomType",
    "BufferAutomaticType",
    "Free_mem",
    "Get_address",
    "InPlaceType",
]


def __getattr__(name: str) -> Any:
    if name != "buffer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from rankmesh.MPI.buffers.byte_buffer import buffer

    return buffer


class _Marker:
    """The only instance of its class. It equals the address that MPICH has for it."""

    _name: ClassVar[str]
    _address: ClassVar[int]

    def __new__(cls) -> Self:
        marker: Self = globals().get(cls._name, super().__new__(cls))
        return marker

    def __int__(self) -> int:
        return self._address

    def __bool__(self) -> bool:
        return bool(self._address)

    def __eq__(self, other: object) -> bool:
        return other is self or (isinstance(other, int) and other == self._address)

    def __hash__(self) -> int:
        return hash(self._address)

    def __repr__(self) -> str:
        return self._name

    def __reduce__(self) -> str:
        return self._name


class BottomType(_Marker):
    _name, _address = "BOTTOM", 0
    __index__ = _Marker.__int__


class InPlaceType(_Marker):
    _name, _address = "IN_PLACE", -1


class BufferAutomaticType(_Marker):
    _name, _address = "BUFFER_AUTOMATIC", -2


BOTTOM = BottomType()
IN_PLACE = InPlaceType()
BUFFER_AUTOMATIC = BufferAutomaticType()


def Alloc_mem(size: int, info: object = None) -> buffer:
    from rankmesh.MPI.buffers.byte_buffer import buffer

    if size < 0:
        raise MPIException(ERR_ARG, f"cannot allocate {size} bytes")
    try:
        return buffer.allocate(size)
    except MemoryError as error:
        raise MPIException(ERR_NO_MEM, str(error)) from None


def Free_mem(mem: buffer) -> None:
    from rankmesh.MPI.buffers.byte_buffer import buffer

    if not isinstance(mem, buffer):
        raise TypeError(f"expected the buffer that Alloc_mem returned, got {type(mem).__name__}")
    mem.release()


def Get_address(location: object) -> int:
    from rankmesh.MPI.buffers.byte_buffer import buffer

    if location is None or isinstance(location, _Marker):
        return int(location or 0)
    return buffer(location).address


def Aint_add(base: int, disp: int) -> int:
    return operator.index(base) + operator.index(disp)


def Aint_diff(addr1: int, addr2: int) -> int:
    return operator.index(addr1) - operator.index(addr2)
