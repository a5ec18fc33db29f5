"""Running a function in fresh processes."""

import contextlib
import math
import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection, Pipe
from typing import Any, Literal, TypeVar, overload

from rankmesh import errors
from rankmesh._native import SlotState
from rankmesh.bootstrap import pickling, worker
from rankmesh.bootstrap.attach import check_engine
from rankmesh.bootstrap.commands import check_rank_count, rank_command
from rankmesh.diagnostics.wording import printable
from rankmesh.engines.shm import notes
from rankmesh.geometry import integer
from rankmesh.launcher.policy import MAX_RESTARTS, FailurePolicy
from rankmesh.launcher.process_set import ProcessSet, naming_limits
from rankmesh.launcher.supervisor import Supervisor
from rankmesh.settings import GRACE_SECONDS, as_environment, resolve

T = TypeVar("T")


@overload
def launch(
    fn: Callable[..., T],
    n: int,
    *,
    args: Iterable[Any] = ...,
    on_failure: Literal["stop"] = ...,
    max_restarts: int = ...,
    **settings: Any,
) -> list[T]: ...
@overload
def launch(
    fn: Callable[..., T],
    n: int,
    *,
    args: Iterable[Any] = ...,
    on_failure: str,
    max_restarts: int = ...,
    **settings: Any,
) -> list[T | errors.PeerError]: ...
def launch(
    fn: Callable[..., Any],
    n: int,
    *,
    args: Iterable[Any] = (),
    on_failure: str = "stop",
    max_restarts: int = MAX_RESTARTS,
    **settings: Any,
) -> list[Any]:
    """Runs `fn(comm, *args)` in `n` fresh processes, and returns their results in rank order.

    Closures and notebook cells work, and no `__main__` guard is needed. If a rank fails, this
    raises that rank's own exception, with the rank and its traceback as a note.

    With `on_failure="continue"` the others go on instead, and "replace" also starts a fresh process
    for each lost rank, `max_restarts` times in all. The result of a rank that stays lost is a
    `PeerError`. It then raises only if no rank finishes, or if one aborts.
    """
    policy = FailurePolicy(on_failure, integer("max_restarts", max_restarts))
    if not callable(fn):
        raise TypeError(f"fn must be a function that takes a communicator, not {fn!r}")
    worker.refuse_while_loading("launch")
    payload = pickling.dumps((fn, tuple(args)))
    with contextlib.closing(Workers(n, settings, policy)) as workers:
        return workers.call(payload, is_last=True)


