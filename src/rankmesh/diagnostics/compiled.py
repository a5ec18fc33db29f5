"""Which of the program's threads a call in compiled code acts for.

XLA may make a jitted function's calls on threads of its own, while the thread that started the
function waits. That thread gets their errors and passes on its signals, and it is blocked whenever
one of them is.
"""

import threading
from collections.abc import Collection

# By the ident of the thread that started a function: the calls in it, the first error of one, and
# what a signal's handler has raised.
running: dict[int, Collection[object]] = {}
failures: dict[int, BaseException] = {}
interruptions: dict[int, BaseException] = {}
serving: dict[int, object] = {}  # The call that each thread is making. Native code keeps it.


def _starters(thread: int) -> list[int]:
    """Several only if they all run the same function."""
    call = serving.get(thread)
    if call is None:
        return []
    found = [starter for starter, calls in running.copy().items() if call in calls]
    return [thread] if thread in found else found


def blocked_with(waiting: Collection[int]) -> set[int]:
    """The threads whose compiled functions wait in one of `waiting`."""
    blocked: set[int] = set()
    for thread in waiting:
        blocked.update([each for each in _starters(thread) if each not in blocked][:1])
    return blocked


def note_failure(error: BaseException) -> None:
    import traceback

    traceback.clear_frames(error.__traceback__)  # They have views of memory that XLA will free.
    for starter in _starters(threading.get_ident()):
        failures.setdefault(starter, error)


def raise_if_interrupted() -> None:
    for starter in _starters(threading.get_ident()):
        if error := interruptions.get(starter):
            raise error
