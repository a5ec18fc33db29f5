"""A collective's blocking, immediate and persistent methods, all from one builder.

A *builder* takes the call's arguments, parses them and gives a *plan*. Running the plan reads the
buffers and makes the call, which a persistent request does at each start.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeAlias

from rankmesh._native import Kind, is_dense_numbers
from rankmesh.buffers.dtypes import Array
from rankmesh.deferred import np
from rankmesh.diagnostics.calls import Purpose
from rankmesh.MPI.completion.activity import Activity
from rankmesh.MPI.completion.requests import Prequest, Request, persistent, started
from rankmesh.MPI.completion.under_way import catch_up, under_way
from rankmesh.MPI.context import Context

P = ParamSpec("P")
StartCollective: TypeAlias = Callable[[Activity, bool], Any]
"""Gives the communicator's request if passed True, and otherwise waits."""


def flat(buf: object) -> Array | None:
    """An array of numbers in memory order, if that is all that the argument is."""
    if type(buf) is not np.ndarray or not is_dense_numbers(buf):
        return None
    return buf if buf.ndim == 1 else buf.ravel("K")


def _start(start: StartCollective, activity: Activity) -> Activity:
    activity.requests.append(start(activity, True))
    return activity


def variants(
    kind: Kind, builder: Callable[Concatenate[Context, P], StartCollective]
) -> tuple[
    Callable[Concatenate[Any, P], None],
    Callable[Concatenate[Any, P], Request],
    Callable[..., Prequest],
]:
    """`kind` is what the other ranks are told that this one has refused."""
    arity = builder.__code__.co_argcount - 1

    def build(context: Context, /, *args: P.args, **keywords: P.kwargs) -> StartCollective:
        try:
            return builder(context, *args, **keywords)
        except Exception:
            with context.whole._refusing(kind, Purpose.ARRAYS):
                raise

    def blocking(self: Any, /, *args: P.args, **keywords: P.kwargs) -> None:
        build(self._live(), *args, **keywords)(activity := Activity(), False)
        for finish in activity.finishers:
            finish()
        if under_way:
            catch_up()

    def immediate(self: Any, /, *args: P.args, **keywords: P.kwargs) -> Request:
        return started(_start(build(self._live(), *args, **keywords), Activity()))

    def repeatable(self: Any, /, *args: Any, info: object = None, **keywords: Any) -> Prequest:
        start = builder(self._live(), *args[:arity], **keywords)  # One more would be `info`.
        self._live().has_persistent_requests = True
        return persistent(lambda activity: _start(start, activity))

    return blocking, immediate, repeatable
