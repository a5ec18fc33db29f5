"""What the processes of a job write for each other in its shared file, beside their traffic.

The launcher imports this, so it needs no NumPy.
"""

import json
import os
import time
import zlib
from typing import Any, TypedDict, TypeVar

from rankmesh._native import Segment, SlotState
from rankmesh.diagnostics.deadlock import WaitState

FINISHED = "has finished"  # The cause of an ending that is no failure.
VANISHED = "exited or was killed"  # All that is known of a process that nobody has spoken for.


class Ending(TypedDict, total=False):
    """How a process ended."""

    cause: str  # Completes "rank 3 ...".
    time: float
    code: int
    traceback: str
    site: str  # The line that raised.
    pickled: str  # The exception, in hexadecimal.
    secondary: bool  # It only reacted to what happened to another rank.
    aborts: bool


class World(TypedDict, total=False):
    """A communicator that takes the place of one that has lost ranks."""

    slots: list[int]
    replaced: list[int]  # Its ranks that are new.
    identity: str  # In hexadecimal.
    name: str


W = TypeVar("W", bound=World)


def _write(segment: Segment, offset: int, data: bytes) -> None:
    head = len(data).to_bytes(8, "little") + zlib.crc32(data).to_bytes(4, "little")
    os.pwrite(segment.fd, head + data, offset)


def write_note(segment: Segment, content: object) -> int:
    """Returns its offset."""
    data = json.dumps(content).encode()
    offset = segment.allocate_note(12 + len(data))
    _write(segment, offset, data)
    return offset


def read_note(segment: Segment, offset: int) -> Any:
    """Empty if there is none, or if it is just being rewritten."""
    if offset <= 0:
        return {}
    head = os.pread(segment.fd, 12, offset)
    data = os.pread(segment.fd, int.from_bytes(head[:8], "little"), offset + 12)
    intact = data and zlib.crc32(data) == int.from_bytes(head[8:], "little")
    return json.loads(data) if intact else {}


def ranks_of_job(segment: Segment) -> list[int]:
    """Each is also the slot of its first process."""
    return [slot for slot in range(segment.slot_count) if segment.slot(slot).rank == slot]


def post_wait_state(segment: Segment, slot: int, wait_state: WaitState) -> None:
    place = segment.slot(slot)
    if not place.wait_state:
        place.wait_state = segment.allocate(Segment.WAIT_STATE_BYTES)
    _write(segment, place.wait_state, json.dumps(wait_state).encode())


def read_wait_state(segment: Segment, slot: int) -> WaitState:
    place = segment.slot(slot)
    wait_state: WaitState = (
        read_note(segment, place.wait_state) if place.state is SlotState.running else {}
    )
    return wait_state


def record_ending(segment: Segment, slot: int, state: SlotState, ending: Ending) -> bool:
    """The first one recorded stands. False if there already was one."""
    if segment.slot(slot).cause:
        return False
    segment.vacate(slot, state, write_note(segment, {"time": time.monotonic()} | ending))
    return True


def read_ending(segment: Segment, slot: int) -> Ending:
    ending: Ending = read_note(segment, segment.slot(slot).cause)
    return ending


def with_identity(world: W) -> W:
    world["identity"] = os.urandom(32).hex()
    return world


def offer_world(segment: Segment, offset: int) -> list[int]:
    """To the replacements in that `World`. Returns the slots of those that have taken another.

    Every member does this, so none is left waiting if some die meanwhile.
    """
    world: World = read_note(segment, offset)
    slots = [world["slots"][rank] for rank in world.get("replaced", ())]
    for slot in slots:
        segment.slot(slot).offer_world(offset)
    return [slot for slot in slots if segment.slot(slot).world != offset]
