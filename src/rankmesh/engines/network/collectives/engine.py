"""The engine on a transport: its collectives, on top of its messages.

Native code compares the ranks' calls, and carries small arrays along. Where it has no team for
that, the ranks compare here. The rest waits for the communicator's earlier collectives, and then
goes to MPI or Gloo, the *library*, if that gives the promised result, and otherwise by messages.
"""

from collections import deque
from collections.abc import Sequence

import numpy as np

from rankmesh import errors
from rankmesh._native import Kind, Op, Operation, Outcome
from rankmesh.buffers.buffer import buffer_of
from rankmesh.buffers.dtypes import Array
from rankmesh.diagnostics.calls import REDUCTIONS, Call, CallReport
from rankmesh.engines.composite import Steps
from rankmesh.engines.contract import Arrival, Engine, Transfer
from rankmesh.engines.generic.agreement import (
    FAN,
    check_reports,
    gather_reports,
    report_call,
)
from rankmesh.engines.generic.route import Route
from rankmesh.engines.network.collectives.delegation import (
    extent_of,
)
from rankmesh.engines.network.collectives.hashes import hash_of, is_sound
from rankmesh.engines.network.collectives.hosts import Hosts
from rankmesh.engines.network.collectives.library import Leaders, LibraryEngine
from rankmesh.engines.network.collectives.operation import BackendOperation
from rankmesh.engines.network.collectives.queue import QueuePosition
from rankmesh.engines.network.collectives.turns import Tickets, TicketTurn
from rankmesh.engines.network.context import Context
from rankmesh.engines.network.network import Network

_FAN_OF_MAXIMUM = 4


class NetworkEngine(LibraryEngine):
    def __init__(self, network: Network, members: Sequence[int], context: Context) -> None:
        super().__init__(network, members, context)
        self._make_team()
        self.queue: deque[QueuePosition] = deque()
        self._tickets = Tickets()
        self.hosts = self._find_hosts()
        is_one_host = self.hosts is not None and len(self.hosts.ranks) == 1
        self.outer: Leaders | None = None  # If this rank is one of them.
        if self.hosts and not is_one_host and self.hosts.inner.rank == 0:
            self.outer = Leaders(self, [ranks[0] for ranks in self.hosts.ranks])
        # Hashes reduced across hosts do not show who is late, which a timeout has to say.
        self.checks_by_hash = is_one_host or not (network.any_timeout and self.size <= FAN)

    def _find_hosts(self) -> Hosts | None:
        """None if shared memory is of no use. Even with `engine` set, it may carry the checks."""
        network = self.network
        count = len({network.hosts[member] for member in self.members})
        if count == self.size or (self.team and not network.is_hierarchical):
            return None
        return Hosts(network, self.members, self.context)

    def derive(self, ranks: Sequence[int], identity: bytes) -> Engine:
        self.job.check_process()
        return self.among(self.network, [self.members[rank] for rank in ranks], identity)

    @classmethod
    def among(cls, network: Network, members: Sequence[int], identity: bytes) -> Engine:
        return cls(network, members, network.contexts.open(identity, members))

    def free(self) -> None:
        if self.context.span and self.context.span.blocking_calls:
            # Another thread's call may need it yet. Its task frees it, or else its last reference.
            self.network.progress_thread.let_go(self.context)
            return
        if self.hosts:
            self.hosts.inner.free()
        super().free()

    def collective(self, call: Call) -> Transfer[Arrival]:
        if self.team:
            return super().collective(call)
        self.job.check_process()
        own, context = report_call(call), self.context
        position = QueuePosition(self, context, self.queue)
        try:
            self.queue.append(position)
            route = Route(self, context.issued)
            context.issued += 1
            task = position.task = self._task_for(call, self._steps(position, route, call, own))
            task.done()
        except BaseException as error:
            self.revoke(error)
            position.leave()
            raise
        return task

    def carry_on(
        self, call: Call, operation: Operation, allocates: bool = False
    ) -> Transfer[Arrival]:
        tickets, wake = self._tickets, self.endpoint.wake_waiters

        def steps() -> Steps[Arrival]:
            arrival: Arrival = yield self.resume(operation, allocates)
            if operation.outcome is not Outcome.deferred:
                return arrival
            tickets.holders[ticket := operation.ticket] = task
            try:
                wake()
                yield TicketTurn(self, self.context, tickets, ticket)
                reports = [CallReport(*each) for each in operation.reports]
                return (yield from self._perform_as(reports, Route(self, arrival.tag), call))
            finally:
                del tickets.holders[ticket]
                tickets.served += 1
                wake()

        try:
            task = self._task_for(call, steps())
            task.done()
        except BaseException as error:
            self.revoke(error)
            raise
        return task

    def _steps(
        self, position: QueuePosition, route: Route, call: Call, own: CallReport
    ) -> Steps[Arrival]:
        try:
            yield position
            reports = yield from self._agree(route, call, own)
            return (yield from self._perform_as(reports, route, call))
        finally:
            position.leave()

    def _perform_as(self, reports: list[CallReport], route: Route, call: Call) -> Steps[Arrival]:
        agreed = check_reports(route, reports)
        if call.kind is Kind.barrier:
            return agreed
        extent = extent_of([each.record for each in reports], self.size)
        return (yield from self.perform(call, agreed, extent))

    def _agree(self, route: Route, call: Call, own: CallReport) -> Steps[list[CallReport]]:
        if self.context.breakage:
            yield self._enter(BackendOperation(self, route.sequence))  # Which fails at once.
        if not self.settings.check and call.kind in REDUCTIONS:
            if call.refused:
                cause = f"refused its arguments with {call.note.decode(errors='replace')}"
                raise errors.PeerError(cause, self.job.slot, cause)
            if call.op is not Op.custom:
                return [own] * self.size
        if self.checks_by_hash and (self.hosts or self.size > FAN):
            record_hash = hash_of(own.record)
            maximum = yield from self.reduce_max(route.sequence, record_hash)
            # Ranks that all make the same mistake still tell each other their lines.
            if maximum.tobytes() == record_hash.tobytes() and is_sound(own.record, self.size):
                return [own] * self.size
        return (yield from gather_reports(route, own))

    def reduce_max(self, sequence: int, values: Array) -> Steps[Array]:
        """Of a few integers. It goes by messages, whose waits the search for deadlocks can see."""
        if not self.hosts:
            return (yield from _reduce_max(Route(self, sequence), values))
        maximum = buffer_of(values.copy())
        yield from self.hosts.within(Call(Kind.all_reduce, x=maximum, out=maximum, op=Op.max))
        if self.outer:
            maximum.array[...] = yield from _reduce_max(Route(self.outer, sequence), maximum.array)
        if len(self.hosts.ranks) > 1:
            yield from self.hosts.spread_within(maximum)
        return maximum.array


def _reduce_max(route: Route, values: Array) -> Steps[Array]:
    """Each round multiplies the ranks that have been heard from. Hearing twice does no harm."""
    rank, size, heard = route.rank, route.size, 1
    while heard < size:
        reaches = range(heard, min(_FAN_OF_MAXIMUM * heard, size), heard)
        theirs = np.empty((len(reaches), len(values)), values.dtype)
        yield from route.exchange(
            [((rank - reach) % size, buffer_of(values)) for reach in reaches],
            [
                ((rank + reach) % size, buffer_of(row))
                for reach, row in zip(reaches, theirs, strict=True)
            ],
        )
        values, heard = np.maximum(values, theirs.max(0)), _FAN_OF_MAXIMUM * heard
    return values
