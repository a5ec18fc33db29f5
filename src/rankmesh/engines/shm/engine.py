"""The engine contract on the native core."""

from collections.abc import Sequence
from typing import Any, NoReturn

from rankmesh._native import Op, Operation, Team
from rankmesh.buffers.buffer import Buffer
from rankmesh.buffers.dtypes import Array
from rankmesh.diagnostics.calls import Call
from rankmesh.diagnostics.failures import Breakage, breakage_for
from rankmesh.engines.composite import Steps
from rankmesh.engines.contract import Arrival, Engine, Subcontext, Transfer, Wait
from rankmesh.engines.generic import GenericCollectives, carry_out
from rankmesh.engines.shm import notes
from rankmesh.engines.shm.job import Job
from rankmesh.engines.shm.transfer import ShmTransfer, native_operations


class ShmEngine(GenericCollectives):
    name = "shm"
    team: Team

    def __init__(self, job: Job, members: Sequence[int], identity: bytes) -> None:
        super().__init__(members.index(job.slot), members, job.settings)
        self.origin = self.job = job
        self.tracer = job.tracer
        self.team = Team(job.process, identity, members)

    def send(self, x: Buffer, dest: int, tag: int, subcontext: Subcontext) -> Transfer[Arrival]:
        self.job.check_process()
        return self.resume(self.team.start_send(x, dest, tag, subcontext))

    def receive(
        self,
        out: Buffer | None,
        source: int,
        tag: int,
        subcontext: Subcontext,
        *,
        pickle: bool = False,
        peek: bool = False,
    ) -> Transfer[Arrival]:
        self.job.check_process()
        operation = self.team.start_receive(out, source, tag, subcontext, pickle, peek)
        return self.resume(operation, out is None and not peek)

    def collective(self, call: Call) -> Transfer[Arrival]:
        self.job.check_process()
        native = self.resume(self.team.start_collective(call), call.out is None)
        if call.op is not Op.custom:
            return native

        def steps() -> Steps[Arrival]:
            return (yield from carry_out(self, call, (yield native)))

        return self._task_for(call, steps())

    def resume(self, operation: Operation, allocates: bool = False) -> Transfer[Arrival]:
        return ShmTransfer(self, self.job, operation, allocates)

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

    def face(self, peers: range) -> None:
        super().face(peers)
        self.team.set_peers(peers.start, peers.stop)

    def abort(self, code: int) -> NoReturn:
        self.job.check_process()
        self.job.abort(code)

    def ranks_on_host(self) -> Sequence[int]:
        return range(self.size)

    def empty(self, nbytes: int) -> Array:
        return self.job.allocate_in_pool(nbytes)

    def watch(self, wait: Wait) -> None:
        self.job.report_wait(wait)

    def unwatch(self) -> None:
        self.job.watch.leave()
