"""Which of the program's threads a call in compiled code acts for.

XLA may make a jitted function's calls on threads of its own, while the thread that started the
function waits. That thread gets their errors and passes on its signals, and it is blocked whenever
one of them is.
"""

import threading
from collections.abc import Callable, Collection


class Run:
    """One execution of a compiled function that has these calls."""

    failure: BaseException | None = None  # Of the first call that failed.
    interruption: BaseException | None = None  # What a signal's handler has raised.
    check_signals: Callable[[], None] | None = None

    def __init__(self, calls: Collection[object]) -> None:
        self.calls = calls


runs: dict[int, Run] = {}  # By the thread that started each.
serving: dict[int, object] = {}  # The call that each thread is making. Native code keeps it.


def _runs_served_by(thread: int) -> dict[int, Run]:
    """Several only if threads run the same function at once."""
    call = serving.get(thread)
    if call is None:
        return {}
    found = {starter: run for starter, run in runs.copy().items() if call in run.calls}
    return {thread: found[thread]} if thread in found else found


def blocked_with(waiting: Collection[int]) -> set[int]:
    """The threads whose compiled functions wait in one of `waiting`."""
    blocked: set[int] = set()
    for thread in waiting:
        blocked.update([each for each in _runs_served_by(thread) if each not in blocked][:1])
    return blocked


def note_failure(error: BaseException) -> None:
    import traceback

    traceback.clear_frames(error.__traceback__)  # They have views of memory that XLA will free.
    for run in _runs_served_by(threading.get_ident()).values():
        run.failure = run.failure or error


def raise_if_interrupted() -> None:
    for run in _runs_served_by(threading.get_ident()).values():
        if run.interruption:
            raise run.interruption
        if run.check_signals:
            run.check_signals()
