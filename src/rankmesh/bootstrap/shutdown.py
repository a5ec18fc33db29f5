"""Leaving every job when the interpreter ends, and telling them of an uncaught exception."""

import atexit
import functools
import os
import sys
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Any, NoReturn

from rankmesh import _native
from rankmesh._native import SlotState
from rankmesh.bootstrap import exit_hooks
from rankmesh.bootstrap.ending import ending_for, is_interactive, is_success
from rankmesh.engines.background import background
from rankmesh.engines.network import progress_threads
from rankmesh.engines.shm.job import Job, joined
from rankmesh.engines.shm.notes import FINISHED, VANISHED, Ending, read_ending

after_leaving: list[Callable[[bool], None]] = []  # Each is told whether this process has failed.


def _own_jobs() -> list[Job]:
    return [job for job in joined if not job.process.forked]


def _leave_at_exit() -> None:
    trace = getattr(sys, "last_traceback", None)
    if trace and not trace.tb_frame.f_back and not is_interactive():  # Our hook was replaced.
        _fail(ending_for(sys.last_value or SystemExit(1)))
    jobs = _own_jobs()
    failures = [read_ending(job.segment, job.slot) for job in jobs if job.has_failed(job.slot)]
    try:
        if not failures:
            background.flush()
    finally:
        ending: Ending = failures[0] if failures else {"cause": FINISHED}
        for job in jobs:
            job.leave(SlotState.failed if failures else SlotState.finished, ending)
        _say_goodbye(ending)
    _see_out()
    for hook in after_leaving:
        hook(bool(failures))


def _fail(ending: Ending) -> None:
    for job in _own_jobs():
        job.leave(SlotState.failed, ending)
    _say_goodbye(ending)


def leave_transports() -> None:
    """Ahead of the exit, for a program that shuts MPI down itself."""
    background.flush()
    on_mpi = [
        progress_thread
        for progress_thread in progress_threads
        if progress_thread.transport.name == "mpi"
    ]
    for progress_thread in on_mpi:
        progress_thread.job.leave(SlotState.finished, {"cause": FINISHED})
        progress_thread.say_goodbye(FINISHED, 0)
    for progress_thread in on_mpi:
        progress_thread.see_out()


def _say_goodbye(ending: Ending) -> None:
    """To the ranks of every transport at once, which may be waiting on any of them."""
    for progress_thread in list(progress_threads):
        progress_thread.say_goodbye(ending.get("cause", VANISHED), ending.get("code", 0))


def _see_out() -> None:
    for progress_thread in list(progress_threads):
        progress_thread.see_out()


def _leave_as_child() -> None:
    """Runs as the target of a `multiprocessing.Process` ends, before its threads are joined."""
    error = sys.exc_info()[1]
    if error and not is_success(error):
        _fail(ending_for(error))
        _see_out()
    elif sum(not thread.daemon for thread in threading.enumerate()) == 1:
        _leave_at_exit()


_EXIT_CODE: Any = SystemExit.code


def _read_exit_code(error: SystemExit) -> Any:
    """Exit handlers are not told the exit code, but the interpreter reads it just before them."""
    code = _EXIT_CODE.__get__(error)
    if not sys._getframe().f_back and code not in (None, 0):
        _fail(ending_for(error))
    return code


@functools.cache
def notice_exit_codes() -> None:
    """A rank waits for the others at exit, so another project's launcher would not see it fail."""

    def exit(status: Any = None, /) -> NoReturn:  # The built-in one may make no exception object.
        raise SystemExit(*[] if status is None else [status])

    sys.exit = exit
    _native.set_builtin_attribute(SystemExit, "code", property(_read_exit_code, _EXIT_CODE.__set__))


def leave_when_exiting() -> None:
    _install_hooks(os.getpid())


@functools.cache
def _install_hooks(pid: int) -> None:
    # The children of multiprocessing may end with neither exit handlers nor the exception hook.
    if (multiprocessing := sys.modules.get("multiprocessing")) and multiprocessing.parent_process():
        multiprocessing.util.Finalize(None, _leave_as_child, exitpriority=-1000)
    if hooks := exit_hooks.installed:
        hooks.on_failure, hooks.on_exit = _fail, _leave_at_exit
        for job in _own_jobs():
            if job.supervised:
                hooks.segment = job.segment
        return
    atexit.register(_leave_at_exit)
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        jobs = [] if is_interactive() else _own_jobs()
        if not any(job.supervised for job in jobs):  # A launcher prints it, once for all ranks.
            previous(kind, error, trace)
        if jobs:
            _fail(ending_for(error))

    sys.excepthook = hook
