"""Partitioned messages. Each travels whole, once its last partition is ready, as MPI allows.

They never match other messages, and match each other in the order in which they were prepared. So
the n-th for one peer and tag goes through the n-th of a ring of private communicators.
"""

import functools
import itertools
import operator
import threading
import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any, Self

from rankmesh.bootstrap.world import world
from rankmesh.comm.base import Base, digest
from rankmesh.comm.communicator import Communicator
from rankmesh.comm.intercomm import Intercommunicator
from rankmesh.MPI import constants as c
from rankmesh.MPI.completion.requests import Prequest
from rankmesh.MPI.context import Context
from rankmesh.MPI.exceptions import MPIException

_RING = 16


class _Ring:
    def __init__(self) -> None:
        self.comms: dict[int, Any] = {}
        self.prepared: Counter[object] = Counter()
        self.users: weakref.WeakValueDictionary[object, Prequest] = weakref.WeakValueDictionary()


_rings: weakref.WeakKeyDictionary[Context, _Ring] = weakref.WeakKeyDictionary()
_lock = threading.Lock()
_next_tag = itertools.count()


def _derive(comm: Any, place: int) -> Any:
    """Its identity does not count derivations, since only some ranks ever make it."""
    core = comm._live().core
    identity = digest(core._identity, "partitioned", place)
    parts = Base._derive(core, "partitioned", range(core._engine.size), identity)
    if isinstance(core, Intercommunicator):
        return comm._derived(Intercommunicator(*parts, len(core._sides[0])))
    return comm._derived(Communicator(*parts))


@functools.cache
def _to_self() -> Any:
    """A send is a receive here of the note that its last partition is ready."""
    from rankmesh.MPI.comm.communicators import COMM_SELF

    comm = COMM_SELF._derived(world().subgroup([world().rank]))
    comm.Set_name("partitions that are not ready")
    return comm


def _whole(buf: Any, partitions: int) -> Any:
    """A count in `buf` is that of one partition."""
    if isinstance(buf, list | tuple) and len(buf) > 1:
        memory, count, *rest = buf
        if hasattr(count, "__index__"):
            return [memory, count * partitions, *rest]
        if isinstance(count, list | tuple) and count and count[0] is not None:
            return [memory, (count[0] * partitions, *count[1:]), *rest]
    return buf


class _Partitioned(Prequest):
    _partitions: int

    @classmethod
    def _prepare(cls, comm: Any, buf: Any, partitions: int, peer: int, tag: int) -> Self:
        if operator.index(partitions) < 1:
            raise MPIException(c.ERR_ARG, f"partitions must be at least 1, not {partitions}")
        if peer == c.ANY_SOURCE or tag == c.ANY_TAG:
            raise MPIException(c.ERR_ARG, "a partitioned message needs its peer and its tag")
        with _lock:
            ring, route = _rings.setdefault(comm._live(), _Ring()), (cls, peer, tag)
            place = ring.prepared[route] % _RING
            if peer != c.PROC_NULL and ring.users.get((route, place)):
                raise MPIException(
                    c.ERR_OTHER,
                    f"a partitioned request for rank {peer} with tag {tag} must be freed before "
                    f"{_RING} more are prepared; give them different tags",
                )
            if place not in ring.comms:
                ring.comms[place] = _derive(comm, place)
            request = cls._on(ring.comms[place], _whole(buf, partitions), peer, tag)
            request._partitions = partitions
            ring.prepared[route] += 1
            ring.users[route, place] = request
        return request

    @classmethod
    def _on(cls, comm: Any, buf: Any, peer: int, tag: int) -> Self:
        return cls(comm.Recv_init(buf, peer, tag))

    def _checked_partition(self, partition: int) -> int:
        if not 0 <= (number := operator.index(partition)) < self._partitions:
            message = f"partition must be from 0 to {self._partitions - 1}, not {number}"
            raise MPIException(c.ERR_ARG, message)
        return number


class Receive(_Partitioned):
    def Parrived(self, partition: int) -> bool:
        self._checked_partition(partition)
        return self.Get_status()


class Send(_Partitioned):
    _message: Prequest
    _tag: int
    _ready: set[int]
    _marking: threading.Lock

    @classmethod
    def _on(cls, comm: Any, buf: Any, peer: int, tag: int) -> Self:
        message, own_tag = comm.Bsend_init(buf, peer, tag), next(_next_tag) % 2**31
        request = cls(_to_self().Recv_init(bytearray(), 0, own_tag))
        request._message, request._tag = message, own_tag
        request._ready, request._marking = set(), threading.Lock()
        return request

    def Pready_list(self, partitions: Iterable[int]) -> None:
        numbers = list(map(self._checked_partition, partitions))
        if not numbers:
            return
        with self._marking:
            if self.Get_status():
                raise MPIException(c.ERR_REQUEST, "the send is not started, or is wholly ready")
            if len(set(numbers) - self._ready) < len(numbers):
                raise MPIException(c.ERR_ARG, f"one of the partitions {numbers} is ready already")
            self._ready.update(numbers)
            if len(self._ready) == self._partitions:
                self._ready.clear()
                self._message.Start()
                self._message.Wait()
                _to_self().Send(b"", 0, self._tag)

    def Pready(self, partition: int) -> None:
        self.Pready_list([partition])

    def Pready_range(self, partition_low: int, partition_high: int) -> None:
        self.Pready_list(range(partition_low, partition_high + 1))
