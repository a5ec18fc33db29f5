"""This process's membership of one shared-memory job."""

import contextlib
import os
import signal
import sys
import time
import weakref
from collections.abc import Callable, Sequence
from typing import NoReturn

from rankmesh import errors
from rankmesh._native import Algorithm, Process, Segment, SlotState
from rankmesh.buffers.dtypes import Array
from rankmesh.diagnostics.threads import ServiceThread
from rankmesh.engines.contract import Wait
from rankmesh.engines.shm import notes, timeline
from rankmesh.engines.shm.watch import Watch
from rankmesh.settings import Settings

# A launcher takes a moment to record which signal killed a process.
_WAIT_FOR_CAUSE = 0.5


class SlotTaken(Exception):
    pass


class Job:
    """Leaves the job when the last of its communicators is dropped."""

    def __init__(self, fd: int, slot: int, settings: Settings, *, supervised: bool = False) -> None:
        nodes, caches, cores = map(int, (settings.topology or "0x0x0").split("x"))
        try:
            process = Process.join(
                fd,
                slot,
                settings.chunk_bytes or 0,
                settings.unexpected_bytes,
                settings.pool_bytes,
                settings.streams,
                settings.zero_copy,
                supervised,
                settings.cores or nodes * caches * cores,
                Algorithm[settings.algorithm or "automatic"],
                caches,
                cores,
            )
        except BlockingIOError:
            raise _no_thread(fd, slot) from None
        if process is None:
            raise SlotTaken
        self.process = process
        self.segment = process.segment
        self.slot = slot
        self.rank = self.segment.slot(slot).rank  # In the world. A replacement's slot is another.
        self.settings = settings
        self.supervised = supervised
        self.hears_causes = supervised  # Someone records how each process ends.
        self.watch = Watch(process, slot, settings.detect_deadlock)
        self._causes_due: dict[int, float] = {}
        # Ends the other hosts' ranks too, where there are any.
        self.abort_elsewhere: Callable[[int], object] = lambda code: None
        self.tracer = None
        if settings.trace:
            self.tracer = timeline.open_tracer(self.segment, slot, settings.trace)
        status_thread = _StatusThread(self.segment, slot, self.watch)
        try:
            status_thread.start()
        except RuntimeError:
            raise _no_thread(fd, slot) from None
        weakref.finalize(self, _drop, process, slot, supervised, status_thread).atexit = False
        joined.add(self)

    def leave(self, state: SlotState, ending: notes.Ending) -> None:
        _leave(self.process, self.slot, self.supervised, state, ending)

    def abort(self, code: int) -> NoReturn:
        ending = notes.Ending(cause=f"called abort({code})", code=code, aborts=True)
        flush_output()
        self.segment.post_abort(notes.write_note(self.segment, ending))
        try:
            self.leave(SlotState.failed, ending)  # First, so that no peer's exit seems the cause.
            self.abort_elsewhere(code)
        finally:
            for slot in range(self.segment.slot_count):
                if slot != self.slot:
                    self.segment.slot(slot).request_status()
            os._exit(code)

    def ranks_of(self, slots: Sequence[int]) -> Sequence[int]:
        return [self.segment.slot(s).rank for s in slots] if self.segment.replaceable else slots

    def has_failed(self, slot: int) -> bool:
        return self.segment.slot(slot).state is SlotState.failed

    def heard_of(self) -> set[int]:
        """The processes whose end has been raised in a call of this one."""
        return set(self._causes_due)

    def fate_of(self, slot: int) -> str | None:
        """What became of a process, or None while it runs."""
        place = self.segment.slot(slot)
        if place.state in (SlotState.empty, SlotState.elsewhere, SlotState.running):
            return None
        _follow_abort(self.segment)
        deadline = self._causes_due.setdefault(slot, time.monotonic() + _WAIT_FOR_CAUSE)
        while self.hears_causes and not place.cause and time.monotonic() < deadline:
            time.sleep(0.002)
        return notes.read_ending(self.segment, slot).get("cause", notes.VANISHED)

    def report_wait(self, wait: Wait) -> None:
        # A rank of another job, whose wait state is out of sight, could end the wait.
        foreign = any(each.engine.origin is not self for each in wait.transfers)
        self.watch.update(wait._replace(endless=False) if foreign else wait)

    def allocate_in_pool(self, nbytes: int) -> Array:
        self.check_process()
        ceiling = self.settings.pool_bytes
        block = self.process.allocate_in_pool(nbytes) if nbytes <= ceiling else None
        if block is None:
            raise MemoryError(
                f"the shared pool has no gap of {nbytes} bytes: pool_bytes is {ceiling}, "
                f"of which {self.process.unused_pool_bytes} are unused"
            )
        return block

    def check_process(self) -> None:
        if self.process.forked:
            raise errors.Error(
                f"this communicator belongs to rank {self.rank}, and this process is a fork of "
                "that rank; only the process that joined a job can communicate in it"
            )


joined: "weakref.WeakSet[Job]" = weakref.WeakSet()


def _no_thread(fd: int, slot: int) -> errors.Error:
    from rankmesh.diagnostics.limits import too_many_threads

    problem = too_many_threads(Segment(fd).slot_count)
    return errors.Error(f"rank {slot} cannot start a thread: {problem}")


def _leave(
    process: Process, slot: int, supervised: bool, state: SlotState, ending: notes.Ending
) -> None:
    if process.forked:
        return
    segment = process.segment
    notes.record_ending(segment, slot, state, ending)
    # With no launcher to do it, the last to leave writes the trace. So does one that fails, since
    # whoever started the others may now kill them.
    if segment.slot(slot).trace and not supervised:
        states = {segment.slot(other).state for other in range(segment.slot_count)}
        if state is SlotState.failed or SlotState.running not in states:
            timeline.write_timeline(segment)


def _drop(process: Process, slot: int, supervised: bool, status_thread: "_StatusThread") -> None:
    if not process.forked:
        _leave(process, slot, supervised, SlotState.finished, {"cause": "has left the job"})
        status_thread.dismiss()
        process.close()


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()


def _follow_abort(segment: Segment) -> None:
    if ending := notes.read_note(segment, segment.abort_note):
        flush_output()
        os._exit(ending["code"])


class _StatusThread(ServiceThread):
    """Sleeps until `rankmesh status` asks where the program is, or a peer aborts the job."""

    def __init__(self, segment: Segment, slot: int, watch: Watch) -> None:
        super().__init__(name="rankmesh-status_thread", daemon=True)
        self._segment = segment
        self._slot = segment.slot(slot)
        self._watch = watch
        self._dismissed = False

    def run(self) -> None:
        # A signal that came to this thread would not wake the main one.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        answered = 0
        while True:
            answered = self._slot.wait_for_status_request(answered)
            if self._dismissed:
                return
            _follow_abort(self._segment)
            self._watch.post_sample()
            self._watch.ask_elsewhere()

    def dismiss(self) -> None:
        self._dismissed = True
        self._slot.request_status()
