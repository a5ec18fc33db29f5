"""One run of a call: the communicator's requests for it, and what is left to do when they end."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from rankmesh import errors
from rankmesh.buffers.dtypes import Array, DType
from rankmesh.core import request as core
from rankmesh.deferred import np
from rankmesh.diagnostics.wording import name_error
from rankmesh.MPI import constants as c
from rankmesh.MPI.buffers.regions import Region
from rankmesh.MPI.completion.under_way import catch_up, disown, forget, under_way
from rankmesh.MPI.exceptions import MPIException
from rankmesh.MPI.status import Status

Found = tuple[int, int, int]  # A source, a tag and a count of bytes.
NOTHING: Found = c.ANY_SOURCE, c.ANY_TAG, 0
FROM_NOBODY: Found = c.PROC_NULL, c.ANY_TAG, 0
# Without it, another thread's late copy could undo what the program has written since.
_finishing = threading.RLock()


class TruncationError(MPIException, errors.MismatchError):
    """A message is longer than its receive, or of another type."""


def found_in(status: core.Status) -> Found:
    return status.source, status.tag, prod(status.shape) * status.dtype.itemsize


class Activity:
    """A receive, if there is one, is the first of `requests`.

    A signal's handler may raise anywhere, so every step of finishing can be taken again.
    """

    is_receive = is_cancelled = False
    writes = False  # To the program's memory.
    found: Found = NOTHING  # Unless a receive says otherwise.
    decode: Callable[[Any], Any] | None = None  # Makes an object of what was received.
    put_back: dict[core.Request[Any], bool] | None = None  # The context's, if its message can wait.
    _warning: weakref.finalize[Any, Any] | None = None  # Of an error that no wait has raised.

    def __init__(self) -> None:
        self.requests: list[core.Request[Any]] = []
        self.finishers: list[Callable[[], object]] = []

    def source(self, region: Region, dtype: DType) -> Array:
        """The region's data in one axis."""
        flat = region.read().reshape(-1)
        return flat if flat.dtype == dtype else np.ascontiguousarray(flat).view(dtype)

    def target(self, region: Region, dtype: DType | None = None) -> Array:
        """Where the region's data is to arrive, in full. Given a dtype, it has one axis."""
        view, self.writes = region.view, True
        if view is not None and (dtype is None or (view.ndim == 1 and view.dtype == dtype)):
            return view
        dtype = dtype or region.dtype
        if view is not None and view.flags.c_contiguous:
            return view.reshape(-1).view(dtype)
        scratch = np.empty(region.nbytes // dtype.itemsize, dtype)
        self.finishers.append(lambda: region.write(scratch))
        return scratch

    def pending(self) -> core.Request[Any] | None:
        for request in self.requests:
            if not request.done():
                return request
        return None

    def is_hopeless(self) -> bool:
        """Whether it is a receive whose senders have all finished, which MPI lets be cancelled."""
        if not (self.is_receive and self.requests[0].done()):
            return False
        try:
            self.requests[0].wait()
        except errors.Error as error:
            return isinstance(error, errors.PeerError) and error._is_orderly
        return False

    def is_done(self) -> bool:
        return self.pending() is None and not self.is_hopeless()

    def cancel(self) -> None:
        if len(self.requests) == 1 and (self.requests[0]._take_back(True) or self.is_hopeless()):
            self.is_cancelled, self.is_receive, self.requests, self.finishers = True, False, [], []
            self.decode = None

    def retract(self, error: BaseException) -> None:
        """The error has ended a call before it could return this receive or its message."""
        if not (self.is_receive and self.requests) or self.requests[0].cancel():
            forget(self)
        elif not self.has_failed_with(error, decodes=True):
            if self.put_back is not None:
                self.put_back[self.requests[0]] = True
            if self.writes:
                disown(self)

    def describe(self) -> Found:
        status = self.requests[0].status if self.is_receive else None
        return found_in(status) if status else self.found

    def finish(
        self, status: Status | None = None, decodes: bool = True, is_last: bool = True
    ) -> Any:
        """Waits, and gives the object that was received, if any. A call's last also catches up."""
        received = self._complete()
        if under_way:
            forget(self)
        if is_last:
            catch_up()
        if status is not None:
            status._fill(*self.describe(), self.is_cancelled)
        return self.decode(received) if decodes and self.decode else None

    def _complete(self) -> Any:
        requests, received = self.requests, None
        try:
            if len(requests) > 1 and (failed := await_all(requests)) is not None:
                requests[failed].wait()
            if requests:
                received = requests[0].wait()
        except errors.MismatchError as error:
            if not self.is_receive:
                raise
            raise TruncationError(c.ERR_TRUNCATE, str(error)) from None
        if received is None and self.is_receive:  # `cancel` was interrupted.
            self.is_cancelled, self.finishers = True, []
        if self.finishers:
            with _finishing:
                for finisher in self.finishers:
                    finisher()
                self.finishers = []
        return received

    def has_failed(self) -> bool:
        return any(request.done() and request._has_failed() for request in self.requests)

    def has_failed_with(self, error: BaseException, decodes: bool = False) -> bool:
        """Whether the error is the call's own. Unlike a signal handler's, that comes again."""
        if not isinstance(error, Exception) or self.pending():
            return False
        try:
            received = self._complete()
            if decodes and self.decode:
                self.decode(received)
        except Exception as again:
            if type(again) is not type(error):
                return False
            if self._warning:
                self._warning.detach()
            forget(self)
            return True
        return False

    def settle(self) -> bool:
        """Writes the buffer if it is done, and leaves any error for a wait to raise."""
        if self.pending():
            return False
        try:
            self._complete()
        except Exception as error:
            if not self.has_failed_with(error):
                raise
            if not isinstance(error, errors.PeerError | errors.DeadlockError):
                message = f"a request failed and was never waited for: {name_error(error)}"
                self._warning = weakref.finalize(self, warnings.warn, message, RuntimeWarning)
        forget(self)
        return True


Start = Callable[[Activity], Activity]
"""Adds a call's requests to an activity, and gives that."""


def await_all(requests: Sequence[core.Request[Any]]) -> int | None:
    """Waits until all are done, or until one has failed, whose index it gives."""
    for first, request in enumerate(requests):
        if not request._finish_soon():
            break
        try:
            request.wait()
        except Exception:
            if request._has_failed():
                return first
            raise
    else:
        return None
    left: Sequence[int] = range(first, len(requests))
    while True:
        pending = []
        for at in left:
            if not requests[at].done():
                pending.append(at)
            elif requests[at]._has_failed():
                return at
        if not (left := pending):
            return None
        core.await_first([requests[at] for at in left])
