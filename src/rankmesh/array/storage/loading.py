"""Filling a sharded array from the elements that follow a .npy header."""

import zlib
from typing import IO

import numpy as np

from rankmesh.array.agreement import sharing_errors
from rankmesh.array.distribution import whole_on
from rankmesh.array.flat import even_runs, runs_of, unflatten
from rankmesh.array.making import Maker
from rankmesh.array.npy import Header
from rankmesh.array.rounds import in_rounds
from rankmesh.array.sharded import ShardedArray
from rankmesh.array.shards import Shard, allocate
from rankmesh.array.storage.checksums import Part


def load_array(
    maker: Maker,
    name: str,
    header: Header,
    file: IO[bytes] | None,
    *,
    is_stream: bool = False,
    is_summed: bool = False,
) -> tuple[ShardedArray, Part]:
    """Each rank reads one run of its `file`, or rank 0 all of a stream. Also returns that run."""
    ranks, comm, size = maker.ranks, maker.ranks.comm, header.dtype.itemsize
    with maker.checking():
        array = maker.allocate(maker.distribute(header.shape), header.dtype)
    tag = maker.finish(array)
    if not array.nbytes:
        return array, Part(header.offset, 0, 0)
    target = array.T._shard if header.is_fortran else array._shard
    crc = 0

    def read(run: Shard) -> None:
        nonlocal crc
        with sharing_errors(comm):
            if run.is_filled:
                assert file
                if not is_stream:
                    file.seek(header.offset + run.distribution.box(ranks.rank)[0].start * size)
                data = run.local.view(np.uint8).data
                if file.readinto(data) != len(data):  # type: ignore[attr-defined]
                    raise ValueError(f"{name} is truncated")
                crc = zlib.crc32(data, crc) if is_summed else 0

    runs = runs_of(target.distribution)
    if runs and not (is_stream or header.is_fortran or any(array.ghost)):
        read(Shard(ranks, runs, target.local.reshape(-1)))
    else:
        runs = (
            whole_on(ranks.size, (array.size,), 0)
            if is_stream
            else even_runs(array.size, ranks.size)
        )
        for slabs in in_rounds(runs, size):
            read(slab := allocate(ranks, slabs, header.dtype))
            unflatten(target, slab, tag)
    [own] = runs.box(ranks.rank)
    return array, Part(header.offset + own.start * size, (own.stop - own.start) * size, crc)
