"""Blocking on transfers, with timeouts, and with room for signals and for the deadlock watch."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from rankmesh import errors
from rankmesh.diagnostics.compiled import raise_if_interrupted
from rankmesh.diagnostics.wording import name_ranks
from rankmesh.engines.composite import Task
from rankmesh.engines.contract import Engine, Transfer, Wait, engine_to_wait_on

T = TypeVar("T")

_FIRST_SLICE = 0.01
_SLICE = 0.25
# Another thread may run a task's next step, and nothing then wakes those who wait for the task.
_TASK_SLICE = 0.05


def _timeout_error(transfer: Transfer[Any], seconds: float) -> errors.TimeoutError:
    call, site = transfer.describe()
    awaited = transfer.awaited()
    engine = transfer.engine
    return errors.TimeoutError(
        f"{call} on {engine.label!r} at {site} timed out on rank {engine.members[engine.rank]} "
        f"after {seconds:g} s, waiting for {name_ranks(awaited)} of the world"
        + (f"; {hint}" if (hint := transfer.hint()) else ""),
        awaited,
    )


def _time_left(transfer: Transfer[Any], now: float) -> float:
    """Under the `timeout` setting and `stall_timeout`, which count only time without progress."""
    limit = min(transfer.engine.settings.timeout or math.inf, transfer.stall_timeout)
    if limit == math.inf:
        return limit
    progress = transfer.progress()
    if transfer.last_progress is None or transfer.last_progress[1] != progress:
        transfer.last_progress = now, progress
    left = transfer.last_progress[0] + limit - now
    if left <= 0:
        transfer.abandon(_timeout_error(transfer, limit))
    return left


def poll(transfer: Transfer[Any]) -> bool:
    """Advances everything once, without blocking."""
    if not transfer.done():
        transfer.engine.wait(transfer.leaves(), 0, False)
        if not transfer.done():
            _time_left(transfer, time.monotonic())
    return transfer.done()


def _watch(engine: Engine, wait: Wait) -> None:
    try:
        engine.watch(wait)
    except errors.DeadlockError as error:
        for transfer in wait.transfers:
            transfer.abandon(error)
        raise


def wait_for_any(
    transfers: Sequence[Transfer[Any]],
    timeout: float | None = None,
    began: float | None = None,
    meanwhile: Callable[[], object] | None = None,
) -> int:
    """The index of one that is done. If `timeout` passes first, raises and leaves them pending.

    `timeout` counts from `began`, if the caller has waited a little already. `meanwhile` is
    called a few times a second during a long wait, and may end it by raising.
    """
    since = time.monotonic()
    deadline = math.inf if timeout is None else (began or since) + timeout
    engine = engine_to_wait_on(transfers)
    longest = _TASK_SLICE if any(isinstance(each, Task) for each in transfers) else _SLICE
    leaves: list[Transfer[Any]] | None = None
    watched_at = None
    for transfer in transfers:
        transfer.last_progress = None  # What the caller did since it last polled was not waiting.
    try:
        while True:
            for index, transfer in enumerate(transfers):
                if transfer.done():
                    return index
            now = time.monotonic()
            if leaves is not None and now >= deadline:
                raise _timeout_error(transfers[0], timeout or 0)
            allowed = min(_time_left(transfer, now) for transfer in transfers)
            if allowed <= 0:
                continue
            if now - since >= _FIRST_SLICE and (not watched_at or now - watched_at >= _SLICE):
                watched_at = now
                has_timeout = any(each.engine.settings.timeout for each in transfers)
                raise_if_interrupted()
                if meanwhile:
                    meanwhile()
                _watch(engine, Wait(transfers, since, deadline == math.inf and not has_timeout))
            previous, leaves = leaves, [leaf for each in transfers for leaf in each.leaves()]
            seconds = min(longest if watched_at else _FIRST_SLICE, allowed, deadline - now)
            engine.wait(leaves, seconds if leaves else 0.001, leaves != previous)
    finally:
        if watched_at:
            engine.unwatch()


def complete(transfer: Transfer[T]) -> T:
    """The result of a blocking call, which does not outlive an interruption."""
    try:
        if not transfer.finish_soon():
            wait_for_any([transfer])
    except BaseException as error:
        transfer.abandon(error)
        raise
    return transfer.result()
