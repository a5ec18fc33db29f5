"""The part of an engine that runs on a native team, whose members may be on one host or several."""

from typing import NoReturn

from rankmesh._native import Op, Operation, Team
from rankmesh.buffers.buffer import Buffer
from rankmesh.buffers.dtypes import Array
from rankmesh.diagnostics.calls import Call
from rankmesh.engines.composite import Steps
from rankmesh.engines.contract import Arrival, Subcontext, Transfer, Wait
from rankmesh.engines.generic import GenericCollectives, carry_out
from rankmesh.engines.shm.job import Job
from rankmesh.engines.shm.transfer import ShmTransfer


class TeamEngine(GenericCollectives):
    message_team: Team

    def __init__(self, job: Job, slots: tuple[int, ...]) -> None:
        super().__init__(slots.index(job.slot), job.ranks_of(slots), job.settings)
        self.slots = slots
        self.origin = self.job = job
        self.tracer = job.tracer

    def send(self, x: Buffer, dest: int, tag: int, subcontext: Subcontext) -> Transfer[Arrival]:
        self.job.check_process()
        return self.resume(self.message_team.start_send(x, dest, tag, subcontext))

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
        operation = self.message_team.start_receive(out, source, tag, subcontext, pickle, peek)
        return self.resume(operation, out is None and not peek)

    def collective(self, call: Call) -> Transfer[Arrival]:
        self.job.check_process()
        operation = self.message_team.start_collective(call)
        if operation.may_defer:
            return self.carry_on(call, operation, call.out is None)
        native = self.resume(operation, call.out is None)
        if call.op is not Op.custom:
            return native

        def steps() -> Steps[Arrival]:
            return (yield from carry_out(self, call, (yield native)))

        return self._task_for(call, steps())

    def resume(self, operation: Operation, allocates: bool = False) -> Transfer[Arrival]:
        return ShmTransfer(self, self.job, operation, allocates)

    def face(self, peers: range) -> None:
        super().face(peers)
        self.message_team.set_peers(peers.start, peers.stop)

    def abort(self, code: int) -> NoReturn:
        self.job.check_process()
        self.job.abort(code)

    def empty(self, nbytes: int) -> Array:
        return self.job.allocate_in_pool(nbytes)

    def watch(self, wait: Wait) -> None:
        self.job.report_wait(wait)

    def unwatch(self) -> None:
        self.job.watch.leave()
