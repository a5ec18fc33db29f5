"""A collective's blocking, immediate and persistent methods, all from one planner.

A *planner* takes the call's arguments, parses them and gives a *plan*. Running the plan reads the
buffers and makes the call, which a persistent request does at each start.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeAlias

from rankmesh._native import Kind, is_dense_numbers
from rankmesh.buffers.dtypes import Array
from rankmesh.deferred import np
from rankmesh.diagnostics.calls import Purpose

from .comm_context import Context
from .request_activity import Activity
from .requests import Prequest, Request, persistent, started
from .under_way import catch_up, under_way

P = ParamSpec("P")
Plan: TypeAlias = Callable[[Activity, bool], Any]
"""Gives the communicator's request if passed True, and otherwise waits."""


def flat(buf: object) -> Array | None:
    """An array of numbers in memory order, if that is all that the argument is."""
    if type(buf) is not np.ndarray or not is_dense_numbers(buf):
        return None
    return buf if buf.ndim == 1 else buf.ravel("K")


def _start(plan: Plan, activity: Activity) -> Activity:
    activity.requests.append(plan(activity, True))
    return activity


def variants(
    kind: Kind, planner: Callable[Concatenate[Context, P], Plan]
) -> tuple[
    Callable[Concatenate[Any, P], None],
    Callable[Concatenate[Any, P], Request],
    Callable[..., Prequest],
]:
    """`kind` is what the other ranks are told that this one has refused."""
    arity = planner.__code__.co_argcount - 1

    def plan_for(context: Context, /, *args: P.args, **keywords: P.kwargs) -> Plan:
        try:
            return planner(context, *args, **keywords)
        except Exception:
            with context.whole._refusing(kind, Purpose.ARRAYS):
                raise

    def blocking(self: Any, /, *args: P.args, **keywords: P.kwargs) -> None:
        plan_for(self._live(), *args, **keywords)(activity := Activity(), False)
        for finish in activity.finishers:
            finish()
        if under_way:
            catch_up()

    def immediate(self: Any, /, *args: P.args, **keywords: P.kwargs) -> Request:
        return started(_start(plan_for(self._live(), *args, **keywords), Activity()))

    def repeatable(self: Any, /, *args: Any, info: object = None, **keywords: Any) -> Prequest:
        plan = planner(self._live(), *args[:arity], **keywords)  # One more would be `info`.
        self._live().has_persistent_requests = True
        return persistent(lambda activity: _start(plan, activity))

    return blocking, immediate, repeatable
