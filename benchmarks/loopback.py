"""Run a command in a new network namespace that has only loopback.

    python benchmarks/loopback.py COMMAND [ARGS...]

MPI launchers listen on every interface and probe each for a fabric. In here they find none, and
nothing outside can reach them. This needs neither root nor `ip`.
"""

import ctypes
import fcntl
import os
import socket
import struct
import sys
from pathlib import Path

CLONE_NEWUSER = 0x10000000
CLONE_NEWNET = 0x40000000
SIOCSIFFLAGS = 0x8914
IFF_UP = 1


def enter() -> None:
    """Move this process, which must have one thread, into the new namespace."""
    unshare = ctypes.CDLL(None, use_errno=True).unshare
    uid, gid = os.geteuid(), os.getegid()
    if unshare(CLONE_NEWNET):
        # Without privileges it takes a user namespace too, in which we keep our ids.
        if unshare(CLONE_NEWUSER | CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
        Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    try:
        enter()
    except OSError as error:
        sys.exit(f"cannot make a network namespace: {error.strerror}")
    os.execvp(sys.argv[1], sys.argv[1:])
