"""Ranks that are forked from a process which has done its imports.

A fresh rank spends 2 s importing what the tests use, or 5 s with torch, and most tests take
milliseconds. A forked one is still a real process, under the real launcher or mpiexec.
"""

import contextlib
import ctypes
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import forked_python
import jobs

from rankmesh.bootstrap import main, worker
from rankmesh.bootstrap.commands import rank_command
from rankmesh.launcher import process_set

MODULES = ["numpy.random", "numpy.testing", "ml_dtypes", "pytest", "asyncio", "rankmesh.array"]
MODULES += [each.__name__ for each in (main, worker)]
TORCH_MODULES = ["torch.distributed"]
# These are read when a library loads. A process with threads could not be forked safely.
VARIABLES = {"OMP_NUM_THREADS": 1, "OPENBLAS_NUM_THREADS": 1, "PYTHONUNBUFFERED": 1}
PR_SET_CHILD_SUBREAPER = 36


@contextlib.contextmanager
def adopting_orphans():
    prctl = ctypes.CDLL(None).prctl
    assert prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1)) == 0
    try:
        yield
    finally:
        prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0))


class ForkServer:
    def __init__(self, with_torch):
        # Not under tmp_path, which may be too long for a socket's address.
        self._directory = tempfile.TemporaryDirectory()
        self.address = f"{self._directory.name}/socket"
        script = Path(__file__).with_name("fork_server.py")
        modules = MODULES + TORCH_MODULES * with_torch
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(self.address)
            listener.listen()
            self._process = subprocess.Popen(
                [sys.executable, "-P", script, str(listener.fileno()), *modules],
                stdin=subprocess.PIPE,
                env=jobs.environment(**VARIABLES),
                pass_fds=[listener.fileno()],
                process_group=0,
            )

    @property
    def python(self):
        """A command to put in the place of `sys.executable`, ahead of a script."""
        return [sys.executable, "-S", forked_python.__file__, self.address]

    @property
    def python_with_forked_ranks(self):
        """The same, for a script or a module that starts ranks itself."""
        return [*self.python, str(Path(__file__).with_name("forked_launcher.py"))]

    def close(self):
        self._process.kill()
        self._process.communicate()
        self._directory.cleanup()


def fork_rank(address, command, environment, streams, pass_fds, directory, _leads_session):
    """In the place of the launcher's `start_process`. The new process is a child of this one."""
    descriptors = dict(enumerate(streams)) | {fd: fd for fd in pass_fds}
    arguments = command[1:], environment, directory or os.getcwd(), descriptors
    with adopting_orphans(), forked_python.request(address, *arguments, True) as server:
        parent, child = map(int, server.recv(32).split())
        jobs.wait_until(lambda: not jobs.state_of(parent), "the rank to be adopted")
        server.send(b"!")
    return child


def is_worker_command(command):
    """Of a rank of `rm.launch` or of the `ranks` mark."""
    return list(command[:-1]) == rank_command("worker")


def forking_ranks(get_address, is_forked=is_worker_command):
    """A context in which the launcher forks the ranks of such commands."""
    start_fresh = process_set.start_process

    def start_process(command, *arguments):
        if is_forked(command):
            return fork_rank(get_address(), command, *arguments)
        return start_fresh(command, *arguments)

    return mock.patch.object(process_set, "start_process", start_process)
