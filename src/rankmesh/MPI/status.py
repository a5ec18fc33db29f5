"""What a receive or a probe found."""

from __future__ import annotations

import operator
import struct
from array import array
from typing import TYPE_CHECKING, Any, Self

from rankmesh.MPI.constants import (
    ANY_SOURCE,
    ANY_TAG,
    ERR_COUNT,
    F_ERROR,
    F_SOURCE,
    F_TAG,
    SUCCESS,
    UNDEFINED,
)
from rankmesh.MPI.exceptions import MPIException

if TYPE_CHECKING:
    from rankmesh.MPI.datatypes import Datatype

__all__ = ["Status"]

# The fields are C ints, which `tomemory` exposes. The first two hold the byte count and the flag.
_FIELDS = struct.Struct("qiii")
_SIZE_AND_FLAG = struct.Struct("q")
_EMPTY = _FIELDS.pack(0, ANY_SOURCE, ANY_TAG, SUCCESS)
_store = struct.Struct("qii").pack_into


class Status:
    __slots__ = ("__weakref__", "_fields")

    _fields: array[int]

    def __new__(cls, status: Status | None = None) -> Self:
        if not (status is None or isinstance(status, Status)):
            raise TypeError(f"expected MPI.Status, got {type(status).__name__}")
        self = object.__new__(cls)
        self._fields = array("i", _EMPTY if status is None else status._fields)
        return self

    def _fill(self, source: int, tag: int, nbytes: int, cancelled: bool = False) -> None:
        _store(self._fields, 0, nbytes * 2 + cancelled, source, tag)

    def _size_and_flag(self) -> tuple[int, int]:
        return divmod(int(_SIZE_AND_FLAG.unpack_from(self._fields)[0]), 2)

    def Get_source(self) -> int:
        return self._fields[F_SOURCE]

    def Set_source(self, source: int) -> None:
        self._fields[F_SOURCE] = source

    def Get_tag(self) -> int:
        return self._fields[F_TAG]

    def Set_tag(self, tag: int) -> None:
        self._fields[F_TAG] = tag

    def Get_error(self) -> int:
        return self._fields[F_ERROR]

    def Set_error(self, error: int) -> None:
        self._fields[F_ERROR] = error

    def Get_count(self, datatype: Datatype | None = None) -> int:
        """The number of whole items of `datatype` (bytes by default), or UNDEFINED."""
        nbytes = self._size_and_flag()[0]
        size = 1 if datatype is None else datatype.Get_size()
        if size == 0:
            return UNDEFINED if nbytes else 0
        return UNDEFINED if nbytes % size else nbytes // size

    def _set_nbytes(self, nbytes: int) -> None:
        if operator.index(nbytes) < 0:
            raise MPIException(ERR_COUNT, "a status cannot hold a negative count")
        self._fill(self.source, self.tag, nbytes, self.cancelled)

    def Get_elements(self, datatype: Datatype) -> int:
        """The number of predefined elements, or UNDEFINED if the message ends inside one."""
        return datatype._live().typemap.signature.elements_in(self.count)

    def Set_elements(self, datatype: Datatype, count: int) -> None:
        self._set_nbytes(datatype._live().typemap.signature.bytes_in(count))

    def Is_cancelled(self) -> bool:
        return bool(self._size_and_flag()[1])

    def Set_cancelled(self, flag: bool) -> None:
        self._fill(self.source, self.tag, self.count, bool(flag))

    source = property(Get_source, Set_source)
    tag = property(Get_tag, Set_tag)
    error = property(Get_error, Set_error)
    count = property(Get_count, _set_nbytes)
    cancelled = property(Is_cancelled, Set_cancelled)

    def tomemory(self) -> memoryview:
        return memoryview(self._fields)

    def py2f(self) -> list[int]:
        return self._fields.tolist()

    @classmethod
    def f2py(cls, arg: list[int]) -> Self:
        status = Status.__new__(cls)
        status.tomemory()[:] = array("i", arg)
        return status

    def __eq__(self, other: object) -> bool:
        return self._fields == other._fields if isinstance(other, Status) else NotImplemented

    def __getstate__(self) -> dict[str, int]:
        names = "source", "tag", "error", "count", "cancelled"
        return {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, int]) -> None:
        for name, value in state.items():
            setattr(self, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return Status.__new__, (type(self),), self.__getstate__()
