"""Locks on a range of a file's bytes.

They belong to the open file description. A classic POSIX lock would end when the process closes any
other descriptor of the file. No holder waits for another rank, and the kernel releases the locks of
a process that dies, so a wait for one of them ends.
"""

from __future__ import annotations

import errno
import fcntl
import os
import struct
import time
from typing import NamedTuple

# The holder of a classic lock is no rank in a call, and may be waiting for this one.
SECONDS_FOR_OTHER_LOCKS = 30.0

_UNSUPPORTED = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL)
_FLOCK = struct.Struct("hhqqi4x")
_pack = _FLOCK.pack


class _Lock(NamedTuple):
    kind: int
    whence: int
    start: int
    length: int  # 0 for all the rest.
    pid: int  # Not positive unless it is a classic lock on this host.


def _obstacle(number: int, kind: int, low: int, high: int) -> _Lock | None:
    answer = fcntl.fcntl(number, fcntl.F_OFD_GETLK, _pack(kind, 0, low, high - low, 0))
    lock = _Lock(*_FLOCK.unpack(answer))
    return None if lock.kind == fcntl.F_UNLCK else lock


def are_supported(number: int) -> bool:
    try:
        is_held(number, 0, 1)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        return False
    return True


def is_held(number: int, low: int, high: int) -> bool:
    """Through another description."""
    return _obstacle(number, fcntl.F_WRLCK, low, high) is not None


def acquire(number: int, low: int, high: int, exclusive: bool) -> None:
    kind = fcntl.F_WRLCK if exclusive else fcntl.F_RDLCK
    request, deadline = _pack(kind, 0, low, high - low, 0), None
    while True:
        try:
            fcntl.fcntl(number, fcntl.F_OFD_SETLK, request)
            return
        except (BlockingIOError, PermissionError):
            lock = _obstacle(number, kind, low, high)
        if lock is None or lock.pid <= 0:
            fcntl.fcntl(number, fcntl.F_OFD_SETLKW, request)
            return
        covers = lock.start <= low and (not lock.length or high <= lock.start + lock.length)
        if lock.pid == os.getpid() and lock.kind == fcntl.F_WRLCK and covers:
            return  # The program's own lock keeps the other ranks out.
        deadline = deadline or time.monotonic() + SECONDS_FOR_OTHER_LOCKS
        if time.monotonic() >= deadline:
            raise OSError(errno.EBUSY, f"process {lock.pid} keeps a lock of its own on it")
        time.sleep(0.002)


def release(number: int, low: int, high: int) -> None:
    fcntl.fcntl(number, fcntl.F_OFD_SETLK, _pack(fcntl.F_UNLCK, 0, low, high - low, 0))
