"""The engine of ranks that share a host."""

from collections.abc import Sequence
from typing import Any

from rankmesh._native import Team
from rankmesh.diagnostics.failures import Breakage, breakage_for
from rankmesh.engines.contract import Engine, Transfer
from rankmesh.engines.shm import notes
from rankmesh.engines.shm.job import Job
from rankmesh.engines.shm.team_engine import TeamEngine
from rankmesh.engines.shm.transfer import native_operations


class ShmEngine(TeamEngine):
    name = "shm"
    team: Team

    def __init__(self, job: Job, members: Sequence[int], identity: bytes) -> None:
        super().__init__(job, tuple(members))
        self.team = self.message_team = Team(job.process, identity, members)

    def wait(self, leaves: Sequence[Transfer[Any]], seconds: float, eager: bool) -> None:
        self.job.check_process()
        if (operations := native_operations(leaves)) is not None:
            self.job.process.wait_any(operations, seconds, eager)

    def derive(self, ranks: Sequence[int], identity: bytes) -> Engine:
        self.job.check_process()
        return ShmEngine(self.job, [self.members[rank] for rank in ranks], identity)

    def revoke(self, reason: BaseException) -> None:
        self.break_with(breakage_for(reason, self.job.slot))

    def break_with(self, note: Breakage) -> None:
        self.team.break_with(notes.write_note(self.job.segment, note))

    def free(self) -> None:
        self.team.release()

    def ranks_on_host(self) -> Sequence[int]:
        return range(self.size)
