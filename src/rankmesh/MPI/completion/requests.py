"""Requests, persistent ones too, and the ways to wait for several.

A call that a signal's handler interrupts can be made again. So a request ends in a `try` that
restores it, and after that nothing is called, since Python runs handlers at calls and in loops.
"""

from collections.abc import Sequence
from typing import Any, Self, TypeVar

from rankmesh._native import MpiRequestState as _RequestState
from rankmesh.core.request import await_first
from rankmesh.deferred import np
from rankmesh.MPI import constants as c
from rankmesh.MPI.buffers.addresses import IN_PLACE
from rankmesh.MPI.completion.activity import NOTHING, Activity, Start, await_all
from rankmesh.MPI.completion.under_way import catch_up, disown, watch
from rankmesh.MPI.entries import entry, handled
from rankmesh.MPI.exceptions import MPIException
from rankmesh.MPI.handles import Handle
from rankmesh.MPI.status import Status
from rankmesh.MPI.unsupported import refusing

__all__ = ["REQUEST_NULL", "Grequest", "Prequest", "Request"]

T = TypeVar("T")
Requests = Sequence["Request"]
Statuses = Sequence[Status] | None


# The variants of the handler, as in native/mpi/requests.cpp.
_ONE, _ALL, _ANY, _SOME, _BLOCKS, _DECODES = 0, 1, 2, 3, 4, 8


def started(activity: Activity) -> "Request":
    state = _RequestState()
    state.current = activity
    if activity.writes:
        watch(activity, state)
    return Request._of(state)


def persistent(
    start: Start, method: object, comm: Handle[Any], arguments: dict[str, Any]
) -> "Prequest":
    """`method` is the immediate call. Its handler is tried first, on copies of the arguments."""
    comm._live().has_persistent_requests = True
    state = _RequestState()
    state.start, state.method = start, method
    copies = (_copy_spec(x) if name.endswith("buf") else _copy(x) for name, x in arguments.items())
    state.arguments = (_copy(comm), *copies)
    return Prequest._of(state)


def _copy_spec(spec: Any) -> Any:
    if isinstance(spec, list | tuple) and spec:
        return [_pin(spec[0]), *map(_copy, spec[1:])]
    return _pin(spec)


def _pin(buf: Any) -> Any:
    """A view of the memory that it has now. The handlers decline whatever else this gives."""
    if buf is None or buf is IN_PLACE:
        return buf
    if isinstance(buf, np.ndarray):
        return buf.__array__().view()
    try:
        return memoryview(buf)
    except (TypeError, ValueError, BufferError):
        return NotImplemented


def _copy(value: Any) -> Any:
    if isinstance(value, Handle):
        return value._family._of(value._object)
    if type(value) in (list, tuple):
        return type(value)(map(_copy, value))
    return value.copy() if isinstance(value, np.ndarray) else value


def _active(requests: Requests) -> dict[int, Activity]:
    active = {}
    for at, request in enumerate(requests):
        state = (request if isinstance(request, Request) else Request._checked(request))._object
        if state and state.current:
            active[at] = state.current
    return active


def _ready(active: dict[int, Activity], block: bool) -> list[int]:
    """Those that are done. With `block`, at least one, even if it has failed."""
    while not (done := [at for at, each in active.items() if each.is_done()]) and block:
        waits = [each.pending() for each in active.values() if not each.is_hopeless()]
        if not waits:
            return [min(active)]
        if None not in waits:
            await_first([each for each in waits if each])
    if not done:
        catch_up()
    return done


def _await(active: dict[int, Activity]) -> int | None:
    """Waits for all, or until one has failed, whose index it gives."""
    parts = []
    for each in active.values():
        parts += each.requests
    failed = await_all(parts)
    if failed is None:
        return None
    return next(at for at, each in active.items() if parts[failed] in each.requests)


def _take_all(
    requests: Requests,
    active: dict[int, Activity],
    chosen: Sequence[int],
    statuses: Statuses,
    decodes: bool,
    keep: bool,
    failed: int | None = None,
) -> list[Any]:
    """An error ends the request that failed, and those before it that are done."""
    if isinstance(statuses, list):
        statuses += [Status() for _ in range(len(chosen) - len(statuses))]
    given = dict(zip(chosen, statuses, strict=False)) if statuses else {}
    if failed is not None:
        chosen = [*(at for at in range(failed) if requests[at]._is_done()), failed]
    received: list[Any] = []
    for at in chosen:
        status, activity = given.get(at), active.get(at)
        if activity is None:
            received.append(REQUEST_NULL._take(status, False))
            continue
        try:
            received.append(activity.finish(status, decodes, is_last=False))
        except Exception as error:
            if not keep and activity.has_failed_with(error, decodes):
                _report(given, chosen[: len(received)], at, error)
                _end_all(requests, chosen[: len(received) + 1], None)
            raise
        if status is not None:
            status.error = c.SUCCESS
    catch_up()
    return received if keep else _end_all(requests, chosen, received)


