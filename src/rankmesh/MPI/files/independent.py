"""An access that one rank carries out alone, a buffer's length at a time."""

from __future__ import annotations

from collections.abc import Iterator

from rankmesh.MPI.files import pieces, sieving
from rankmesh.MPI.files.descriptor import Descriptor
from rankmesh.MPI.files.streams import Stream
from rankmesh.MPI.files.view import Range


def write(descriptor: Descriptor, where: Range, stream: Stream, buffer_size: int) -> int:
    if where.layout.is_contiguous and stream.is_direct and where.nbytes:
        descriptor.write_run(stream.take(where.nbytes), where.layout.offset + where.start)
    else:
        for part in _parts(where, buffer_size):
            sieving.write(descriptor, part.pieces(), stream.take(part.nbytes))
    return where.nbytes


def read(descriptor: Descriptor, where: Range, stream: Stream, buffer_size: int) -> int:
    """Gives how many bytes the file had."""
    if where.layout.is_contiguous and stream.is_direct and where.nbytes:
        room = stream.room(where.nbytes)
        done = descriptor.read(room, where.layout.offset + where.start)
        stream.store(room[:done])
        return done
    done = 0
    for part in _parts(where, buffer_size):
        room = stream.room(part.nbytes)
        done += (count := sieving.read(descriptor, part.pieces(), room))
        stream.store(room[:count])
        if count < part.nbytes:
            break
    return done


def _parts(rest: Range, buffer_size: int) -> Iterator[Range]:
    """Each has at most `buffer_size` bytes, and spans no more in the file."""
    nbytes = buffer_size
    while rest.nbytes:
        if rest.ascends:
            part = rest.before(rest.first_offset + buffer_size)
        else:
            part = _longest_part(rest, min(2 * nbytes, buffer_size), buffer_size)
        yield part
        rest, nbytes = rest.after(part), part.nbytes


def _longest_part(rest: Range, nbytes: int, span: int) -> Range:
    while True:
        part = rest._replace(end=min(rest.start + nbytes, rest.end))
        low, high = pieces.bounds(part.pieces())
        if high - low <= span:
            return part
        nbytes = part.nbytes // 2
