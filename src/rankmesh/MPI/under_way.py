"""The requests that may yet write to the program's memory.

An MPI library writes a receive's buffer during any call, whatever has become of its request. So
every call that can tell a rank that a message has come ends with `if under_way: catch_up()`.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections import OrderedDict
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .request_activity import Activity

# Of those whose requests the program still holds. With no bound, n waits would take n * n polls.
_MOST_POLLED = 64

lock = threading.RLock()
under_way: OrderedDict[Activity, None] = OrderedDict()
# Those of them that arrive in a scratch array, each with a reference to its request's state.
_copying: OrderedDict[Activity, weakref.ref[object] | None] = OrderedDict()
_unowned: dict[Activity, object] = {}  # Those of the latter whose requests are freed or dropped.


def watch(activity: Activity, owner: object) -> None:
    with lock:
        under_way[activity] = None
        if activity.finishers:
            # A callback that is written in Python could swallow a Ctrl-C.
            dropped = functools.partial(_unowned.__setitem__, activity)
            _copying[activity] = weakref.ref(owner, dropped)


def disown(activity: Activity) -> None:
    with lock:
        under_way[activity] = None
        if activity.finishers:
            _unowned[activity] = None


def forget(activity: Activity) -> None:
    with lock:
        if _copying or _unowned:
            _copying.pop(activity, None)
            _unowned.pop(activity, None)
        under_way.pop(activity, None)


def catch_up() -> None:
    with lock:
        # One poll advances them all, which is enough for those that arrive in place.
        _settle_in_turn(under_way, 1)
        if _copying:
            _settle_in_turn(_copying, min(len(_copying), _MOST_POLLED))
        for activity in list(_unowned):
            activity.settle()


def _settle_in_turn(activities: OrderedDict[Activity, Any], most_pending: int) -> None:
    while activities and most_pending:
        if not (oldest := next(iter(activities))).settle() and oldest in activities:
            activities.move_to_end(oldest)
            most_pending -= 1
