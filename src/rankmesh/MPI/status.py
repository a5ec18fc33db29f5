"""What a receive or a probe found."""

from __future__ import annotations

import operator
import struct
from array import array
from typing import TYPE_CHECKING, Any, Self

from rankmesh._native import MpiStatus
from rankmesh.MPI.constants import ERR_COUNT, UNDEFINED
from rankmesh.MPI.entries import QUERY, handled
from rankmesh.MPI.exceptions import MPIException

if TYPE_CHECKING:
    from rankmesh.MPI.datatypes import Datatype

__all__ = ["Status"]

# The fields are C ints, which `tomemory` exposes. The first two hold the byte count and the flag.
_SIZE_AND_FLAG = struct.Struct("q")
_store = struct.Struct("qii").pack_into


class Status(MpiStatus):
    __slots__ = ("__weakref__",)

    def _fill(self, source: int, tag: int, nbytes: int, cancelled: bool = False) -> None:
        _store(self, 0, nbytes * 2 + cancelled, source, tag)

    def _size_and_flag(self) -> tuple[int, int]:
        return divmod(int(_SIZE_AND_FLAG.unpack_from(self)[0]), 2)

    def Set_source(self, source: int) -> None:
        self.source = source

    def Set_tag(self, tag: int) -> None:
        self.tag = tag

    def Set_error(self, error: int) -> None:
        self.error = error

    @handled("count", QUERY)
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

    count = property(Get_count, _set_nbytes)
    cancelled = property(Is_cancelled, Set_cancelled)

    def tomemory(self) -> memoryview:
        return memoryview(self).cast("i")

    def py2f(self) -> list[int]:
        return self.tomemory().tolist()

    @classmethod
    def f2py(cls, arg: list[int]) -> Self:
        status = Status.__new__(cls)
        status.tomemory()[:] = array("i", arg)
        return status

    def __eq__(self, other: object) -> bool:
        return self.py2f() == other.py2f() if isinstance(other, Status) else NotImplemented

    def __getstate__(self) -> dict[str, int]:
        names = "source", "tag", "error", "count", "cancelled"
        return {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, int]) -> None:
        for name, value in state.items():
            setattr(self, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return Status.__new__, (type(self),), self.__getstate__()
