"""The messages of one generic collective, and the pieces into which it cuts arrays."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

from rankmesh.buffers.buffer import Buffer
from rankmesh.buffers.dtypes import Array
from rankmesh.diagnostics.calls import Call
from rankmesh.engines.composite import Steps, Together
from rankmesh.engines.contract import Engine, Subcontext
from rankmesh.geometry import partition


class Route:
    """Tags messages with the collective's sequence number, so several can be under way at once."""

    def __init__(self, engine: Engine, sequence: int) -> None:
        self.engine = engine
        self.sequence = sequence
        self.rank = engine.rank
        self.size = engine.size
        self.others = [(self.rank + step) % self.size for step in range(1, self.size)]

    def exchange(
        self,
        sends: Iterable[tuple[int, Buffer]] = (),
        receives: Iterable[tuple[int, Buffer | None]] = (),
    ) -> Steps[list[Any]]:
        """Runs them all at once. A receive with no buffer takes a pickle, which is returned."""
        engine, subcontext = self.engine, Subcontext.COLLECTIVE
        # Sends first. Otherwise a peer may start its data before it hears of ours, and its
        # go-ahead would then queue behind that data, leaving the network idle one way.
        outgoing = [engine.send(x, dest, self.sequence, subcontext) for dest, x in sends]
        incoming = [
            engine.receive(out, source, self.sequence, subcontext, pickle=out is None)
            for source, out in receives
        ]
        arrivals = yield Together(engine, incoming + outgoing)
        return [arrival.array for arrival in arrivals[: len(incoming)]]

    def spread(self, buffer: Buffer, root: int) -> Steps[None]:
        """From the root's buffer into everyone else's, down a binomial tree."""
        place = (self.rank - root) % self.size
        if place:
            parent = place - (1 << (place.bit_length() - 1))
            yield from self.exchange(receives=[((parent + root) % self.size, buffer)])
        reaches = (1 << bit for bit in range(place.bit_length(), self.size.bit_length()))
        children = [place + reach for reach in reaches if place + reach < self.size]
        yield from self.exchange([((child + root) % self.size, buffer) for child in children])


def cut_at(array: Array, axis: int, bounds: Sequence[int]) -> list[Array]:
    return [array[(slice(None),) * axis + (slice(*ends),)] for ends in pairwise(bounds)]


def pieces_of(array: Array, call: Call, size: int) -> list[Array]:
    even = [0, *(piece.stop for piece in partition(array.shape[call.axis], size))]
    return cut_at(array, call.axis, call.bounds or even)
