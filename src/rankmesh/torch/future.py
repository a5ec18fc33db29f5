"""A torch future that whoever waits for it completes.

A wait in Python is then an ordinary wait of ours, which raises our errors and takes part in finding
deadlocks. For those that wait in C++, or only add callbacks, a thread does the waiting.

DDP reads a future's value in C++ and crashes on an exception. So a future that fails still holds
tensors, and raises only in Python. During a backward pass, every future is also waited for at the
end of the pass, ahead of DDP, so that its error comes out of `backward()`.

Callbacks may start collectives, as PowerSGD's do, and those must keep one order on all ranks. So
when the callbacks of DDP's futures run never depends on when their calls finish: see `_Backlog`.
"""

import atexit
import sys
import threading
import time
import traceback
import warnings
import weakref
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Any, NoReturn

import torch

from rankmesh.core.request import Request
from rankmesh.torch.compiling import never_traced

wait_in_cpp = torch._C.Future.wait

_SHADOWING = "_match_all_reduce_for_bwd_pass"
_LOOK_SECONDS = 0.01
_CALLERS_OF_HOOKS = ("_engine_run_backward", _SHADOWING)
_WAIT_FOR_CONDITION = threading.Condition.wait.__code__  # Under events, queues and semaphores too.
_LONGEST_STALL_SECONDS = 10  # A wait of ours wakes far more often, so it never looks like a stall.
_STALL_WARNING = (
    f"a backward pass has stood still for {_LONGEST_STALL_SECONDS} s, so the callbacks of its "
    "futures now run on another thread, and collectives that they start may lose their order. "
    "If a hook is waiting for a callback, let it wait for a torch future"
)
_helpers: "weakref.WeakKeyDictionary[threading.Thread, Callable[[], bool]]"
_helpers = weakref.WeakKeyDictionary()


def install() -> None:
    torch._C.Future.wait = _wait_for_any_future


@never_traced
def _wait_for_any_future(future: Any) -> Any:
    """A future that is not ours may depend on the backlog, as those that `Join` waits for do."""
    if isinstance(future, Future):
        future._drive()
    elif not _this_thread.is_driving:
        _this_thread.backlog.wait()
    return wait_in_cpp(future)


@never_traced
class Future(torch.futures.Future):  # type: ignore[misc]
    def __init__(self, stand_in: Any) -> None:
        super().__init__()
        self._stand_in = stand_in
        self._outcome: Callable[[], Any] | None = None
        self._requests: Sequence[Request[Any]] = ()
        self._parent: Future | None = None
        self._backlog: _Backlog | None = None
        self._claim = threading.Lock()
        if _is_in_backward():
            torch.autograd.Variable._execution_engine.queue_callback(_EndOfPass(self))

    @classmethod
    def of(
        cls,
        outcome: Callable[[], Any],
        stand_in: Any,
        is_ready: Callable[[], bool],
        requests: Sequence[Request[Any]] = (),
    ) -> "Future":
        """`outcome` waits for `requests` and gives the value. Several threads may call it."""
        future = cls(stand_in)
        future._outcome, future._requests = outcome, requests
        if _this_thread.is_driving:  # A callback's own call goes ahead of the backlog.
            future._complete()
        elif _is_ending_backward():  # DDP's wait comes next, and in C++ would hide a deadlock.
            future.wait()
        elif _is_in_backward() or _is_shadowing_backward():
            future._backlog = _this_thread.backlog
            future._backlog.add(future)
        elif is_ready():
            future._complete()
        else:
            _start_helper(future._complete, future._claim.locked)
        return future

    def wait(self) -> Any:
        self._drive()
        return wait_in_cpp(self)

    def value(self) -> Any:
        self._drive()
        return super().value()

    def done(self) -> bool:
        if self._backlog:  # It would never complete for a hook that polls.
            self._drive()
        return bool(super().done())

    def then(self, callback: Callable[["Future"], Any]) -> "Future":
        derived = Future(self._stand_in)
        derived._parent, derived._backlog = self, self._backlog
        # Torch would swallow a Ctrl-C in the callback, and leave `derived` pending for ever.
        self.add_done_callback(lambda _: derived._resolve(lambda: callback(self), BaseException))
        return derived

    def _needs(self) -> Request[Any] | None:
        """The next request that it waits for."""
        if parent := self._parent:
            return parent._needs()
        return next((each for each in self._requests if not each.done()), None)

    def _drive(self) -> None:
        if parent := self._parent:
            parent._drive()
        elif backlog := self._backlog:
            backlog.drive_through(self)
        self._complete()

    def _complete(self) -> None:
        if outcome := self._outcome:
            self._resolve(outcome, Exception)

    def _resolve(self, outcome: Callable[[], Any], failures: type[BaseException]) -> None:
        value = failure = None
        try:
            value = outcome()
        except failures as error:
            failure = error
        self._end(value, failure)

    def _end(self, value: Any, failure: BaseException | None) -> None:
        if self._claim.acquire(blocking=False):
            self._outcome = self._parent = None
            self._requests = ()
            if failure:
                self._set_unwrap_func(_raiser(failure))
            self.set_result(self._stand_in if failure else value)


