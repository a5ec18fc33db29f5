"""The requests that may yet write to the program's memory.

An MPI library writes a receive's buffer during any call, whatever has become of its request. So
every call that can tell a rank that a message has come ends with `catch_up()`. That sees to the
requests that native code has started, and calls `settle_activities` for those that are here.
"""

from __future__ import annotations

import functools
import weakref
from collections import OrderedDict
from typing import TYPE_CHECKING, Any

from rankmesh._native import catch_up as catch_up

if TYPE_CHECKING:
    from rankmesh.MPI.completion.activity import Activity

# Of those whose requests the program still holds. With no bound, n waits would take n * n polls.
_MOST_POLLED = 32

under_way: OrderedDict[Activity, None] = OrderedDict()
# Those of them that arrive in a scratch array, each with a reference to its request's state.
_copying: OrderedDict[Activity, weakref.ref[object] | None] = OrderedDict()
_unowned: dict[Activity, object] = {}  # Those of the latter whose requests are freed or dropped.


def watch(activity: Activity, owner: object) -> None:
    if activity.finishers:
        # A callback that is written in Python could swallow a Ctrl-C.
        dropped = functools.partial(_unowned.__setitem__, activity)
        _copying[activity] = weakref.ref(owner, dropped)
    under_way[activity] = None


def disown(activity: Activity) -> None:
    if activity.finishers:
        _unowned[activity] = None
    under_way[activity] = None


def forget(activity: Activity) -> None:
    if _copying or _unowned:
        _copying.pop(activity, None)
        _unowned.pop(activity, None)
    under_way.pop(activity, None)


def settle_activities() -> None:
    # One poll advances them all, which is enough for those that arrive in place.
    _settle_in_turn(under_way, 1)
    if _copying:
        _settle_in_turn(_copying, min(len(_copying), _MOST_POLLED))
    if _unowned:
        for activity in list(_unowned):
            activity.settle()


def _settle_in_turn(activities: OrderedDict[Activity, Any], most_pending: int) -> None:
    while activities and most_pending:
        for oldest in activities:  # Unlike `next(iter(...))`, it lets no other thread in.
            if not oldest.settle():
                most_pending -= 1
                try:  # noqa: SIM105
                    activities.move_to_end(oldest)
                except KeyError:
                    pass  # Another thread has finished it.
            break
