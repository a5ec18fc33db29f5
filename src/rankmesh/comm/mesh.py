"""Named axes over a communicator's ranks."""

import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING

from rankmesh.comm.base import digest
from rankmesh.geometry import Layout, axis_names

if TYPE_CHECKING:
    from rankmesh.comm.communicator import Communicator


class Mesh:
    """`mesh["tp"]` and `mesh["dp", "cp"]` are the communicators along those axes.

    Each is made on first use, without waiting for anyone, and then kept.

    Attributes:
        comm: The communicator that the mesh is laid over.
        layout: The axes. Its ranks are those of `comm`.
    """

    __module__ = "rankmesh"

    def __init__(self, comm: "Communicator", layout: Layout, identity: bytes) -> None:
        self.comm = comm
        self.layout = layout
        self._identity = identity
        self._parts: dict[object, Communicator] = {}
        self._lock = threading.Lock()

    @property
    def coords(self) -> dict[str, int]:
        """This rank's place along each axis."""
        return self.layout.coords(self.comm.rank)

    def __getitem__(self, axes: str | Iterable[str]) -> "Communicator":
        if isinstance(axes, str) and axes in self._parts:
            return self._parts[axes]
        names = axis_names(self.layout, axes)
        key = names[0] if len(names) == 1 else names
        with self._lock:
            if key not in self._parts:
                ranks = self.layout.group(names, self.comm.rank).ranks
                identity = digest(self._identity, names, ranks)
                self._parts[key] = self.comm._part(",".join(names), ranks, identity)
            return self._parts[key]

    def __repr__(self) -> str:
        return f"<Mesh {self.layout} over {self.comm.name!r}, at {self.coords}>"
