"""The communicators of one GradientSync, and the count of the payload that they are handed."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from rankmesh.buffers.dtypes import Array
from rankmesh.comm.communicator import Communicator
from rankmesh.core.request import Request


class Levels(NamedTuple):
    """The rounds in which ranks divide a bucket among themselves, until each owns one slice.

    Each round has a communicator of its own, since buckets reach it at different moments on
    different ranks.
    """

    rounds: list[Communicator]
    places: list[tuple[int, ...]]  # For each rank, its rank in each round.
    everyone: Communicator  # For sharing the slices afterwards.


class Wire:
    def __init__(self, comm: Communicator, op: str) -> None:
        """Takes `comm` for its own."""
        self.comm, self.op = comm, op
        self.divisor = comm.size if op == "mean" else 1
        self.bytes_sent = 0
        self._owned = [comm]

    def allocate(self, length: int, dtype: DTypeLike) -> Array:
        """In the shared pool while it has room. Elsewhere an array only costs one more copy."""
        try:
            return self.comm.empty(length, dtype)
        except MemoryError:
            return np.empty(length, dtype)

    @cached_property
    def levels(self) -> Levels:
        """Collective on first use.

        Equal hosts first sum among their own ranks, so that what crosses the network does not grow
        with the ranks on a host.
        """
        comm = self.comm
        with comm.split_by_host() as near:
            leaders = comm.all_gather_object(min(near.group))
        hosts: dict[int, list[int]] = {}
        for rank, leader in enumerate(leaders):
            hosts.setdefault(leader, []).append(rank)
        grid = list(hosts.values())
        if len({len(ranks) for ranks in grid}) > 1:
            grid = [list(range(comm.size))]
        found = {
            rank: (at, host) for host, ranks in enumerate(grid) for at, rank in enumerate(ranks)
        }
        at, host = found[comm.rank]
        teams = grid[host], [ranks[at] for ranks in grid]
        axes = [axis for axis, team in enumerate(teams) if len(team) > 1]
        rounds = [each for axis in axes if (each := comm.subgroup(teams[axis])) is not None]
        places = [tuple(found[rank][axis] for axis in axes) for rank in range(comm.size)]
        everyone = comm.dup()
        self._owned += [*rounds, everyone]
        return Levels(rounds, places, everyone)

    def dup(self) -> Communicator:
        self._owned.append(made := self.comm.dup())
        made.name = self.comm.name
        return made

    def all_reduce(self, x: Array) -> Request[Array]:
        self.bytes_sent += x.nbytes
        request: Request[Array] = self.comm.all_reduce(x, self.op, async_op=True)
        return request

    def all_reduce_now(self, x: Array) -> Array:
        self.bytes_sent += x.nbytes
        result: Array = self.comm.all_reduce(x, self.op)
        return result

    def all_gather(self, comm: Communicator, x: Array, out: Array) -> Request[Array]:
        self.bytes_sent += x.nbytes
        request: Request[Array] = comm.all_gather(x, out=out, async_op=True)
        return request

    def all_to_all(
        self, comm: Communicator, x: Array, counts: list[int], out: Array
    ) -> Request[Array]:
        self.bytes_sent += x.nbytes
        request: Request[Array] = comm.all_to_all(x, counts=counts, out=out, async_op=True)
        return request

    def free(self) -> None:
        for comm in self._owned:
            comm.free()
