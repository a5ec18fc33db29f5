"""A communicator's ranks as they lie on hosts.

Each host's first rank is its *leader*. The *inner* engine joins a host's ranks over shared memory,
and the *outer* one joins the leaders over the link.
"""

import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rankmesh._native import Kind, Op
from rankmesh.buffers.buffer import Buffer, buffer_of
from rankmesh.buffers.dtypes import Array
from rankmesh.diagnostics.calls import Call
from rankmesh.engines.composite import Steps
from rankmesh.engines.network.mailbox import Mailbox
from rankmesh.engines.network.network import Network
from rankmesh.engines.shm.engine import ShmEngine

if TYPE_CHECKING:
    from rankmesh.engines.network.engine import NetworkEngine


def ranks_by_host(network: Network, members: Sequence[int]) -> list[list[int]]:
    by_host: dict[int, list[int]] = {}
    for rank, member in enumerate(members):
        by_host.setdefault(network.hosts[member], []).append(rank)
    return list(by_host.values())


class Hosts:
    outer: "NetworkEngine | None" = None  # Only on a leader, and only if there are other hosts.

    def __init__(self, network: Network, members: Sequence[int], mailbox: Mailbox) -> None:
        self.ranks = ranks_by_host(network, members)
        self.own, _ = self.locate(members.index(network.link.rank))
        here = self.ranks[self.own]
        identity = hashlib.blake2b(mailbox.identity + repr(here).encode(), digest_size=32).digest()
        self.inner = ShmEngine(network.job, [members[rank] for rank in here], identity)
        self.inner.places = here
        self.leaders = [members[ranks[0]] for ranks in self.ranks]
        with network.lock:
            mailbox.on_breakage.append(self.inner.break_with)
            if mailbox.breakage:
                self.inner.break_with(mailbox.breakage)

    def locate(self, rank: int) -> tuple[int, int]:
        """Its host, and its place there."""
        host = next(host for host, ranks in enumerate(self.ranks) if rank in ranks)
        return host, self.ranks[host].index(rank)

    def within(self, call: Call) -> Steps[None]:
        if self.inner.size > 1:
            yield self.inner.collective(call)
        elif call.x and call.out and call.x.array is not call.out.array:
            call.out.array[...] = call.x.array

    def spread_within(self, buffer: Buffer) -> Steps[None]:
        x = buffer if self.inner.rank == 0 else None
        return self.within(Call(Kind.broadcast, x=x, out=buffer))

    def vote(self, turn: int, ballot: Array) -> Steps[Array]:
        tally = buffer_of(ballot.copy())
        yield from self.within(Call(Kind.all_reduce, x=tally, out=tally, op=Op.max))
        if self.outer:
            tally.array[...] = yield from self.outer.vote(turn, tally.array)
        if len(self.ranks) > 1:
            yield from self.spread_within(tally)
        return tally.array
