"""Writing .npy and .npz files. All ranks must see the path."""

import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from rankmesh.array.agreement import agree, refusing
from rankmesh.array.dispatch import implements
from rankmesh.array.distribution import whole_on
from rankmesh.array.elementwise import as_operand
from rankmesh.array.npy import header_for
from rankmesh.array.operands import ranks_of
from rankmesh.array.ranks import Ranks
from rankmesh.array.sharded import ShardedArray
from rankmesh.array.shards import Shard
from rankmesh.array.storage.checksums import Part, checksum, joined
from rankmesh.array.storage.drafts import PathLike, replacing
from rankmesh.array.storage.zip_records import Member, directory
from rankmesh.buffers.buffer import describe_array

_LONGEST_NAME = 2**16 - 1


def read_path(path: Any) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        kind = type(path).__name__
        raise TypeError(f"path must be a file's name, which each rank opens, and not {kind}")
    return os.path.expanduser(os.fsdecode(path))


def save(path: PathLike, a: ShardedArray) -> None:
    """Collective: writes exactly that path. Any earlier file stays whole until the new one is."""
    if not isinstance(a, ShardedArray):
        raise TypeError(f"a must be a sharded array, not {type(a).__name__}")
    source, comm = a._shard, a._shard.ranks.comm
    with refusing(comm, "save"):
        path, header = read_path(path), header_for(a.shape, a.dtype)
    tag = agree(comm, f"save({path!r}, {source})", source.key)
    with replacing(comm, path, len(header) + a.nbytes) as draft:
        draft.write_array(len(header), source, tag, is_summed=False)
        if comm.rank == 0:
            draft.pieces.append((0, header))


def savez(path: PathLike, /, *unnamed: Any, **arrays: Any) -> None:
    """Collective: writes sharded arrays, plain arrays and numbers to one .npz file of that name."""
    ranks = ranks_of(*unnamed, *arrays.values())
    comm = ranks.comm
    with refusing(comm, "savez"):
        path = read_path(path)
        numbered = {f"arr_{place}": each for place, each in enumerate(unnamed)}
        if clashes := numbered.keys() & arrays.keys():
            raise ValueError(f"{min(clashes)} is also the name that an unnamed array gets")
        values = {**arrays, **numbered}
        sources = {name: _as_shard(name, each, ranks) for name, each in values.items()}
        headers = [header_for(each.shape, each.dtype) for each in sources.values()]
        members = _laid_out(sources, headers)
    # A plain value that differs among the ranks would be saved for none but one of them.
    shown = [
        f"{name}={each}"
        if isinstance(values[name], ShardedArray)
        else f"{name}={describe_array(each.dtype, each.shape)} #{checksum(each.local):08x}"
        for name, each in sources.items()
    ]
    tag = agree(
        comm, f"savez({', '.join([repr(path), *shown])})", [s.key for s in sources.values()]
    )

    end = members[-1].end if members else 0
    with replacing(comm, path, end + len(directory(members))) as draft:
        starts = [member.offset + len(member.local_header) for member in members]
        runs = [
            draft.write_array(start + len(header), source, tag, is_summed=True)
            for start, header, source in zip(starts, headers, sources.values(), strict=True)
        ]
        if (everyones := comm.gather_object(runs)) is not None:
            for place, (header, *parts) in enumerate(zip(headers, *everyones, strict=True)):
                crc = joined([Part.of(starts[place], header), *parts])
                members[place] = member = members[place]._replace(crc=crc)
                draft.pieces.append((member.offset, member.local_header + header))
            draft.pieces.append((end, directory(members)))


def _as_shard(name: str, value: Any, ranks: Ranks) -> Shard:
    if isinstance(value, ShardedArray):
        return value._shard.among(ranks)
    array = np.asarray(as_operand(value))
    if array.dtype.hasobject:
        kind = type(value).__name__
        raise TypeError(f"{name} is a {kind} that would need pickling; save arrays and numbers")
    return Shard(ranks, whole_on(ranks.size, array.shape), array)


def _laid_out(sources: Mapping[str, Shard], headers: list[bytes]) -> list[Member]:
    members: list[Member] = []
    for (name, source), header in zip(sources.items(), headers, strict=True):
        if len(encoded := f"{name}.npy".encode()) > _LONGEST_NAME or "\0" in name:
            raise ValueError(f"a zip archive cannot hold the name {name[:80]!r}")
        nbytes = len(header) + math.prod(source.shape) * source.dtype.itemsize
        members.append(Member(encoded, members[-1].end if members else 0, nbytes))
    return members


def _with_suffix(path: Any, suffix: str) -> Any:
    """As NumPy adds it. What is no path is left for the call to refuse."""
    is_path = isinstance(path, str | bytes | os.PathLike)
    return os.fsdecode(path).removesuffix(suffix) + suffix if is_path else path


@implements(np.save)
def _save(file: Any, arr: ShardedArray, allow_pickle: bool = True) -> None:
    save(_with_suffix(file, ".npy"), arr)


@implements(np.savez)
def _savez(file: Any, *unnamed: Any, allow_pickle: bool = True, **arrays: Any) -> None:
    savez(_with_suffix(file, ".npz"), *unnamed, **arrays)
