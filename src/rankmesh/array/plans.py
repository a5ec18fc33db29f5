"""A transfer between two arrays that can be looked at, and run many times."""

from itertools import accumulate

from rankmesh.array.agreement import refusing
from rankmesh.array.elementwise import agree_on, assignable, broadcast
from rankmesh.array.planner import Piece, find_route
from rankmesh.array.sharded import ShardedArray
from rankmesh.array.shards import bind, tiled


class Plan:
    """What `dst[...] = src` does, worked out once.

    Attributes:
        send_counts: How many elements this rank has for each rank, itself included.
        send_offsets: Where those would start if they were packed in rank order.
        recv_counts: How many it gets from each rank.
        recv_offsets: Where those would start.
    """

    __module__ = "rankmesh.array"

    def __init__(self, dst: ShardedArray, src: ShardedArray) -> None:
        for name, array in (("dst", dst), ("src", src)):
            if not isinstance(array, ShardedArray):
                raise TypeError(f"{name} must be a sharded array, not {type(array).__name__}")
        target, ranks = dst._shard, dst._shard.ranks
        with refusing(ranks.comm, "plan"):
            source = broadcast(assignable(src._shard.among(ranks), target.shape), target.shape)
        tag = agree_on(ranks, "plan", [target, source]) ^ ranks.next_serial()
        self._exchange = bind(ranks, tag, tiled(target), tiled(source), target.dtype)

        def count(pieces: list[Piece]) -> tuple[list[int], list[int]]:
            counts = [0] * ranks.size
            for piece in pieces:
                counts[piece.peer] += piece.size
            return counts, [0, *accumulate(counts[:-1])]

        route = find_route(target.distribution.tiles, source.distribution.tiles, ranks.rank)
        kept = [piece for piece, _ in route.copies]
        self.send_counts, self.send_offsets = count(route.sends + kept)
        self.recv_counts, self.recv_offsets = count(route.receives + kept)

    def run(self) -> None:
        """Collective: copies the source's present values."""
        self._exchange.run()


def plan(dst: ShardedArray, src: ShardedArray) -> Plan:
    """Collective: a reusable `dst[...] = src`."""
    return Plan(dst, src)
