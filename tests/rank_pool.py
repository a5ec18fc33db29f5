"""Ranks under another project's launcher, which run one function after another."""

import contextlib
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
from importlib.util import find_spec
from multiprocessing.connection import Connection, wait
from pathlib import Path

import jobs
import pooled_rank
import pytest

from rankmesh.bootstrap.pickling import dumps
from rankmesh.settings import as_environment

# A peer's PeerError may be reported just before the failure that caused it.
SECONDS_FOR_OTHER_REPORTS = 1.0
VARIABLES = {"OMP_NUM_THREADS": 1, "OPENBLAS_NUM_THREADS": 1, "PYTHONUNBUFFERED": 1}


def launcher_command(launcher, size, python):
    """Skips the test if that launcher cannot run here."""
    jobs.require_namespaces("--net")
    if launcher == "torchrun":
        jobs.require("torch")
        return [*python, Path(__file__).with_name("forking_launcher.py"), size]
    program = Path(sys.executable).with_name("mpiexec")
    if not (program.exists() and find_spec("mpi4py")):
        pytest.skip("needs mpi4py and the mpich wheel")
    return [program, "-hosts", "127.0.0.1", "-launcher", "fork", "-n", size, *python]


def descendants_of(ancestor):
    parents = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            parents[int(pid)] = int(Path(f"/proc/{pid}/stat").read_text().split(")")[-1].split()[1])
    family = [ancestor]
    for member in family:
        family += [pid for pid, parent in parents.items() if parent == member]
    return family[1:]


def run_among_first(world, size, engine, function, args):
    comm = world if size == world.size else world.subgroup(range(size))
    assert comm.engine == engine, f"the engine is {comm.engine!r}, and should be {engine!r}"
    return function(comm, *args)


def do_nothing(comm):
    pass


class RankPool:
    """A call may use only the first ranks, so one pool serves every rank count up to its own.

    Any failure kills it.
    """

    def __init__(self, configuration, size, settings, python=(sys.executable,)):
        self.configuration, self.size, self.is_alive = configuration, size, True
        self.pids, self._connections, self._bytes_shown = {}, {}, [0, 0]
        launcher = launcher_command(configuration.launcher, size, python)
        if not configuration.is_hierarchical:
            settings = {**settings, "engine": configuration.engine}
        self._resources = contextlib.ExitStack()
        # Not under tmp_path, which may be too long for a socket's address.
        self._directory = Path(self._resources.enter_context(tempfile.TemporaryDirectory()))
        self._listen("liveness")
        listener = self._listen("calls")
        script = [pooled_rank.__file__, self._directory, configuration.hosts[:size]]
        self._launcher = self._resources.enter_context(
            jobs.Started(
                [sys.executable, jobs.LOOPBACK, *launcher, *script],
                os.getcwd(),
                VARIABLES | as_environment(settings),
            )
        )
        with self._killed_on_failure():
            while len(self.pids) < size:
                self._accept(listener)
        # They join on their first call, so a short `timeout` does not count their start.
        self.call(size, do_nothing)

    def call(self, size, function, *args, is_last=False):
        """The results of `function(comm, *args)`. After the last call, each rank exits at once."""
        engine = self.configuration.engine_among(range(size))
        payload = dumps((run_among_first, (size, engine, function, args)))
        with self._killed_on_failure():
            for rank in range(size):
                with contextlib.suppress(ConnectionError):  # Collecting will find that it is gone.
                    self._connections[rank].send((sys.path, sys.argv, os.getcwd(), is_last))
                    self._connections[rank].send_bytes(payload)
            results = self._collect(size)
            if is_last and (code := self._launcher.finish().code):
                pytest.fail(f"the launcher exited with code {code}", pytrace=False)
        if is_last:
            self.kill()
        else:
            self._show_output()
        return results

    def close(self):
        """Ends the job as a program would, and fails unless that goes well."""
        self.call(self.size, do_nothing, is_last=True)

    def kill(self):
        if not self.is_alive:
            return
        self.is_alive = False
        with self._resources:
            # A rank whose launcher is gone dies when its liveness socket closes.
            family = descendants_of(self._launcher.pid) if self._launcher.poll() is None else []
            self._show_output()
            for pid in family:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        jobs.assert_gone([*family, *self.pids.values()])

    @contextlib.contextmanager
    def _killed_on_failure(self):
        try:
            yield
        except BaseException:
            self._show_stacks()
            self.kill()
            raise

    def _listen(self, name):
        listener = self._resources.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(str(self._directory / name))
        listener.listen(self.size)
        return listener

    def _accept(self, listener):
        while not wait([listener], 0.1):
            if (code := self._launcher.poll()) is not None:
                pytest.fail(f"the launcher exited early, with code {code}", pytrace=False)
        connection = self._resources.enter_context(Connection(listener.accept()[0].detach()))
        rank, pid = connection.recv()
        self._connections[rank], self.pids[rank] = connection, pid

    def _collect(self, size):
        busy = {self._connections[rank]: rank for rank in range(size)}
        results, failures = [None] * size, []
        while busy and (ready := wait(busy, SECONDS_FOR_OTHER_REPORTS if failures else None)):
            for connection in ready:
                rank = busy.pop(connection)
                try:
                    reply = connection.recv_bytes()
                except (EOFError, ConnectionError):
                    failures.append(f"Rank {rank} exited or was killed.")
                    continue
                if reply.startswith(pooled_rank.FAILED):
                    failures.append(f"Raised on rank {rank}:\n{reply[1:].decode()}")
                else:
                    results[rank] = pickle.loads(reply)
        if failures:
            failures.sort(key=lambda report: "\nrankmesh.PeerError" in report)
            pytest.fail("\n".join(failures), pytrace=False)
        return results

    def _show_output(self):
        """Hands pytest what the job has printed since the last call."""
        _, *outputs = self._launcher.so_far()
        streams = sys.stdout, sys.stderr
        for stream, output, shown in zip(streams, outputs, self._bytes_shown, strict=True):
            stream.write(output[shown:].decode(errors="replace"))
        self._bytes_shown = list(map(len, outputs))

    def _show_stacks(self):
        living = [rank for rank, pid in sorted(self.pids.items()) if jobs.state_of(pid)]
        for rank in living:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pids[rank], pooled_rank.SHOW_STACKS)
        time.sleep(0.3)
        for rank in living:
            stacks = (self._directory / str(rank)).read_text()
            if "in run_among_first" in stacks or "in world" in stacks:
                print(f"Rank {rank} was still here:\n{stacks}", file=sys.stderr)
