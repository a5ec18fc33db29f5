"""A communicator's collectives on picklable objects. Ranks trust each other's pickles."""

from collections.abc import Iterable
from typing import Any

from rankmesh._native import Family, Kind
from rankmesh.comm.base import Base
from rankmesh.comm.validation import on_objects
from rankmesh.core.methods import planned
from rankmesh.core.plans import Plan
from rankmesh.diagnostics.calls import Purpose


class ObjectCollectives(Base):
    @planned(Family.objects, kind=Kind.broadcast, purpose=Purpose.OBJECTS)
    def broadcast_object(self, obj: Any = None, root: int = 0, *, async_op: bool = False) -> Plan:
        """A copy of the root's object."""
        return on_objects(self, Kind.broadcast, root)

    @planned(Family.objects, kind=Kind.all_gather, purpose=Purpose.OBJECTS)
    def all_gather_object(self, obj: Any, *, async_op: bool = False) -> Plan:
        """A list of every rank's object."""
        return on_objects(self, Kind.all_gather)

    @planned(Family.objects, kind=Kind.gather, purpose=Purpose.OBJECTS)
    def gather_object(self, obj: Any, root: int = 0, *, async_op: bool = False) -> Plan:
        """A list of every rank's object on the root; None elsewhere."""
        return on_objects(self, Kind.gather, root)

    @planned(Family.objects, kind=Kind.scatter, purpose=Purpose.OBJECTS)
    def scatter_object(
        self, objects: Iterable[Any] | None = None, root: int = 0, *, async_op: bool = False
    ) -> Plan:
        """This rank's item of the root's list, which has one per rank."""
        return on_objects(self, Kind.scatter, root)

    @planned(Family.objects, kind=Kind.all_to_all, purpose=Purpose.OBJECTS)
    def all_to_all_object(self, objects: Iterable[Any], *, async_op: bool = False) -> Plan:
        """Sends item i to rank i, and gives the list of what arrives."""
        return on_objects(self, Kind.all_to_all)

    @planned(Family.objects)
    def _objects(
        self,
        kind: Kind,
        obj: object,
        root: int = 0,
        *,
        purpose: Purpose = Purpose.OBJECTS,
        pickler: Any = None,
        async_op: bool = False,
    ) -> Plan:
        """Any of the above on behalf of another call, or with that call's `dumps` and `loads`."""
        return on_objects(self, kind, root, purpose)
