"""Which of a rank's threads could still do something that ends another rank's wait."""

import sys
import threading
import weakref
from collections.abc import Collection
from types import FrameType

from rankmesh import _native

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


def _only_joins(frame: FrameType | None, others: Collection[int]) -> bool:
    """Whether the thread does nothing but wait, with no timeout, for one of `others` to end."""
    while frame and frame.f_globals is vars(threading):
        if frame.f_code.co_name == "_shutdown":
            return True
        if frame.f_code is threading.Thread.join.__code__:
            arguments = frame.f_locals
            return arguments["timeout"] is None and arguments["self"].ident in others
        frame = frame.f_back
    return False


def all_blocked(waiting: Collection[int]) -> bool:
    """Whether all non-daemon threads, and all that have called rankmesh, are in `waiting`."""
    able = {thread.ident for thread in threading.enumerate() if not thread.daemon} | _callers
    others = able - set(waiting)
    if not others:
        return True
    frames = sys._current_frames()
    # This frame would hold itself, and its callers' communicators.
    del frames[threading.get_ident()]
    return all(ident and _only_joins(frames.get(ident), waiting) for ident in others)
