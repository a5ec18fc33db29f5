"""What the handles of one open file share."""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident

from rankmesh.comm.communicator import Communicator
from rankmesh.engines.shm.job import Job
from rankmesh.MPI import constants as c
from rankmesh.MPI.datatypes.predefined import BYTE
from rankmesh.MPI.errhandlers import ERRORS_RETURN
from rankmesh.MPI.exceptions import MPIException
from rankmesh.MPI.files import access
from rankmesh.MPI.files.agreement import Collective, Unchecked
from rankmesh.MPI.files.descriptor import Descriptor
from rankmesh.MPI.files.hints import Hints
from rankmesh.MPI.files.offsets import LARGEST_OFFSET
from rankmesh.MPI.files.reentry import guarded
from rankmesh.MPI.files.shared_pointer import SharedPointer
from rankmesh.MPI.files.view import View


class OpenFile:
    """Attributes:
    core: A communicator for this file's calls alone.
    pointer: This rank's own file pointer, in etypes of the view.
    split: The split collective that has begun, and how many bytes it has moved.
    busy_threads: Those that are moving its data or a pointer.
    """

    def __init__(
        self,
        core: Communicator,
        descriptor: Descriptor,
        amode: int,
        hints: Hints,
        shared_pointer: SharedPointer,
    ) -> None:
        self.core, self.descriptor, self.amode, self.hints = core, descriptor, amode, hints
        self.view = View(0, BYTE, BYTE, "native", self.is_writable)
        self.pointer, self.shared_pointer = 0, shared_pointer
        self.is_atomic = self.is_closed = False
        self.split: tuple[str, int] | None = None
        self.unchecked = Unchecked(core)
        self.errhandler = ERRORS_RETURN
        self.busy_threads: set[int] = set()
        engine = core._live()
        self._job = engine.origin if isinstance(engine.origin, Job) else None
        descriptor.timeout = engine.settings.timeout
        shared_pointer.limit_waits(descriptor.timeout)

    alone, together = access.alone, access.together
    ordered, without_waiting = access.ordered, access.without_waiting

    def check_caller(self) -> None:
        """A fork and a signal's handler share this rank's locks, so those cannot keep them out."""
        if self._job is not None:
            self._job.check_process()
        if self.busy_threads and get_ident() in self.busy_threads:
            raise MPIException(
                c.ERR_FILE_IN_USE,
                f"this thread is in the middle of another call on {self.descriptor.path!r}; "
                "a signal handler cannot use a File whose call it has interrupted",
            )

    @guarded
    def update_shared(self, change: Callable[[int], int], *, alone: bool = False) -> int:
        return self.shared_pointer.update(change, alone=alone)

    @guarded
    def reset_shared(self) -> None:
        self.shared_pointer.reset(0)

    @guarded
    def seek(self, offset: int, whence: int) -> None:
        with self.descriptor.mutex:
            self.pointer = self.sought(offset, whence, self.pointer)

    def collective(self, name: str) -> Collective:
        return Collective(self.core, name, self.unchecked.take_error())

    @property
    def is_writable(self) -> bool:
        return not self.amode & c.MODE_RDONLY

    def require_writable(self) -> None:
        if self.amode & c.MODE_RDONLY:
            raise MPIException(c.ERR_READ_ONLY, f"{self.descriptor.path!r} has MODE_RDONLY")

    def require_readable(self) -> None:
        if self.amode & c.MODE_WRONLY:
            raise MPIException(c.ERR_ACCESS, f"{self.descriptor.path!r} has MODE_WRONLY")

    def require_random_access(self) -> None:
        if self.amode & c.MODE_SEQUENTIAL:
            raise MPIException(
                c.ERR_UNSUPPORTED_OPERATION,
                "with MODE_SEQUENTIAL, a file is only read or written at the shared pointer",
            )

    def sought(self, offset: int, whence: int, current: int) -> int:
        """Where a seek leads."""
        if whence == c.SEEK_END:
            offset += self.view.index_at(self.descriptor.status().st_size)
        elif whence == c.SEEK_CUR:
            offset += current
        elif whence != c.SEEK_SET:
            detail = f"whence is MPI.SEEK_SET, MPI.SEEK_CUR or MPI.SEEK_END, not {whence}"
            raise MPIException(c.ERR_ARG, detail)
        if not 0 <= offset <= LARGEST_OFFSET:
            raise MPIException(c.ERR_ARG, f"a file pointer cannot move to {offset}")
        return offset
