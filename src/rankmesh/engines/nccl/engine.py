"""Choosing between NCCL and staging, once the ranks' calls have been compared.

A collective is *enqueued* by the thread that advances it, and is then done. Where that thread must
not block, or the call must outlast its kernel, a helper thread sees the collective through.

Messages are always staged: NCCL has no tags, and a send that nobody has asked for would block it.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from rankmesh import _native
from rankmesh._native import Dtype, Kind
from rankmesh.buffers import cuda
from rankmesh.buffers.array_kinds import ArrayKind
from rankmesh.buffers.buffer import ArraySpec, Buffer
from rankmesh.diagnostics.calls import Call, CallReport, Record, describe_call
from rankmesh.engines.background import background
from rankmesh.engines.composite import Steps, Task
from rankmesh.engines.contract import Arrival, Engine
from rankmesh.engines.generic.route import Route
from rankmesh.engines.nccl.group import Gpus, Group
from rankmesh.engines.nccl.order import Collective, Queue, order
from rankmesh.engines.nccl.payloads import carry_by_nccl, fill, suits_nccl
from rankmesh.engines.nccl.transfers import Admission, Enqueued, GpuOperation, Kernels, StreamTask
from rankmesh.engines.network.collectives.delegation import Extent
from rankmesh.engines.network.collectives.engine import NetworkEngine
from rankmesh.engines.network.collectives.queue import QueuePosition
from rankmesh.engines.network.network import Network

_HOLD_BACK_SECONDS = 1.0  # With an earlier collective at which some rank has not arrived.


@lru_cache(maxsize=256)
def _spec_of(record: bytes, size: int) -> ArraySpec:
    return ArraySpec(*Record(*_native.read_record(record, size)).spec)


def _is_on_host(spec: ArraySpec) -> bool:
    return spec.code is not Dtype.none and spec.array_kind != ArrayKind.CUDA


def _arrival(call: Call, agreed: Arrival, result: Any) -> Arrival:
    return agreed if call.out else agreed._replace(array=result)


class NcclEngine(NetworkEngine):
    stages_for_itself = True

    def __init__(
        self, network: Network, members: Sequence[int], identity: bytes, gpus: Gpus
    ) -> None:
        super().__init__(network, members, network.contexts.open(identity, members))
        self.name = "nccl"
        self._gpus = gpus
        self._queue = Queue(self.endpoint.wake_waiters)
        self._kernels: Kernels | None = None
        self._may_use_nccl = gpus.are_distinct(members)
        self._all_are_on_gpus = False  # In the collective whose turn it is.
        if self._may_use_nccl:  # Only the comparison tells where the others' arrays lie.
            self.settings = self.settings._replace(check=True)

    def derive(self, ranks: Sequence[int], identity: bytes) -> Engine:
        self.job.check_process()
        members = [self.members[rank] for rank in ranks]
        return NcclEngine(self.network, members, identity, self._gpus)

    def free(self) -> None:
        if self._kernels and not self.job.process.forked:
            self._kernels.see_out()
        super().free()

    @cached_property
    def _group(self) -> Group:
        group = Group(self._gpus, self.context.identity, self.rank, self.size)

        def close(*_: object) -> None:
            group.close()

        self.context.on_breakage.append(close)
        self.context.on_desertion = close
        return group

    def _task_for(self, call: Call, steps: Steps[Arrival]) -> Task[Arrival]:
        size, device = self.size, self._gpus.device
        return StreamTask(
            self, steps, lambda: describe_call(_native.write_record(call), size, call.note), device
        )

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
        if collective := self._queue.collectives.get(route.sequence):
            seconds = min(_HOLD_BACK_SECONDS, (self.settings.timeout or math.inf) / 4)
            admit = partial(order.admit, collective, seconds)
            if not admit():
                yield self._enter(Admission(self, route.sequence, admit))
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

            def read(_: GpuOperation) -> Buffer:
                with cuda.using(self._gpus.staging_stream):
                    return x.read()

            yield (operation := self._in_helper(sequence, read))
            staged = call._replace(x=operation.value)
        if call.out and call.out.host_copy:
            staged = staged._replace(out=call.out.over(call.out.host_copy.reserve()))
        return (yield from super().perform(staged, agreed, extent))

    def _by_nccl(
        self, collective: Collective, call: Call, agreed: Arrival, largest: ArraySpec
    ) -> Steps[Arrival]:
        clock, tiebreak = yield from self.reduce_max(
            agreed.tag, np.array(order.propose(collective), np.int64)
        )
        order.agree(collective, (int(clock), int(tiebreak)))
        if self._may_enqueue(call) and order.go_alone(collective):
            operation = self._enqueue(call, agreed, largest)
        else:
            work = partial(self._see_through, collective, call, agreed, largest)
            operation = self._in_helper(agreed.tag, work)
        yield operation
        arrival: Arrival = operation.value
        return arrival

    def _may_enqueue(self, call: Call) -> bool:
        """A timeout has to cover the kernel, and only the GPU's own streams can wait for it."""
        if self.network.any_timeout or self.settings.timeout or not self._group.is_connected:
            return False
        copies = [each.host_copy for each in (call.x, call.out) if each]
        return all(each and each.tensor.device == self._gpus.device for each in copies)

    def _enqueue(self, call: Call, agreed: Arrival, largest: ArraySpec) -> GpuOperation:
        group, operation = self._group, self._enter(GpuOperation(self, agreed.tag))
        with group.in_use(waits=False):
            self._watch_kernels(agreed.tag)
            operation.attempt(lambda _: carry_by_nccl(group, call, agreed, largest, private=False))
            if operation.error() is None:  # From here on, only the alarm can fail it.
                group.guard()
                result = operation.value
                if call.out:
                    fill(call.out, result)
                operation.value = Enqueued(*_arrival(call, agreed, result))
                operation.value.end = cuda.mark(group.device)
        return operation

    def _watch_kernels(self, sequence: int) -> None:
        with self.network.lock:
            if self._kernels and self._kernels.extend_to(sequence):
                return
            self._kernels = self._enter(Kernels(self, sequence, self._group))
        background.keep(self._kernels)

    def _see_through(
        self,
        collective: Collective,
        call: Call,
        agreed: Arrival,
        largest: ArraySpec,
        operation: GpuOperation,
    ) -> Arrival | None:
        order.wait_until_first(collective)
        if collective.has_left:
            return None
        group = self._group
        with group.in_use(waits=True):
            result = carry_by_nccl(group, call, agreed, largest, self.network.any_timeout)
            cuda.drain(group.device)
            with self.network.lock:  # Under which a call fails, and gives its `out` back.
                if call.out and not operation.done():
                    fill(call.out, result)
                    cuda.drain(group.device)
        order.leave(self._queue, agreed.tag)
        return _arrival(call, agreed, result)

    def _in_helper(self, sequence: int, work: Callable[[GpuOperation], Any]) -> GpuOperation:
        """In another thread, so that the waiting one still notices timeouts and lost ranks."""
        operation = self._enter(GpuOperation(self, sequence))
        if not operation.done():
            self.network.transport.helpers.run(partial(operation.attempt, work))
        return operation
