"""Keeps each rank's trace events in the job's shared file, where they outlive the rank."""

import contextlib
import fcntl
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator

from rankmesh._native import Segment, SlotState
from rankmesh.diagnostics.trace import Tracer, rank_events, write_trace
from rankmesh.engines.shm import notes

_LOG_BYTES = 2**40  # Of a sparse file.


def open_tracer(segment: Segment, slot: int, path: str) -> Tracer:
    """A rank's log is a line with the trace's path, and then a line per event."""
    position = start = segment.allocate(_LOG_BYTES)
    lock = threading.Lock()

    def append(line: bytes) -> None:
        nonlocal position
        with lock:
            position += os.pwrite(segment.fd, line + b"\n", position)

    append(json.dumps(path).encode())
    segment.slot(slot).trace = start
    return Tracer(segment.slot(slot).rank, append)


def _read_log(segment: Segment, slot: int) -> Iterator[bytes]:
    position, rest = segment.slot(slot).trace, b""
    while block := os.pread(segment.fd, 2**20, position).partition(b"\0")[0]:
        position += len(block)
        *lines, rest = (rest + block).split(b"\n")
        yield from lines


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # It may be on the same full disk.
        print(f"rankmesh: {text}", file=sys.stderr, flush=True)


def write_timeline(segment: Segment, say: Callable[[str], None] = _say) -> None:
    """Writes the trace file, if any rank has asked for one. Failing to does not fail the job."""
    slots = [slot for slot in range(segment.slot_count) if segment.slot(slot).trace]
    if not slots:
        return

    def events() -> Iterator[bytes]:
        for slot in slots:
            ending = notes.read_ending(segment, slot)
            if not ending and segment.slot(slot).state is SlotState.vanished:
                ending = {"time": time.monotonic(), "cause": notes.VANISHED}
            rank = segment.slot(slot).rank
            yield from rank_events(rank, (ending["time"], ending["cause"]) if ending else None)
            log = _read_log(segment, slot)
            next(log)
            yield from log

    path = json.loads(next(_read_log(segment, slots[0])))
    fcntl.lockf(segment.fd, fcntl.LOCK_EX, 1)  # Several ranks may fail at once.
    try:
        write_trace(path, events())
    except OSError as error:
        say(f"could not write the trace to {path!r}: {error.strerror}")
    finally:
        fcntl.lockf(segment.fd, fcntl.LOCK_UN, 1)
