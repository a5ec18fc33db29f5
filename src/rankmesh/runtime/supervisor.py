"""Watching a crew until it ends: which failure came first, and how long the others may go on."""

import math
import signal
import time
from collections.abc import Callable

from rankmesh._native import SeatState
from rankmesh.diagnostics.wording import name_ranks
from rankmesh.engines.shm import notes
from rankmesh.runtime.crew import Crew

# How long survivors get to handle a failure, and then to react to SIGTERM.
GRACE_SECONDS = 3.0
_TERMINATION_SECONDS = 2.0


class Supervisor:
    def __init__(self, crew: Crew, announce: Callable[[int, notes.Ending], None]) -> None:
        """`announce` is called once, with the root cause."""
        self.crew = crew
        self.failures: dict[int, notes.Ending] = {}
        self.root: int | None = None
        self._announce = announce
        self._terminate_at = self._kill_at = math.inf
        self._terminated: list[int] = []

    def forward(self, number: int) -> None:
        """Passes on a signal that asks the job to stop. Asked twice, it does not wait."""
        self.crew.send_signal(number)
        self.crew.send_signal(signal.SIGCONT)
        self._kill_at = 0 if self._kill_at < math.inf else time.monotonic() + GRACE_SECONDS

    def watch(self, satisfied: Callable[[], bool] = lambda: False) -> None:
        """Returns when all ranks have ended, or while none has failed, when `satisfied`."""
        crew = self.crew
        while crew.running and time.monotonic() < self._kill_at:
            crew.pump()
            if not self._terminated:
                self._collect_failures()
            if not self.failures and satisfied():
                return
            if crew.running and not self._terminated and time.monotonic() >= self._terminate_at:
                self._terminated = list(crew.running)
                self._choose_root(list(self.failures))
                self.forward(signal.SIGTERM)
        self._choose_root(list(self.failures))

    def _collect_failures(self) -> None:
        segment = self.crew.segment
        for seat in range(segment.seat_count):
            if seat in self.failures:
                continue
            if segment.seat(seat).state is SeatState.failed:
                self.failures[seat] = notes.read_ending(segment, seat)
            elif self.crew.exits.get(seat, {}).get("code"):  # It failed while exiting.
                self.failures[seat] = self.crew.exits[seat] | {"time": time.monotonic()}
        if self.failures:
            self._terminate_at = min(self._terminate_at, time.monotonic() + GRACE_SECONDS)
            self._choose_root([s for s, each in self.failures.items() if not each.get("secondary")])
        if any(ending.get("aborts") for ending in self.failures.values()):
            self._kill_at = min(self._kill_at, time.monotonic() + 0.2)

    def _choose_root(self, candidates: list[int]) -> None:
        if self.root is None and candidates:
            self.root = min(candidates, key=lambda seat: self.failures[seat]["time"])
            self.crew.pump(0)  # What it printed last comes ahead of its error.
            self._announce(self.root, self.failures[self.root])

    def aftermath(self) -> list[str]:
        """A line for each distinct thing that happened to the other ranks."""
        if self.root is None or self.failures[self.root].get("aborts"):
            return []
        root_cause = self.failures[self.root]["cause"]
        groups: dict[str, list[int]] = {}
        for seat, ending in self.failures.items():
            if seat != self.root:
                # A secondary error only repeats the root cause, in each rank's own words.
                cause = ending["cause"]
                if ending.get("secondary") and cause != root_cause:
                    cause = f"then {cause.partition(':')[0]}"
                groups.setdefault(cause, []).append(seat)
        lines = [
            f"{name_ranks(seats)} {'failed in the same way' if cause == root_cause else cause}"
            for cause, seats in groups.items()
        ]
        if stopped := set(self._terminated) - self.failures.keys():
            lines.append(f"{name_ranks(stopped)} had not ended {GRACE_SECONDS:g} s later: stopped")
        return lines