@never_traced
class _EndOfPass:
    def __init__(self, future: Future) -> None:
        self._future = future

    def __call__(self) -> None:
        self._future.wait()

    def __del__(self) -> None:
        """What a failed pass leaves pending must not hold up the next."""
        future = self._future
        if future._backlog and future._outcome:
            future._backlog.discard(future)
            _start_helper(future._complete, future._claim.locked)


class _Backlog:
    """The futures of one thread's backward pass. They complete in order, and only on demand.

    A wait for any torch future is a demand. So is a wait for an event or a queue in a hook that has
    made such futures, which a helper sees. Other waits, such as for a lock that a callback is to
    release, show only in the thread using no CPU time. The helper ends those as a last resort.
    """

    def __init__(self) -> None:
        self._futures: dict[Future, None] = {}
        self._turn = threading.RLock()
        self._staffing = threading.Lock()
        self._helper: threading.Thread | None = None
        self._is_helping = False
        self._hooks: set[CodeType] = set()

    def add(self, future: Future) -> None:
        self._hooks.add(_stack_of_hook(sys._getframe())[-1].f_code)
        with self._staffing:
            self._futures[future] = None
            if not (self._helper and self._helper.is_alive()):
                thread = threading.get_ident()
                self._start_helper(thread, time.pthread_getcpuclockid(thread))

    def discard(self, future: Future) -> None:
        self._futures.pop(future, None)

    def wait(self) -> None:
        """For all of them, since how many another future needs may depend on timing."""
        for future in list(self._futures):
            future.wait()

    def drive_through(self, last: Future | None) -> None:
        if last and last not in self._futures:
            return
        was_driving = _this_thread.is_driving
        with self._turn:
            try:
                _this_thread.is_driving = True
                for future in list(self._futures):
                    if last and last not in self._futures:
                        break
                    future._complete()
                    self.discard(future)
            finally:
                _this_thread.is_driving = was_driving

    def _start_helper(self, thread: int, clock: int) -> None:
        self._helper = _start_helper(lambda: self._help(thread, clock), lambda: self._is_helping)

    def _is_awaited_by_hook(self, thread: int) -> bool:
        frame = sys._current_frames().get(thread)
        if not frame or frame.f_code is not _WAIT_FOR_CONDITION:
            return False
        stack = _stack_of_hook(frame)
        is_ours = any(each.f_globals.get("__name__", "").startswith("rankmesh.") for each in stack)
        return not is_ours and stack[-1].f_code in self._hooks

    def _help(self, thread: int, clock: int) -> None:
        used, looks, is_awaited = None, 0, False
        while not is_awaited and looks * _LOOK_SECONDS < _LONGEST_STALL_SECONDS:
            time.sleep(_LOOK_SECONDS)
            with self._staffing:
                if not self._futures:
                    self._helper = None
                    return
            try:
                looks = looks + 1 if used == (used := time.clock_gettime_ns(clock)) else 0
            except OSError:  # The thread has ended.
                break
            is_awaited = looks > 0 and self._is_awaited_by_hook(thread)
        self._is_helping = True
        try:
            if not is_awaited:
                warnings.warn(_STALL_WARNING, RuntimeWarning, stacklevel=1)
        finally:
            self.drive_through(None)
            self._is_helping = False
            # No deadlock is found while a thread that has made calls lives on, so another watches.
            with self._staffing:
                self._start_helper(thread, clock)


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.backlog = _Backlog()
        self.is_driving = False


_this_thread = _ThisThread()


def _stack_of_hook(innermost: FrameType) -> list[FrameType]:
    """The frames out to that of the function which the backward pass has called."""
    stack = [innermost]
    while (outer := stack[-1].f_back) and outer.f_code.co_name not in _CALLERS_OF_HOOKS:
        stack.append(outer)
    return stack


def _is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def _is_ending_backward() -> bool:
    """Where DDP starts and awaits all the sums of its first step, under `static_graph`."""
    return _is_in_backward() and torch._C._current_autograd_node() is None


def _is_shadowing_backward() -> bool:
    """Under `Join`, a rank that has no inputs left runs DDP's hooks outside a pass."""
    stack = traceback.walk_stack(sys._getframe())
    return any(frame.f_code.co_name == _SHADOWING for frame, _ in stack)


def _raiser(error: BaseException) -> Callable[[object], NoReturn]:
    def raise_it(_: object) -> NoReturn:
        raise error

    return raise_it


def _start_helper(task: Callable[[], None], is_in_torch: Callable[[], bool]) -> threading.Thread:
    helper = threading.Thread(target=task, name="rankmesh-future", daemon=True)
    _helpers[helper] = is_in_torch
    helper.start()
    return helper


@atexit.register
def _let_helpers_finish() -> None:
    """A thread that is inside torch when the interpreter stops would abort the process."""
    for helper, is_in_torch in list(_helpers.items()):
        if is_in_torch():
            helper.join(1)
