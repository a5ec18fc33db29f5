"""The half of `File` that reads and writes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from rankmesh.MPI import constants as c
from rankmesh.MPI.completion.activity import Activity
from rankmesh.MPI.completion.requests import Request, started
from rankmesh.MPI.exceptions import MPIException
from rankmesh.MPI.files.offsets import INDIVIDUAL, SHARED, Pointer
from rankmesh.MPI.status import Status

if TYPE_CHECKING:
    from rankmesh.MPI.files.state import OpenFile


def _report(status: Status | None, nbytes: int) -> None:
    if status is not None:
        if not isinstance(status, Status):
            raise TypeError(f"expected MPI.Status, got {type(status).__name__}")
        status._fill(c.ANY_SOURCE, c.ANY_TAG, nbytes)


def _finished(nbytes: int) -> Request:
    activity = Activity()
    activity.found = c.ANY_SOURCE, c.ANY_TAG, nbytes
    return started(activity)


class Transfers:
    """The non-blocking and the split forms move their data in the call that starts them."""

    __slots__ = ()

    if TYPE_CHECKING:

        def _live(self) -> OpenFile: ...

    # At explicit offsets

    def Read_at(self, offset: int, buf: Any, status: Status | None = None) -> None:
        _report(status, self._live().alone(offset, buf, writes=False))

    def Write_at(self, offset: int, buf: Any, status: Status | None = None) -> None:
        _report(status, self._live().alone(offset, buf, writes=True))

    def Iread_at(self, offset: int, buf: Any) -> Request:
        return _finished(self._live().alone(offset, buf, writes=False))

    def Iwrite_at(self, offset: int, buf: Any) -> Request:
        return _finished(self._live().alone(offset, buf, writes=True))

    def Read_at_all(self, offset: int, buf: Any, status: Status | None = None) -> None:
        _report(status, self._live().together("Read_at_all", offset, buf, writes=False))

    def Write_at_all(self, offset: int, buf: Any, status: Status | None = None) -> None:
        _report(status, self._live().together("Write_at_all", offset, buf, writes=True))

    def Iread_at_all(self, offset: int, buf: Any) -> Request:
        return _finished(self._live().without_waiting("Iread_at_all", offset, buf, writes=False))

    def Iwrite_at_all(self, offset: int, buf: Any) -> Request:
        return _finished(self._live().without_waiting("Iwrite_at_all", offset, buf, writes=True))

    # At this rank's pointer

    def Read(self, buf: Any, status: Status | None = None) -> None:
        _report(status, self._live().alone(INDIVIDUAL, buf, writes=False))

    def Write(self, buf: Any, status: Status | None = None) -> None:
        _report(status, self._live().alone(INDIVIDUAL, buf, writes=True))

    def Iread(self, buf: Any) -> Request:
        return _finished(self._live().alone(INDIVIDUAL, buf, writes=False))

    def Iwrite(self, buf: Any) -> Request:
        return _finished(self._live().alone(INDIVIDUAL, buf, writes=True))

    def Read_all(self, buf: Any, status: Status | None = None) -> None:
        _report(status, self._live().together("Read_all", INDIVIDUAL, buf, writes=False))

    def Write_all(self, buf: Any, status: Status | None = None) -> None:
        _report(status, self._live().together("Write_all", INDIVIDUAL, buf, writes=True))

    def Iread_all(self, buf: Any) -> Request:
        return _finished(self._live().without_waiting("Iread_all", INDIVIDUAL, buf, writes=False))

    def Iwrite_all(self, buf: Any) -> Request:
        return _finished(self._live().without_waiting("Iwrite_all", INDIVIDUAL, buf, writes=True))

    # At the shared pointer

    def Read_shared(self, buf: Any, status: Status | None = None) -> None:
        _report(status, self._live().alone(SHARED, buf, writes=False))

    def Write_shared(self, buf: Any, status: Status | None = None) -> None:
        _report(status, self._live().alone(SHARED, buf, writes=True))

    def Iread_shared(self, buf: Any) -> Request:
        return _finished(self._live().alone(SHARED, buf, writes=False))

    def Iwrite_shared(self, buf: Any) -> Request:
        return _finished(self._live().alone(SHARED, buf, writes=True))

    def Read_ordered(self, buf: Any, status: Status | None = None) -> None:
        _report(status, self._live().ordered("Read_ordered", buf, writes=False))

    def Write_ordered(self, buf: Any, status: Status | None = None) -> None:
        _report(status, self._live().ordered("Write_ordered", buf, writes=True))

    # Split collectives

    def _begin(self, name: str, offset: int | Pointer, buf: Any, writes: bool) -> None:
        file, call = self._live(), f"{name}_begin"
        if offset is SHARED:
            file.split = name, file.ordered(call, buf, writes)
        else:
            file.split = name, file.together(call, offset, buf, writes)

    def _end(self, name: str, status: Status | None) -> None:
        file = self._live()
        if file.split is None or file.split[0] != name:
            raise MPIException(c.ERR_IO, f"{name}_end follows no {name}_begin")
        _report(status, file.split[1])
        file.split = None

    def Read_at_all_begin(self, offset: int, buf: Any) -> None:
        self._begin("Read_at_all", offset, buf, writes=False)

    def Read_at_all_end(self, buf: Any, status: Status | None = None) -> None:
        self._end("Read_at_all", status)

    def Write_at_all_begin(self, offset: int, buf: Any) -> None:
        self._begin("Write_at_all", offset, buf, writes=True)

    def Write_at_all_end(self, buf: Any, status: Status | None = None) -> None:
        self._end("Write_at_all", status)

    def Read_all_begin(self, buf: Any) -> None:
        self._begin("Read_all", INDIVIDUAL, buf, writes=False)

    def Read_all_end(self, buf: Any, status: Status | None = None) -> None:
        self._end("Read_all", status)

    def Write_all_begin(self, buf: Any) -> None:
        self._begin("Write_all", INDIVIDUAL, buf, writes=True)

    def Write_all_end(self, buf: Any, status: Status | None = None) -> None:
        self._end("Write_all", status)

    def Read_ordered_begin(self, buf: Any) -> None:
        self._begin("Read_ordered", SHARED, buf, writes=False)

    def Read_ordered_end(self, buf: Any, status: Status | None = None) -> None:
        self._end("Read_ordered", status)

    def Write_ordered_begin(self, buf: Any) -> None:
        self._begin("Write_ordered", SHARED, buf, writes=True)

    def Write_ordered_end(self, buf: Any, status: Status | None = None) -> None:
        self._end("Write_ordered", status)