def _report(statuses: dict[int, Status], done: Sequence[int], failed: int, error: object) -> None:
    codes = dict.fromkeys(done, c.SUCCESS)
    codes[failed] = error.error_code if isinstance(error, MPIException) else c.ERR_OTHER
    for at, status in statuses.items():
        status.error = codes.get(at, c.ERR_PENDING)


def _end_all(requests: Requests, chosen: Sequence[int], result: T) -> T:
    ending = []
    try:
        for at in chosen:
            request = requests[at]
            if state := request._object:
                ending.append((request, state, state.current))
                state.current, request._object = None, state if state.start else None
        return result
    except BaseException:
        for request, state, activity in reversed(ending):
            state.current, request._object = activity, state
        raise


def _any(
    requests: Requests, status: Status | None, block: bool, decodes: bool, keep: bool = False
) -> tuple[int, bool, Any]:
    if not (active := _active(requests)):
        REQUEST_NULL._take(status, False)
        return c.UNDEFINED, True, None
    done = _ready(active, block)
    if not done:
        return c.UNDEFINED, False, None
    return done[0], True, requests[done[0]]._take(status, decodes, keep)


def _all(
    requests: Requests, statuses: Statuses, block: bool, decodes: bool, keep: bool = False
) -> tuple[bool, Any]:
    active, everyone = _active(requests), range(len(requests))
    if block:
        failed = _await(active)
    elif len(done := _ready(active, block=False)) == len(active):
        failed = None
    elif (failed := next((at for at in done if active[at].has_failed()), None)) is None:
        return False, None
    return True, _take_all(requests, active, everyone, statuses, decodes, keep, failed)


def _some(
    requests: Requests, statuses: Statuses, block: bool, decodes: bool, keep: bool = False
) -> tuple[list[int], list[Any]] | tuple[None, None]:
    if not (active := _active(requests)):
        return None, None
    done = _ready(active, block)
    return done, _take_all(requests, active, done, statuses, decodes, keep)


def _entry(how: int, variant: int) -> Any:
    """It gives what the method of that variant does."""
    block, decodes = bool(variant & _BLOCKS), bool(variant & _DECODES)

    def one(request: "Request", status: Status | None = None) -> Any:
        if not (block or request._is_done()):
            return (False, None) if decodes else False
        if not decodes:
            return request._take(status, False) is None
        return request._take(status, True) if block else (True, request._take(status, True))

    # What the others give is cut down by a subscript, at which no signal's handler runs.
    parts = {
        _ALL: (1 if block else slice(2)) if decodes else 0,
        _ANY: slice(0, 3, 1 + block) if decodes else 0 if block else slice(2),
        _SOME: slice(2) if decodes else 0,
    }
    complete: Any = {_ALL: _all, _ANY: _any, _SOME: _some}.get(how)

    def several(requests: Requests, statuses: Any) -> Any:
        return complete(requests, statuses, block, decodes)[parts[how]]

    return entry(one if how == _ONE else several, "complete", how | variant)


_VARIANTS = _BLOCKS, _BLOCKS | _DECODES, 0, _DECODES
_Wait, _wait, _Test, _test = (_entry(_ONE, each) for each in _VARIANTS)
_Waitall, _waitall, _Testall, _testall = (_entry(_ALL, each) for each in _VARIANTS)
_Waitany, _waitany, _Testany, _testany = (_entry(_ANY, each) for each in _VARIANTS)
_Waitsome, _waitsome, _Testsome, _testsome = (_entry(_SOME, each) for each in _VARIANTS)


