"""Locks on a range of a file's bytes.

They belong to the open file description. A classic POSIX lock would end when the process closes any
other descriptor of the file. No holder waits for another rank, and the kernel releases the locks of
a process that dies, so only a stopped rank or a lock of the program's own makes a wait long.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import os
import re
import struct
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

# A holder that is no rank in a call may be waiting for this one.
SECONDS_FOR_OTHER_LOCKS = 30.0
_FIRST_PAUSE, _LONGEST_PAUSE = 20e-6, 1e-3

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


def acquire(
    number: int, low: int, high: int, exclusive: bool, timeout: float | None = None
) -> bool:
    """False if `timeout` has passed. It polls, since the kernel's own wait has no time limit."""
    kind = fcntl.F_WRLCK if exclusive else fcntl.F_RDLCK
    request, pause = _pack(kind, 0, low, high - low, 0), _FIRST_PAUSE
    began = examined = time.monotonic()
    while True:
        try:
            fcntl.fcntl(number, fcntl.F_OFD_SETLK, request)
            return True
        except (BlockingIOError, PermissionError):
            lock = _obstacle(number, kind, low, high)
        now = time.monotonic()
        if lock is not None:
            covers = lock.start <= low and (not lock.length or high <= lock.start + lock.length)
            if lock.pid == os.getpid() and lock.kind == fcntl.F_WRLCK and covers:
                return True  # The program's own lock keeps the other ranks out.
            if now - examined >= SECONDS_FOR_OTHER_LOCKS:
                if holder := _holder_if_no_peer(number, lock):
                    raise OSError(errno.EBUSY, f"{holder} keeps a lock of its own on it")
                examined = now
        if timeout and now - began >= timeout:
            return False
        if lock is not None:
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)


def _holder_if_no_peer(number: int, lock: _Lock) -> str | None:
    """None if it may be another rank in a call, which may be slow for any length of time."""
    if lock.pid > 0:
        return f"process {lock.pid}"
    if not lock.length:  # No call locks all the rest.
        return "some process"
    return "this process" if _is_held_here(number, lock) else None


def _is_held_here(number: int, lock: _Lock) -> bool:
    """Only /proc tells who has the lock of a description."""
    line = re.compile(rf"^lock:.* {lock.start} {lock.start + lock.length - 1}$", re.MULTILINE)
    for entry in Path("/proc/self/fdinfo").glob("*"):
        with contextlib.suppress(OSError):  # It has been closed meanwhile.
            if os.path.sameopenfile(number, int(entry.name)) and line.search(entry.read_text()):
                return True
    return False


def releaser(number: int, low: int, high: int) -> Callable[[], object]:
    """It runs no Python, so a signal's handler that raises cannot make it leave the lock held."""
    request = _pack(fcntl.F_UNLCK, 0, low, high - low, 0)
    return functools.partial(fcntl.fcntl, number, fcntl.F_OFD_SETLK, request)
