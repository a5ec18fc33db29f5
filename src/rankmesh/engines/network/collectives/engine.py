"""The engine on a transport: its collectives, on top of its messages.

A collective waits for the communicator's earlier ones, and the ranks compare their calls. It then
goes to MPI or Gloo, the *library*, if that gives the promised result, and otherwise by messages.
"""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from rankmesh import errors
from rankmesh._native import Kind, Op
from rankmesh.buffers.buffer import buffer_of
from rankmesh.buffers.dtypes import Array
from rankmesh.diagnostics.calls import REDUCTIONS, Call, CallReport, describe_call
from rankmesh.engines.composite import Steps, Task
from rankmesh.engines.contract import Arrival, Engine, Transfer
from rankmesh.engines.generic import carry_out
from rankmesh.engines.generic.agreement import (
    FAN,
    check_reports,
    gather_reports,
    report_call,
    share,
)
from rankmesh.engines.generic.route import Route
from rankmesh.engines.network.collectives.delegation import (
    Extent,
    extent_of,
    flatten,
    suits_library,
)
from rankmesh.engines.network.collectives.hashes import hash_of, is_sound
from rankmesh.engines.network.collectives.hosts import Hosts
from rankmesh.engines.network.collectives.operation import BackendOperation
from rankmesh.engines.network.collectives.queue import QueuePosition
from rankmesh.engines.network.context import Context
from rankmesh.engines.network.frames import SHORT_BYTES
from rankmesh.engines.network.message_engine import MessageEngine
from rankmesh.engines.network.network import Network
from rankmesh.engines.network.transports.base import Handle, Library, keep_for_good


