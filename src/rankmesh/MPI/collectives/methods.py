"""A communicator's collectives on buffers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rankmesh._native import Kind
from rankmesh.diagnostics.calls import Purpose
from rankmesh.MPI.buffers.specs import mixed, vector
from rankmesh.MPI.collectives import edges as edges
from rankmesh.MPI.collectives import moves as moves
from rankmesh.MPI.collectives import reductions as reductions
from rankmesh.MPI.collectives.edges import Parser, equal, repeated
from rankmesh.MPI.completion.requests import Prequest, Request
from rankmesh.MPI.completion.variants import HAS_COUNTS, StartCollective, variants
from rankmesh.MPI.context import Context, HasContext

_PARSERS: list[Parser] = [repeated, equal, vector, mixed]  # `Blocks`, in native/mpi/buffers.hpp
_GATHER, _SCATTER, _EVERYONE, _NEIGHBORS = range(4)  # `Pattern`, in native/mpi/exchanges.cpp


def _exchange(purpose: Purpose, pattern: int, parse_send: Parser, parse: Parser) -> int:
    return purpose | pattern << 10 | _PARSERS.index(parse_send) << 12 | _PARSERS.index(parse) << 14


def exchange_variants(
    purpose: Purpose, parse_send: Parser, parse: Parser
) -> tuple[
    Callable[[Any, Any, Any], None], Callable[[Any, Any, Any], Request], Callable[..., Prequest]
]:
    """Of a collective among all ranks, or among neighbours, that is a list of messages."""
    is_local = purpose.name.startswith("Neighbor")

    def builder(context: Context, sendbuf: Any, recvbuf: Any) -> StartCollective:
        build = edges.neighbors if is_local else edges.everyone
        return build(context, purpose, parse_send, sendbuf, parse, recvbuf)

    kind = Kind.all_gather if parse_send is repeated else Kind.all_to_all
    pattern = _NEIGHBORS if is_local else _EVERYONE
    return variants(kind, builder, exchange=_exchange(purpose, pattern, parse_send, parse))


class Collectives(HasContext):
    Barrier, Ibarrier, Barrier_init = variants(Kind.barrier, moves.barrier)
    Bcast, Ibcast, Bcast_init = variants(Kind.broadcast, moves.bcast)
    Gather, Igather, Gather_init = variants(Kind.gather, moves.gather)
    Gatherv, Igatherv, Gatherv_init = variants(
        Kind.gather, moves.gatherv, exchange=_exchange(Purpose.Gatherv, _GATHER, repeated, vector)
    )
    Scatter, Iscatter, Scatter_init = variants(Kind.scatter, moves.scatter)
    Scatterv, Iscatterv, Scatterv_init = variants(
        Kind.scatter,
        moves.scatterv,
        exchange=_exchange(Purpose.Scatterv, _SCATTER, vector, repeated),
    )
    Allgather, Iallgather, Allgather_init = variants(Kind.all_gather, moves.allgather)
    Allgatherv, Iallgatherv, Allgatherv_init = exchange_variants(
        Purpose.Allgatherv, repeated, vector
    )
    Alltoall, Ialltoall, Alltoall_init = variants(Kind.all_to_all, moves.alltoall)
    Alltoallv, Ialltoallv, Alltoallv_init = exchange_variants(Purpose.Alltoallv, vector, vector)
    Alltoallw, Ialltoallw, Alltoallw_init = exchange_variants(Purpose.Alltoallw, mixed, mixed)
    Reduce, Ireduce, Reduce_init = variants(Kind.reduce, reductions.reduce)
    Allreduce, Iallreduce, Allreduce_init = variants(Kind.all_reduce, reductions.allreduce)
    Reduce_scatter, Ireduce_scatter, Reduce_scatter_init = variants(
        Kind.reduce_scatter, reductions.reduce_scatter, HAS_COUNTS
    )
    Reduce_scatter_block, Ireduce_scatter_block, Reduce_scatter_block_init = variants(
        Kind.reduce_scatter, reductions.reduce_scatter_block
    )
    barrier = Barrier
