"""One read or write: its checks, where it starts, and which ranks carry it out."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

from rankmesh.MPI import constants as c
from rankmesh.MPI.buffers import specs
from rankmesh.MPI.buffers.regions import Region
from rankmesh.MPI.exceptions import MPIException
from rankmesh.MPI.files import aggregation, independent, pieces
from rankmesh.MPI.files.offsets import INDIVIDUAL, SHARED, Pointer
from rankmesh.MPI.files.reentry import guarded
from rankmesh.MPI.files.streams import Stream, require_fit, stream_of
from rankmesh.MPI.files.view import Range

if TYPE_CHECKING:
    from rankmesh.MPI.files.state import OpenFile


def _region(file: OpenFile, buf: Any, writes: bool) -> Region:
    if writes:
        file.require_writable()
    else:
        file.require_readable()
    region = specs.region(buf, writable=not writes)
    given, wanted = region.dtype, file.view.etype.typemap.signature.dtype
    if given != wanted and "B" not in (given.char, wanted.char) and region.nbytes:
        detail = f"the buffer holds {given}, and the etype of the view {wanted}"
        raise MPIException(c.ERR_TYPE, f"{detail}. MPI.BYTE, on either side, matches any type")
    if writes:
        require_fit(region, file.view.datarep)
    return region


def _stream(file: OpenFile, region: Region) -> Stream:
    view = file.view
    stream = stream_of(region, view.datarep)
    if stream.nbytes % view.etype_size:
        detail = f"{stream.nbytes} bytes are no whole number of etypes of {view.etype_size}"
        raise MPIException(c.ERR_IO, detail)
    return stream


def _transfer(file: OpenFile, where: Range, stream: Stream, writes: bool) -> int:
    """By this rank alone. Gives how many of the file's bytes it has moved."""
    descriptor, move = file.descriptor, independent.write if writes else independent.read
    buffer_size = file.hints.buffer_size
    if not (file.is_atomic and where.nbytes):
        return move(descriptor, where, stream, buffer_size)
    descriptor.require_locks("atomic mode")
    low, high = pieces.bounds(where.pieces())
    return descriptor.locked(low, high, writes, move, descriptor, where, stream, buffer_size)


def _transfer_one_run(file: OpenFile, index: int, region: Region, writes: bool) -> int | None:
    """The quick case, of a contiguous buffer and a view with no holes. Otherwise gives None."""
    data, nbytes, view = region.view, region.nbytes, file.view
    if data is None or not (nbytes and data.ndim == 1 and data.flags.c_contiguous):
        return None
    offset = view.plain_offset(index, nbytes)
    if offset is None or nbytes % view.etype_size or file.is_atomic or data.dtype.kind == "V":
        return None
    if not writes:
        return file.descriptor.read(data, offset)
    file.descriptor.write_run(data, offset)
    return nbytes


def _alone_at(file: OpenFile, index: int, region: Region, writes: bool) -> tuple[int, int]:
    """How many bytes of the buffer it has moved, and how many of the file."""
    if (done := _transfer_one_run(file, index, region, writes)) is not None:
        return done, done
    stream = _stream(file, region)
    done = _transfer(file, file.view.range(index, stream.nbytes, writes), stream, writes)
    return stream.moved, done


@guarded
def alone(file: OpenFile, offset: int | Pointer, buf: Any, writes: bool) -> int:
    """Like the other ways of access, it gives how many bytes of the buffer it has moved."""
    region = _region(file, buf, writes)
    if offset is SHARED:
        count = _stream(file, region).nbytes // file.view.etype_size
        index = file.shared_pointer.update(lambda old: old + count)
        return _alone_at(file, index, region, writes)[0]
    file.require_random_access()
    if offset is not INDIVIDUAL:
        return _alone_at(file, operator.index(offset), region, writes)[0]
    with file.descriptor.mutex:
        moved, done = _alone_at(file, file.pointer, region, writes)
        file.pointer += done // file.view.etype_size
    return moved


def without_waiting(
    file: OpenFile, name: str, offset: int | Pointer, buf: Any, writes: bool
) -> int:
    """A non-blocking collective may not wait for the other ranks, so they hear of it later."""
    try:
        moved = alone(file, offset, buf, writes)
    except Exception as error:
        file.unchecked.add(name, error)
        raise
    file.unchecked.add(name, None)
    return moved


def _require_no_split(file: OpenFile, name: str) -> None:
    if file.split:
        raise MPIException(c.ERR_IO, f"{name} must not come before {file.split[0]}_end")


@guarded
def together(file: OpenFile, name: str, offset: int | Pointer, buf: Any, writes: bool) -> int:
    call = file.collective(name)
    with call:
        _require_no_split(file, name)
        stream = _stream(file, _region(file, buf, writes))
        file.require_random_access()
        index = file.pointer if isinstance(offset, Pointer) else operator.index(offset)
        where = file.view.range(index, stream.nbytes, writes)
        call.offer = aggregation.summarize(where), file.hints.aggregates, file.hints.buffer_size
    summaries = [summary for summary, _, _ in call.offers if summary]
    _, wanted, buffer_size = call.offers[0]
    if file.is_atomic or not aggregation.is_chosen(summaries, writes, wanted):
        with call:
            done = _transfer(file, where, stream, writes)
    else:
        if not writes:
            with call:
                where = where.before(file.descriptor.status().st_size)
        rounds = aggregation.Aggregation(file.core, file.descriptor, buffer_size)
        try:
            (rounds.write if writes else rounds.read)(where, stream, min(summaries)[0])
        except BaseException as error:
            file.core._break(error)  # The others are in the middle of a round.
            raise
        with call:
            rounds.check()
        done = where.nbytes
    if offset is INDIVIDUAL:
        file.pointer += done // file.view.etype_size
    return stream.moved


@guarded
def ordered(file: OpenFile, name: str, buf: Any, writes: bool) -> int:
    call, rank = file.collective(name), file.core.rank
    with call:
        _require_no_split(file, name)
        stream = _stream(file, _region(file, buf, writes))
        call.offer = stream.nbytes // file.view.etype_size
    counts = call.offers
    with call:
        if rank == 0:
            call.offer = file.shared_pointer.update(lambda old: old + sum(counts), alone=True)
    index = call.offers[0] + sum(counts[:rank])
    with call:
        _transfer(file, file.view.range(index, stream.nbytes, writes), stream, writes)
    return stream.moved
