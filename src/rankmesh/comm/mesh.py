"""Named axes over a communicator's ranks."""

import copy
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING

from rankmesh.comm.base import Base, digest
from rankmesh.geometry import Layout, axis_names

if TYPE_CHECKING:
    from rankmesh.comm.communicator import Communicator


class Mesh:
    """`mesh["tp"]` and `mesh["dp", "cp"]` are the communicators along those axes.

    Each is made on first use, without waiting for anyone, and then kept.

    Attributes:
        comm: The communicator that the mesh is laid over.
        layout: The axes, apart from those added by `with_axis`. Its ranks are those of `comm`.
    """

    __module__ = "rankmesh"

    def __init__(self, comm: "Communicator", layout: Layout, identity: bytes) -> None:
        self.comm = comm
        self.layout = layout
        self._identity = identity
        self._parts: dict[object, Communicator] = {}
        self._custom: dict[str, Communicator] = {}
        self._lock = threading.Lock()

    @property
    def coords(self) -> dict[str, int]:
        """This rank's place along each axis."""
        custom = {axis: along.rank for axis, along in self._custom.items()}
        return self.layout.coords(self.comm.rank) | custom

    def __getitem__(self, axes: str | Iterable[str]) -> "Communicator":
        if isinstance(axes, str):
            if known := self._parts.get(axes) or self._custom.get(axes):
                return known
        elif isinstance(axes, Iterable):
            axes = tuple(axes)
            if custom := [axis for axis in self._custom if axis in axes]:
                if len(axes) > 1:
                    raise ValueError(
                        f"axis {custom[0]!r} is a custom split, and combines with none"
                    )
                return self._custom[custom[0]]
        names = axis_names(self.layout, axes)
        key = names[0] if len(names) == 1 else names
        with self._lock:
            if key not in self._parts:
                ranks = self.layout.group(names, self.comm.rank).ranks
                identity = digest(self._identity, names, ranks)
                self._parts[key] = self.comm._part(",".join(names), ranks, identity)
            return self._parts[key]

    def refactor(self, axes: str | Iterable[str], /, **sizes: int) -> "Mesh":
        """The same ranks with those axes cut another way, as `Layout.refactor` does."""
        if taken := self._custom.keys() & sizes.keys():
            raise ValueError(f"the mesh already has a custom axis {min(taken)!r}")
        mesh = self.comm.mesh(self.layout.refactor(axes, **sizes))
        mesh._custom = self._custom
        return mesh

    def with_axis(self, name: str, communicator: "Communicator") -> "Mesh":
        """This mesh with one more axis, for a split of its ranks that no layout describes."""
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, not {name!r}")
        if name in self.coords:
            raise ValueError(
                f"the mesh already has an axis {name!r}; its axes are {[*self.coords]}"
            )
        if not isinstance(communicator, Base) or len(communicator._groups()) > 1:
            raise TypeError(f"communicator must be an ordinary one, not {communicator!r}")
        foreign = communicator._live().origin is not self.comm._engine.origin
        if outside := communicator.group if foreign else communicator.group - self.comm.group:
            raise ValueError(
                f"{communicator.name!r} does not fit the mesh: its ranks {list(outside)} of "
                f"{'another job' if foreign else 'the world'} are not in {self.comm.name!r}"
            )
        mesh = copy.copy(self)  # It shares this one's communicators, made or yet to be.
        mesh._custom = self._custom | {name: communicator}
        return mesh

    def __repr__(self) -> str:
        return f"<Mesh {self.layout} over {self.comm.name!r}, at {self.coords}>"
