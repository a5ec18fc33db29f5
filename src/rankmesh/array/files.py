"""Ordinary .npy files, of which each rank reads or writes one run. All ranks must see the path."""

import contextlib
import os
import shutil
from typing import Unpack

import numpy as np

from rankmesh.array.agreement import agree, refusing, sharing_errors
from rankmesh.array.distribution import Shape
from rankmesh.array.exchange import slabs_of
from rankmesh.array.flat import even_runs, flattened, runs_of, unflatten
from rankmesh.array.making import Maker, Placing
from rankmesh.array.sharded import ShardedArray
from rankmesh.array.shards import Shard, allocate
from rankmesh.buffers.dtypes import DType

PathLike = str | os.PathLike[str]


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
    draft, offset = f"{final}.{comm.broadcast_object(os.urandom(4).hex())}.partial", 0
    try:
        with sharing_errors(comm):
            if comm.rank == 0:
                offset = _start_file(path, draft, a.shape, a.dtype)
        offset = comm.broadcast_object(offset)
        if runs := runs_of(source.distribution):
            source = Shard(source.ranks, runs, source.local)
        else:
            source = flattened(source, even_runs(a.size, comm.size), tag)
        with sharing_errors(comm):
            if source.distribution.is_first_holder(comm.rank):
                _write_run(draft, offset, source)
        with sharing_errors(comm):
            if comm.rank == 0:
                with contextlib.suppress(FileNotFoundError):
                    shutil.copymode(final, draft)
                os.replace(draft, final)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise


def _start_file(path: str, draft: str, shape: Shape, dtype: DType) -> int:
    """Returns where the data start."""
    try:
        return int(np.lib.format.open_memmap(draft, "w+", dtype, shape).offset)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, path) from None


def _write_run(path: str, offset: int, run: Shard) -> None:
    [own] = run.distribution.box(run.ranks.rank)
    with open(path, "r+b") as file:
        file.seek(offset + own.start * run.dtype.itemsize)
        for slab in slabs_of(run.local, run.dtype.itemsize):
            file.write(slab.tobytes())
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
        header = _read_header(path) if comm.rank == 0 else None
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


def _read_header(path: str) -> tuple[Shape, DType, int, bool]:
    with open(path, "rb") as file:
        start = file.read(len(np.lib.format.MAGIC_PREFIX))
    if start != np.lib.format.MAGIC_PREFIX:
        found = (
            "is a zip archive, such as np.savez writes"
            if start[:2] == b"PK"
            else f"starts with {start!r}"
        )
        raise ValueError(f"{path} is not a .npy file: it {found if start else 'is empty'}")
    try:
        mapped = np.lib.format.open_memmap(path, "r")
    except Exception as error:
        problem = (
            "is truncated"
            if "greater than file size" in str(error) or "EOF" in str(error)
            else f"cannot be read: {error}"
        )
        raise ValueError(f"{path} {problem}") from None
    return mapped.shape, mapped.dtype, mapped.offset, not mapped.flags.c_contiguous


def _read_run(path: str, offset: int, run: Shard) -> None:
    [own] = run.distribution.box(run.ranks.rank)
    with open(path, "rb") as file:
        file.seek(offset + own.start * run.dtype.itemsize)
        if file.readinto(run.local.view(np.uint8).data) != run.local.nbytes:
            raise ValueError(f"{path} is truncated")
