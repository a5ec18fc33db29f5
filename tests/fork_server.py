"""Imports modules once, and forks a Python for each request: fork_server.py FD MODULE...

It ends when its input does. `forking.py` starts it, and `forked_python.py` says how to ask.
"""

import contextlib
import ctypes
import fcntl
import gc
import importlib
import marshal
import os
import resource
import runpy
import select
import signal
import socket
import sys

from rankmesh.diagnostics import deadlock
from rankmesh.engines import waiting
from rankmesh.engines.network import deadlocks

MOST_BYTES, MOST_DESCRIPTORS = 2**20, 250
PIDFD_OPEN = 434  # The system call's number, since conda's Python has no `os.pidfd_open`.


def shorten_waits():
    """A deadlock is then found in 0.4 s. The product has no setting for these."""
    waits = [(deadlock, "_SETTLING_SECONDS"), (waiting, "_SLICE")]
    for module, name in [*waits, (deadlocks, "_QUIET_SECONDS"), (deadlocks, "_SECONDS_TO_LOOK")]:
        setattr(module, name, 0.4 * getattr(module, name))


def reap(*_):
    """Ignoring the signal would do that too, but their CPU time would go uncounted."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def serve(listener):
    """Returns only in a child, with the connection that it is to serve."""
    signal.signal(signal.SIGCHLD, reap)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection = listener.accept()[0]
        if not os.fork():
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return connection
        connection.close()
    os._exit(0)


def enter_network_of(pid):
    for kind in ("user", "net"):
        path = f"/proc/{pid}/ns/{kind}"
        if os.readlink(path) != os.readlink(f"/proc/self/ns/{kind}"):
            with open(path) as namespace:
                if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                    raise OSError(ctypes.get_errno(), f"cannot enter {path}")


def fork_for_launcher(connection):
    """Once this process has exited, the launcher adopts the child, and tells it to go on."""
    if child := os.fork():
        os.setpgid(child, child)
        connection.send(b"%d %d" % (os.getpid(), child))
        os._exit(0)
    if not connection.recv(1):
        os._exit(1)


def fork_for_stand_in(connection, descriptors):
    """This process stays to report the child's status, or to kill it if the stand-in dies."""
    if not (child := os.fork()):
        return
    for fd in descriptors:
        os.close(fd)
    exited = ctypes.CDLL(None).syscall(PIDFD_OPEN, child, 0)
    if connection in select.select([connection, exited], [], [])[0]:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    else:
        connection.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os._exit(0)


def renumber(descriptors, numbers):
    above = max(*descriptors, *numbers) + 1
    moved = [fcntl.fcntl(fd, fcntl.F_DUPFD, above) for fd in descriptors]
    for fd in descriptors:
        os.close(fd)
    for fd, number in zip(moved, numbers, strict=True):
        os.dup2(fd, number)
        os.close(fd)


def become_requested(connection):
    """Takes what a child of the client would inherit, and returns Python's arguments."""
    message, descriptors, *_ = socket.recv_fds(connection, MOST_BYTES, MOST_DESCRIPTORS)
    client, is_launcher, arguments, environment, directory, numbers = marshal.loads(message)
    enter_network_of(client)
    os.sched_setaffinity(0, os.sched_getaffinity(client))
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.prlimit(client, resource.RLIMIT_NOFILE))
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    with connection:
        if is_launcher:
            fork_for_launcher(connection)
        else:
            fork_for_stand_in(connection, descriptors)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    renumber(descriptors, numbers)
    return arguments


def run(arguments):
    if arguments[:2] == ["-P", "-c"]:
        sys.argv = ["-c", *arguments[3:]]
        exec(arguments[2], {})
    else:
        sys.argv = arguments
        sys.path.insert(0, os.path.dirname(os.path.realpath(arguments[0])))
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    listener = socket.socket(fileno=int(sys.argv[1]))
    gc.disable()
    for name in sys.argv[2:]:
        importlib.import_module(name)
    shorten_waits()
    gc.freeze()  # Or each child's collector would copy every page of the modules' objects.
    gc.enable()
    run(become_requested(serve(listener)))
