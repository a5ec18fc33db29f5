"""Lets pdb read the job's input on any rank, one rank at a time.

It adapts `pdb.Pdb` when that is imported, and so serves `breakpoint()`, `pdb.set_trace()`, a post
mortem and `torch.distributed.breakpoint()` alike. The turn is a lock on the job's shared file.
"""

from __future__ import annotations

import fcntl
import io
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

TYPE_CHECKING = False  # Importing it from typing would delay every job.
if TYPE_CHECKING:
    from typing import Any, TextIO

INPUT_VARIABLE = "RANKMESH_INPUT"  # The descriptor of the job's input.
_TURN = (1, 1)  # The length and start of the lock. The trace's writer locks byte 0.


def is_prompting(job_fd: int) -> bool:
    """Whether another process of the job has the turn."""
    try:
        fcntl.lockf(job_fd, fcntl.LOCK_SH | fcntl.LOCK_NB, *_TURN)
    except BlockingIOError:
        return True
    fcntl.lockf(job_fd, fcntl.LOCK_UN, *_TURN)
    return False


class _Lines(io.TextIOBase):
    """Never reads ahead, since the next line may be another rank's."""

    def __init__(self, fd: int, own: TextIO | None) -> None:
        self._file = io.FileIO(fd, closefd=False)
        self._own = own  # On rank 0, this may have read ahead.

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        line = self._file.readline(size).decode(errors="replace")
        return line or (self._own.readline(size) if self._own else "")


class _Finder:
    def __init__(self, input_fd: int, job_fd: int, rank: int) -> None:
        self._input_fd, self._job_fd, self._rank = input_fd, job_fd, rank

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name == "pdb" else None
        if not spec or spec.origin != os.path.join(os.path.dirname(os.__file__), "pdb.py"):
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            self.adapt(module)

        loader.exec_module = exec_module
        return spec

    def adapt(self, pdb: ModuleType) -> None:
        plain = pdb.Pdb.interaction

        def interaction(debugger: Any, *args: Any, **keywords: Any) -> Any:
            stdin, prompt = sys.stdin, debugger.prompt
            if not debugger.use_rawinput or isinstance(stdin, _Lines):  # It has its own input.
                return plain(debugger, *args, **keywords)
            fcntl.lockf(self._job_fd, fcntl.LOCK_EX, *_TURN)
            try:
                sys.stdin = _Lines(self._input_fd, stdin)
                debugger.prompt = f"rank {self._rank} {prompt}"
                debugger.nosigint = True  # Ctrl-C stops the job.
                return plain(debugger, *args, **keywords)
            finally:
                sys.stdin, debugger.prompt = stdin, prompt
                fcntl.lockf(self._job_fd, fcntl.LOCK_UN, *_TURN)

        pdb.Pdb.interaction = interaction


def share_input(job_fd: int, rank: int) -> None:
    input_fd = int(os.environ.pop(INPUT_VARIABLE))
    os.set_inheritable(input_fd, False)
    finder = _Finder(input_fd, job_fd, rank)
    sys.meta_path.insert(0, finder)
    if pdb := sys.modules.get("pdb"):
        finder.adapt(pdb)
