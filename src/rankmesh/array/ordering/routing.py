"""Sending each stretch of a rank's values to another rank, where the values decide the lengths."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from rankmesh.array.exchange import SLAB_BYTES, Exchange
from rankmesh.array.planner import Piece, Route
from rankmesh.array.ranks import Ranks
from rankmesh.buffers.dtypes import Array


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

    def _run(self, source: Array, sends: list[Piece], receives: list[Piece], length: int) -> Array:
        target, dtype = np.empty(length, source.dtype), source.dtype
        route = Route(sends, receives, [])
        if sends and sends[0].peer == self._ranks.rank:
            route = Route(sends[1:], receives[1:], [(receives[0], sends[0])])
        is_paced = self._longest * dtype.itemsize > SLAB_BYTES
        channel = self._ranks.channel
        Exchange(channel, self._tag, route, [target], [source], dtype, is_paced=is_paced).run()
        return target
