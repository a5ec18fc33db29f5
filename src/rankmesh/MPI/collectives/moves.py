"""The builders (see completion/variants.py) of the collectives that only move data."""

from __future__ import annotations

from typing import Any

from rankmesh.buffers.dtypes import DType
from rankmesh.deferred import np
from rankmesh.diagnostics.calls import Purpose
from rankmesh.MPI import constants as c
from rankmesh.MPI.buffers.regions import Region
from rankmesh.MPI.buffers.specs import blocks, region, vector
from rankmesh.MPI.collectives import edges as edges
from rankmesh.MPI.collectives.edges import equal, is_in_place, repeated
from rankmesh.MPI.completion.activity import Activity
from rankmesh.MPI.completion.variants import StartCollective
from rankmesh.MPI.context import Context
from rankmesh.MPI.exceptions import MPIException


def _dtype_of(data: Region) -> DType:
    """No items of one type match no items of any other."""
    return data.dtype if data.nbytes else np.dtype(np.uint8)


def _common_dtype(own: Region, whole: Region, n: int) -> DType:
    """Of a rank's own block, once that is known to be like each of the n that make up `whole`."""
    is_same_size = own.nbytes * n == whole.nbytes
    is_same_type = own.dtype == whole.dtype or np.dtype(np.uint8) in (own.dtype, whole.dtype)
    if is_same_size and (not own.nbytes or is_same_type):
        return _dtype_of(own)
    raise MPIException(
        c.ERR_TYPE if is_same_size else c.ERR_COUNT,
        f"this rank's own block is {own.dtype}[{own.nbytes // own.dtype.itemsize}], and the other "
        f"buffer has blocks of {whole.dtype}[{whole.nbytes // n // whole.dtype.itemsize}]",
    )


def barrier(context: Context) -> StartCollective:
    return lambda _, later: context.whole.barrier(async_op=later)


def bcast(context: Context, buf: Any, root: int = 0) -> StartCollective:
    if context.is_inter:
        return edges.rooted(context, Purpose.Bcast, repeated, buf, buf, root, gathers=False)
    is_root, (root,) = context.role(root)
    data = region(buf, writable=not is_root)

    def start(activity: Activity, later: bool) -> Any:
        x = (activity.source if is_root else activity.target)(data, _dtype_of(data))
        is_writable = not is_root or (x.flags.writeable and x.flags.c_contiguous)
        return context.core.broadcast(x, root, out=x if is_writable else None, async_op=later)

    return start


def _blocks_of_root(
    context: Context, own: Any, of_root: Any, is_root: bool, gathers: bool
) -> tuple[Region, Region | None, DType]:
    """This rank's block, the root's buffer of all blocks, and their dtype."""
    size = context.core.size
    whole = blocks(of_root, size, writable=gathers) if is_root else None
    if whole and is_in_place(context, own):
        return whole.split(size)[context.core.rank], whole, _dtype_of(whole)
    block = region(own, writable=not gathers)
    return block, whole, _common_dtype(block, whole, size) if whole else _dtype_of(block)


def gather(context: Context, sendbuf: Any, recvbuf: Any, root: int = 0) -> StartCollective:
    if context.is_inter:
        return edges.rooted(context, Purpose.Gather, equal, sendbuf, recvbuf, root, gathers=True)
    is_root, (root,) = context.role(root)
    block, whole, dtype = _blocks_of_root(context, sendbuf, recvbuf, is_root, gathers=True)

    def start(activity: Activity, later: bool) -> Any:
        # With a leading axis, the blocks' lengths are compared.
        x = activity.source(block, dtype)[None]
        out = activity.target(whole, dtype).reshape(context.core.size, x.size) if whole else None
        return context.core.gather(x, root, out=out, async_op=later)

    return start


def allgather(context: Context, sendbuf: Any, recvbuf: Any) -> StartCollective:
    if context.is_inter:
        return edges.everyone(context, Purpose.Allgather, repeated, sendbuf, equal, recvbuf)
    block, whole, dtype = _blocks_of_root(context, sendbuf, recvbuf, True, gathers=True)

    def start(activity: Activity, later: bool) -> Any:
        assert whole
        x = activity.source(block, dtype)[None]
        out = activity.target(whole, dtype).reshape(context.core.size, x.size)
        return context.core.all_gather(x, out=out, async_op=later)

    return start


def scatter(context: Context, sendbuf: Any, recvbuf: Any, root: int = 0) -> StartCollective:
    if context.is_inter:
        return edges.rooted(context, Purpose.Scatter, equal, recvbuf, sendbuf, root, gathers=False)
    is_root, (root,) = context.role(root)
    block, whole, dtype = _blocks_of_root(context, recvbuf, sendbuf, is_root, gathers=False)
    receives = not (is_root and is_in_place(context, recvbuf))
    shape = context.core.size, block.nbytes // dtype.itemsize

    def start(activity: Activity, later: bool) -> Any:
        x = activity.source(whole, dtype).reshape(shape) if whole else None
        out = activity.target(block, dtype)[None] if receives else None
        return context.core.scatter(x, root, out=out, async_op=later)

    return start


def alltoall(context: Context, sendbuf: Any, recvbuf: Any) -> StartCollective:
    if context.is_inter:
        return edges.everyone(context, Purpose.Alltoall, equal, sendbuf, equal, recvbuf)
    size = context.core.size
    target = blocks(recvbuf, size, writable=True)
    source = target if is_in_place(context, sendbuf) else blocks(sendbuf, size, writable=False)
    dtype = _common_dtype(source, target, 1)
    shape = size, source.nbytes // dtype.itemsize // size

    def start(activity: Activity, later: bool) -> Any:
        x, out = activity.source(source, dtype), activity.target(target, dtype)
        return context.core.all_to_all(x.reshape(shape), out=out.reshape(shape), async_op=later)

    return start


def gatherv(context: Context, sendbuf: Any, recvbuf: Any, root: int = 0) -> StartCollective:
    return edges.rooted(context, Purpose.Gatherv, vector, sendbuf, recvbuf, root, gathers=True)


def scatterv(context: Context, sendbuf: Any, recvbuf: Any, root: int = 0) -> StartCollective:
    return edges.rooted(context, Purpose.Scatterv, vector, recvbuf, sendbuf, root, gathers=False)
