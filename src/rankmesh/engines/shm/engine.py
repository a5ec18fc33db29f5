"""The engine of ranks that share a host."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from rankmesh._native import SlotState, Team
from rankmesh.diagnostics.failures import Breakage, breakage_for
from rankmesh.engines.contract import Engine, Regrouped, Transfer
from rankmesh.engines.shm import notes
from rankmesh.engines.shm.consensus import Round
from rankmesh.engines.shm.job import Job
from rankmesh.engines.shm.recovery import Recovery
from rankmesh.engines.shm.team_engine import TeamEngine
from rankmesh.engines.shm.transfer import native_operations


class ShmEngine(TeamEngine):
    name = "shm"
    team: Team

    def __init__(
        self,
        job: Job,
        slots: Sequence[int],
        identity: bytes,
        source: Team | None = None,
        is_successor: bool = False,
    ) -> None:
        """It is revoked with its `source`, or if it succeeds that, with the source's ancestors."""
        super().__init__(job, tuple(slots))
        self.team = self.message_team = Team(job.process, identity, slots, source, is_successor)

    def wait(self, leaves: Sequence[Transfer[Any]], seconds: float, eager: bool) -> None:
        self.job.check_process()
        if leaves and isinstance(leaves[0], Round):
            leaves[0].wait(seconds, eager)
        elif (operations := native_operations(leaves)) is not None:
            self.job.process.wait_any(operations, seconds, eager)

    def derive(self, ranks: Sequence[int], identity: bytes) -> Engine:
        self.job.check_process()
        return ShmEngine(self.job, [self.slots[rank] for rank in ranks], identity, self.team)

    def revoke(self, reason: BaseException) -> None:
        self.break_with(breakage_for(reason, self.job.rank))

    def break_with(self, note: Breakage) -> None:
        self.team.break_with(notes.write_note(self.job.segment, note))

    def revoke_with_derived(self, note: Breakage) -> None:
        self.job.check_process()
        self.team.revoke(self.team.revoked or notes.write_note(self.job.segment, note))

    @property
    def is_revoked(self) -> bool:
        return bool(self.team.revoked)

    def lost_members(self) -> dict[int, str]:
        job, failed = self.job, (SlotState.failed, SlotState.vanished)
        gone = [rank for rank, s in enumerate(self.slots) if job.segment.slot(s).state in failed]
        causes = {rank: job.fate_of(self.slots[rank]) or "" for rank in gone}
        return {rank: cause for rank, cause in causes.items() if cause != notes.FINISHED}

    @cached_property
    def _recovery(self) -> Recovery:
        return Recovery(self)

    def check_can_recover(self, call: str) -> None:
        pass

    def agree(self, flags: int) -> int:
        return self._recovery.agree(self, flags)

    def regroup(self, replaces: bool) -> Regrouped:
        regrouped = take_world(self.job, self._recovery.regroup(self, replaces), self.team)
        regrouped.engine.descend_from(self, is_successor=True)
        return regrouped

    def free(self) -> None:
        vars(self).pop("_recovery", None)
        self.team.release()

    def ranks_on_host(self) -> Sequence[int]:
        return range(self.size)


def take_world(job: Job, world: notes.World, predecessor: Team | None = None) -> Regrouped:
    identity = bytes.fromhex(world["identity"])
    engine = ShmEngine(job, world["slots"], identity, predecessor, is_successor=True)
    engine.label = world.get("name", engine.label)
    return Regrouped(engine, identity, tuple(world.get("replaced", ())))
