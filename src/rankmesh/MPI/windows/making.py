"""The four ways to make a window, and freeing one."""

from __future__ import annotations

import operator
from typing import Any

from rankmesh.comm.window_opening import UNBOUNDED, Part, open_window
from rankmesh.deferred import np
from rankmesh.MPI import constants as c
from rankmesh.MPI.comm.base import Comm
from rankmesh.MPI.datatypes.layout import Array
from rankmesh.MPI.exceptions import MPIException
from rankmesh.MPI.info import Info
from rankmesh.MPI.windows.state import WindowState, bytes_behind

_CALLS = {
    c.WIN_FLAVOR_CREATE: "Win.Create()",
    c.WIN_FLAVOR_ALLOCATE: "Win.Allocate()",
    c.WIN_FLAVOR_SHARED: "Win.Allocate_shared()",
    c.WIN_FLAVOR_DYNAMIC: "Win.Create_dynamic()",
}

# Other ranks may access a window until it is freed, whatever has become of its handles.
_open: set[WindowState] = set()


def make(flavor: int, memory_or_size: Any, disp_unit: int, info: Info, comm: Comm) -> WindowState:
    context, call = Comm._checked(comm)._live(), _CALLS[flavor]
    if context.is_inter:
        raise MPIException(c.ERR_COMM, f"{call} needs an intracommunicator")
    core, is_shared = context.core, flavor == c.WIN_FLAVOR_SHARED
    if is_shared and len(core._engine.ranks_on_host()) < core.size:
        problem = "needs ranks of one host, such as Split_type(COMM_TYPE_SHARED) gives"
        raise MPIException(c.ERR_RMA_SHARED, f"{call} {problem}")
    own: Array | None = None

    def make_part() -> Part:
        nonlocal own
        Info._checked(info)
        if (unit := operator.index(disp_unit)) <= 0:
            raise MPIException(c.ERR_DISP, f"disp_unit must be positive, not {unit}")
        if flavor == c.WIN_FLAVOR_DYNAMIC:
            return Part(call, UNBOUNDED, unit)
        if flavor == c.WIN_FLAVOR_CREATE:
            own = bytes_behind(memory_or_size)
            return Part(call, len(own), unit, own)
        if not 0 <= (size := operator.index(memory_or_size)) < UNBOUNDED:
            raise MPIException(c.ERR_SIZE, f"a window cannot have {size} bytes")
        return Part(call, size, unit)

    opened = open_window(core, make_part, is_contiguous=is_shared)
    local = opened.memory.view(core.rank) if own is None else own
    local = np.empty(0, np.uint8) if local is None else local
    state = WindowState(opened, flavor, local, local.ctypes.data if len(local) else 0)
    state.hints.update(info.items())
    if flavor == c.WIN_FLAVOR_DYNAMIC:
        from rankmesh.MPI.windows.attachments import Attachments

        state.attachments = Attachments(opened.comm, opened.memory)
    _open.add(state)
    return state


def free(state: WindowState) -> None:
    state.is_freed, state.epochs[-1] = True, 0
    try:
        state.opened.close()
    except BaseException:
        # The state stays listed with its memory, which a rank that has not come may be writing.
        if state.attachments:
            state.attachments.table._close(is_collective=False)
        raise
    _open.discard(state)
    if state.attachments:
        state.attachments.table.free()
    state.local, state.attachments = np.empty(0, np.uint8), None
