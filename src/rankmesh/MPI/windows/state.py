"""What the handles of one window share, and how its errors are worded."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

from rankmesh._native import MpiWin, find_site
from rankmesh.deferred import np
from rankmesh.diagnostics.failures import name_failure
from rankmesh.diagnostics.wording import name_site
from rankmesh.MPI import constants as c
from rankmesh.MPI.buffers.addresses import BOTTOM
from rankmesh.MPI.buffers.exports import export
from rankmesh.MPI.entries import Described
from rankmesh.MPI.exceptions import MPIException

if TYPE_CHECKING:
    from rankmesh.comm.window_opening import OpenWindow
    from rankmesh.geometry import Group
    from rankmesh.MPI.datatypes.layout import Array
    from rankmesh.MPI.windows.attachments import Attachments

# The bits of `WindowState.epochs`, which native/mpi/windows.cpp repeats: of a target's entry,
LOCKED, LOCKED_ALL, STARTED, HOLDS_SHARED, HOLDS_EXCLUSIVE = 1, 2, 4, 8, 16
PASSIVE = LOCKED | LOCKED_ALL
FENCED, HAS_START, HAS_POST = 1, 2, 4  # and of the last.


def bytes_behind(memory: Any) -> Array:
    is_absent = memory is None or memory is BOTTOM
    return np.empty(0, np.uint8) if is_absent else export(memory, True).memory


class WindowState(Described):
    """Attributes:
    units: Each rank's displacement unit.
    epochs: For each target, how this rank may access it. One more is for the whole window.
    exposures: For each origin, whether the epoch that `Post` has opened is open to it.
    """

    def __init__(self, opened: OpenWindow, flavor: int, local: Array, base: int) -> None:
        self.opened = opened
        self.comm, self.memory, self.units = opened
        self.flavor, self.local, self.base = flavor, local, base
        self.size = self.comm.size
        self.epochs = bytearray(self.size + 1)
        self.exposures = bytearray(self.size)
        self.attachments: Attachments | None = None
        self.is_freed = False
        self.name = ""
        self.attributes: dict[Any, Any] = {}
        self.hints: dict[str, str] = {}
        self.errhandler: Any = None

    def describe(self) -> MpiWin | None:
        if self.is_freed or not (native := self.memory.native):
            return None
        tables = self.attachments.table._live().memory.native if self.attachments else None
        return MpiWin(native, self.epochs, self.exposures, self.comm.fence, self.units, tables)

    def ranks_of(self, group: Group) -> list[int] | None:
        """None unless all of its members are in the window."""
        members = self.comm.group
        return None if group - members else [members.index(each) for each in group]

    def error(self, code: int, call: str, problem: str) -> MPIException:
        own = self.comm.group[self.comm.rank]
        failed = name_failure(call, self.comm.name, name_site(*find_site()), own)
        return MPIException(code, f"{failed}: {problem}")

    def target(self, call: str, rank: int) -> int | None:
        """None for PROC_NULL."""
        if (number := operator.index(rank)) == c.PROC_NULL:
            return None
        if not 0 <= number < self.size:
            problem = f"the window has ranks 0 to {self.size - 1}, and not {number}"
            raise self.error(c.ERR_RANK, call, problem)
        return number
