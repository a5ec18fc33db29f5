"""One run of a call: the communicator's requests for it, and what is left to do when they end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from rankmesh import errors
from rankmesh.buffers.dtypes import Array, DType
from rankmesh.comm import request as core
from rankmesh.deferred import np

from . import constants as c
from .exceptions import MPIException
from .regions import Region
from .status import Status

Found = tuple[int, int, int]  # A source, a tag and a count of bytes.
NOTHING: Found = c.ANY_SOURCE, c.ANY_TAG, 0
FROM_NOBODY: Found = c.PROC_NULL, c.ANY_TAG, 0


class Misfit(MPIException, errors.MismatchError):
    """A message is longer than its receive, or of another type."""


def found_in(status: core.Status) -> Found:
    return status.source, status.tag, prod(status.shape) * status.dtype.itemsize


class Activity:
    """A receive, if there is one, is the first of `requests`."""

    is_receive = is_cancelled = False
    found: Found = NOTHING  # Unless a receive says otherwise.
    decode: Callable[[Any], Any] | None = None  # Makes an object of what was received.

    def __init__(self, requests: Sequence[core.Request[Any]] = ()) -> None:
        self.requests = list(requests)
        self.finishers: list[Callable[[], object]] = []

    def source(self, region: Region, dtype: DType) -> Array:
        """The region's data in one axis."""
        flat = region.read().reshape(-1)
        return flat if flat.dtype == dtype else np.ascontiguousarray(flat).view(dtype)

    def target(self, region: Region, dtype: DType | None = None) -> Array:
        """Where the region's data is to arrive, in full. Given a dtype, it has one axis."""
        view = region.view
        if view is not None and (dtype is None or (view.ndim == 1 and view.dtype == dtype)):
            return view
        dtype = dtype or region.dtype
        if view is not None and view.flags.c_contiguous:
            return view.reshape(-1).view(dtype)
        scratch = np.empty(region.nbytes // dtype.itemsize, dtype)
        self.finishers.append(lambda: region.write(scratch))
        return scratch

    def pending(self) -> core.Request[Any] | None:
        return next((request for request in self.requests if not request.done()), None)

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
            self.requests, self.finishers, self.decode = [], [], None
            self.is_cancelled, self.is_receive = True, False

    def block(self, status: Status | None = None) -> Any:
        """`finish` for a blocking call, whose receive must not outlive an interruption."""
        try:
            return self.finish(status)
        except BaseException:
            if self.is_receive:
                self.requests[0].cancel()
            raise

    def describe(self) -> Found:
        status = self.requests[0].status if self.is_receive else None
        return found_in(status) if status else self.found

    def finish(self, status: Status | None = None) -> Any:
        """Waits, and gives the object that was received, if any."""
        try:
            results = [request.wait() for request in self.requests]
        except errors.MismatchError as error:
            if not self.is_receive:
                raise
            raise Misfit(c.ERR_TRUNCATE, str(error)) from None
        while self.finishers:
            self.finishers.pop(0)()
        if status is not None:
            status._fill(*self.describe(), self.is_cancelled)
        return self.decode(results[0] if results else None) if self.decode else None
