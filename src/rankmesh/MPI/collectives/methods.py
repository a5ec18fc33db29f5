"""A communicator's collectives on buffers. Plain arrays go to the core without parsing.

`self._object or self._live()` raises for a freed communicator, and costs a live one no call.
"""

from __future__ import annotations

from typing import Any

from rankmesh._native import Kind
from rankmesh.buffers.dtypes import Array
from rankmesh.comm import attempts
from rankmesh.MPI.buffers.addresses import IN_PLACE
from rankmesh.MPI.collectives import moves as moves
from rankmesh.MPI.collectives import reductions as reductions
from rankmesh.MPI.completion.under_way import catch_up, under_way
from rankmesh.MPI.completion.variants import flat, variants
from rankmesh.MPI.context import HasContext
from rankmesh.MPI.ops import SUM, Op


def _rows(buf: object, count: int) -> Array | None:
    """A plain array in the shape that the builders give a buffer of so many blocks."""
    x = flat(buf)
    return None if x is None or not x.size or x.size % count else x.reshape(count, -1)


def _core_name(op: object) -> str | None:
    return state.core_name if type(op) is Op and (state := op._object) else None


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
        (self._object or self._live()).whole.barrier()
        if under_way:
            catch_up()

    def Bcast(self, buf: Any, root: int = 0) -> None:
        core, x = (self._object or self._live()).core, flat(buf)
        if x is None or not x.size or attempts.broadcast(core, x, root, out=x) is NotImplemented:
            self._bcast(buf, root)
        elif under_way:
            catch_up()

    def Allgather(self, sendbuf: Any, recvbuf: Any) -> None:
        core = (self._object or self._live()).core
        x, out = _rows(sendbuf, 1), _rows(recvbuf, core.size)
        if x is None or out is None or attempts.all_gather(core, x, out=out) is NotImplemented:
            self._allgather(sendbuf, recvbuf)
        elif under_way:
            catch_up()

    def Alltoall(self, sendbuf: Any, recvbuf: Any) -> None:
        core = (self._object or self._live()).core
        x, out = _rows(sendbuf, core.size), _rows(recvbuf, core.size)
        if x is None or out is None or attempts.all_to_all(core, x, out=out) is NotImplemented:
            self._alltoall(sendbuf, recvbuf)
        elif under_way:
            catch_up()

    def Gather(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        core = (self._object or self._live()).core
        x, out = _rows(sendbuf, 1), _rows(recvbuf, core.size)
        is_plain = x is not None and (out is not None or core.rank != root)
        if not is_plain or attempts.gather(core, x, root, out=out) is NotImplemented:
            self._gather(sendbuf, recvbuf, root)
        elif under_way:
            catch_up()

    def Scatter(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        core = (self._object or self._live()).core
        x, out = _rows(sendbuf, core.size), _rows(recvbuf, 1)
        if out is None or attempts.scatter(core, x, root, out=out) is NotImplemented:
            self._scatter(sendbuf, recvbuf, root)
        elif under_way:
            catch_up()

    def Reduce(self, sendbuf: Any, recvbuf: Any, op: Op = SUM, root: int = 0) -> None:
        core, x, out = (self._object or self._live()).core, flat(sendbuf), flat(recvbuf)
        is_plain = x is not None and (out is not None or core.rank != root)
        name = _core_name(op) if is_plain else None
        if not name or attempts.reduce(core, x, name, root, out=out) is NotImplemented:
            self._reduce(sendbuf, recvbuf, op, root)
        elif under_way:
            catch_up()

    def Reduce_scatter_block(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> None:
        core, x, out = (self._object or self._live()).core, flat(sendbuf), flat(recvbuf)
        is_even = x is not None and out is not None and x.size == core.size * out.size
        name = _core_name(op) if is_even else None
        if not name or attempts.reduce_scatter(core, x, name, out=out) is NotImplemented:
            self._reduce_scatter_block(sendbuf, recvbuf, op)
        elif under_way:
            catch_up()

    def Allreduce(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> None:
        core, out = (self._object or self._live()).core, flat(recvbuf)
        x = out if sendbuf is IN_PLACE else flat(sendbuf)
        name = None if x is None or out is None else _core_name(op)
        if not name or attempts.all_reduce(core, x, name, out=out) is NotImplemented:
            self._allreduce(sendbuf, recvbuf, op)
        elif under_way:
            catch_up()
