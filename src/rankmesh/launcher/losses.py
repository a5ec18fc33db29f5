"""Watching a job that goes on after it has lost a rank, with or without a replacement."""

import math
import signal
import time
from collections.abc import Callable

from rankmesh._native import Segment, SlotState
from rankmesh.bootstrap.torch_variables import RESTART_VARIABLES
from rankmesh.engines.shm import notes
from rankmesh.engines.shm.notes import Ending
from rankmesh.launcher.process_set import ProcessSet
from rankmesh.launcher.supervisor import Supervisor


class LossSupervisor(Supervisor):
    pause = 0.02  # The survivors wait to hear how a rank has ended.

    def __init__(
        self,
        process_set: ProcessSet,
        announce: Callable[[int, Ending], None],
        grace: float,
        restart: Callable[[int, dict[str, str]], None] | None,
        max_restarts: int,
    ) -> None:
        """`restart(slot, variables)` starts a replacement. It is None if there are to be none."""
        super().__init__(process_set, announce, grace)
        self.losses: dict[int, Ending] = {}  # By slot.
        self._restart = restart
        self._max_restarts, self._restarts = max_restarts, 0
        self._ranks = process_set.slots
        self._dying: dict[int, float] = {}  # When each is killed, if it has not exited by then.
        self._dismissed: set[int] = set()
        self._newest_losses: dict[int, int] = {}  # Slots, by rank, until a replacement has joined.
        if restart:
            self._segment.replaceable = len(self._ranks) if max_restarts else -1

    @property
    def _segment(self) -> Segment:
        return self.process_set.segment

    def watch(self, satisfied: Callable[[], bool] = lambda: False) -> None:
        super().watch(satisfied)
        self._judge()

    def unrepaired(self) -> dict[int, Ending]:
        return {
            rank: self.losses[slot]
            for rank, slot in self._newest_losses.items()
            if (newest := self._segment.slot(rank).newest) == slot or newest in self._dismissed
        }

    def _is_stopping(self) -> bool:
        is_cut_off = self.process_set.screens[0].is_closed
        return bool(self.failures or self._signals or self._segment.abort_note or is_cut_off)

    def _survives(self, slot: int, ending: Ending) -> bool:
        if slot in self._dismissed:
            return True
        is_last_try = self._segment.slot(slot).rank != slot and self._segment.replaceable < 0
        if is_last_try or self._is_stopping():
            return False
        self.losses[slot] = ending
        self._newest_losses[self._segment.slot(slot).rank] = slot
        self._dying[slot] = time.monotonic() + self._grace
        return True

    def _collect_failures(self) -> None:
        self._handle_losses()
        while self.process_set.exits.keys() - self.ranks.keys():  # A replacement did not start.
            self.process_set.pump(0)  # It closes that one's pipes.
            self._handle_losses()
        if self._restarts and not self._dying:
            self._end_vain_waits()

    def _handle_losses(self) -> None:
        super()._collect_failures()
        process_set = self.process_set
        if self._is_stopping():
            self._stop_replacing()
        for slot, deadline in list(self._dying.items()):
            # Its files and ports are to be free for the replacement.
            if slot not in process_set.running:
                del self._dying[slot]
                self._see_off(slot)
            elif time.monotonic() >= deadline:
                self._dying[slot] = math.inf
                process_set.send_signal(signal.SIGKILL, [slot])

    def _stop_replacing(self) -> None:
        if self._restart:
            self._segment.replaceable = -1

    def _see_off(self, slot: int) -> None:
        process_set, segment, ending = self.process_set, self._segment, self.losses[slot]
        process_set.remove(slot)
        segment.reclaim(slot)
        rank = segment.slot(slot).rank
        cause, site = ending["cause"], ending.get("site", "")
        loss = f"rank {rank} {cause}" + f" ({site})" * (site not in cause)
        if rank >= segment.replaceable or segment.slot(slot).state is not SlotState.failed:
            is_spent = self._restart and self._restarts == self._max_restarts
            process_set.say(loss + "; no restart is left" * bool(is_spent))
            return
        assert self._restart
        self._restarts += 1
        process_set.say(f"{loss}; replacing it (restart {self._restarts} of {self._max_restarts})")
        counts = map(str, (self._restarts, self._max_restarts))
        variables = dict(zip(RESTART_VARIABLES, counts, strict=True))
        new = segment.add_replacement(rank)
        with process_set.reporting_start(new):
            self._restart(new, variables)
        if self._restarts == self._max_restarts:
            self._stop_replacing()

    def _end_vain_waits(self) -> None:
        """Replacements wait for a survivor's `repair`, and there may be no survivor."""
        segment, running = self._segment, list(self.process_set.running)
        for slot in running:
            place = segment.slot(slot)
            if place.rank == slot or place.world or place.state is not SlotState.running:
                return
        slots = [segment.slot(rank).newest for rank in self._ranks]
        if set(slots) <= set(running) - self._dismissed:
            world = notes.with_identity(notes.World(slots=slots, replaced=list(self._ranks)))
            notes.offer_world(segment, notes.write_note(segment, world))
            return
        for slot in set(running) - self._dismissed:
            self._dismissed.add(slot)
            self.process_set.send_signal(signal.SIGKILL, [slot])
            rank = segment.slot(slot).rank
            self.process_set.say(
                f"stopped the replacement of rank {rank}: no rank is left to repair"
            )

    def _choose_root(self, candidates: list[int]) -> None:
        """If the job ends of errors that only follow from a loss, that loss is its cause."""
        if self.root is None and candidates and all(self._is_secondary(s) for s in candidates):
            causes = [slot for slot in self._open_losses() if not self._is_secondary(slot)][:1]
            self.failures |= {slot: self.losses[slot] for slot in causes}
            candidates = causes or candidates
        super()._choose_root(candidates)

    def _is_secondary(self, slot: int) -> bool:
        return bool((self.failures.get(slot) or self.losses[slot]).get("secondary"))

    def _open_losses(self) -> list[int]:
        """Those that the job has not recovered from, with the likeliest root cause first."""
        last = set(self._newest_losses.values())
        return sorted(
            (slot for slot in self.losses if not self._segment.slot(slot).is_outlived),
            key=lambda slot: (
                self._is_secondary(slot),
                slot not in last,
                self.losses[slot]["time"],
            ),
        )

    def _judge(self) -> None:
        """The job has failed if no rank finished, or if one did not handle the loss of another."""
        if self.root is not None or self._signals or not (unrepaired := self.unrepaired()):
            return
        open_losses, segment = self._open_losses(), self._segment
        last = {self._newest_losses[rank] for rank in unrepaired}
        is_unhandled = any(map(self._is_secondary, last.intersection(open_losses)))
        states = {segment.slot(segment.slot(rank).newest).state for rank in self._ranks}
        if is_unhandled or SlotState.finished not in states:
            slot = [*open_losses, *last][0]
            self.failures[slot] = self.losses[slot]
            super()._choose_root([slot])
