"""A torch future that whoever waits for it completes.

A wait in Python is then an ordinary wait of ours, which raises our errors and takes part in finding
deadlocks. For those that wait in C++, or only add callbacks, a thread does the waiting.

DDP reads a future's value in C++ and crashes on an exception. So a future that fails still holds
tensors, and raises only in Python. During a backward pass, every future is also waited for at the
end of the pass, ahead of DDP, so that its error comes out of `backward()`.
"""

import atexit
import contextlib
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch

_STALL_SECONDS = 0.1
_helpers: "weakref.WeakKeyDictionary[threading.Thread, threading.Lock]"
_helpers = weakref.WeakKeyDictionary()


class Future(torch.futures.Future):  # type: ignore[misc]
    def __init__(self, stand_in: Any) -> None:
        super().__init__()
        self._stand_in = stand_in
        self._outcome: Callable[[], Any] | None = None
        self._parent: Future | None = None
        self._claim = threading.Lock()
        if _is_in_backward():
            torch.autograd.Variable._execution_engine.queue_callback(self.wait)

    @classmethod
    def of(cls, outcome: Callable[[], Any], stand_in: Any, *, is_ready: bool) -> "Future":
        """`outcome` blocks until it has the value, and may be called by several threads."""
        future = cls(stand_in)
        future._outcome = outcome
        if is_ready:
            future._drive()
            return future
        clock = time.pthread_getcpuclockid(threading.get_ident()) if _is_in_backward() else None
        helper = threading.Thread(
            target=future._help, args=(clock,), name="rankmesh-future", daemon=True
        )
        _helpers[helper] = future._claim
        helper.start()
        return future

    def wait(self) -> Any:
        self._drive()
        return super().wait()

    def then(self, callback: Callable[["Future"], Any]) -> "Future":
        derived = Future(self._stand_in)
        derived._parent = self
        self.add_done_callback(lambda _: derived._resolve(lambda: callback(self)))
        return derived

    def _drive(self) -> None:
        if parent := self._parent:
            parent._drive()
        elif outcome := self._outcome:
            self._resolve(outcome)

    def _resolve(self, outcome: Callable[[], Any]) -> None:
        failure = None
        try:
            value = outcome()
        except Exception as error:
            value, failure = self._stand_in, error
        if self._claim.acquire(blocking=False):
            self._outcome = self._parent = None
            if failure:
                self._set_unwrap_func(_raiser(failure))
            self.set_result(value)

    def _help(self, clock: int | None) -> None:
        # Callbacks may start collectives, which keep one order on all ranks only if the backward
        # pass runs them itself. So this steps in only when that thread has stopped.
        with contextlib.suppress(OSError):  # It has ended.
            used = None
            while clock is not None and used != (used := time.clock_gettime_ns(clock)):
                if self._claim.locked():
                    return
                time.sleep(_STALL_SECONDS)
        self._drive()


def _is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def _raiser(error: Exception) -> Callable[[object], NoReturn]:
    def raise_it(_: object) -> NoReturn:
        raise error

    return raise_it


@atexit.register
def _let_helpers_finish() -> None:
    """A thread that is inside torch when the interpreter stops would abort the process."""
    for helper, claim in list(_helpers.items()):
        if claim.locked():
            helper.join(1)
