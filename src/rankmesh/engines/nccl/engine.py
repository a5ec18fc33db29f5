"""Choosing between NCCL and staging, once the ranks' calls have been compared.

Messages are always staged: NCCL has no tags, and a send that nobody has asked for would block it.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache

import numpy as np

from rankmesh import _native, errors
from rankmesh._native import Dtype, Kind
from rankmesh.buffers import cuda
from rankmesh.buffers.array_kinds import ArrayKind
from rankmesh.buffers.buffer import ArraySpec
from rankmesh.diagnostics.calls import Call, CallReport, Record
from rankmesh.diagnostics.wording import name_error
from rankmesh.engines.composite import Steps
from rankmesh.engines.contract import Arrival, Engine
from rankmesh.engines.generic.route import Route
from rankmesh.engines.nccl.group import Gpus, Group
from rankmesh.engines.nccl.order import Collective, Queue, order
from rankmesh.engines.nccl.payloads import carry_by_nccl, fill, suits_nccl
from rankmesh.engines.network.collectives.delegation import Extent
from rankmesh.engines.network.collectives.operation import BackendOperation
from rankmesh.engines.network.collectives.queue import QueuePosition
from rankmesh.engines.network.engine import NetworkEngine
from rankmesh.engines.network.network import Network

_HOLD_BACK_SECONDS = 1.0  # With an earlier collective at which some rank has not arrived.


@lru_cache(maxsize=256)
def _spec_of(record: bytes, size: int) -> ArraySpec:
    return ArraySpec(*Record(*_native.read_record(record, size)).spec)


def _is_on_host(spec: ArraySpec) -> bool:
    return spec.code is not Dtype.none and spec.array_kind != ArrayKind.CUDA


class _GpuOperation(BackendOperation):
    def fail_by_library(self, error: Exception) -> None:
        self.abandon(errors.Error(f"{self.name_failure()}: the GPU gave {name_error(error)}"))


class NcclEngine(NetworkEngine):
    stages_for_itself = True

    def __init__(
        self, network: Network, members: Sequence[int], identity: bytes, gpus: Gpus
    ) -> None:
        super().__init__(network, members, network.contexts.open(identity, members))
        self.name = "nccl"
        self._gpus = gpus
        self._queue = Queue()
        self._may_use_nccl = gpus.are_distinct(members)
        self._all_are_on_gpus = False  # In the collective whose turn it is.
        if self._may_use_nccl:  # Only the comparison tells where the others' arrays lie.
            self.settings = self.settings._replace(check=True)

    def derive(self, ranks: Sequence[int], identity: bytes) -> Engine:
        self.job.check_process()
        members = [self.members[rank] for rank in ranks]
        return NcclEngine(self.network, members, identity, self._gpus)

    @cached_property
    def _group(self) -> Group:
        group = Group(self._gpus, self.context.identity, self.rank, self.size)

        def close(*_: object) -> None:
            group.close()

        self.context.on_breakage.append(close)
        self.context.on_desertion = close
        return group

    def _steps(
        self, position: QueuePosition, route: Route, call: Call, own: CallReport
    ) -> Steps[Arrival]:
        try:
            if self._may_go_by_nccl(call, own):
                order.enter(self._queue, route.sequence)  # Still in the program's own thread.
            return (yield from super()._steps(position, route, call, own))
        finally:
            order.leave(self._queue, route.sequence)

    def _may_go_by_nccl(self, call: Call, own: CallReport) -> bool:
        """As far as this rank's own call tells."""
        spec = _spec_of(own.record, self.size)
        if not self._may_use_nccl or call.kind is Kind.barrier or call.refused or _is_on_host(spec):
            return False
        return suits_nccl(call, spec, self.size, self.settings.reproducible)

    def _agree(self, route: Route, call: Call, own: CallReport) -> Steps[list[CallReport]]:
        collective = self._queue.collectives.get(route.sequence)
        if collective and order.holding_back(collective):
            seconds = min(_HOLD_BACK_SECONDS, (self.settings.timeout or math.inf) / 4)
            yield self._in_helper(
                route.sequence, lambda _: order.wait_for_earlier(collective, seconds)
            )
        everyone = yield from super()._agree(route, call, own)
        specs = (_spec_of(each.record, self.size) for each in everyone)
        self._all_are_on_gpus = not any(map(_is_on_host, specs))
        return everyone

    def perform(self, call: Call, agreed: Arrival, extent: Extent) -> Steps[Arrival]:
        sequence = agreed.tag
        if (
            (collective := self._queue.collectives.get(sequence))
            and self._all_are_on_gpus
            and extent.nbytes
        ):
            return (yield from self._by_nccl(collective, call, agreed, extent.spec))
        order.leave(self._queue, sequence)
        staged = call
        if (x := call.x) and x.host_copy:

            def read(operation: BackendOperation) -> None:
                with cuda.using(self._gpus.staging_stream):
                    operation.value = x.read()

            yield (operation := self._in_helper(sequence, read))
            staged = call._replace(x=operation.value)
        if call.out and call.out.host_copy:
            staged = staged._replace(out=call.out.over(call.out.host_copy.reserve()))
        return (yield from super().perform(staged, agreed, extent))

    def _by_nccl(
        self, collective: Collective, call: Call, agreed: Arrival, largest: ArraySpec
    ) -> Steps[Arrival]:
        sequence, group, device = agreed.tag, self._group, self._gpus.device
        clock, tiebreak = yield from self.reduce_max(
            sequence, np.array(order.propose(collective), np.int64)
        )
        order.agree(collective, (int(clock), int(tiebreak)))

        def carry(operation: BackendOperation) -> None:
            order.wait_until_first(collective)
            if collective.has_left:
                return
            with cuda.using(self._gpus.nccl_stream):
                for each in (call.x, call.out):
                    if each and each.host_copy:
                        cuda.follow(each.host_copy.ready, device)
                result = carry_by_nccl(group, call, agreed, largest, self.network.any_timeout)
                cuda.drain(device)
                with self.network.lock:  # Under which a call fails, and gives its `out` back.
                    if call.out and not operation.done():
                        fill(call.out, result)
                        cuda.drain(device)
            operation.value = agreed if call.out else agreed._replace(array=result)
            order.leave(self._queue, sequence)

        yield (operation := self._in_helper(sequence, carry))
        arrival: Arrival = operation.value
        return arrival

    def _in_helper(
        self, sequence: int, work: Callable[[BackendOperation], None]
    ) -> BackendOperation:
        """In another thread, so that the waiting one still notices timeouts and lost ranks."""
        operation = _GpuOperation(self, sequence)

        def job() -> None:
            failure = None
            try:
                work(operation)
            except Exception as error:
                failure = error
            with self.network.lock:
                operation.complete(failure)

        if not self._enter(operation).done():
            self.network.transport.helpers.run(job)
        return operation
