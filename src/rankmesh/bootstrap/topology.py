"""The host's NUMA nodes, last-level caches and cores, from sysfs, and the ranks' shares of them.

The launcher imports this, so it keeps to what Python has loaded already.
"""

import os
from collections.abc import Iterable, Mapping
from itertools import groupby

from rankmesh._native import Segment
from rankmesh.bootstrap.cores import read_text


def _parse_list(text: str) -> list[int]:
    """Such as "0-3,8"."""
    runs = (run.split("-") for run in text.strip().split(",") if run)
    return [cpu for run in runs for cpu in range(int(run[0]), int(run[-1]) + 1)]


def _first_sharers(cpus: Iterable[int], home: str, *lists: str) -> dict[int, int]:
    """For each CPU, the first in the first of those lists that it has."""
    firsts: dict[int, int] = {}
    for cpu in cpus:
        if cpu not in firsts:
            texts = (read_text(f"{home}/cpu/cpu{cpu}/{name}") for name in lists)
            sharers = _parse_list(next(filter(None, texts), "")) or [cpu]
            firsts |= dict.fromkeys([cpu, *sharers], sharers[0])
    return firsts


class Topology:
    def __init__(self, cpus: Iterable[int], root: str | os.PathLike[str] = "/") -> None:
        home, cpus = os.path.join(root, "sys/devices/system"), sorted(cpus)
        nodes = _parse_list(read_text(f"{home}/node/online"))
        node_of = {
            cpu: node
            for node in nodes
            for cpu in _parse_list(read_text(f"{home}/node/node{node}/cpulist"))
        }
        # Without a third level, the package stands for the cache.
        caches = _first_sharers(
            cpus, home, "cache/index3/shared_cpu_list", "topology/core_siblings_list"
        )
        cores = _first_sharers(cpus, home, "topology/thread_siblings_list")
        # Each CPU's node, and the first CPU of its cache and of its core.
        self.locations = {cpu: (node_of.get(cpu, 0), caches[cpu], cores[cpu]) for cpu in cpus}
        self._has_nodes = len(nodes) > 1

    def count(self) -> tuple[int, ...]:
        """Its nodes, caches and cores."""
        return tuple(len({at[:depth] for at in self.locations.values()}) for depth in (1, 2, 3))

    def divide(self, ranks: int) -> list[set[int]]:
        """As many CPUs for each rank, with neighbouring ranks close together."""
        ordered = sorted(self.locations, key=self.locations.__getitem__)
        each = len(ordered) // ranks
        return [set(share[:each]) for share in self._spread(ordered, ranks, each, 0)]

    def _spread(self, cpus: list[int], ranks: int, each: int, depth: int) -> list[list[int]]:
        """Evenly over the parts at that depth, as long as no rank then has to span two of them."""
        if depth < 3:
            parts = [list(part) for _, part in groupby(cpus, lambda c: self.locations[c][depth])]
            if sum(len(part) // each for part in parts) >= ranks:
                counts = [0] * len(parts)
                for _ in range(ranks):
                    room = [len(part) / (n + 1) for part, n in zip(parts, counts, strict=True)]
                    counts[room.index(max(room))] += 1
                return [
                    share
                    for part, count in zip(parts, counts, strict=True)
                    for share in (self._spread(part, count, each, depth + 1) if count else ())
                ]
        return [cpus[rank * each : (rank + 1) * each] for rank in range(ranks)]

    def place_of(self, cpus: Iterable[int]) -> tuple[int, int]:
        """As `Place` in native/job/tuning.hpp has it, for a process that may run on these."""
        nodes, caches = ({self.locations[cpu][depth] for cpu in cpus} for depth in (0, 1))
        return (
            1 + min(nodes) if len(nodes) == 1 and self._has_nodes else 0,
            1 + min(caches) if len(caches) == 1 else 0,
        )

    def record_places(self, segment: Segment, cpus_by_slot: Mapping[int, set[int]]) -> None:
        for slot, cpus in cpus_by_slot.items():
            segment.slot(slot).set_place(*self.place_of(cpus))
