"""Choosing between NCCL and staging, once the ranks' calls have been compared.

Messages are always staged: NCCL has no tags, and a send that nobody has asked for would block it.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import TypeVar

from rankmesh import _native, errors
from rankmesh._native import Dtype
from rankmesh.buffers import cuda
from rankmesh.buffers.buffer import Buffer, Form
from rankmesh.buffers.flavors import Flavor
from rankmesh.diagnostics.calls import Call, Record, Testimony
from rankmesh.diagnostics.wording import name_error
from rankmesh.engines.composite import Steps
from rankmesh.engines.contract import Arrival, Engine
from rankmesh.engines.generic.route import Route
from rankmesh.engines.nccl.group import Gpus, Group
from rankmesh.engines.nccl.payloads import carry_by_nccl, suits_nccl
from rankmesh.engines.network.delegation import Extent
from rankmesh.engines.network.engine import NetworkEngine
from rankmesh.engines.network.network import Network
from rankmesh.engines.network.transfers import Flight

T = TypeVar("T")


@lru_cache(maxsize=256)
def _has_host_array(record: bytes, size: int) -> bool:
    form = Form(*Record(*_native.read_record(record, size)).form)
    return form.code is not Dtype.none and form.flavor != Flavor.CUDA


class _GpuFlight(Flight):
    def fail_by_library(self, error: Exception) -> None:
        self.abandon(errors.Error(f"{self.name_failure()}: the GPU gave {name_error(error)}"))


class NcclEngine(NetworkEngine):
    stages_for_itself = True

    def __init__(
        self, network: Network, members: Sequence[int], identity: bytes, gpus: Gpus
    ) -> None:
        super().__init__(network, members, network.open(identity, members))
        self.name = "nccl"
        self._gpus = gpus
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
        group = Group(self._gpus, self.mailbox.identity, self.rank, self.size)

        def close(*_: object) -> None:
            group.close()

        self.mailbox.on_breakage.append(close)
        self.mailbox.on_desertion = close
        return group

    def _agree(self, route: Route, call: Call, own: Testimony) -> Steps[list[Testimony]]:
        everyone = yield from super()._agree(route, call, own)
        self._all_are_on_gpus = not any(_has_host_array(e.record, self.size) for e in everyone)
        return everyone

    def perform(self, call: Call, agreed: Arrival, extent: Extent) -> Steps[Arrival]:
        turn, largest = agreed.tag, extent.form
        is_possible = self._may_use_nccl and self._all_are_on_gpus
        if is_possible and suits_nccl(call, largest, self.size, self.settings.reproducible):
            return (
                yield from self._on_gpu(
                    call, turn, lambda group: carry_by_nccl(group, call, agreed, largest)
                )
            )
        staged = call
        if call.x and call.x.mirror:
            x: Buffer = call.x
            staged = call._replace(x=(yield from self._on_gpu(call, turn, lambda _: x.read())))
        if call.out and call.out.mirror:
            staged = staged._replace(out=call.out.over(call.out.mirror.reserve()))
        return (yield from super().perform(staged, agreed, extent))

    def _on_gpu(self, call: Call, turn: int, work: Callable[[Group], T]) -> Steps[T]:
        """In a helper thread, so that the waiting one still notices timeouts and lost ranks."""
        group, flight = self._group, _GpuFlight(self, turn)
        events = [each.mirror.ready for each in (call.x, call.out) if each and each.mirror]

        def job() -> None:
            failure = None
            try:
                with cuda.using(group.stream):
                    for event in events:
                        cuda.follow(event, group.device)
                    flight.value = work(group)
                    cuda.drain(group.device)
            except Exception as error:
                failure = error
            with self.network.lock:
                flight.land(failure)

        if not self._enter(flight).done():
            self.network.link.helpers.run(job)
        yield flight
        value: T = flight.value
        return value
