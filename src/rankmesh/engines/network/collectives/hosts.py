"""A communicator's ranks as they lie on hosts.

Each host's first rank is its *leader*. The *inner* engine joins a host's ranks over shared memory,
and the *outer* one joins the leaders over the transport.
"""

import hashlib
from collections.abc import Sequence

from rankmesh._native import Kind
from rankmesh.buffers.buffer import Buffer
from rankmesh.diagnostics.calls import Call
from rankmesh.engines.composite import Steps
from rankmesh.engines.network.context import Context
from rankmesh.engines.network.network import Network
from rankmesh.engines.shm.engine import ShmEngine


def ranks_by_host(network: Network, members: Sequence[int]) -> list[list[int]]:
    by_host: dict[int, list[int]] = {}
    for rank, member in enumerate(members):
        by_host.setdefault(network.hosts[member], []).append(rank)
    return list(by_host.values())


class Hosts:
    def __init__(self, network: Network, members: Sequence[int], context: Context) -> None:
        self.ranks = ranks_by_host(network, members)
        self.own, _ = self.locate(members.index(network.transport.rank))
        here = self.ranks[self.own]
        identity = hashlib.blake2b(context.identity + repr(here).encode(), digest_size=32).digest()
        self.inner = ShmEngine(network.job, [members[rank] for rank in here], identity)
        self.inner.places = here
        with network.lock:
            context.on_breakage.append(self.inner.break_with)
            if context.breakage:
                self.inner.break_with(context.breakage)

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