class CollectiveEngine(MessageEngine):
    def __init__(self, network: Network, members: Sequence[int], context: Context) -> None:
        super().__init__(network, members, context)
        self.queue: deque[QueuePosition] = deque()
        self.hosts = self._find_hosts()
        is_one_host = self.hosts is not None and len(self.hosts.ranks) == 1
        self.outer: CollectiveEngine | None = None  # Among the leaders, if this rank is one.
        if self.hosts and not is_one_host and self.hosts.inner.rank == 0:
            self.outer = CollectiveEngine(network, self.hosts.leaders, context)
        # Hashes reduced across hosts do not show who is late, which a timeout has to say.
        self.checks_by_hash = is_one_host or not (network.any_timeout and self.size <= FAN)
        # The check that `DirectCollectives` has begun for the next collective: this rank's hash,
        # the transfer, and the ranks' maximum.
        self.begun_check: tuple[Array, Transfer[Arrival] | None, Array] | None = None

    def _find_hosts(self) -> Hosts | None:
        """None if shared memory is of no use. Even with `engine` set, it may carry the checks."""
        network = self.network
        count = len({network.hosts[member] for member in self.members})
        if count == self.size or (
            count > 1 and network.transport.has_fast_collectives and not network.is_hierarchical
        ):
            return None
        return Hosts(network, self.members, self.context)

    def derive(self, ranks: Sequence[int], identity: bytes) -> Engine:
        self.job.check_process()
        return self.among(self.network, [self.members[rank] for rank in ranks], identity)

    @classmethod
    def among(cls, network: Network, members: Sequence[int], identity: bytes) -> Engine:
        return cls(network, members, network.contexts.open(identity, members))

    def free(self) -> None:
        if self.hosts:
            self.hosts.inner.free()
        super().free()

    def collective(self, call: Call) -> Transfer[Arrival]:
        self.job.check_process()
        report, context = report_call(call), self.context
        with self.network.lock:
            self.network.transport.poll()  # It may have broken since the last poll.
        position = QueuePosition(self, context, self.queue)
        try:
            self.queue.append(position)
            route = Route(self, context.issued)
            context.issued += 1
            task = position.task = self._task_for(call, self._steps(position, route, call, report))
            task.done()
        except BaseException as error:
            self.revoke(error)
            position.leave()
            raise
        return task

    def _steps(
        self, position: QueuePosition, route: Route, call: Call, own: CallReport
    ) -> Steps[Arrival]:
        try:
            yield position
            reports = yield from self._agree(route, call, own)
            agreed = check_reports(route, reports)
            if call.kind is Kind.barrier:
                return agreed
            extent = extent_of([each.record for each in reports], self.size)
            return (yield from self.perform(call, agreed, extent))
        finally:
            position.leave()

    def _agree(self, route: Route, call: Call, own: CallReport) -> Steps[list[CallReport]]:
        begun_check, self.begun_check = self.begun_check, None
        if self.context.breakage:
            yield self._enter(BackendOperation(self, route.sequence))  # Which fails at once.
        if not self.settings.check and call.kind in REDUCTIONS:
            if call.refused:
                cause = f"refused its arguments with {call.note.decode(errors='replace')}"
                raise errors.PeerError(cause, self.job.slot, cause)
            if call.op is not Op.custom:
                return [own] * self.size
        if self.checks_by_hash and (self.hosts or self.has_fast_reduce(route.sequence)):
            record_hash = hash_of(own.record)
            if begun_check and begun_check[0].tobytes() != record_hash.tobytes():
                raise errors.Error("an earlier collective was interrupted after it had begun")
            _, pending, maximum = begun_check or (
                None,
                None,
                (yield from self.reduce_max(route.sequence, record_hash)),
            )
            if pending:
                yield pending
            # Ranks that all make the same mistake still tell each other their lines.
            if maximum.tobytes() == record_hash.tobytes() and is_sound(own.record, self.size):
                return [own] * self.size
        return (yield from gather_reports(route, own))

    def has_fast_reduce(self, sequence: int) -> bool:
        # Many communicators serve just one collective, which does not repay the library's own.
        return self.network.transport.has_fast_collectives and sequence > 0 and self.size > 1

    def reduce_max(self, sequence: int, record_hash: Array) -> Steps[Array]:
        """The maximum of the members' record hashes."""
        if self.hosts:
            return (yield from self._reduce_max_by_host(self.hosts, sequence, record_hash))
        library = (yield from self._library(sequence)) if self.has_fast_reduce(sequence) else None
        if not library:
            record_hashes = yield from share(Route(self, sequence), record_hash.tobytes())
            maximum: Array = (
                np.frombuffer(b"".join(record_hashes), np.int64).reshape(self.size, -1).max(0)
            )
            return maximum
        maximum = np.empty_like(record_hash)
        start = partial(
            library.bind(Kind.all_reduce, Op.max, 0, record_hash.dtype), record_hash, maximum
        )
        yield self.follow(start, (record_hash, maximum), sequence, is_flowing=False)
        return maximum

    def _reduce_max_by_host(self, hosts: Hosts, sequence: int, values: Array) -> Steps[Array]:
        maximum = buffer_of(values.copy())
        yield from hosts.within(Call(Kind.all_reduce, x=maximum, out=maximum, op=Op.max))
        if self.outer:
            maximum.array[...] = yield from self.outer.reduce_max(sequence, maximum.array)
        if len(hosts.ranks) > 1:
            yield from hosts.spread_within(maximum)
        return maximum.array

    def follow(
        self, start: Callable[[], Handle], arrays: object, sequence: int, is_flowing: bool
    ) -> BackendOperation:
        """The library goes on using `arrays` even if the operation is given up."""
        with self.network.lock:
            operation = self._enter(BackendOperation(self, sequence))
            operation.value = arrays
            if is_flowing and not operation.done():
                self.endpoint.flowing.add(operation)
            try:
                self.network.transport.follow(start(), operation.complete)
            except BaseException as error:
                keep_for_good(arrays)
                operation.abandon(error)
                raise
        return operation

    def follow_as(
        self,
        record: bytes,
        handle: Handle,
        arrays: object,
        sequence: int,
        finish: Callable[[], Arrival],
    ) -> Transfer[Arrival]:
        """The collective whose last step `DirectCollectives` has started."""

        def steps() -> Steps[Arrival]:
            yield self.follow(lambda: handle, arrays, sequence, is_flowing=True)
            return finish()

        return Task(self, steps(), partial(describe_call, record, self.size))

    def _library(self, sequence: int) -> Steps[Library | None]:
        """Making one takes a thread on every member, so it is put off until each has one free."""
        context, network = self.context, self.network
        if context.has_sought_library:
            return context.library
        has_thread = network.makers.acquire(blocking=False)
        try:
            if not all((yield from share(Route(self, sequence), has_thread))):
                return None
            context.has_sought_library = True
            operation = self._enter(BackendOperation(self, sequence))

            def make() -> None:
                failure = None
                try:
                    context.library = network.transport.make_library(self.members, context.identity)
                except Exception as error:
                    failure = error
                with network.lock:
                    operation.complete(failure)

            network.transport.helpers.run(make)
            yield operation
        finally:
            if has_thread:
                network.makers.release()
        return context.library

    def delegates(self, call: Call, extent: Extent, sequence: int) -> bool:
        if extent.nbytes <= SHORT_BYTES and not self.has_fast_reduce(sequence):
            return False
        return suits_library(self.network.transport, call, extent, self.size, self.settings)

    def perform(self, call: Call, agreed: Arrival, extent: Extent) -> Steps[Arrival]:
        """A collective on which the ranks agree."""
        rest = yield from self.launch(call, agreed, extent)
        return (yield from rest)

    def launch(self, call: Call, agreed: Arrival, extent: Extent) -> Steps[Steps[Arrival]]:
        """Gives the steps that remain. Others may be launched before those are taken, in order."""
        sequence = agreed.tag
        if not (
            self.delegates(call, extent, sequence)
            and (library := (yield from self._library(sequence)))
        ):
            return carry_out(self, call, agreed)
        # After a timeout the program has its arrays back, and the library would go on using them.
        private = self.network.any_timeout
        backend_call, finish = flatten(call, agreed, extent, self.rank, self.size, private)
        operation = self.follow(
            partial(library.start, backend_call), backend_call, sequence, is_flowing=True
        )

        def complete() -> Steps[Arrival]:
            yield operation
            return finish()

        return complete()
