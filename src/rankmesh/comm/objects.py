"""A communicator's collectives on picklable objects. Ranks trust each other's pickles."""

from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from rankmesh._native import Kind
from rankmesh.buffers.buffer import pickled, unpickled
from rankmesh.comm.arguments import listed, rank_in
from rankmesh.comm.base import Base
from rankmesh.comm.preparation import Prepared
from rankmesh.diagnostics.calls import CUT, JOINED, Call, Purpose
from rankmesh.engines.contract import Arrival, Engine


def _prepare(engine: Engine, kind: Kind, content: Any, root: object, pickler: Any) -> Prepared:
    limit = engine.settings.max_message_bytes
    call = Call(kind, root=rank_in(engine.size, root, "root"), wants_counts=kind in JOINED)
    sends = kind in JOINED or engine.rank == call.root
    if sends and kind in CUT:
        parts = [pickled(each, limit, pickler) for each in listed(content, "objects", engine.size)]
        call = call._replace(
            x=parts[0].over(np.concatenate([part.array for part in parts])),
            bounds=[0, *accumulate(part.array.size for part in parts)],
        )
    elif sends:
        call = call._replace(x=pickled(content, limit, pickler))

    def finish(arrival: Arrival) -> Any:
        if arrival.array is None:
            return None
        if kind not in JOINED:
            return unpickled(arrival.array, pickler)
        ends = pairwise([0, *accumulate(arrival.counts)])
        return [unpickled(arrival.array[start:stop], pickler) for start, stop in ends]

    return call, finish


class ObjectCollectives(Base):
    def broadcast_object(self, obj: Any = None, root: int = 0, *, async_op: bool = False) -> Any:
        """A copy of the root's object."""
        return self._objects(Kind.broadcast, obj, root, async_op)

    def all_gather_object(self, obj: Any, *, async_op: bool = False) -> Any:
        """A list of every rank's object."""
        return self._objects(Kind.all_gather, obj, 0, async_op)

    def gather_object(self, obj: Any, root: int = 0, *, async_op: bool = False) -> Any:
        """A list of every rank's object on the root; None elsewhere."""
        return self._objects(Kind.gather, obj, root, async_op)

    def scatter_object(
        self, objects: Iterable[Any] | None = None, root: int = 0, *, async_op: bool = False
    ) -> Any:
        """This rank's item of the root's list, which has one per rank."""
        return self._objects(Kind.scatter, objects, root, async_op)

    def all_to_all_object(self, objects: Iterable[Any], *, async_op: bool = False) -> Any:
        """Sends item i to rank i, and gives the list of what arrives."""
        return self._objects(Kind.all_to_all, objects, 0, async_op)

    def _objects(
        self,
        kind: Kind,
        content: object,
        root: int = 0,
        async_op: bool = False,
        purpose: Purpose = Purpose.OBJECTS,
        pickler: Any = None,
    ) -> Any:
        return self._collective(_prepare, kind, async_op, content, root, pickler, purpose=purpose)
