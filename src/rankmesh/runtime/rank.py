"""What a launcher runs in each process: the program, and then a report of how it failed.

The arguments are `script PATH ...`, `module NAME ...` or `worker FD`.
"""

import os
import runpy
import sys
from collections.abc import Callable

from rankmesh._native import SeatState, Segment
from rankmesh.engines.shm import notes
from rankmesh.runtime.ending import ending_for
from rankmesh.runtime.ticket import read_ticket

# Whether `main` is in charge of this process, so that no exception hook is needed.
reports_errors = False


def _run_script(path: str) -> None:
    if not os.path.isdir(path):
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    runpy.run_path(os.path.abspath(path), run_name="__main__")


def _run_module(name: str) -> None:
    sys.path.insert(0, os.getcwd())
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def _serve(fd: str) -> None:
    from rankmesh.runtime.worker import serve

    serve(int(fd))


_RUNNERS: dict[str, Callable[[str], None]] = {
    "script": _run_script,
    "module": _run_module,
    "worker": _serve,
}


def _pickle_in_hex(error: BaseException) -> str:
    import cloudpickle

    try:
        return bytes(cloudpickle.dumps(error)).hex()
    except Exception:
        return ""


def main() -> None:
    global reports_errors
    reports_errors = True
    ticket, pid = read_ticket(), os.getpid()
    assert ticket
    segment = Segment(ticket.fd)
    _, mode, *sys.argv = sys.argv
    try:
        _RUNNERS[mode](sys.argv[0])
    except BaseException as error:
        exits = isinstance(error, SystemExit)
        if os.getpid() != pid or (isinstance(error, SystemExit) and not error.code):
            raise
        ending = ending_for(error)
        if mode == "worker" and not exits:
            ending["pickled"] = _pickle_in_hex(error)
        notes.record_ending(segment, ticket.seat, SeatState.failed, ending)
        if exits:
            raise
        # The launcher prints the traceback, once for all ranks. A program's own hook still runs.
        if sys.excepthook is not sys.__excepthook__:
            sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(ending["code"])
