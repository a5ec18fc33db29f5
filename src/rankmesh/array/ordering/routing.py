"""Sending each stretch of a rank's values to another rank, where the values decide the lengths."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from rankmesh.array import exchange
from rankmesh.array.planner import Piece, Route, part
from rankmesh.array.ranks import Ranks
from rankmesh.buffers.dtypes import Array


def _fill(holes: list[Array], values: Array) -> Array:
    """Uses up holes, and gives the values for which there was none."""
    while holes and len(values):
        hole = holes.pop()
        count = min(len(hole), len(values))
        hole[:count], values = values[:count], values[count:]
        if count < len(hole):
            holes.append(hole[count:])
    return values


class Routing:
    """Stretch k, from `edges[k]` to `edges[k + 1]`, goes to rank `takers[k]`.

    A rank gets its stretches one after another, in that `order` of their senders.
    """

    def __init__(
        self,
        ranks: Ranks,
        tag: int,
        edges: Sequence[int],
        takers: Sequence[int],
        order: Sequence[int],
    ) -> None:
        counts = np.zeros(ranks.size, np.int64)
        counts[list(takers)] = np.diff(edges)
        arrivals = np.cumsum([0, *ranks.comm.all_to_all(counts)[list(order)]]).tolist()
        self._ranks, self._tag = ranks, tag
        self._sent, self._received = self._pieces(takers, edges), self._pieces(order, arrivals)
        self._lengths = edges[-1], arrivals[-1]
        self._longest = int(ranks.comm.all_reduce(np.array(max(self._lengths)), "max"))

    def _pieces(self, peers: Sequence[int], edges: Sequence[int]) -> list[Piece]:
        """This rank's own comes first, and then the next ranks up, so not all pick the same."""
        spans = zip(peers, pairwise(map(int, edges)), strict=True)
        pieces = [Piece(peer, 0, span) for peer, span in spans if span[0] < span[1]]
        return sorted(pieces, key=lambda piece: (piece.peer - self._ranks.rank) % self._ranks.size)

    def forward(self, values: Array) -> Array:
        return self._run(values, self._sent, self._received, self._lengths[1])

    def back(self, answers: Array) -> Array:
        """Takes an answer for each value that arrived, and gives one for each that was sent."""
        return self._run(answers, self._received, self._sent, self._lengths[0])

    def forward_in_place(self, values: Array) -> None:
        """For ranks that each get as many values as they have. Those arrive in no order.

        Each round moves the same share of every stretch, so about as many come as have left.
        """
        rounds = -(-self._longest * values.itemsize // exchange.SLAB_BYTES)
        holes, waiting = [], values[:0]
        for turn in range(rounds):
            leaving = self._shares(self._sent, turn, rounds)
            coming = self._shares(self._received, turn, rounds)
            edges = np.cumsum([len(waiting), *(piece.size for piece in coming)]).tolist()
            places = self._pieces([piece.peer for piece in coming], edges)
            arrived = self._run(values, leaving, places, edges[-1])
            arrived[: len(waiting)] = waiting
            holes += [part(values, piece.where) for piece in leaving]
            waiting = _fill(holes, arrived)

    def _shares(self, pieces: list[Piece], turn: int, rounds: int) -> list[Piece]:
        shares = []
        for peer, _, (start, stop) in pieces:
            first, beyond = (start + (stop - start) * n // rounds for n in (turn, turn + 1))
            if peer != self._ranks.rank and first < beyond:
                shares.append(Piece(peer, 0, (first, beyond)))
        return shares

    def _run(self, source: Array, sends: list[Piece], receives: list[Piece], length: int) -> Array:
        target, dtype = np.empty(length, source.dtype), source.dtype
        route = Route(sends, receives, [])
        if sends and sends[0].peer == self._ranks.rank:
            route = Route(sends[1:], receives[1:], [(receives[0], sends[0])])
        is_paced = self._longest * dtype.itemsize > exchange.SLAB_BYTES
        channel, tag = self._ranks.channel, self._tag
        exchange.Exchange(channel, tag, route, [target], [source], dtype, is_paced=is_paced).run()
        return target