class Request(Handle[_RequestState]):
    """The methods in lower case also give the objects that were received."""

    _error_class = c.ERR_REQUEST

    def _take(self, status: Status | None, decodes: bool, keep: bool = False) -> Any:
        state = self._object
        if state is None or (activity := state.current) is None:
            if status is not None:
                status._fill(*NOTHING)
                status.error = c.SUCCESS
            return None
        if keep:
            return activity.finish(status, decodes)
        try:
            received = activity.finish(status, decodes)
            state.current, self._object = None, state if state.start else None
            return received
        except BaseException as error:
            state.current, self._object = activity, state
            if activity.has_failed_with(error, decodes):
                _end_all([self], [0], None)
            raise

    def _is_done(self) -> bool:
        state = self._object
        if not (state and state.current) or state.current.is_done():
            return True
        catch_up()
        return False

    def wait(self, status: Status | None = None) -> Any:
        return _wait[self, status]

    def Wait(self, status: Status | None = None) -> bool:
        return _Wait[self, status]  # type: ignore[no-any-return]

    def test(self, status: Status | None = None) -> tuple[bool, Any]:
        return _test[self, status]  # type: ignore[no-any-return]

    def Test(self, status: Status | None = None) -> bool:
        return _Test[self] if status is None else _Test[self, status]  # type: ignore[no-any-return]

    def Get_status(self, status: Status | None = None) -> bool:
        return self._is_done() and self._take(status, False, keep=True) is None

    def Free(self) -> None:
        if (activity := self._live().current) and activity.writes and not activity.settle():
            disown(activity)
        self._make_null()

    def Cancel(self) -> None:
        if activity := self._live().current:
            activity.cancel()

    @classmethod
    def waitany(cls, requests: Requests, status: Status | None = None) -> tuple[int, Any]:
        return _waitany[requests, status]  # type: ignore[no-any-return]

    @classmethod
    def Waitany(cls, requests: Requests, status: Status | None = None) -> int:
        return _Waitany[requests, status]  # type: ignore[no-any-return]

    @classmethod
    def testany(cls, requests: Requests, status: Status | None = None) -> tuple[int, bool, Any]:
        return _testany[requests, status]  # type: ignore[no-any-return]

    @classmethod
    def Testany(cls, requests: Requests, status: Status | None = None) -> tuple[int, bool]:
        return _Testany[requests, status]  # type: ignore[no-any-return]

    @classmethod
    def Get_status_any(cls, requests: Requests, status: Status | None = None) -> tuple[int, bool]:
        return _any(requests, status, block=False, decodes=False, keep=True)[:2]

    @classmethod
    def waitall(cls, requests: Requests, statuses: Statuses = None) -> list[Any]:
        return _waitall[requests, statuses]  # type: ignore[no-any-return]

    @classmethod
    def Waitall(cls, requests: Requests, statuses: Statuses = None) -> bool:
        return _Waitall[requests, statuses]  # type: ignore[no-any-return]

    @classmethod
    def testall(cls, requests: Requests, statuses: Statuses = None) -> tuple[bool, Any]:
        return _testall[requests, statuses]  # type: ignore[no-any-return]

    @classmethod
    def Testall(cls, requests: Requests, statuses: Statuses = None) -> bool:
        return _Testall[requests, statuses]  # type: ignore[no-any-return]

    @classmethod
    def Get_status_all(cls, requests: Requests, statuses: Statuses = None) -> bool:
        return _all(requests, statuses, block=False, decodes=False, keep=True)[0]

    @classmethod
    def waitsome(cls, requests: Requests, statuses: Statuses = None) -> tuple[Any, Any]:
        return _waitsome[requests, statuses]  # type: ignore[no-any-return]

    @classmethod
    def Waitsome(cls, requests: Requests, statuses: Statuses = None) -> list[int] | None:
        return _Waitsome[requests, statuses]  # type: ignore[no-any-return]

    @classmethod
    def testsome(cls, requests: Requests, statuses: Statuses = None) -> tuple[Any, Any]:
        return _testsome[requests, statuses]  # type: ignore[no-any-return]

    @classmethod
    def Testsome(cls, requests: Requests, statuses: Statuses = None) -> list[int] | None:
        return _Testsome[requests, statuses]  # type: ignore[no-any-return]

    @classmethod
    def Get_status_some(cls, requests: Requests, statuses: Statuses = None) -> list[int] | None:
        return _some(requests, statuses, block=False, decodes=False, keep=True)[0]

    cancel, get_status = Cancel, Get_status
    get_status_any, get_status_all, get_status_some = (
        Get_status_any,
        Get_status_all,
        Get_status_some,
    )


class Prequest(Request):
    @classmethod
    def _accepts(cls, state: _RequestState) -> bool:
        return state.start is not None

    @handled("start")
    def Start(self) -> None:
        state = self._live()
        if state.current or not state.start:
            raise MPIException(c.ERR_REQUEST, "the request is still active; wait for it first")
        activity = Activity()
        try:
            state.current = state.start(activity)
        except BaseException:
            state.current = activity if activity.requests else None  # It may have started.
            raise
        if activity.writes:
            watch(activity, state)

    @classmethod
    @handled("start_all")
    def Startall(cls, requests: Sequence[Self]) -> None:
        for request in requests:
            request.Start()


class Grequest(Request):
    @classmethod
    def _accepts(cls, state: _RequestState) -> bool:
        return False

    Start = refusing("Grequest", "generalized requests")


REQUEST_NULL = Request._predefined("REQUEST_NULL", None)
