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

from rankmesh._native import Segment, SlotState
from rankmesh.bootstrap import exit_hooks
from rankmesh.bootstrap.debugger import share_input
from rankmesh.bootstrap.ending import ending_for, is_success
from rankmesh.bootstrap.launch_info import read_launch_info
from rankmesh.bootstrap.stray_mpi import Guard
from rankmesh.engines.shm import notes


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
    from rankmesh.bootstrap.worker import serve

    serve(int(fd))


def _run_spawned(_: str) -> None:
    from rankmesh.bootstrap.spawned import run_function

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
    launch_info, pid = read_launch_info(), os.getpid()
    if not launch_info or os.getppid() != launch_info.launcher:
        sys.exit(1)  # The launcher died before it could tie this process to itself.
    share_input(launch_info.fd, launch_info.first_slot + launch_info.rank)
    own = exit_hooks.installed = exit_hooks.Hooks(Segment(launch_info.fd))
    atexit.register(lambda: own.on_exit())  # First, so that it runs after the program's own.
    _, mode, *sys.argv = sys.argv
    try:
        try:
            with Guard(launch_info.rank, launch_info.size):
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
            from rankmesh.bootstrap.pickling import pickle_error

            ending["pickled"] = pickle_error(error).hex()
        if not notes.record_ending(own.segment, launch_info.slot, SlotState.failed, ending):
            raise  # A subprocess took the slot, so the launcher will not hear of this.
        own.on_failure(ending)
        # The launcher prints the traceback, once for all ranks. A program's own hook still runs.
        if not exits and _has_own_excepthook():
            sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(ending["code"])
