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
from rankmesh.buffers.buffer import Form
from rankmesh.buffers.flavors import Flavor
from rankmesh.diagnostics.calls import Call, Record, Testimony
from rankmesh.diagnostics.wording import name_error
from rankmesh.engines.composite import Steps
from rankmesh.engines.contract import Arrival, Engine
from rankmesh.engines.generic.route import Route
from rankmesh.engines.nccl.group import Gpus, Group
from rankmesh.engines.nccl.order import Line, Ticket, order
from rankmesh.engines.nccl.payloads import carry_by_nccl, fill, suits_nccl
from rankmesh.engines.network.delegation import Extent
from rankmesh.engines.network.engine import NetworkEngine
from rankmesh.engines.network.network import Network
from rankmesh.engines.network.transfers import Flight
from rankmesh.engines.network.turns import Turn

_PATIENCE_SECONDS = 1.0  # With an earlier collective at which some rank has not arrived.


@lru_cache(maxsize=256)
def _form_of(record: bytes, size: int) -> Form:
    return Form(*Record(*_native.read_record(record, size)).form)


def _is_on_host(form: Form) -> bool:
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
        self._line = Line()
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

    def _steps(self, turn: Turn, route: Route, call: Call, own: Testimony) -> Steps[Arrival]:
        try:
            if self._may_go_by_nccl(call, own):
                order.enter(self._line, route.turn)  # Still in the program's own thread.
            return (yield from super()._steps(turn, route, call, own))
        finally:
            order.leave(self._line, route.turn)

    def _may_go_by_nccl(self, call: Call, own: Testimony) -> bool:
        """As far as this rank's own call tells."""
        form = _form_of(own.record, self.size)
        if not self._may_use_nccl or call.kind is Kind.barrier or call.refused or _is_on_host(form):
            return False
        return suits_nccl(call, form, self.size, self.settings.reproducible)

    def _agree(self, route: Route, call: Call, own: Testimony) -> Steps[list[Testimony]]:
        ticket = self._line.tickets.get(route.turn)
        if ticket and order.holding_back(ticket):
            patience = min(_PATIENCE_SECONDS, (self.settings.timeout or math.inf) / 4)
            yield self._in_helper(route.turn, lambda _: order.wait_for_earlier(ticket, patience))
        everyone = yield from super()._agree(route, call, own)
        forms = (_form_of(each.record, self.size) for each in everyone)
        self._all_are_on_gpus = not any(map(_is_on_host, forms))
        return everyone

    def perform(self, call: Call, agreed: Arrival, extent: Extent) -> Steps[Arrival]:
        turn = agreed.tag
        if (ticket := self._line.tickets.get(turn)) and self._all_are_on_gpus and extent.nbytes:
            return (yield from self._by_nccl(ticket, call, agreed, extent.form))
        order.leave(self._line, turn)
        staged = call
        if (x := call.x) and x.mirror:

            def read(flight: Flight) -> None:
                with cuda.using(self._gpus.staging_stream):
                    flight.value = x.read()

            yield (flight := self._in_helper(turn, read))
            staged = call._replace(x=flight.value)
        if call.out and call.out.mirror:
            staged = staged._replace(out=call.out.over(call.out.mirror.reserve()))
        return (yield from super().perform(staged, agreed, extent))

    def _by_nccl(
        self, ticket: Ticket, call: Call, agreed: Arrival, largest: Form
    ) -> Steps[Arrival]:
        turn, group, device = agreed.tag, self._group, self._gpus.device
        clock, tiebreak = yield from self.vote(turn, np.array(order.propose(ticket), np.int64))
        order.agree(ticket, (int(clock), int(tiebreak)))

        def carry(flight: Flight) -> None:
            order.wait_until_first(ticket)
            if ticket.has_left:
                return
            with cuda.using(self._gpus.nccl_stream):
                for each in (call.x, call.out):
                    if each and each.mirror:
                        cuda.follow(each.mirror.ready, device)
                result = carry_by_nccl(group, call, agreed, largest, self.network.any_timeout)
                cuda.drain(device)
                with self.network.lock:  # Under which a call fails, and gives its `out` back.
                    if call.out and not flight.done():
                        fill(call.out, result)
                        cuda.drain(device)
            flight.value = agreed if call.out else agreed._replace(array=result)
            order.leave(self._line, turn)

        yield (flight := self._in_helper(turn, carry))
        arrival: Arrival = flight.value
        return arrival

    def _in_helper(self, turn: int, work: Callable[[Flight], None]) -> Flight:
        """In another thread, so that the waiting one still notices timeouts and lost ranks."""
        flight = _GpuFlight(self, turn)

        def job() -> None:
            failure = None
            try:
                work(flight)
            except Exception as error:
                failure = error
            with self.network.lock:
                flight.land(failure)

        if not self._enter(flight).done():
            self.network.link.helpers.run(job)
        return flight
