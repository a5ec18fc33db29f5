"""The system calls on an open file, whose errors come as MPI's."""

from __future__ import annotations

import errno
import os
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from rankmesh import errors
from rankmesh.MPI import constants as c
from rankmesh.MPI.datatypes.layout import Array
from rankmesh.MPI.exceptions import MPIException
from rankmesh.MPI.files import locks

P = ParamSpec("P")
T = TypeVar("T")

_CLASSES = {
    errno.ENOENT: c.ERR_NO_SUCH_FILE,
    errno.EEXIST: c.ERR_FILE_EXISTS,
    errno.EROFS: c.ERR_READ_ONLY,
    errno.ENOSPC: c.ERR_NO_SPACE,
    errno.EDQUOT: c.ERR_QUOTA,
    errno.ENOMEM: c.ERR_NO_MEM,
    **dict.fromkeys([errno.EACCES, errno.EPERM], c.ERR_ACCESS),
    **dict.fromkeys([errno.EBUSY, errno.ETXTBSY], c.ERR_FILE_IN_USE),
    **dict.fromkeys([errno.EISDIR, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG], c.ERR_BAD_FILE),
}


def _translated(error: OSError, action: str, path: str) -> Exception:
    if error.errno is None:  # A timeout, or a signal's handler has raised it.
        return error
    detail = f"cannot {action} {path!r}: {error.strerror}"
    return MPIException(_CLASSES.get(error.errno, c.ERR_IO), detail)


def system_call(
    action: str, path: str, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs
) -> T:
    try:
        return function(*args, **kwargs)
    except OSError as error:
        raise _translated(error, action, path) from None


class Descriptor:
    """Attributes:
    mutex: Keeps apart this process's threads, which the file's locks do not.
    has_locks: Whether a lock keeps out all ranks. If not, none is taken.
    timeout: The most seconds that it waits for a lock.
    """

    number = -1
    timeout: float | None = None

    def __init__(self, path: str, flags: int, permissions: int = 0o666) -> None:
        self.path, self.mutex = path, threading.RLock()
        self.is_readable = flags & os.O_ACCMODE != os.O_WRONLY
        self._is_locked = self._is_dirty = False
        # Without O_NONBLOCK, opening a named pipe would wait for its other end.
        self.number = system_call("open", path, os.open, path, flags | os.O_NONBLOCK, permissions)
        self.has_locks = system_call("lock", path, locks.are_supported, self.number)

    def close(self) -> None:
        number, self.number = self.number, -1
        if number >= 0:
            system_call("close", self.path, os.close, number)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.number >= 0:
            close(self.number)

    def status(self) -> os.stat_result:
        return system_call("examine", self.path, os.fstat, self.number)

    def truncate(self, size: int) -> None:
        self._is_dirty = True
        system_call("resize", self.path, os.ftruncate, self.number, size)

    def allocate(self, size: int) -> None:
        if size:
            self._is_dirty = True
            system_call("allocate space for", self.path, os.posix_fallocate, self.number, 0, size)

    def sync(self) -> None:
        with self.mutex:
            if self._is_dirty and self.status().st_rdev == 0:  # Devices refuse it.
                system_call("sync", self.path, os.fsync, self.number)
            self._is_dirty = False

    def read(self, into: Any, offset: int) -> int:
        """Gives how many bytes it has read, which are too few only at the end of the file."""
        try:
            done = count = os.preadv(self.number, [into], offset)
            while count and done < into.nbytes:
                done += (count := os.preadv(self.number, [_bytes(into)[done:]], offset + done))
        except OSError as error:
            raise _translated(error, "read", self.path) from None
        return done

    def write(self, data: Any, offset: int) -> None:
        """One call writes less than 2 GiB, and a full disk fails only the one after a short one."""
        self._is_dirty = True
        try:
            while (count := os.pwrite(self.number, data, offset)) < data.nbytes:
                if not count:
                    raise OSError(errno.EIO, f"it takes no more data at byte {offset}")
                data, offset = _bytes(data)[count:], offset + count
        except OSError as error:
            raise _translated(error, "write", self.path) from None

    def locked(
        self, low: int, high: int, exclusive: bool, action: Callable[..., T], *args: object
    ) -> T:
        """Calls `action` under a lock on those bytes. One that is held already must cover them."""
        with self.mutex:
            if self._is_locked or not self.has_locks:
                return action(*args)
            release = locks.releaser(self.number, low, high)
            try:
                try:
                    self._is_locked = True
                    exclusive = exclusive or not self.is_readable
                    if not locks.acquire(self.number, low, high, exclusive, self.timeout):
                        raise errors.TimeoutError(
                            f"timed out after {self.timeout:g} s waiting for a lock on bytes "
                            f"{low} to {high - 1} of {self.path!r}"
                        )
                    return action(*args)
                finally:
                    self._is_locked = False
                    release()
            except OSError as error:
                raise _translated(error, "lock", self.path) from None

    def write_run(self, data: Array, offset: int) -> None:
        """The shared lock keeps a sieved write from undoing it."""
        self.locked(offset, offset + data.nbytes, False, self.write, data, offset)

    def require_locks(self, feature: str) -> None:
        if not self.has_locks:
            detail = f"{feature} needs locks that all ranks see, and {self.path!r} has none"
            raise MPIException(c.ERR_UNSUPPORTED_OPERATION, detail)


def _bytes(data: Array | memoryview) -> Any:
    return data if isinstance(data, memoryview) else data.view("u1")
