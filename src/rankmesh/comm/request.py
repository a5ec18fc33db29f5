"""The handle of an asynchronous call."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Iterable
from numbers import Real
from typing import Any, Generic, NamedTuple, TypeVar

from rankmesh._native import FIRST_WAIT, Dtype, RequestState, finished_request, first_done
from rankmesh.buffers.dtypes import DType
from rankmesh.deferred import np
from rankmesh.engines.background import background
from rankmesh.engines.composite import Together
from rankmesh.engines.contract import Arrival, engine_to_wait_on
from rankmesh.engines.waiting import poll, wait_for_any

T = TypeVar("T", covariant=True)


class Status(NamedTuple):
    """Describes a message. For one sent by `send_object`, the shape is () and the dtype object."""

    source: int
    tag: int
    shape: tuple[int, ...]
    dtype: DType


def status_of(arrival: Arrival, source: int) -> Status:
    assert arrival.form
    if arrival.form.code is Dtype.pickle:
        return Status(source, arrival.tag, (), np.dtype(object))
    return Status(source, arrival.tag, arrival.form.shape, arrival.form.dtype)


class Request(RequestState, Generic[T]):
    """A call under way. It advances while the caller computes, and even if it is dropped.

    Until it is done, the caller neither writes the call's `x` nor touches its `out`.
    """

    __module__ = "rankmesh"
    _background = background  # The module's own name is gone when the interpreter ends.

    def wait(self, timeout: float | None = None) -> T:
        """Gives the result, or raises the call's error.

        If `timeout` seconds pass first, raises TimeoutError and leaves the request pending.
        """
        if timeout is not None or not self._finish_soon():
            self._wait_long(timeout)
        return self._result()  # type: ignore[no-any-return]

    def _wait_long(self, timeout: float | None) -> None:
        _check_timeout(timeout)
        began = time.monotonic()
        if timeout is not None and timeout >= FIRST_WAIT and self._finish_soon():
            return
        if (transfer := self._transfer) and not transfer.done():
            wait_for_any([transfer], timeout, began)

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        is_done = self._poll()
        if is_done is None:
            transfer = self._transfer
            is_done = transfer is None or poll(transfer)
        if is_done:
            self._settle()
        return is_done

    def cancel(self) -> bool:
        """Withdraws an `irecv` that no message has matched; `wait` then gives None.

        Returns False, and changes nothing, for any other request.
        """
        return self._take_back(sends_too=False)

    def _take_back(self, sends_too: bool) -> bool:
        transfer = self._transfer
        if transfer is None or not (transfer.cancel() or (sends_too and transfer.withdraw())):
            return False
        self._settle()
        return True

    @property
    def status(self) -> Status | None:
        """What an `irecv` has received, and None until it has."""
        return self._status() if self.done() else None

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio

        since = time.monotonic()
        while not self.done():
            yield from asyncio.sleep(min((time.monotonic() - since) / 8, 0.02)).__await__()
        return self.wait()

    def _orphan(self) -> None:
        """Native code calls it when the program drops a request that may yet fail."""
        if transfer := self._transfer:
            self._background.orphan(transfer)

    def __repr__(self) -> str:
        transfer = self._transfer
        pending = transfer is not None and not transfer.done()
        return f"<Request: {transfer.describe()[0] if transfer and pending else 'done'}>"


def merge_requests(
    requests: list[Request[Any]], call: str, then: Callable[[], object]
) -> Request[None]:
    """One that is done when all of these, which nobody has waited for, are."""
    parts = [transfer for each in requests if (transfer := each._transfer)]

    def finish(_: object) -> None:
        wait_all(requests)
        then()

    if not parts:
        then()
        finished: Request[None] = finished_request(None)
        return finished
    return Request(Together(engine_to_wait_on(parts), parts, lambda: call), finish)


def _check_timeout(timeout: float | None) -> None:
    if timeout is not None and not (isinstance(timeout, Real) and float(timeout) >= 0):
        raise ValueError(f"timeout must be None or at least 0 seconds, not {timeout!r}")


def _listed(requests: Iterable[Request[T]]) -> list[Request[T]]:
    listed = list(requests)
    for request in listed:
        if not isinstance(request, Request):
            raise TypeError(
                f"requests must hold Request objects, not {type(request).__name__}; "
                "a call returns one with async_op=True"
            )
    return listed


def wait_all(requests: Iterable[Request[T]], timeout: float | None = None) -> list[T]:
    """The results, in order. Raises the first error, which leaves the later requests pending."""
    _check_timeout(timeout)
    if timeout is None:
        return [request.wait() for request in _listed(requests)]
    deadline = time.monotonic() + timeout
    return [request.wait(max(deadline - time.monotonic(), 0)) for request in _listed(requests)]


def wait_any(requests: Iterable[Request[T]], timeout: float | None = None) -> tuple[int, T]:
    """The index and the result of a request that is done. Remove it before calling again."""
    _check_timeout(timeout)
    listed = _listed(requests)
    if not listed:
        raise ValueError("requests is empty, and wait_any needs at least one")
    index = await_first(listed, timeout)
    return index, listed[index].wait()


def await_first(requests: list[Request[T]], timeout: float | None = None) -> int:
    """The index of one that is done, whether it has succeeded or not."""
    if (index := first_done(requests, timeout is None)) >= 0:
        return index
    transfers = [request._transfer for request in requests]
    if None in transfers:
        return transfers.index(None)
    return wait_for_any([each for each in transfers if each is not None], timeout)
