"""A communicator's collectives on buffers. The commonest try a shortcut before they are planned."""

from typing import Any

from rankmesh._native import Kind
from rankmesh.buffers.dtypes import Array

from . import collective_moves as moves
from . import collective_reductions as reductions
from .addresses import IN_PLACE
from .comm_context import HasContext
from .comm_variants import flat, variants
from .ops import SUM, Op


def _rows(buf: object, count: int) -> Array | None:
    """A plain array in the shape that the planners give a buffer of so many blocks."""
    x = flat(buf)
    return None if x is None or not x.size or x.size % count else x.reshape(count, -1)


class Collectives(HasContext):
    _, Ibarrier, Barrier_init = variants(Kind.barrier, moves.barrier)
    _bcast, Ibcast, Bcast_init = variants(Kind.broadcast, moves.bcast)
    _gather, Igather, Gather_init = variants(Kind.gather, moves.gather)
    Gatherv, Igatherv, Gatherv_init = variants(Kind.gather, moves.gatherv)
    _scatter, Iscatter, Scatter_init = variants(Kind.scatter, moves.scatter)
    Scatterv, Iscatterv, Scatterv_init = variants(Kind.scatter, moves.scatterv)
    _allgather, Iallgather, Allgather_init = variants(Kind.all_gather, moves.allgather)
    Allgatherv, Iallgatherv, Allgatherv_init = variants(Kind.all_gather, moves.allgatherv)
    _alltoall, Ialltoall, Alltoall_init = variants(Kind.all_to_all, moves.alltoall)
    Alltoallv, Ialltoallv, Alltoallv_init = variants(Kind.all_to_all, moves.alltoallv)
    Alltoallw, Ialltoallw, Alltoallw_init = variants(Kind.all_to_all, moves.alltoallw)
    _reduce, Ireduce, Reduce_init = variants(Kind.reduce, reductions.reduce)
    _allreduce, Iallreduce, Allreduce_init = variants(Kind.all_reduce, reductions.allreduce)
    Reduce_scatter, Ireduce_scatter, Reduce_scatter_init = variants(
        Kind.reduce_scatter, reductions.reduce_scatter
    )
    _reduce_scatter_block, Ireduce_scatter_block, Reduce_scatter_block_init = variants(
        Kind.reduce_scatter, reductions.reduce_scatter_block
    )

    def Barrier(self) -> None:
        self._live().whole.barrier()

    def Bcast(self, buf: Any, root: int = 0) -> None:
        core, x = self._live().core, flat(buf)
        if x is None or not x.size or core._shortcuts.broadcast(core, x, root, x) is NotImplemented:
            self._bcast(buf, root)

    def Allgather(self, sendbuf: Any, recvbuf: Any) -> None:
        core = self._live().core
        x, out = _rows(sendbuf, 1), _rows(recvbuf, core.size)
        if out is None or core._shortcuts.all_gather(core, x, out) is NotImplemented:
            self._allgather(sendbuf, recvbuf)

    def Alltoall(self, sendbuf: Any, recvbuf: Any) -> None:
        core = self._live().core
        x, out = _rows(sendbuf, core.size), _rows(recvbuf, core.size)
        if out is None or core._shortcuts.all_to_all(core, x, out, None, None) is NotImplemented:
            self._alltoall(sendbuf, recvbuf)

    def Gather(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        core = self._live().core
        x, out = _rows(sendbuf, 1), _rows(recvbuf, core.size)
        is_plain = out is not None or core.rank != root
        if not is_plain or core._shortcuts.gather(core, x, root, out) is NotImplemented:
            self._gather(sendbuf, recvbuf, root)

    def Scatter(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        core = self._live().core
        x, out = _rows(sendbuf, core.size), _rows(recvbuf, 1)
        if out is None or core._shortcuts.scatter(core, x, root, out) is NotImplemented:
            self._scatter(sendbuf, recvbuf, root)

    def Reduce(self, sendbuf: Any, recvbuf: Any, op: Op = SUM, root: int = 0) -> None:
        core, x, out = self._live().core, flat(sendbuf), flat(recvbuf)
        if (out is not None or core.rank != root) and type(op) is Op and (state := op._object):
            outcome = core._shortcuts.reduce(core, x, state.core_name, out, root)
            if outcome is not NotImplemented:
                return
        self._reduce(sendbuf, recvbuf, op, root)

    def Reduce_scatter_block(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> None:
        core, x, out = self._live().core, flat(sendbuf), flat(recvbuf)
        is_even = x is not None and out is not None and x.size == core.size * out.size
        if is_even and type(op) is Op and (state := op._object):
            outcome = core._shortcuts.reduce_scatter(core, x, state.core_name, out, None)
            if outcome is not NotImplemented:
                return
        self._reduce_scatter_block(sendbuf, recvbuf, op)

    def Allreduce(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> None:
        core, out = self._live().core, flat(recvbuf)
        if out is not None and type(op) is Op and (state := op._object):
            x = out if sendbuf is IN_PLACE else flat(sendbuf)
            if core._shortcuts.all_reduce(core, x, state.core_name, out) is not NotImplemented:
                return
        self._allreduce(sendbuf, recvbuf, op)
