"""Watching ranks until they end: which failure came first, and how long the others may go on."""

from __future__ import annotations

import math
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterable

from rankmesh._native import SlotState
from rankmesh.diagnostics.wording import name_ranks
from rankmesh.grace import GRACE_SECONDS
from rankmesh.launcher.output import PAUSE
from rankmesh.launcher.process_set import ProcessSet

TYPE_CHECKING = False  # Importing it from typing would delay every job.
if TYPE_CHECKING:
    from rankmesh.engines.shm.notes import Ending

_MOST_QUOTED = 3  # Of the errors of one type on the other ranks.


def describe_failure(rank: int, ending: Ending) -> str:
    text = ending.get("traceback")
    return f"rank {rank} " + (f"failed:\n{text}" if text else ending["cause"])


class Supervisor:
    pause = PAUSE  # Between two looks at the processes, if nothing happens.

    def __init__(
        self,
        process_set: ProcessSet,
        announce: Callable[[int, Ending], None],
        grace: float = GRACE_SECONDS,
    ) -> None:
        """`announce` is called once, with the root cause. SIGTERM gets a `grace` of its own."""
        self.process_set = process_set
        self.failures: dict[int, Ending] = {}
        self.forgiven: set[int] = set()  # Slots whose failures do not end the job.
        self.ranks: dict[int, int] = {}  # By slot. The segment may be gone when they are named.
        self.root: int | None = None
        self.abort: Ending = {}
        self._announce = announce
        self._grace = grace
        self._terminate_at = self._kill_at = math.inf
        self._terminated: list[int] = []
        self._signals: list[int] = []  # From outside.
        self._overdue: list[int] = []

    @property
    def output_timeout(self) -> float:
        """How long the output's reader may stall, once the ranks have ended."""
        if len(self._signals) > 1:
            return 0
        return max(self._grace, 1) if self._signals or self.failures else math.inf

    def forward(self, number: int) -> None:
        """Passes on a signal that asks the job to stop. Asked twice, it does not wait."""
        self._signals.append(number)
        self._stop(number)

    def _stop(self, number: int) -> None:
        self.process_set.send_signal(number)
        self.process_set.send_signal(signal.SIGCONT)
        self._kill_at = 0 if self._kill_at < math.inf else time.monotonic() + self._grace

    def watch(self, satisfied: Callable[[], bool] = lambda: False) -> None:
        """Returns when all ranks have ended, or while none has failed, when `satisfied`."""
        process_set = self.process_set
        self._collect_failures()  # A process may have failed to start.
        while process_set.running and time.monotonic() < self._kill_at:
            process_set.pump(self.pause)
            if not self._terminated:
                self._collect_failures()
            if not self.failures and satisfied():
                return
            is_due = self._terminate_at <= time.monotonic() < self._kill_at
            if process_set.running and not self._terminated and is_due:
                self._terminated = list(process_set.running)
                self._choose_root(list(self.failures))
                self._stop(signal.SIGTERM)
        self._overdue = list(process_set.running)
        self._choose_root(list(self.failures))

    def _collect_failures(self) -> None:
        segment = self.process_set.segment
        for slot in range(len(self.ranks), segment.slot_count):
            self.ranks[slot] = segment.slot(slot).rank
        for slot in sorted(self.ranks.keys() - self.failures.keys() - self.forgiven):
            if segment.slot(slot).state is SlotState.failed:
                from rankmesh.engines.shm.notes import read_ending

                ending = read_ending(segment, slot)
            elif self.process_set.exits.get(slot, {}).get("code"):  # It failed while exiting.
                ending = self.process_set.exits[slot] | {"time": time.monotonic()}
            else:
                continue
            if self._survives(slot, ending):
                self.forgiven.add(slot)
            else:
                self.failures[slot] = ending
        if self.failures:
            self._terminate_at = min(self._terminate_at, time.monotonic() + self._grace)
            self._choose_root([s for s, each in self.failures.items() if not each.get("secondary")])
        for ending in self.failures.values():
            if ending.get("aborts") and not self.abort:
                self.abort = ending
                self._kill_at = min(self._kill_at, time.monotonic() + 0.2)

    def _survives(self, slot: int, ending: Ending) -> bool:
        """Whether the job goes on after this failure."""
        return False

    def _name(self, slots: Iterable[int]) -> str:
        return name_ranks(self.ranks.get(slot, slot) for slot in slots)

    def _choose_root(self, candidates: list[int]) -> None:
        if self.root is None and candidates:
            self.root = min(candidates, key=lambda slot: self.failures[slot]["time"])
            self.process_set.pump(0)  # What it printed last comes ahead of its error.
            self._announce(self.ranks[self.root], self.failures[self.root])

    def unrepaired(self) -> dict[int, Ending]:
        """By rank, the losses that the job has outlived, and no replacement has made up for."""
        return {}

    def name_killed(self) -> str | None:
        """A line on the ranks that outlasted their grace after one signal from outside."""
        if not self._overdue or len(self._signals) != 1 or self.abort:
            return None
        name = signal.Signals(self._signals[0]).name
        return (
            f"killed {self._name(self._overdue)}, still running {self._grace:g} s after {name}; "
            "`rankmesh run --grace SECONDS` gives a handler longer"
        )

    def aftermath(self) -> list[str]:
        """A line for each distinct thing that happened to the other ranks."""
        return [*self._consequences(), *filter(None, [self.name_killed()])]

    def _consequences(self) -> list[str]:
        if self.root is None or self.failures[self.root].get("aborts"):
            return []
        root_cause = self.failures[self.root]["cause"]
        root_kind = root_cause.partition(":")[0]
        others = {slot: each for slot, each in sorted(self.failures.items()) if slot != self.root}
        causes = {ending["cause"] for ending in others.values()}
        wordings = Counter(cause.partition(":")[0] for cause in causes)
        groups: dict[str, list[int]] = {}
        for slot, ending in others.items():
            cause = ending["cause"]
            kind = cause.partition(":")[0]
            # A secondary error only repeats the root cause, in each rank's own words.
            repeats = ending.get("secondary") or kind == root_kind == "raised TimeoutError"
            if cause != root_cause and (repeats or wordings[kind] > _MOST_QUOTED):
                cause = f"then {kind}"
            groups.setdefault(cause, []).append(slot)
        lines = [
            f"{self._name(slots)} {'failed in the same way' if cause == root_cause else cause}"
            for cause, slots in groups.items()
        ]
        if stopped := set(self._terminated) - self.failures.keys():
            lines.append(f"stopped {self._name(stopped)}, still running {self._grace:g} s later")
        return lines
