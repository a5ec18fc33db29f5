"""A collective's blocking, immediate and persistent methods, all from one builder.

A *builder* takes the call's arguments and parses them. It gives a function that reads the buffers
and makes the call, which a persistent request runs at each start.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeAlias

from rankmesh._native import Kind
from rankmesh.diagnostics.calls import Purpose
from rankmesh.MPI.completion.activity import Activity
from rankmesh.MPI.completion.requests import Prequest, Request, persistent, started
from rankmesh.MPI.completion.under_way import catch_up
from rankmesh.MPI.context import Context
from rankmesh.MPI.entries import entry, parameters_of

P = ParamSpec("P")
StartCollective: TypeAlias = Callable[[Activity, bool], Any]
"""Gives the communicator's request if passed True, and otherwise waits."""

_IMMEDIATE = 0x100  # In the variant of either handler.
HAS_COUNTS = 0x200


def _start(start: StartCollective, activity: Activity) -> Activity:
    activity.requests.append(start(activity, True))
    return activity


def variants(
    kind: Kind,
    builder: Callable[Concatenate[Context, P], StartCollective],
    flags: int = 0,
    exchange: int | None = None,
) -> tuple[
    Callable[Concatenate[Any, P], None],
    Callable[Concatenate[Any, P], Request],
    Callable[..., Prequest],
]:
    """The handler runs the core's collective of that kind, or else that variant of an exchange.

    `kind` is also what the other ranks are told that this one has refused.
    """
    handler, variant = ("exchange", exchange) if exchange else ("collective", kind.value | flags)
    names, defaults = parameters_of(builder)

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
        catch_up()

    def immediate(self: Any, /, *args: P.args, **keywords: P.kwargs) -> Request:
        return started(_start(build(self._live(), *args, **keywords), Activity()))

    method = entry(immediate, handler, variant | _IMMEDIATE, like=builder)

    def repeatable(self: Any, /, *args: Any, info: object = None, **keywords: Any) -> Prequest:
        start = builder(self._live(), *args[: len(names)], **keywords)  # One more would be `info`.
        given = defaults | keywords | dict(zip(names, args, strict=False))
        arguments = {name: given[name] for name in names}
        return persistent(lambda activity: _start(start, activity), method, self, arguments)

    return entry(blocking, handler, variant, like=builder), method, repeatable
