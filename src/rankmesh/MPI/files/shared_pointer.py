"""The shared file pointer: a number in a small file of its own, which changes under a lock.

That file loses its name before `Open` returns, so it goes with the ranks, however they end.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable

from rankmesh.MPI import constants as c
from rankmesh.MPI.exceptions import MPIException
from rankmesh.MPI.files import locks
from rankmesh.MPI.files.descriptor import Descriptor, system_call

_NBYTES = 8
_MARK = _NBYTES, _NBYTES + 1  # Rank 0 keeps this byte locked.


class SharedPointer:
    """That of a file with one rank, which needs no file."""

    def __init__(self) -> None:
        self._index, self._mutex = 0, threading.Lock()

    def update(self, change: Callable[[int], int], *, alone: bool = False) -> int:
        """Gives the old value. `alone` says that the other ranks wait in a collective call."""
        with self._mutex:
            old, self._index = self._index, change(self._index)
        return old

    def reset(self, index: int) -> None:
        self.update(lambda _: index, alone=True)

    def limit_waits(self, timeout: float | None) -> None:
        """It waits for no rank."""

    def close(self) -> None:
        """It holds nothing."""


class FilePointer(SharedPointer):
    """A file that cannot have one still opens. Only the calls that need it fail."""

    def __init__(self) -> None:
        self._descriptor: Descriptor | None = None
        self._problem = "rank 0 can make no file for it"

    def create(self, beside: Descriptor) -> str | None:
        """Gives its path. The temporary directory serves a read-only one, on one host."""
        directories = [os.path.dirname(beside.path)] * (beside.status().st_rdev == 0)
        for directory in [*directories, os.environ.get("TMPDIR") or "/tmp"]:
            path = os.path.join(os.path.abspath(directory), f".rankmesh-{os.urandom(12).hex()}")
            with contextlib.suppress(MPIException):
                self._descriptor = Descriptor(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
                return path
        return None

    def mark(self) -> None:
        """For the other ranks to find."""
        if (own := self._descriptor) and own.has_locks:
            system_call("lock", own.path, locks.acquire, own.number, *_MARK, True)

    def attach(self, path: str) -> MPIException | None:
        """Gives what has kept it from doing so."""
        try:
            self._descriptor = Descriptor(path, os.O_RDWR | os.O_NOFOLLOW)
        except MPIException as error:
            self._problem = f"it needs a directory that all ranks can write to: {error.detail}"
            return error
        return None

    def misses_mark(self) -> bool:
        """As where NFS or Lustre is mounted with locks that hold only within each host."""
        if (own := self._descriptor) is None or not own.has_locks:
            return False
        return not system_call("lock", own.path, locks.is_held, own.number, *_MARK)

    def distrust_locks(self) -> None:
        if self._descriptor:
            self._descriptor.has_locks = False

    def update(self, change: Callable[[int], int], *, alone: bool = False) -> int:
        if (descriptor := self._descriptor) is None:
            detail = f"this file has no shared pointer, as {self._problem}"
            raise MPIException(c.ERR_UNSUPPORTED_OPERATION, detail)

        if not alone:
            descriptor.require_locks("the shared pointer")

        def replace() -> int:
            stored = memoryview(bytearray(_NBYTES))
            descriptor.read(stored, 0)
            old = int.from_bytes(stored)
            if (new := change(old)) != old:
                descriptor.write(memoryview(new.to_bytes(_NBYTES)), 0)
            return old

        return descriptor.locked(0, _NBYTES, True, replace)

    def reset(self, index: int) -> None:
        if self._descriptor:
            super().reset(index)

    def limit_waits(self, timeout: float | None) -> None:
        if self._descriptor:
            self._descriptor.timeout = timeout

    def close(self) -> None:
        if self._descriptor:
            self._descriptor.close()
