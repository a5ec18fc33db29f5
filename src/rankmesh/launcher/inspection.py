"""Looking into a running job from outside, through /proc."""

import contextlib
import glob
import os
import time
from collections.abc import Iterator
from typing import NamedTuple

from rankmesh._native import Segment, SlotState
from rankmesh.diagnostics.deadlock import WaitState
from rankmesh.engines.shm import notes

_WAIT_FOR_ANSWERS = 1.0


class RankStatus(NamedTuple):
    """A rank has one of these for each call that it is waiting in."""

    rank: int
    pid: int
    doing: str
    seconds: float | None = None
    line: str = ""
    communicator: str = ""
    waits_for: tuple[int, ...] = ()


def _segments_of(pid: int) -> Iterator[tuple[int, str]]:
    for name in os.listdir(f"/proc/{pid}/fd"):
        path = f"/proc/{pid}/fd/{name}"
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(path) == "/memfd:rankmesh (deleted)":
                yield os.stat(path).st_ino, path


def _is_stopped(pid: int) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()[0] in (b"T", b"t")
    return False


def _describe(segment: Segment, index: int) -> list[RankStatus]:
    slot, now = segment.slot(index), time.monotonic()
    rank = slot.rank
    if slot.state is SlotState.elsewhere:
        return _describe_remote(rank, _posted_by(segment, index))
    if slot.state is SlotState.empty:
        return [RankStatus(rank, 0, "has not joined yet")]
    if slot.state is not SlotState.running:
        ending = notes.read_ending(segment, index)
        since = now - ending["time"] if ending else None
        return [RankStatus(rank, slot.pid, ending.get("cause", notes.VANISHED), since)]
    if rank != index and not slot.world:
        return [RankStatus(rank, slot.pid, "is a replacement, and waits for repair()")]
    wait_state = _posted_by(segment, index)
    return _doings(rank, slot.pid, wait_state, slot.last_call / 1e9, _is_stopped(slot.pid))


def _describe_remote(rank: int, wait_state: WaitState) -> list[RankStatus]:
    if not _is_fresh(wait_state):
        return [RankStatus(rank, 0, "is on another host, and does not answer")]
    if "ended" in wait_state:
        return [RankStatus(rank, 0, wait_state["ended"])]
    return _doings(rank, wait_state["pid"], wait_state, wait_state["last_call"], suspended=False)


def _posted_by(segment: Segment, slot: int) -> WaitState:
    wait_state: WaitState = notes.read_note(segment, segment.slot(slot).wait_state)
    return wait_state


def _is_fresh(wait_state: WaitState) -> bool:
    return time.monotonic() - wait_state.get("sampled_at", 0) < 2 * _WAIT_FOR_ANSWERS


def _doings(
    rank: int, pid: int, wait_state: WaitState, last_call: float, suspended: bool
) -> list[RankStatus]:
    now = time.monotonic()
    waits = [
        RankStatus(
            rank,
            pid,
            "suspended in " * suspended + wait["call"],
            now - wait["since"],
            wait["site"],
            wait["communicator"],
            tuple(wait["awaited"]),
        )
        for wait in wait_state.get("waits", [])
    ]
    line = wait_state["running_at"] if _is_fresh(wait_state) else ""
    doing = "suspended" if suspended else "computing"
    return waits or [RankStatus(rank, pid, doing, now - last_call, line)]


def _inspect(path: str) -> list[RankStatus]:
    with open(path, "r+b") as file:
        segment = Segment(file.fileno())
    slots = [segment.slot(rank).newest for rank in notes.ranks_of_job(segment)]
    asked_at = time.monotonic()
    silent = [slot for slot in slots if segment.slot(slot).state is SlotState.running]
    for slot in silent:
        segment.slot(slot).request_status()
    if silent:  # Those ask the ranks of other hosts.
        silent += [slot for slot in slots if segment.slot(slot).state is SlotState.elsewhere]
    while silent and time.monotonic() < asked_at + _WAIT_FOR_ANSWERS:
        time.sleep(0.01)
        silent = [s for s in silent if _posted_by(segment, s).get("sampled_at", 0) < asked_at]
    return [status for slot in slots for status in _describe(segment, slot)]


def inspect_jobs(pid: int | None) -> list[tuple[int, list[RankStatus]]]:
    """The jobs that a process is part of, or all of this user's, each with a process of it."""
    if pid is not None:
        return [(pid, _inspect(path)) for path in dict(_segments_of(pid)).values()]
    jobs = {}
    for other in sorted(int(os.path.basename(each)) for each in glob.glob("/proc/[0-9]*")):
        with contextlib.suppress(OSError, RuntimeError):  # It has ended, or is another version's.
            if os.stat(f"/proc/{other}").st_uid != os.getuid():
                continue
            for inode, path in _segments_of(other):
                if inode not in jobs:
                    jobs[inode] = other, _inspect(path)
    return list(jobs.values())
