"""What the array API standard calls a device: the ranks that an array lies over."""

from typing import TypeAlias

from rankmesh.array.ranks import Over, Ranks
from rankmesh.comm.communicator import Communicator
from rankmesh.comm.mesh import Mesh
from rankmesh.geometry import Relation


class Device:
    """An array's `device`. Two are equal if they have the same ranks, in any order.

    Attributes:
        over: The communicator or mesh.
    """

    __module__ = "rankmesh.array"

    def __init__(self, over: Over = None) -> None:
        ranks = Ranks(over)
        self.over, self._comm = ranks.over, ranks.comm

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device) and self._comm.compare(other._comm) is not Relation.UNEQUAL

    def __hash__(self) -> int:
        return hash(frozenset(self._comm.group))

    def __repr__(self) -> str:
        return f"<Device of {self._comm.name!r}>"


DeviceLike: TypeAlias = Device | Communicator | Mesh | str | None


def read_device(device: DeviceLike, over: Over = None) -> Over:
    """NumPy's own device, "cpu", names no ranks, and so leaves the default."""
    if device is None or device == "cpu":
        return over
    if not isinstance(device, Device | Communicator | Mesh):
        raise ValueError(
            f"device must be an array's device, a communicator or a mesh, not {device!r}"
        )
    if over is not None:
        raise TypeError("give either device or over, not both")
    return device.over if isinstance(device, Device) else device
