"""Opening and closing epochs. An access is complete when it returns, so none is waited for."""

from __future__ import annotations

from rankmesh.geometry import Group
from rankmesh.MPI import constants as c
from rankmesh.MPI.windows.state import (
    FENCED,
    HAS_POST,
    HAS_START,
    HOLDS_EXCLUSIVE,
    HOLDS_SHARED,
    LOCKED,
    LOCKED_ALL,
    PASSIVE,
    STARTED,
    WindowState,
)


def require_access(state: WindowState, call: str, rank: int) -> None:
    if not (state.epochs[rank] or state.epochs[-1] & FENCED):
        problem = f"no epoch is open on rank {rank}; call Fence, Lock, Lock_all or Start first"
        raise state.error(c.ERR_RMA_SYNC, call, problem)


def require_closed(state: WindowState, call: str, *, may_be_posted: bool = False) -> None:
    """That no epoch is open but a fence's."""
    if state.epochs[-1] & HAS_START:
        problem = "the epoch of Start is open; call Complete first"
    elif state.epochs[-1] & HAS_POST and not may_be_posted:
        problem = "the epoch of Post is open; call Wait first"
    elif state.epochs[0] & LOCKED_ALL:
        problem = "the epoch of Lock_all is open; call Unlock_all first"
    elif locked := [rank for rank in range(state.size) if state.epochs[rank]]:
        problem = f"rank {locked[0]} is locked; call Unlock first"
    else:
        return
    raise state.error(c.ERR_RMA_SYNC, call, problem)


def fence(state: WindowState, assertion: int) -> None:
    after = 0 if assertion & c.MODE_NOSUCCEED else FENCED
    require_closed(state, "Fence")
    state.memory.sync()
    state.comm.fence()
    state.memory.sync()
    state.epochs[-1] = after


def lock(state: WindowState, rank: int, lock_type: int, assertion: int) -> None:
    if lock_type not in (c.LOCK_SHARED, c.LOCK_EXCLUSIVE):
        problem = f"lock_type must be LOCK_EXCLUSIVE or LOCK_SHARED, not {lock_type!r}"
        raise state.error(c.ERR_LOCKTYPE, "Lock", problem)
    if (target := state.target("Lock", rank)) is None:
        return
    if state.epochs[target] & LOCKED:
        raise state.error(c.ERR_RMA_SYNC, "Lock", f"this rank has locked rank {target} already")
    if state.epochs[target] or state.epochs[-1] & HAS_START:
        require_closed(state, "Lock", may_be_posted=True)
    if assertion & c.MODE_NOCHECK:
        state.epochs[target] = LOCKED
        return
    is_shared = lock_type == c.LOCK_SHARED
    state.memory.locking("Lock", target, is_shared).__enter__()
    state.epochs[target] = LOCKED | (HOLDS_SHARED if is_shared else HOLDS_EXCLUSIVE)


def unlock(state: WindowState, rank: int) -> None:
    if (target := state.target("Unlock", rank)) is None:
        return
    if not (epoch := state.epochs[target]) & LOCKED:
        raise state.error(c.ERR_RMA_SYNC, "Unlock", f"no Lock of rank {target} is open")
    held = state.memory.locking("Unlock", target, bool(epoch & HOLDS_SHARED))
    state.epochs[target] = 0
    if epoch != LOCKED:
        held.__exit__(None, None, None)


def lock_all(state: WindowState, assertion: int) -> None:
    require_closed(state, "Lock_all", may_be_posted=True)
    holds = 0 if assertion & c.MODE_NOCHECK else HOLDS_SHARED
    if holds:
        state.memory.lock_all("Lock_all")
    state.epochs[:-1] = [LOCKED_ALL | holds] * state.size


def unlock_all(state: WindowState) -> None:
    if not (epoch := state.epochs[0]) & LOCKED_ALL:
        raise state.error(c.ERR_RMA_SYNC, "Unlock_all", "no Lock_all is open")
    state.epochs[:-1] = bytes(state.size)
    if epoch & HOLDS_SHARED:
        state.memory.unlock_all()


def flush(state: WindowState, call: str, rank: int) -> None:
    target = state.target(call, rank)
    if target is not None and not state.epochs[target] & PASSIVE:
        problem = f"rank {target} is not locked; call Lock or Lock_all first"
        raise state.error(c.ERR_RMA_SYNC, call, problem)


def flush_all(state: WindowState, call: str) -> None:
    if not any(epoch & PASSIVE for epoch in state.epochs[:-1]):
        raise state.error(c.ERR_RMA_SYNC, call, "no rank is locked; call Lock or Lock_all first")


def start(state: WindowState, group: Group) -> None:
    require_closed(state, "Start", may_be_posted=True)
    targets = _ranks_of(state, "Start", group)
    state.memory.take_news("Start", targets, is_post=True, may_wait=True)
    state.epochs[-1] = state.epochs[-1] & ~FENCED | HAS_START
    for target in targets:
        state.epochs[target] = STARTED


def complete(state: WindowState) -> None:
    if not state.epochs[-1] & HAS_START:
        raise state.error(c.ERR_RMA_SYNC, "Complete", "no Start is open")
    for target in range(state.size):
        if state.epochs[target]:
            state.epochs[target] = 0
            state.memory.tell("Complete", target, is_post=False)
    state.epochs[-1] &= ~HAS_START


def post(state: WindowState, group: Group) -> None:
    if state.epochs[-1] & HAS_POST:
        raise state.error(c.ERR_RMA_SYNC, "Post", "the epoch of Post is open; call Wait first")
    origins = _ranks_of(state, "Post", group)
    state.memory.sync()
    state.epochs[-1] |= HAS_POST
    for origin in origins:
        state.exposures[origin] = True
        state.memory.tell("Post", origin, is_post=True)


def end_exposure(state: WindowState, call: str, may_wait: bool) -> bool:
    """After an interruption the epoch is still open, and this may be called again."""
    if not state.epochs[-1] & HAS_POST:
        raise state.error(c.ERR_RMA_SYNC, call, "no Post is open")
    origins = [rank for rank, is_exposed in enumerate(state.exposures) if is_exposed]
    if not state.memory.take_news(call, origins, is_post=False, may_wait=may_wait):
        return False
    state.exposures[:] = bytes(state.size)
    state.epochs[-1] &= ~HAS_POST
    state.memory.sync()
    return True


def _ranks_of(state: WindowState, call: str, group: Group) -> list[int]:
    if (ranks := state.ranks_of(group)) is None:
        outside = list(group - state.comm.group)
        raise state.error(c.ERR_GROUP, call, f"world ranks {outside} are not in the window")
    return ranks
