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
        self._address = f"{self._directory.name}/socket"
        script = Path(__file__).with_name("fork_server.py")
        modules = MODULES + TORCH_MODULES * with_torch
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(self._address)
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
        return [sys.executable, "-S", forked_python.__file__, self._address]

    def start_process(self, command, environment, streams, pass_fds, directory, _leads_session):
        """In the place of the launcher's own. The new process is a child of this one."""
        descriptors = dict(enumerate(streams)) | {fd: fd for fd in pass_fds}
        arguments = command[1:], environment, directory or os.getcwd(), descriptors
        with adopting_orphans(), forked_python.request(self._address, *arguments, True) as server:
            parent, child = map(int, server.recv(32).split())
            jobs.wait_until(lambda: not jobs.state_of(parent), "the rank to be adopted")
            server.send(b"!")
        return child

    def close(self):
        self._process.kill()
        self._process.communicate()
        self._directory.cleanup()


def forking_workers(get_server):
    """Within this context, the ranks of `rm.launch` and of the `ranks` mark are forked."""
    start_fresh, worker_command = process_set.start_process, rank_command("worker")

    def start_process(command, *arguments):
        is_worker = list(command[:-1]) == worker_command
        return (get_server().start_process if is_worker else start_fresh)(command, *arguments)

    return mock.patch.object(process_set, "start_process", start_process)
