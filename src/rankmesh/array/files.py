"""Ordinary .npy files, of which each rank reads or writes one run. All ranks must see the path."""

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Unpack

import numpy as np

from rankmesh.array.agreement import agree, refusing, sharing_errors
from rankmesh.array.exchange import slabs_of
from rankmesh.array.flat import even_runs, flattened, runs_of, unflatten
from rankmesh.array.making import Maker, Placing
from rankmesh.array.npy import header_for, read_header
from rankmesh.array.sharded import ShardedArray
from rankmesh.array.shards import Shard, allocate

PathLike = str | os.PathLike[str]
Piece = tuple[int, bytes]  # With its offset in the file.

# An NFS client may widen a write to whole pages, and so undo another host's write to the same page.
# Each page of a file therefore has one writer. This is the largest page size in use.
_PAGE = 2**16


def save(path: PathLike, a: ShardedArray) -> None:
    """Collective: writes exactly that path. Any earlier file stays whole until the new one is."""
    if not isinstance(a, ShardedArray):
        raise TypeError(f"a must be a sharded array, not {type(a).__name__}")
    source, comm = a._shard, a._shard.ranks.comm
    with refusing(comm, "save"):
        path = os.path.expanduser(path)
        if np.lib.format.descr_to_dtype(np.lib.format.dtype_to_descr(a.dtype)) != a.dtype:
            raise TypeError(f"a .npy file cannot name dtype {a.dtype}; use astype first")
    tag = agree(comm, f"save({path!r}, {source})", source.key)
    final = os.path.realpath(path)
    draft = f"{final}.{comm.broadcast_object(os.urandom(4).hex())}.partial"
    header, edges = header_for(a.shape, a.dtype), []
    try:
        with sharing_errors(comm):
            if comm.rank == 0:
                _check_regular(path, "save")
                _start_file(path, draft, len(header) + a.nbytes)
        if runs := runs_of(source.distribution):
            source = Shard(source.ranks, runs, source.local)
        else:
            source = flattened(source, even_runs(a.size, comm.size), tag)
        with sharing_errors(comm):
            if source.distribution.is_first_holder(comm.rank):
                edges = _write_whole_pages(draft, len(header), source)
        all_edges = comm.gather_object(edges)
        with sharing_errors(comm):
            if all_edges is not None:
                _write(draft, chain([(0, header)], *all_edges))
                with contextlib.suppress(FileNotFoundError):
                    shutil.copymode(final, draft)
                os.replace(draft, final)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise


def _check_regular(path: str, call: str) -> None:
    """A save would replace anything else by a file, and a load could wait for it for good."""
    with contextlib.suppress(FileNotFoundError):
        if stat.S_ISDIR(mode := os.stat(path).st_mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        if not stat.S_ISREG(mode):
            kind = "pipe" if stat.S_ISFIFO(mode) else "socket" if stat.S_ISSOCK(mode) else "device"
            raise ValueError(
                f"{path} is a {kind}, and {call} needs a regular file, in which each rank can seek"
            )


def _start_file(path: str, draft: str, nbytes: int) -> None:
    try:
        with open(draft, "wb") as file:
            file.truncate(nbytes)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, path) from None


def _write_whole_pages(path: str, offset: int, run: Shard) -> list[Piece]:
    """Returns the rest of the run, whose pages it may share with other ranks' runs."""
    [own] = run.distribution.box(run.ranks.rank)
    start, stop = (offset + each * run.dtype.itemsize for each in (own.start, own.stop))
    first = -(-start // _PAGE) * _PAGE
    last = max(stop // _PAGE * _PAGE, first)
    edges: list[Piece] = []

    def inner_pieces() -> Iterator[Piece]:
        position = start
        for slab in slabs_of(run.local, run.dtype.itemsize):
            data = slab.tobytes()
            low, high = max(first - position, 0), max(last - position, 0)
            outer = (position, data[:low]), (position + high, data[high:])
            edges.extend(piece for piece in outer if piece[1])
            yield position + low, data[low:high]
            position += len(data)

    _write(path, inner_pieces())
    return edges


def _write(path: str, pieces: Iterable[Piece]) -> None:
    with open(path, "r+b") as file:
        for position, data in pieces:
            file.seek(position)
            file.write(data)
        file.flush()
        os.fsync(file.fileno())


def load(path: PathLike, **placing: Unpack[Placing]) -> ShardedArray:
    """Collective: the array in a .npy file."""
    maker = Maker("load", **placing)
    ranks, comm = maker.ranks, maker.ranks.comm
    with maker.checking():
        path = os.path.expanduser(path)
    agree(comm, f"load({path!r})")
    header = None
    with sharing_errors(comm):
        if comm.rank == 0:
            _check_regular(path, "load")
            header = read_header(path)
    shape, dtype, offset, is_fortran = comm.broadcast_object(header)
    with maker.checking():
        array = maker.allocate(maker.distribute(shape), dtype)
    tag = maker.finish(array)

    target = array.T._shard if is_fortran else array._shard
    runs = runs_of(target.distribution)
    if is_direct := runs and not is_fortran and not any(array.ghost):
        flat = Shard(ranks, runs, target.local.reshape(-1))
    else:
        flat = allocate(ranks, runs or even_runs(array.size, ranks.size), dtype)
    with sharing_errors(comm):
        if flat.local.nbytes:
            _read_run(path, offset, flat)
    if not is_direct:
        unflatten(target, flat, tag)
    return array


def _read_run(path: str, offset: int, run: Shard) -> None:
    [own] = run.distribution.box(run.ranks.rank)
    with open(path, "rb") as file:
        file.seek(offset + own.start * run.dtype.itemsize)
        if file.readinto(run.local.view(np.uint8).data) != run.local.nbytes:
            raise ValueError(f"{path} is truncated")
