"""Requests, persistent ones too, and the ways to wait for several."""

from collections.abc import Callable, Sequence
from typing import Any, Self

from rankmesh.comm.request import await_first

from . import constants as c
from .exceptions import MPIException
from .handles import Handle
from .request_activity import NOTHING, Activity
from .status import Status
from .unsupported import refusing

__all__ = ["REQUEST_NULL", "Grequest", "Prequest", "Request"]

Requests = Sequence["Request"]
Statuses = Sequence[Status] | None


class _Slot:
    def __init__(self, current: Activity | None, start: Callable[[], Activity] | None) -> None:
        self.current = current
        self.start = start  # Of a persistent request.


def started(activity: Activity) -> "Request":
    return Request._of(_Slot(activity, None))


def persistent(start: Callable[[], Activity]) -> "Prequest":
    return Prequest._of(_Slot(None, start))


def _active(requests: Requests) -> dict[int, Activity]:
    slots = (Request._checked(request)._object for request in requests)
    return {at: slot.current for at, slot in enumerate(slots) if slot and slot.current}


def _ready(active: dict[int, Activity], block: bool) -> list[int]:
    """Those that are done. With `block`, at least one, even if it has failed."""
    while not (done := [at for at, each in active.items() if each.is_done()]) and block:
        waits = [each.pending() for each in active.values() if not each.is_hopeless()]
        if not waits:
            return [min(active)]
        if None not in waits:
            await_first([each for each in waits if each])
    return done


def _take_all(
    requests: Requests, chosen: Sequence[int], statuses: Statuses, keep: bool
) -> list[Any]:
    """No request ends before the last is taken, so that an interrupted call can be made again."""
    if isinstance(statuses, list):
        statuses += [Status() for _ in range(len(chosen) - len(statuses))]
    given = [*(statuses or ()), *[None] * len(chosen)]
    received = []
    for at, status in zip(chosen, given, strict=False):
        try:
            received.append(requests[at]._take(status, keep=True))
        except BaseException as error:
            if not (keep or requests[at]._outlives(error)):
                for ended in chosen[: len(received) + 1]:
                    requests[ended]._end()
            raise
    if not keep:
        for at in chosen:
            requests[at]._end()
    return received


def _any(
    requests: Requests, status: Status | None, block: bool, keep: bool = False
) -> tuple[int, bool, Any]:
    if not (active := _active(requests)):
        REQUEST_NULL._take(status)
        return c.UNDEFINED, True, None
    done = _ready(active, block)
    if not done:
        return c.UNDEFINED, False, None
    return done[0], True, requests[done[0]]._take(status, keep)


def _all(
    requests: Requests, statuses: Statuses, block: bool, keep: bool = False
) -> list[Any] | None:
    active = _active(requests)
    if not (block or all(each.is_done() for each in active.values())):
        return None
    return _take_all(requests, range(len(requests)), statuses, keep)


def _some(
    requests: Requests, statuses: Statuses, block: bool, keep: bool = False
) -> tuple[list[int], list[Any]] | tuple[None, None]:
    if not (active := _active(requests)):
        return None, None
    done = _ready(active, block)
    return done, _take_all(requests, done, statuses, keep)


