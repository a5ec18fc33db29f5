"""Running a function in fresh processes."""

import contextlib
import math
import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

from rankmesh import errors
from rankmesh.bootstrap import pickling, worker
from rankmesh.bootstrap.attach import check_engine
from rankmesh.bootstrap.commands import check_rank_count, rank_command
from rankmesh.diagnostics.wording import printable
from rankmesh.engines.shm import notes
from rankmesh.launcher.process_set import ProcessSet, naming_limits
from rankmesh.launcher.supervisor import Supervisor
from rankmesh.settings import GRACE_SECONDS, as_environment, resolve

T = TypeVar("T")


def launch(fn: Callable[..., T], n: int, *, args: Iterable[Any] = (), **settings: Any) -> list[T]:
    """Runs `fn(comm, *args)` in `n` fresh processes, and returns their results in rank order.

    Closures and notebook cells work, and no `__main__` guard is needed. If a rank fails, this
    raises that rank's own exception, with the rank and its traceback as a note.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function that takes a communicator, not {fn!r}")
    worker.refuse_while_loading("launch")
    payload = pickling.dumps((fn, tuple(args)))
    with contextlib.closing(Workers(n, settings)) as workers:
        return workers.call(payload, is_last=True)


class Workers:
    """Ranks that can run one function after another. After a failure they can only be closed."""

    def __init__(self, size: int, settings: dict[str, Any]) -> None:
        size = check_rank_count(size)
        check_engine(resolve(settings), size)
        environment = as_environment(settings)
        with naming_limits(size, 0):
            self._process_set = ProcessSet(size)
        self._connections: list[Connection] = []
        self._output_timeout = GRACE_SECONDS  # With the output's reader. A success waits for good.
        try:
            for slot in self._process_set.slots:
                with naming_limits(size, slot):
                    self._start(slot, environment)
        except BaseException:
            self.close()
            raise

    def _start(self, slot: int, environment: dict[str, str]) -> None:
        ours, theirs = Pipe()
        self._connections.append(ours)
        with theirs:
            command = rank_command("worker", str(theirs.fileno()))
            # A terminal stays the caller's, except while a debugger prompts.
            reads_input = slot == 0 and not self._process_set.input.is_terminal
            self._process_set.start(slot, command, environment, reads_input, [theirs.fileno()])

    def call(self, payload: bytes, is_last: bool = False) -> list[Any]:
        """`payload` is a pickled function with its arguments."""
        process_set, results = self._process_set, dict[int, bytes]()
        supervisor = Supervisor(process_set, lambda slot, ending: None)
        try:
            for slot, connection in enumerate(self._connections):
                with contextlib.suppress(ConnectionError):  # The supervisor will say why.
                    connection.send((sys.path, sys.argv, os.getcwd(), is_last))
                    connection.send_bytes(payload)
                self._expect_result(slot, results)
            supervisor.watch(lambda: not is_last and process_set.running.keys() <= results.keys())
        except KeyboardInterrupt as interrupt:
            supervisor.forward(signal.SIGINT)
            supervisor.watch()
            if line := supervisor.name_killed():
                interrupt.add_note(line)
            raise
        process_set.pump(0)
        if supervisor.root is not None:
            raise _error_of(supervisor.root, supervisor.failures[supervisor.root], supervisor)
        if not is_last and (gone := process_set.exits.keys() & process_set.slots):
            raise _error_of(min(gone), {"cause": "exited with code 0"}, supervisor)
        for screen in process_set.screens:
            screen.drain(lambda: math.inf)
            if screen.failure:
                raise screen.failure
        self._output_timeout = math.inf if is_last else GRACE_SECONDS
        return [
            pickle.loads(results[slot]) if slot in results else None for slot in process_set.slots
        ]

    def _expect_result(self, slot: int, results: dict[int, bytes]) -> None:
        connection = self._connections[slot]

        def receive() -> None:
            self._process_set.ignore(connection)
            with contextlib.suppress(EOFError, OSError):
                results[slot] = connection.recv_bytes()

        self._process_set.listen(connection, receive)

    def close(self) -> None:
        try:
            self._process_set.close()
        finally:
            for connection in self._connections:
                connection.close()
            self._process_set.drain(lambda: self._output_timeout)


def _error_of(slot: int, ending: notes.Ending, supervisor: Supervisor) -> BaseException:
    error: BaseException
    try:
        error = pickle.loads(bytes.fromhex(ending["pickled"]))
    except Exception:  # It was killed, or its exception does not survive pickling.
        error = errors.PeerError(f"rank {slot} {ending['cause']}", slot, ending["cause"])
    if not hasattr(error, "rank"):
        with contextlib.suppress(AttributeError):
            setattr(error, "rank", slot)  # noqa: B010
    if traceback := ending.get("traceback"):
        error.add_note(f"Raised on rank {slot}:\n{printable(traceback.rstrip())}")
    for line in supervisor.aftermath():
        error.add_note(printable(line))
    return error
