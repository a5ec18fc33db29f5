"""Posts what this rank is waiting for, and looks at the others' posts for a deadlock."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterable

from rankmesh import errors
from rankmesh._native import Process
from rankmesh.diagnostics.deadlock import Waiting, WaitState, find_deadlock, report_deadlock
from rankmesh.diagnostics.threads import all_blocked, stack_of
from rankmesh.diagnostics.wording import name_site
from rankmesh.engines.background import background
from rankmesh.engines.contract import Wait
from rankmesh.engines.shm import notes

_MOST_LISTED = 8  # Of the requests in one wait_any.


class Watch:
    def __init__(self, process: Process, slot: int, detect_deadlock: bool) -> None:
        self._process = process
        self._segment = process.segment
        self._slot = slot
        self._detects_deadlock = detect_deadlock
        self.disconnect()
        self.posted: tuple[WaitState, dict[int, tuple[int, int]]] = WaitState(), {}
        self._lock = threading.RLock()
        self._waits: dict[int, Wait] = {}
        self._wait_state = WaitState()
        # The state of affairs at the last posting, with its time and its count of calm passes.
        self._last: tuple[object, float, int] = (None, 0.0, 0)

    def disconnect(self) -> None:
        """A network sets these: its counts of frames, its search for deadlocks, and its status."""
        self.count_frames: Callable[[], dict[int, tuple[int, int]]] = dict
        self.search_all_hosts: Callable[[WaitState], None] | None = None
        self.ask_elsewhere: Callable[[], None] = lambda: None

    def update(self, wait: Wait) -> None:
        with self._lock:
            self._waits[threading.get_ident()] = wait
            self._post()
            if "looked_after" in self._wait_state and not self.verdict_since(wait.since):
                (self.search_all_hosts or self._search_this_host)(self._wait_state)
        if error := self.verdict_since(wait.since):
            raise error

    def leave(self) -> None:
        with self._lock:
            self._waits.pop(threading.get_ident(), None)
            self._post()

    def verdict_since(self, since: float | None = None) -> errors.DeadlockError | None:
        """The deadlock that this thread's wait, begun at `since`, was found to be part of."""
        if since is None:
            wait = self._waits.get(threading.get_ident())
            since = wait.since if wait else time.monotonic()
        verdict = notes.read_note(self._segment, self._segment.slot(self._slot).verdict)
        return errors.DeadlockError(verdict["report"]) if verdict.get("time", 0) > since else None

    def post_sample(self) -> None:
        package = os.path.dirname(errors.__file__) + os.sep
        frames = stack_of(threading.main_thread().ident)
        stack = [(frame.f_code.co_filename, frame.f_lineno) for frame in frames]
        outside = [site for site in stack if not site[0].startswith((package, "<frozen"))]
        # The program's own line says more than one deep inside a library.
        own = [site for site in outside if not site[0].startswith((sys.prefix, sys.base_prefix))]
        with self._lock:
            self._wait_state["sampled_at"] = time.monotonic()
            self._wait_state["running_at"] = name_site(*(own or outside or [("", 0)])[0])
            notes.post_wait_state(self._segment, self._slot, self._wait_state)

    def _post(self) -> None:
        before, waits = self._wait_state, self._waits.values()
        wait_state = self._wait_state = WaitState(
            waits=[row for wait in waits for row in _rows(wait)]
        )
        for key in ("sampled_at", "running_at"):
            if key in before:
                wait_state[key] = before[key]

        # Tasks count as part of every wait: their next step may be what a peer is waiting for.
        tasks = background.tasks
        transfers = [transfer for wait in waits for transfer in wait.transfers] + tasks
        leaves = [leaf for transfer in transfers for leaf in transfer.leaves()]
        blocked = (
            self._detects_deadlock
            and all(wait.endless for wait in waits)
            and not any(task.running for task in tasks)
            and not any(leaf.moves_unseen for leaf in leaves)
            and all_blocked(self._waits)
        )
        relays = {rank for leaf in leaves for rank in leaf.relays()}
        awaited = sorted(relays.union(*(transfer.awaited() for transfer in transfers)))
        counts = self.count_frames() if waits else {}
        calm_passes = self._process.calm_passes
        affairs = (
            self._process.busy_passes,
            counts,
            awaited,  # A peer that arrives just now shows here before any pass has seen it.
            [wait.since for wait in waits],
            [transfer.progress() for transfer in transfers],
        )
        now = time.monotonic()
        last_affairs, last_time, last_calm_passes = self._last
        self._last = affairs, now, self._process.calm_passes
        if waits and blocked:
            unchanged = affairs == last_affairs and "quiet_since" in before
            wait_state["awaited"] = awaited
            wait_state["quiet_since"] = before["quiet_since"] if unchanged else now
            # Of two passes that ended since the last posting, one also began after it.
            if unchanged and calm_passes >= last_calm_passes + 2:
                wait_state["looked_after"] = last_time
            elif unchanged:
                self._last = last_affairs, last_time, last_calm_passes
                wait_state["looked_after"] = before.get("looked_after", 0.0)
        self.posted = wait_state, counts
        notes.post_wait_state(self._segment, self._slot, wait_state)

    def _search_this_host(self, _: WaitState) -> None:
        segment = self._segment
        wait_states = find_deadlock(
            segment.slot(self._slot).rank,
            notes.ranks_of_job(segment),
            lambda rank: notes.read_wait_state(segment, segment.slot(rank).newest),
            time.monotonic(),
        )
        if wait_states:
            self.give_verdict(wait_states, report_deadlock(wait_states))

    def give_verdict(self, ranks: Iterable[int], report: str) -> None:
        verdict = notes.write_note(self._segment, {"time": time.monotonic(), "report": report})
        for rank in ranks:
            self._segment.slot(self._segment.slot(rank).newest).verdict = verdict


def _rows(wait: Wait) -> list[Waiting]:
    rows = []
    for transfer in wait.transfers[:_MOST_LISTED]:
        call, site = transfer.describe()
        rows.append(
            Waiting(
                call=call,
                communicator=transfer.engine.label,
                site=site,
                since=wait.since,
                awaited=transfer.awaited(),
                hint=transfer.hint(),
            )
        )
    return rows
