"""Denying a process the copies through the kernel."""

import ctypes
import errno
import platform
import struct

READ, WRITE = {"x86_64": (310, 311), "aarch64": (270, 271)}[platform.machine()]


def deny(*calls):
    """A seccomp filter on all threads, as a container has: those system calls fail with EPERM."""
    load_number, jump_if_equal, give = 0x20, 0x15, 0x06
    steps = [(load_number, 0, 0, 0)]
    for number in calls:
        steps += [(jump_if_equal, 0, 1, number), (give, 0, 0, 0x50000 | errno.EPERM)]
    steps.append((give, 0, 0, 0x7FFF0000))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    libc, long = ctypes.CDLL(None), ctypes.c_long
    assert libc.prctl(38, long(1), long(0), long(0), long(0)) == 0  # No new privileges.
    seccomp = {"x86_64": 317, "aarch64": 277}[platform.machine()]
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    assert libc.syscall(long(seccomp), long(1), long(1), program) == 0
