"""The neighbour lists of a graph topology."""

from collections import Counter
from collections.abc import Iterable
from typing import SupportsIndex

from rankmesh.geometry import _checks
from rankmesh.geometry._value import Value


class Graph(Value):
    """An undirected graph, from one list of neighbours per node. An immutable value.

    Edges may be repeated or join a node to itself. Both ends must list an edge equally often, or
    a neighbourhood collective would wait for a message that nobody sends.
    """

    neighbors: tuple[tuple[int, ...], ...]

    def __init__(self, neighbors: Iterable[Iterable[SupportsIndex]]) -> None:
        given = _checks.items("neighbors", neighbors, "lists, one per node")
        lists = tuple(
            tuple(
                _checks.integer(f"neighbors[{node}][{i}]", peer)
                for i, peer in enumerate(_checks.items(f"neighbors[{node}]", peers))
            )
            for node, peers in enumerate(given)
        )
        edges = Counter((node, peer) for node, peers in enumerate(lists) for peer in peers)
        for node, peer in edges:
            if not 0 <= peer < len(lists):
                raise ValueError(
                    f"neighbors[{node}] has an edge to the missing node {peer}; "
                    f"nodes must be in [0, {len(lists)})"
                )
        for (node, peer), count in edges.items():
            if edges[peer, node] != count:
                raise ValueError(
                    f"nodes {node} and {peer} disagree on the edge between them: "
                    f"neighbors[{node}] lists {peer} {_times(count)} and neighbors[{peer}] lists "
                    f"{node} {_times(edges[peer, node])}; both ends must list it equally often"
                )
        self._set(neighbors=lists)

    @property
    def num_nodes(self) -> int:
        """The number of nodes."""
        return len(self.neighbors)

    @property
    def num_edges(self) -> int:
        """The total length of the lists. As in MPI, an edge counts once at each of its ends."""
        return sum(map(len, self.neighbors))

    def neighbors_of(self, rank: SupportsIndex) -> list[int]:
        """The neighbours of node `rank`, in the order given."""
        return list(self.neighbors[_checks.below("rank", rank, self.num_nodes)])


def _times(count: int) -> str:
    return {0: "nowhere", 1: "once", 2: "twice"}.get(count, f"{count} times")
