"""The system calls on an open file, whose errors come as MPI's."""

from __future__ import annotations

import errno
import fcntl
import os
import struct
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from rankmesh.MPI import constants as c
from rankmesh.MPI.datatypes.layout import Array
from rankmesh.MPI.exceptions import MPIException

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
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL)
_flock = struct.Struct("hhqqi4x").pack


def system_call(
    action: str, path: str, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs
) -> T:
    try:
        return function(*args, **kwargs)
    except OSError as error:
        if error.errno is None:  # A signal's handler has raised it.
            raise
        detail = f"cannot {action} {path!r}: {error.strerror}"
        raise MPIException(_CLASSES.get(error.errno, c.ERR_IO), detail) from None


class Descriptor:
    """Attributes:
    mutex: Keeps apart this process's threads, which the file's locks do not.
    """

    number = -1

    def __init__(self, path: str, flags: int, permissions: int = 0o666) -> None:
        self.path, self.mutex = path, threading.RLock()
        self.is_readable = flags & os.O_ACCMODE != os.O_WRONLY
        self._has_locks, self._is_locked, self._is_dirty = True, False, False
        # Without O_NONBLOCK, opening a named pipe would wait for its other end.
        self.number = system_call("open", path, os.open, path, flags | os.O_NONBLOCK, permissions)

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

    def read(self, into: Array | memoryview, offset: int) -> int:
        """Gives how many bytes it has read, which are too few only at the end of the file."""
        done = 0
        while done < len(into):
            rest: Any = [into[done:] if done else into]
            count = system_call("read", self.path, os.preadv, self.number, rest, offset + done)
            if not count:
                break
            done += count
        return done

    def write(self, data: Array | memoryview, offset: int) -> None:
        """One call writes less than 2 GiB, and a full disk fails only the one after a short one."""
        self._is_dirty = True
        while True:
            count = system_call("write", self.path, os.pwrite, self.number, data, offset)  # type: ignore[arg-type]
            if count == len(data):
                return
            if not count:
                raise MPIException(c.ERR_IO, f"{self.path!r} takes no more data at byte {offset}")
            data, offset = data[count:], offset + count

    def locked(self, low: int, high: int, exclusive: bool, action: Callable[[bool], T]) -> T:
        """Calls `action` under a lock on those bytes, and tells it whether there are locks at all.

        A lock that is held already must cover them. No holder may wait for another rank. The
        kernel releases the locks of a process that dies.
        """
        with self.mutex:
            if self._is_locked or not self._has_locks:
                return action(self._has_locks)
            try:
                self._is_locked = True
                kind = fcntl.F_WRLCK if exclusive or not self.is_readable else fcntl.F_RDLCK
                system_call("lock", self.path, self._set_lock, kind, low, high - low)
                return action(self._has_locks)
            finally:
                self._is_locked = False
                if self._has_locks:
                    system_call("unlock", self.path, self._set_lock, fcntl.F_UNLCK, low, high - low)

    def _set_lock(self, kind: int, offset: int, length: int) -> None:
        # A classic POSIX lock would end when the process closes any other descriptor of the file.
        try:
            fcntl.fcntl(self.number, fcntl.F_OFD_SETLKW, _flock(kind, 0, offset, length, 0))
        except OSError as error:
            if error.errno not in _NO_LOCKS or kind == fcntl.F_UNLCK:
                raise
            self._has_locks = False

    def no_locks(self, feature: str) -> MPIException:
        detail = f"{feature} needs locks, and the file system of {self.path!r} has none"
        return MPIException(c.ERR_UNSUPPORTED_OPERATION, detail)
