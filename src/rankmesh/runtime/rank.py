"""What a launcher runs in each process: the program, and then a report of how it failed.

The arguments are `script PATH ...`, `module NAME ...`, `worker FD` or `spawned NAME`. A program
runs in the real `__main__`, unlike with runpy's public calls, so that its threads and exit handlers
still find it there.
"""

import atexit
import os
import pkgutil
import runpy
import signal
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from typing import Any

from rankmesh._native import SeatState, Segment
from rankmesh.engines.shm import notes
from rankmesh.runtime.debugger import share_input
from rankmesh.runtime.ending import ending_for, is_success
from rankmesh.runtime.stray_mpi import Guard
from rankmesh.runtime.ticket import read_ticket


class Hooks:
    """Set once the program joins a job, whose modules are too heavy to import before."""

    def __init__(self, segment: Segment) -> None:
        self.segment = segment  # Then the job's own, which frees 72 MiB of address space.
        self.on_failure: Callable[[notes.Ending], None] = lambda ending: None
        self.on_exit: Callable[[], None] = lambda: None


hooks: Hooks | None = None  # None unless `main` is in charge of this process.


def _run_script(path: str) -> None:
    path = os.path.abspath(path)
    if pkgutil.get_importer(path):  # A directory or an archive.
        _run_module("__main__", path)
        return
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    loader, namespace = SourceFileLoader("__main__", path), vars(sys.modules["__main__"])
    namespace.update(__file__=path, __cached__=None, __loader__=loader)
    exec(compile(loader.get_data(path), path, "exec"), namespace)


def _run_module(name: str, home: str = "") -> None:
    sys.path.insert(0, home or os.getcwd())
    runpy._run_module_as_main(name, alter_argv=not home)  # type: ignore[attr-defined]


def _serve(fd: str) -> None:
    from rankmesh.runtime.worker import serve

    serve(int(fd))


def _run_spawned(_: str) -> None:
    from rankmesh.runtime.spawn import run_function

    run_function()


_RUNNERS: dict[str, Callable[[str], None]] = {
    "script": _run_script,
    "module": _run_module,
    "worker": _serve,
    "spawned": _run_spawned,
}


def _has_own_excepthook() -> bool:
    hook: Any = sys.excepthook
    while getattr(hook, "__module__", "") == "torch.distributed.distributed_c10d":
        # Each init_process_group wraps the hook, only to mark its lines with the rank.
        hook = hook.__closure__[hook.__code__.co_freevars.index("old_hook")].cell_contents
    return hook is not sys.__excepthook__


def main() -> None:
    global hooks
    ticket, pid = read_ticket(), os.getpid()
    if not ticket or os.getppid() != ticket.launcher:
        sys.exit(1)  # The launcher died before it could tie this process to itself.
    share_input(ticket.fd, ticket.seat)
    own = hooks = Hooks(Segment(ticket.fd))
    atexit.register(lambda: own.on_exit())  # First, so that it runs after the program's own.
    _, mode, *sys.argv = sys.argv
    try:
        try:
            with Guard(ticket.seat - ticket.first_seat, ticket.size):
                _RUNNERS[mode](sys.argv[0])
        except BaseException as error:
            # A peer's reaction to Ctrl-C can get here just ahead of this rank's own signal.
            if not is_success(error):
                signal.signal(signal.SIGINT, lambda *_: None)
            raise
    except BaseException as error:
        if os.getpid() != pid or is_success(error):
            raise
        exits, ending = isinstance(error, SystemExit), ending_for(error)
        if mode in ("worker", "spawned") and not exits:
            from rankmesh.runtime.pickling import pickle_error

            ending["pickled"] = pickle_error(error).hex()
        if not notes.record_ending(own.segment, ticket.seat, SeatState.failed, ending):
            raise  # A subprocess has had the seat, so the launcher will not hear of this.
        own.on_failure(ending)
        # The launcher prints the traceback, once for all ranks. A program's own hook still runs.
        if not exits and _has_own_excepthook():
            sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(ending["code"])
