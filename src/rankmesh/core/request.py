"""The handle of an asynchronous call."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Generator, Iterable
from numbers import Real
from typing import Any, Generic, NamedTuple, TypeVar, cast

from rankmesh import _native
from rankmesh._native import FIRST_WAIT, Dtype, RequestState, first_done, read_requests
from rankmesh.buffers.dtypes import DType
from rankmesh.deferred import np
from rankmesh.engines.background import background
from rankmesh.engines.composite import Together
from rankmesh.engines.contract import Arrival, engine_to_wait_on
from rankmesh.engines.waiting import poll, wait_for_any

T = TypeVar("T", covariant=True)
F = TypeVar("F", bound=Callable[..., Any])


class Status(NamedTuple):
    """Describes a message. For one sent by `send_object`, the shape is () and the dtype object."""

    source: int
    tag: int
    shape: tuple[int, ...]
    dtype: DType


def status_of(arrival: Arrival, source: int) -> Status:
    assert arrival.spec
    if arrival.spec.code is Dtype.pickle:
        return Status(source, arrival.tag, (), np.dtype(object))
    return Status(source, arrival.tag, arrival.spec.shape, arrival.spec.dtype)


def _with_native_entry(wait: F) -> F:
    """A plain `wait()` that is soon done never gets to the function."""
    method: Any = functools.update_wrapper(_native.make_wait_method(wait), wait)
    return cast(F, method)


class Request(RequestState, Generic[T]):
    """A call under way. It advances while the caller computes, and even if it is dropped.

    Until it is done, the caller neither writes the call's `x` nor touches its `out`.
    """

    __module__ = "rankmesh"
    _background = background  # The module's own name is gone when the interpreter ends.
    _is_taken_back = False

    @_with_native_entry
    def wait(self, timeout: float | None = None) -> T:
        """Gives the result, or raises the call's error.

        If `timeout` seconds pass first, raises TimeoutError and leaves the request pending.
        """
        _check_timeout(timeout)
        began = time.monotonic()
        is_done = (timeout is None or timeout >= FIRST_WAIT) and self._finish_soon()
        if not is_done and (transfer := self._transfer) and not transfer.done():
            wait_for_any([transfer], timeout, began)
        value: T = self._result()
        return value

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        is_done = self._poll()
        if is_done is None:
            transfer = self._transfer
            is_done = transfer is None or poll(transfer)
        if is_done:
            self._fill_out()
        return is_done

    def cancel(self) -> bool:
        """Withdraws an `irecv` that no message has matched; `wait` then gives None.

        Returns False, and changes nothing, for any other request.
        """
        return not self._is_taken_back and self._take_back(sends_too=False)

    def _take_back(self, sends_too: bool) -> bool:
        """May be called again, if a signal's handler has cut it short."""
        transfer = self._transfer
        if transfer is not None and (transfer.cancel() or (sends_too and transfer.withdraw())):
            self._is_taken_back = True
            self._fill_out()
        return self._is_taken_back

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
        finish(None)
        finished: Request[None] = _native.finished_request(None)
        return finished
    return Request(Together(engine_to_wait_on(parts), parts, lambda: call), finish)


def chain_request(request: Request[Any], then: Callable[[Any], T]) -> Request[T]:
    """One that gives `then` of that request's result. Nobody has waited for that."""
    if transfer := request._transfer:
        return Request(transfer, lambda _: then(request.wait()))
    finished: Request[T] = _native.finished_request(then(request.wait()))
    return finished


def _check_timeout(timeout: float | None) -> None:
    if timeout is not None and not (
        isinstance(timeout, float | int | Real) and float(timeout) >= 0
    ):
        raise ValueError(f"timeout must be None or at least 0 seconds, not {timeout!r}")


def wait_all(requests: Iterable[Request[T]], timeout: float | None = None) -> list[T]:
    """The results, in order. An error in any of them is raised, and leaves the rest pending."""
    if timeout is None:
        return _native.wait_for_each(requests)
    _check_timeout(timeout)
    return wait_for_all(read_requests(requests), timeout)


def wait_for_all(requests: list[Request[T]], timeout: float | None) -> list[T]:
    """While it waits long for one, it looks now and then whether a later one has failed."""
    began = time.monotonic()
    results: list[T] = []

    def raise_any_failure() -> None:
        for later in requests[len(results) + 1 :]:
            if later._has_failed():
                later.wait()

    for request in requests:
        has_time = timeout is None or began + timeout - time.monotonic() >= FIRST_WAIT
        if not (has_time and request._finish_soon()) and (transfer := request._transfer):
            wait_for_any([transfer], timeout, began, meanwhile=raise_any_failure)
        results.append(request._result())
    return results


def wait_any(requests: Iterable[Request[T]], timeout: float | None = None) -> tuple[int, T]:
    """The index and the result of a request that is done. Remove it before calling again."""
    listed: list[Request[T]] = read_requests(requests)
    if timeout is not None or (index := first_done(listed, True)) < 0:
        _check_timeout(timeout)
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
