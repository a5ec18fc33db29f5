"""The handle that torch.distributed expects of a call."""

import datetime
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from rankmesh.core.request import Request, wait_all
from rankmesh.torch.compiling import never_traced
from rankmesh.torch.future import Future

Start: TypeAlias = Callable[[bool], list[Any]]
"""A call whose arguments are checked. It runs or, if passed True, starts and gives requests."""

_finishing = threading.RLock()


@never_traced
class Work(dist.Work):  # type: ignore[misc]
    _has_raised = False
    _warning: "weakref.finalize[..., Work] | None" = None

    def __init__(
        self,
        requests: Sequence[Request[Any]],
        finishers: list[Callable[[], object]],
        results: list[Any],
    ) -> None:
        super().__init__()
        self._requests = requests
        self._finishers = finishers
        self._results = results

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        try:
            self._finish(timeout)
        except Exception:
            self._has_raised = True
            if self._warning:
                self._warning.detach()
            raise
        return True

    def finish_unasked(self) -> bool:
        """Like `is_completed`, but a failure that the program never hears of ends in a warning."""
        had_raised = self._has_raised
        if not self.is_completed():
            return False
        if not had_raised and (error := self.exception()):
            message = f"a call failed and was never waited for: {type(error).__name__}: {error}"
            self._warning = weakref.finalize(self, warnings.warn, message, RuntimeWarning)
        return True

    def _finish(self, timeout: datetime.timedelta | None) -> None:
        if timeout:
            wait_all(self._requests, timeout.total_seconds())
        for request in self._requests:
            request.wait()
        if self._finishers:
            with _finishing:
                while self._finishers:
                    self._finishers[0]()
                    del self._finishers[0]  # One that fails does so at every wait.

    def synchronize(self) -> None:
        self.wait()

    def result(self) -> list[Any]:
        self.wait()
        return self._results

    def is_completed(self) -> bool:
        if not all(request.done() for request in self._requests):
            return False
        self.exception()  # The tensors must be ready too.
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        try:
            if all(request.done() for request in self._requests):
                self.wait()
        except Exception as error:
            return error
        return None

    def get_future(self) -> Future:
        return Future.of(self.result, self._results, self.is_completed, self._requests)

    def _source_rank(self) -> int:
        self.wait()
        status = self._requests[0].status if self._requests else None
        if status is None:
            raise RuntimeError("only a receive has a source rank")
        return status.source

    source_rank = _source_rank


@never_traced
class WorkForCpp(dist.Work):  # type: ignore[misc]
    """For DDP's built-in float16 hook, whose future must hold a list of tensors in C++'s own form.

    Python can make such a future only complete, so `get_future` waits.
    """

    def __init__(self, work: Work) -> None:
        super().__init__()
        self._work = work

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        return self._work.wait(timeout)

    def get_future(self) -> Any:
        return torch._C.fork(self._work.result)
