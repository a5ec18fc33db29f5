"""The builders of reductions. An operation that the kernels lack works on packed bytes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from rankmesh.comm.exchange import exchange
from rankmesh.deferred import np
from rankmesh.diagnostics.calls import Purpose
from rankmesh.MPI.buffers.regions import Region
from rankmesh.MPI.buffers.specs import blocks, region
from rankmesh.MPI.collectives.edges import is_in_place
from rankmesh.MPI.completion.activity import Activity
from rankmesh.MPI.completion.variants import StartCollective
from rankmesh.MPI.context import Context
from rankmesh.MPI.ops import SUM, Op

# A small reduction that has no kernel is quickest as one exchange. As in native/mpi/folds.cpp.
_MOST_BYTES_OF_ALL_TERMS = 16 * 1024
_MOST_RANKS_FOR_FUNCTION = 8  # Every rank calls it for every other.


def _by_exchange(context: Context, op: Op, source: Region) -> bool:
    size = context.core.size
    if op._live().function and size > _MOST_RANKS_FOR_FUNCTION:
        return False
    return 0 < source.nbytes * size <= _MOST_BYTES_OF_ALL_TERMS and callable(op._for(source))


def _check_alike(source: Region, target: Region) -> None:
    if source.nbytes != target.nbytes or (source.nbytes and source.dtype != target.dtype):
        sent, due = (f"{x.dtype}[{x.nbytes // x.dtype.itemsize}]" for x in (source, target))
        raise ValueError(f"sendbuf is {sent}, which does not go with a recvbuf of {due}")


def _operands(
    context: Context, sendbuf: Any, recvbuf: Any, receives: bool
) -> tuple[Region, Region | None]:
    target = region(recvbuf, writable=True) if receives else None
    if is_in_place(context, sendbuf):
        return target or region(recvbuf, writable=False), target
    source = region(sendbuf, writable=False)
    if target:
        _check_alike(source, target)
    return source, target


def _within(
    call: Callable[..., Any],
    op: Op,
    source: Region,
    target: Region | None,
    counts: Sequence[int] | None = None,
) -> StartCollective:
    how = op._for(source)
    dtype = source.dtype if isinstance(how, str) else np.dtype(np.uint8)
    if counts is not None:
        per_item = source.nbytes // (source.count or 1) // dtype.itemsize
        call = partial(call, counts=[count * per_item for count in counts])

    def start(activity: Activity, later: bool) -> Any:
        out = activity.target(target, dtype) if target else None
        return call(activity.source(source, dtype), how, out=out, async_op=later)

    return start


def _across(
    context: Context,
    purpose: Purpose,
    op: Op,
    source: Region | None,
    receivers: Sequence[int],
    target: Region | None,
    offset: int = 0,
) -> StartCollective:
    """Each receiver folds what its peers send, and keeps the bytes from `offset` on."""
    like = source or target
    kept = Op._of(op._live())  # The program may free its own handle.
    how = kept._for(like) if like else None
    # Across an intercommunicator, a rank that takes no part has no operation to compare.
    name = how.__name__ if callable(how) and not context.is_inter else None

    def start(activity: Activity, later: bool) -> Any:
        parts = []
        if like and target:
            parts = [np.empty(like.nbytes, np.uint8) for _ in context.peers]
            activity.writes = True
            activity.finishers.append(
                lambda: target.write(
                    kept._fold(like, parts).view(np.uint8)[offset:][: target.nbytes]
                )
            )
        sends = [(peer, source.read()) for peer in receivers if source]
        receives = [
            (p, x.view(like.dtype)) for p, x in zip(context.peers, parts, strict=False) if like
        ]
        return exchange(context.whole, purpose, sends, receives, later, name)

    return start


def reduce(
    context: Context, sendbuf: Any, recvbuf: Any, op: Op = SUM, root: int = 0
) -> StartCollective:
    is_root, served = context.role(root)
    if not context.is_inter:
        x, out = _operands(context, sendbuf, recvbuf, is_root)
        if _by_exchange(context, op, x):
            return _across(context, Purpose.Reduce, op, x, served, out)
        return _within(partial(context.core.reduce, root=served[0]), op, x, out)
    source = region(sendbuf, writable=False) if served else None
    target = region(recvbuf, writable=True) if is_root else None
    return _across(context, Purpose.Reduce, op, source, served, target)


def allreduce(context: Context, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> StartCollective:
    source, target = _operands(context, sendbuf, recvbuf, True)
    if context.is_inter or _by_exchange(context, op, source):
        return _across(context, Purpose.Allreduce, op, source, context.peers, target)
    return _within(context.core.all_reduce, op, source, target)


def scan(context: Context, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> StartCollective:
    return _within(context.core.scan, op, *_operands(context, sendbuf, recvbuf, True))


def exscan(context: Context, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> StartCollective:
    operands = _operands(context, sendbuf, recvbuf, context.core.rank > 0)
    return _within(partial(context.core.scan, exclusive=True), op, *operands)


def _scattered(
    context: Context, op: Op, source: Region, target: Region, counts: list[int]
) -> StartCollective:
    rank = context.core.rank
    if len(counts) != context.core.size or min(counts) < 0 or sum(counts) != source.count:
        raise ValueError(
            f"recvcounts is {counts}, and must be {context.core.size} counts that add up to the "
            f"{source.count} items sent",
        )
    if target is source:
        target = source.first(counts[rank])
    elif target.count != counts[rank]:
        raise ValueError(f"recvbuf has {target.count} items, and recvcounts says {counts[rank]}")
    elif target.nbytes:
        _check_alike(source.first(target.count), target)
    if not context.is_inter:
        return _within(context.core.reduce_scatter, op, source, target, counts)
    start = sum(counts[:rank]) * (source.nbytes // (source.count or 1))
    return _across(context, Purpose.Reduce_scatter, op, source, context.peers, target, start)


def reduce_scatter_block(
    context: Context, sendbuf: Any, recvbuf: Any, op: Op = SUM
) -> StartCollective:
    size = context.core.size
    if is_in_place(context, sendbuf):
        source = target = blocks(recvbuf, size, writable=True)
    else:
        source, target = blocks(sendbuf, size, writable=False), region(recvbuf, writable=True)
    return _scattered(context, op, source, target, [source.count // size] * size)


def reduce_scatter(
    context: Context,
    sendbuf: Any,
    recvbuf: Any,
    recvcounts: Sequence[int] | None = None,
    op: Op = SUM,
) -> StartCollective:
    target = region(recvbuf, writable=True)
    source = target if is_in_place(context, sendbuf) else region(sendbuf, writable=False)
    if recvcounts is None:
        if source is target:
            raise ValueError("Reduce_scatter needs recvcounts when it works in place")
        everyone = context.whole.all_gather(target.count).tolist()
        recvcounts = [everyone[rank] for rank in context.local]
    return _scattered(context, op, source, target, list(map(operator.index, recvcounts)))
