"""Whether one rank could read another's memory with process_vm_readv."""

import errno
import os
import re
import subprocess
from pathlib import Path

from rankmesh.cli.survey.probe import ProbeError, answer_of, python

_TEXT = "rankmesh"

_OWNER = f"""
import ctypes, sys
text = ctypes.create_string_buffer(b"{_TEXT}")
print("\\naddress", ctypes.addressof(text), flush=True)
sys.stdin.read()
"""

_READER = f"""
import ctypes, sys
from ctypes import c_size_t, c_ulong
pid, address = map(int, sys.argv[2:])
copy = ctypes.create_string_buffer({len(_TEXT)})
local, remote = ((c_size_t * 2)(start, len(copy)) for start in (ctypes.addressof(copy), address))
libc = ctypes.CDLL(None, use_errno=True)
libc.process_vm_readv(pid, local, c_ulong(1), remote, c_ulong(1), c_ulong(0))
answer = copy.raw.decode("latin-1"), ctypes.get_errno()
"""


def _read_between_siblings() -> tuple[str, int]:
    """What was read, and errno. Yama lets a parent read its child, but ranks are siblings."""
    pipe = subprocess.PIPE
    with subprocess.Popen(python(_OWNER), stdin=pipe, stdout=pipe) as owner:
        for line in owner.stdout or ():
            if address := re.fullmatch(rb"address (\d+)\n", line):
                text, number = answer_of(_READER, str(owner.pid), address[1].decode())
                return text, number
    raise ProbeError("the process to be read did not start")


def likely_causes(number: int | None, proc: Path = Path("/proc")) -> list[str]:
    """Of a read that failed with this errno, or that never returned."""
    causes = []
    yama = proc / "sys/kernel/yama/ptrace_scope"
    if number == errno.EPERM and yama.exists() and (scope := int(yama.read_text())):
        causes.append(f"Yama's kernel.yama.ptrace_scope is {scope}, and siblings need 0")
    if re.search(rb"^Seccomp:\s+2", (proc / "self/status").read_bytes(), re.MULTILINE):
        causes.append("a seccomp filter is in force, as in a container without CAP_SYS_PTRACE")
    return causes


def find_obstacle() -> str | None:
    """Why direct reads fail, or None if they work."""
    try:
        text, number = _read_between_siblings()
    except ProbeError as error:
        return "; ".join([f"process_vm_readv: {error}", *likely_causes(None)])
    if text == _TEXT:
        return None
    failure = os.strerror(number) if number else "wrong bytes"
    return "; ".join([f"process_vm_readv: {failure}", *likely_causes(number)])