class Workers:
    """Ranks that can run one function after another. After a failure they can only be closed."""

    def __init__(
        self, size: int, settings: dict[str, Any], policy: FailurePolicy | None = None
    ) -> None:
        size = check_rank_count(size)
        self._policy = policy or FailurePolicy()
        self._policy.check_engine(resolve(settings).engine)
        check_engine(resolve(settings), size)
        self._environment = as_environment(settings)
        with naming_limits(size, 0):
            self._process_set = ProcessSet(size)
        self._connections: dict[int, Connection] = {}  # By slot.
        self._output_timeout = GRACE_SECONDS  # With the output's reader. A success waits for good.
        try:
            for slot in self._process_set.slots:
                with naming_limits(size, slot):
                    self._start(slot, {})
        except BaseException:
            self.close()
            raise

    def _start(self, slot: int, variables: dict[str, str]) -> None:
        self._connections[slot], theirs = Pipe()
        rank, environment = self._process_set.segment.slot(slot).rank, self._environment | variables
        with theirs:
            command = rank_command("worker", str(theirs.fileno()))
            # A terminal stays the caller's, except while a debugger prompts.
            reads_input = rank == 0 and not self._process_set.input.is_terminal
            self._process_set.start(slot, command, environment, reads_input, [theirs.fileno()])

    def call(self, payload: bytes, is_last: bool = False) -> list[Any]:
        """`payload` is a pickled function with its arguments."""
        process_set, results = self._process_set, dict[int, bytes]()

        def assign(slot: int) -> None:
            with contextlib.suppress(ConnectionError):  # The supervisor will say why.
                self._connections[slot].send((sys.path, sys.argv, os.getcwd(), is_last))
                self._connections[slot].send_bytes(payload)
            self._expect_result(slot, results)

        def restart(slot: int, variables: dict[str, str]) -> None:
            self._start(slot, variables)
            assign(slot)

        supervisor = self._policy.supervise(process_set, lambda *_: None, GRACE_SECONDS, restart)
        try:
            for slot in process_set.slots:
                assign(slot)
            supervisor.watch(lambda: not is_last and process_set.running.keys() <= results.keys())
        except KeyboardInterrupt as interrupt:
            supervisor.forward(signal.SIGINT)
            supervisor.watch()
            if line := supervisor.name_killed():
                interrupt.add_note(line)
            raise
        process_set.pump(0)
        is_partial = self._policy.on_failure != "stop" and results and not supervisor.abort
        if (root := supervisor.root) is not None and not is_partial:
            raise _error_of(supervisor.ranks[root], supervisor.failures[root], supervisor)
        if not is_last and (gone := process_set.exits.keys() & process_set.slots):
            raise _error_of(min(gone), {"cause": "exited with code 0"}, supervisor)
        for screen in process_set.screens:
            screen.drain(lambda: math.inf)
            if screen.failure:
                raise screen.failure
        self._output_timeout = math.inf if is_last else GRACE_SECONDS
        lost = self._losses(supervisor)
        return [
            pickle.loads(results[rank]) if rank in results else lost.get(rank)
            for rank in process_set.slots
        ]

    def _losses(self, supervisor: Supervisor) -> dict[int, errors.PeerError]:
        segment, endings = self._process_set.segment, supervisor.unrepaired()
        for rank in self._process_set.slots if supervisor.failures else ():
            slot = segment.slot(rank).newest
            if segment.slot(slot).state is not SlotState.finished:
                stopped = notes.Ending(cause="was stopped by the launcher")
                endings.setdefault(rank, supervisor.failures.get(slot, stopped))
        return {rank: _loss_of(rank, ending) for rank, ending in endings.items()}

    def _expect_result(self, slot: int, results: dict[int, bytes]) -> None:
        connection, rank = self._connections[slot], self._process_set.segment.slot(slot).rank

        def receive() -> None:
            self._process_set.ignore(connection)
            try:
                results[rank] = connection.recv_bytes()
            except (EOFError, OSError):
                connection.close()

        self._process_set.listen(connection, receive)

    def close(self) -> None:
        try:
            self._process_set.close()
        finally:
            for connection in self._connections.values():
                connection.close()
            self._process_set.drain(lambda: self._output_timeout)


def _loss_of(rank: int, ending: notes.Ending) -> errors.PeerError:
    error = errors.PeerError(f"rank {rank} {ending['cause']}", rank, ending["cause"])
    _note_traceback(error, rank, ending)
    return error


def _note_traceback(error: BaseException, rank: int, ending: notes.Ending) -> None:
    if traceback := ending.get("traceback"):
        error.add_note(f"Raised on rank {rank}:\n{printable(traceback.rstrip())}")


def _error_of(rank: int, ending: notes.Ending, supervisor: Supervisor) -> BaseException:
    error: BaseException
    try:
        error = pickle.loads(bytes.fromhex(ending["pickled"]))
    except Exception:  # It was killed, or its exception does not survive pickling.
        error = _loss_of(rank, ending)
    else:
        _note_traceback(error, rank, ending)
    if not hasattr(error, "rank"):
        with contextlib.suppress(AttributeError):
            setattr(error, "rank", rank)  # noqa: B010
    for line in supervisor.aftermath():
        error.add_note(printable(line))
    return error
