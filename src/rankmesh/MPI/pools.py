"""Fits the pools of mpi4py.futures to rankmesh, so that they raise and never wait for ever.

Both ends of a pool poll with `iprobe`, which a peer that has finished never answers, and its
futures depend on a manager thread whose errors reach nobody.
"""

import contextlib
import functools
import os
import sys
import time
import weakref
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, InvalidStateError
from typing import Any

from rankmesh.diagnostics.wording import name_error
from rankmesh.engines.shm.team_engine import TeamEngine
from rankmesh.errors import PeerError
from rankmesh.MPI.comm.base import Comm

_SECONDS_BETWEEN_CHECKS = 0.05


def _check_peers(comm: Comm, role: str) -> None:
    """Neither end of a pool finishes before both have disconnected."""
    context = comm._live()
    engine = context.core._engine
    assert isinstance(engine, TeamEngine)
    for peer in context.peers:
        if fate := engine.job.fate_of(engine.slots[peer]):
            rank = engine.members[peer]
            error = PeerError(f"the pool's {role}, rank {rank}, {fate}", rank, fate)
            engine.revoke(error)  # The other workers would go on polling.
            raise error


def _watched(comm: Comm, role: str) -> Comm:
    plain: Any = type(comm)
    iprobe, due = plain.iprobe, 0.0

    class Watched(plain):  # type: ignore[misc]
        # A worker has one task at a time, so no sender can run ahead. Polling until the other
        # end had accepted each message would only add to both ends' pauses.
        issend = plain.isend

        def iprobe(self, *args: Any) -> bool:
            nonlocal due
            if iprobe(self, *args):
                return True
            if (now := time.monotonic()) >= due:
                due = now + _SECONDS_BETWEEN_CHECKS
                _check_peers(self, role)
            return False

    return Watched(comm)


def _watching(loop: Callable[..., None], role: str) -> Callable[..., None]:
    @functools.wraps(loop)
    def watching(comm: Comm, *args: Any) -> None:
        loop(_watched(comm, role), *args)

    return watching


def _break(pool: Any, error: BaseException) -> bool:
    """Fails all of the pool's futures. False if none was left to tell of the error."""
    message = f"the pool has broken: {name_error(error)}"
    pool.broken(message)  # It fails only those that are still queued.
    is_told: bool = pool.had_pending
    for future in pool.list_futures():
        with contextlib.suppress(InvalidStateError):
            future.set_exception(BrokenExecutor(message))
    return is_told


def _breakable(plain: Any) -> type:
    class Pool(plain):  # type: ignore[misc]
        def __init__(self, executor: Any, manager: Callable[..., None], *args: Any) -> None:
            def manage(*args: Any) -> None:
                try:
                    manager(*args)
                except BaseException as error:
                    if not _break(self, error):
                        raise

            self._futures: weakref.WeakKeyDictionary[Future[Any], None]
            self._futures = weakref.WeakKeyDictionary()
            super().__init__(executor, manage, *args)

        def push(self, item: tuple[Future[Any], Any]) -> None:
            self._futures[item[0]] = None
            super().push(item)

        def cancel(self, *args: Any) -> None:
            # `broken` calls it under the executor's lock, so a submit under way has been queued.
            self.had_pending = any(not future.done() for future in self.list_futures())
            super().cancel(*args)

        def list_futures(self) -> list[Future[Any]]:
            """Unlike iterating, `keyrefs` is safe while another thread submits."""
            return [future for ref in self._futures.keyrefs() if (future := ref())]

    return Pool


def _with_usual_path(import_main: Callable[..., None]) -> Callable[..., None]:
    """Ranks run under `python -P` and set their own path. Workers get the flag, and no path."""
    directory = os.getcwd()

    @functools.wraps(import_main)
    def importing(name: str | None, path: str | None, *args: Any) -> None:
        if sys.flags.safe_path and not (sys.flags.isolated or os.environ.get("PYTHONSAFEPATH")):
            home = os.path.dirname(os.path.realpath(path)) if path and not name else directory
            sys.path.insert(0, home)
        import_main(name, path, *args)

    return importing


def watch_pools(core: Any) -> None:
    """`core` is the module mpi4py.futures._core."""
    core.client_exec = _watching(core.client_exec, "worker")
    core.server_exec = _watching(core.server_exec, "owner")
    core.import_main = _with_usual_path(core.import_main)
    core.Pool = _breakable(core.Pool)