class Request(Handle[_Slot]):
    """The methods in lower case also give the objects that were received."""

    _error_class = c.ERR_REQUEST

    def _take(self, status: Status | None, keep: bool = False) -> Any:
        slot = self._object
        if slot is None or (activity := slot.current) is None:
            if status is not None:
                status._fill(*NOTHING)
                status.error = c.SUCCESS
            return None
        try:
            return activity.finish(status)
        except BaseException as error:
            keep = keep or self._outlives(error)
            raise
        finally:
            if not keep:
                self._end()

    def _outlives(self, error: BaseException) -> bool:
        """Whether the call goes on, as it does if a signal's handler has raised the error."""
        activity = self._object.current if self._object else None
        return not isinstance(error, Exception) or bool(activity and activity.pending())

    def _end(self) -> None:
        if (slot := self._object) and slot.current:
            slot.current = None
            self._object = slot if slot.start else None

    def _is_done(self) -> bool:
        slot = self._object
        return not (slot and slot.current) or slot.current.is_done()

    def wait(self, status: Status | None = None) -> Any:
        return self._take(status)

    def Wait(self, status: Status | None = None) -> bool:
        self._take(status)
        return True

    def test(self, status: Status | None = None) -> tuple[bool, Any]:
        return (True, self._take(status)) if self._is_done() else (False, None)

    def Test(self, status: Status | None = None) -> bool:
        return Request.test(self, status)[0]

    def Get_status(self, status: Status | None = None) -> bool:
        if is_done := self._is_done():
            self._take(status, keep=True)
        return is_done

    def Free(self) -> None:
        activity = self._live().current
        if activity and activity.finishers and not activity.is_hopeless():
            if activity.pending():
                raise NotImplementedError(
                    "this request's datatype is unpacked by Wait or Test, so rankmesh.MPI cannot "
                    "free it while it is pending"
                )
            activity.finish()
        self._make_null()

    def Cancel(self) -> None:
        if activity := self._live().current:
            activity.cancel()

    @classmethod
    def waitany(cls, requests: Requests, status: Status | None = None) -> tuple[int, Any]:
        index, _, received = _any(requests, status, block=True)
        return index, received

    @classmethod
    def Waitany(cls, requests: Requests, status: Status | None = None) -> int:
        return _any(requests, status, block=True)[0]

    @classmethod
    def testany(cls, requests: Requests, status: Status | None = None) -> tuple[int, bool, Any]:
        return _any(requests, status, block=False)

    @classmethod
    def Testany(cls, requests: Requests, status: Status | None = None) -> tuple[int, bool]:
        return _any(requests, status, block=False)[:2]

    @classmethod
    def Get_status_any(cls, requests: Requests, status: Status | None = None) -> tuple[int, bool]:
        return _any(requests, status, block=False, keep=True)[:2]

    @classmethod
    def waitall(cls, requests: Requests, statuses: Statuses = None) -> list[Any]:
        return _all(requests, statuses, block=True) or []

    @classmethod
    def Waitall(cls, requests: Requests, statuses: Statuses = None) -> bool:
        return _all(requests, statuses, block=True) is not None

    @classmethod
    def testall(cls, requests: Requests, statuses: Statuses = None) -> tuple[bool, Any]:
        received = _all(requests, statuses, block=False)
        return received is not None, received

    @classmethod
    def Testall(cls, requests: Requests, statuses: Statuses = None) -> bool:
        return _all(requests, statuses, block=False) is not None

    @classmethod
    def Get_status_all(cls, requests: Requests, statuses: Statuses = None) -> bool:
        return _all(requests, statuses, block=False, keep=True) is not None

    @classmethod
    def waitsome(cls, requests: Requests, statuses: Statuses = None) -> tuple[Any, Any]:
        return _some(requests, statuses, block=True)

    @classmethod
    def Waitsome(cls, requests: Requests, statuses: Statuses = None) -> list[int] | None:
        return _some(requests, statuses, block=True)[0]

    @classmethod
    def testsome(cls, requests: Requests, statuses: Statuses = None) -> tuple[Any, Any]:
        return _some(requests, statuses, block=False)

    @classmethod
    def Testsome(cls, requests: Requests, statuses: Statuses = None) -> list[int] | None:
        return _some(requests, statuses, block=False)[0]

    @classmethod
    def Get_status_some(cls, requests: Requests, statuses: Statuses = None) -> list[int] | None:
        return _some(requests, statuses, block=False, keep=True)[0]

    cancel, get_status = Cancel, Get_status
    get_status_any, get_status_all, get_status_some = (
        Get_status_any,
        Get_status_all,
        Get_status_some,
    )


class Prequest(Request):
    @classmethod
    def _accepts(cls, state: _Slot) -> bool:
        return state.start is not None

    def Start(self) -> None:
        slot = self._live()
        if slot.current or not slot.start:
            raise MPIException(c.ERR_REQUEST, "the request is still active; wait for it first")
        slot.current = slot.start()

    @classmethod
    def Startall(cls, requests: Sequence[Self]) -> None:
        for request in requests:
            request.Start()


class Grequest(Request):
    @classmethod
    def _accepts(cls, state: _Slot) -> bool:
        return False

    Start = refusing("Grequest", "generalized requests")


REQUEST_NULL = Request._predefined("REQUEST_NULL", None)
