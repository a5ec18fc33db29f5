"""What MPI says of itself and of the process. Importing the adapter has joined the job already."""

import functools
import os
import threading
import time
from _socket import gethostname  # `socket`, which only passes it on, takes 3 ms to import.
from typing import Any

import rankmesh
from rankmesh.bootstrap.commands import MAX_RANKS
from rankmesh.bootstrap.cores import usable_cores
from rankmesh.bootstrap.launch_info import read_launch_info
from rankmesh.bootstrap.spawned import job_of, parent
from rankmesh.MPI import constants as c
from rankmesh.MPI.buffers.addresses import BUFFER_AUTOMATIC
from rankmesh.MPI.completion.activity import Activity
from rankmesh.MPI.completion.requests import Request, started
from rankmesh.MPI.completion.under_way import catch_up
from rankmesh.MPI.context import Context
from rankmesh.MPI.exceptions import MPIException

__all__ = [
    "Attach_buffer",
    "Detach_buffer",
    "Finalize",
    "Flush_buffer",
    "Get_library_version",
    "Get_processor_name",
    "Get_version",
    "Iflush_buffer",
    "Init",
    "Init_thread",
    "Is_finalized",
    "Is_initialized",
    "Is_thread_main",
    "Pcontrol",
    "Query_thread",
    "Wtick",
    "Wtime",
    "get_vendor",
]


class _Process:
    is_initialized = True
    is_finalized = has_left_parent = False
    buffer: Any = None


process = _Process()
Wtime = time.monotonic
Get_processor_name = gethostname


def Wtick() -> float:
    return time.get_clock_info("monotonic").resolution


def Get_version() -> tuple[int, int]:
    return c.VERSION, c.SUBVERSION


def get_vendor() -> tuple[str, tuple[int, ...]]:
    return "rankmesh", tuple(map(int, rankmesh.__version__.split(".")[:3]))


def Get_library_version() -> str:
    return f"rankmesh {rankmesh.__version__}"


def Query_thread() -> int:
    return c.THREAD_MULTIPLE


def Is_thread_main() -> bool:
    return threading.current_thread() is threading.main_thread()


def Pcontrol(level: int) -> None:
    """There is no profiler to control."""


def Init_thread(required: int = c.THREAD_MULTIPLE) -> int:
    process.is_initialized = True
    return Query_thread()


def Init() -> None:
    Init_thread()


def Finalize() -> None:
    from rankmesh.MPI.comm.communicators import COMM_SELF, COMM_WORLD

    if process.is_finalized:
        raise MPIException(c.ERR_OTHER, "Finalize has been called before")
    for comm in (COMM_SELF, COMM_WORLD):
        comm._delete_attributes()
    catch_up()
    COMM_WORLD._live().free()  # Ranks that still wait for this one are told so.
    process.is_finalized = True


def Is_initialized() -> bool:
    return process.is_initialized


def Is_finalized() -> bool:
    return process.is_finalized


@functools.cache
def _parent() -> Context | None:
    core = parent()
    return Context(core) if core else None


def parent_context() -> Context | None:
    return None if process.has_left_parent else _parent()


def forget_parent(context: Context) -> None:
    process.has_left_parent |= context is _parent()


def universe_size() -> int | None:
    """A process for each usable core, and room for at least one more. None if none can spawn."""
    own = rankmesh.world()
    if own.engine != "shm":
        return None
    # The launcher has bound this rank to its own share of its cores.
    job = job_of(own)
    cpus = os.sched_getaffinity(launch.launcher if (launch := read_launch_info()) else 0)
    return max(min(job.settings.cores or usable_cores(cpus), MAX_RANKS), own.size + 1)


def attached(current: Any, buf: Any) -> Any:
    """A buffered send keeps a copy of its own, so the buffer is only held and given back."""
    from rankmesh.MPI.buffers.byte_buffer import buffer

    if current is not None:
        raise MPIException(c.ERR_BUFFER, "a buffer is attached already")
    if buf is None or buf is BUFFER_AUTOMATIC:
        return BUFFER_AUTOMATIC
    if (memory := buffer(buf)).readonly:
        raise BufferError("the buffer to attach is read-only")
    return memory


def Attach_buffer(buf: Any) -> None:
    process.buffer = attached(process.buffer, buf)


def Detach_buffer() -> Any:
    buf, process.buffer = process.buffer, None
    return buf


def Flush_buffer() -> None:
    """No message is ever in the buffer."""


def Iflush_buffer() -> Request:
    return started(Activity())


class BufferHolder:
    """The same calls on a communicator or a session, whose state has a `buffer`."""

    def Attach_buffer(self: Any, buf: Any) -> None:
        self._live().buffer = attached(self._live().buffer, buf)

    def Detach_buffer(self: Any) -> Any:
        state = self._live()
        buf, state.buffer = state.buffer, None
        return buf

    Flush_buffer = staticmethod(Flush_buffer)
    Iflush_buffer = staticmethod(Iflush_buffer)
