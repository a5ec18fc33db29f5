"""Which node and which device each rank runs on."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import SupportsIndex

from rankmesh.geometry import _checks


@dataclass(frozen=True, init=False)
class Placement:
    """Ranks filling nodes in order, `devices_per_node` to a node. An immutable value.

    `device_ids` lists the devices used on each node, by default all of them. It warns if the ids
    have gaps or if two ranks would share a device.
    """

    world_size: int
    devices_per_node: int
    device_ids: tuple[int, ...]

    def __init__(
        self,
        world_size: SupportsIndex,
        devices_per_node: SupportsIndex = 8,
        device_ids: Iterable[SupportsIndex] | None = None,
    ) -> None:
        size = _checks.at_least("world_size", world_size, 1)
        per_node = _checks.at_least("devices_per_node", devices_per_node, 1)
        if device_ids is None:
            device_ids = range(per_node)
        ids = _checks.indices("device_ids", device_ids, per_node)
        if not ids:
            raise ValueError(f"device_ids is empty; give at least one id in [0, {per_node})")
        _checks.distinct("device_ids", ids)
        if max(ids) - min(ids) >= len(ids):
            missing = sorted(set(range(min(ids), max(ids))) - set(ids))
            warnings.warn(f"device_ids {list(ids)} has a gap: it skips {missing}", stacklevel=2)
        if len(ids) < min(size, per_node):
            warnings.warn(
                f"ranks 0 and {len(ids)} share device {ids[0]}: a node has "
                f"{min(size, per_node)} ranks, but device_ids lists only {len(ids)}",
                stacklevel=2,
            )
        object.__setattr__(self, "world_size", size)
        object.__setattr__(self, "devices_per_node", per_node)
        object.__setattr__(self, "device_ids", ids)

    @property
    def num_nodes(self) -> int:
        """The number of nodes. The last may be partly filled."""
        return -(-self.world_size // self.devices_per_node)

    def node(self, rank: SupportsIndex) -> int:
        """The node that `rank` runs on."""
        return _checks.below("rank", rank, self.world_size) // self.devices_per_node

    def local_rank(self, rank: SupportsIndex) -> int:
        """The index of `rank` among the ranks of its node."""
        return _checks.below("rank", rank, self.world_size) % self.devices_per_node

    def device(self, rank: SupportsIndex) -> int:
        """The id, on its node, of the device that `rank` uses."""
        return self.device_ids[_checks.below("rank", rank, self.world_size) % len(self.device_ids)]
