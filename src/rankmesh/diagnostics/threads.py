"""Which of a rank's threads could still do something that ends another rank's wait."""

import sys
import threading
import weakref
from collections.abc import Collection, Iterator
from types import FrameType

from rankmesh import _native
from rankmesh.diagnostics.compiled import blocked_with

_local = threading.local()
# A plain set, which unlike a weak one can be copied while another thread adds to it.
_callers: set[int] = set()


class _Token:
    """Lives as long as its thread does."""


class ServiceThread(threading.Thread):
    """One of rankmesh's own threads, which never decides anything for the program."""

    def start(self) -> None:
        try:
            super().start()
        except RuntimeError as error:
            error.add_note(
                f"The thread is {self.name}. It counts against `ulimit -u`, and its stack against "
                "`ulimit -v`."
            )
            raise


def _note_caller() -> None:
    if not isinstance(threading.current_thread(), ServiceThread):
        _local.token = _Token()
        _callers.add(threading.get_ident())
        weakref.finalize(_local.token, _callers.discard, threading.get_ident()).atexit = False


_native.set_thread_hook(_note_caller)


def stack_of(thread: int | None) -> Iterator[FrameType]:
    """Innermost first. A garbage collection while a frame is fetched can crash Python 3.11."""
    frame = _native.call_without_gc(sys._current_frames).get(thread)
    while frame:
        yield frame
        frame = _native.call_without_gc(getattr, frame, "f_back")


def _only_joins(thread: int, others: Collection[int]) -> bool:
    """Whether the thread does nothing but wait, with no timeout, for one of `others` to end."""
    for frame in stack_of(thread):
        if frame.f_globals is not vars(threading):
            break
        if frame.f_code.co_name == "_shutdown":
            return True
        if frame.f_code is threading.Thread.join.__code__:
            arguments = _native.call_without_gc(getattr, frame, "f_locals")
            return arguments["timeout"] is None and arguments["self"].ident in others
    return False


def all_blocked(waiting: Collection[int]) -> bool:
    """Whether all non-daemon threads, and all that have called rankmesh, are in `waiting`."""
    able = {thread.ident for thread in threading.enumerate() if not thread.daemon} | _callers
    waiting = {*waiting, *blocked_with(waiting)}
    others = able - waiting
    if threading.get_ident() in others:  # Its frames would hold themselves, and its communicators.
        return False
    return all(ident and _only_joins(ident, waiting) for ident in others)
