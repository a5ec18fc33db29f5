"""Reading and writing pieces that lie within one buffer's length of each other.

Short runs are *sieved*: one system call moves everything from the first to the last, and NumPy
moves the runs. A sieved write thus writes back the holes that it has read. It holds an exclusive
lock meanwhile, and every other write a shared one, so that it undoes none of them.
"""

from __future__ import annotations

from collections.abc import Iterator

from rankmesh.deferred import np
from rankmesh.MPI.datatypes.layout import Array
from rankmesh.MPI.files import pieces
from rankmesh.MPI.files.descriptor import Descriptor
from rankmesh.MPI.files.pieces import Pieces

# A system call from Python costs about as much as copying this many bytes.
BYTES_WORTH_A_CALL = 16 << 10


def _is_worth_sieving(parts: Pieces, span: int) -> bool:
    return (pieces.count_runs(parts) - 1) * BYTES_WORTH_A_CALL > span


def _each_run(parts: Pieces, data: Array) -> Iterator[tuple[memoryview, int]]:
    starts, lengths = pieces.list_runs(parts)
    memory, end = data.data, 0
    for offset, length in zip(starts.tolist(), lengths.tolist(), strict=True):
        yield memory[end : (end := end + length)], offset


def read(descriptor: Descriptor, parts: Pieces, into: Array) -> int:
    """Gives how many bytes come before the first that the file lacks. It stores only those."""
    low, high = pieces.bounds(parts)
    if not _is_worth_sieving(parts, high - low):
        done = 0
        for run, offset in _each_run(parts, into):
            done += (count := descriptor.read(run, offset))
            if count < len(run):
                break
        return done
    block = np.empty(high - low, np.uint8)
    if (found := descriptor.read(block, low)) < len(block):
        parts = _up_to(parts, low + found)
    pieces.gather(parts, block, -low, into)
    return pieces.size_of(parts)


def _up_to(parts: Pieces, end_of_file: int) -> Pieces:
    """Unlike `Range.before`, it takes pieces that overlap."""
    index = next(at for at, part in enumerate(parts) if part.bounds()[1] > end_of_file)
    starts, lengths = pieces.list_runs([parts[index]])
    run = int((starts + lengths > end_of_file).argmax())
    nbytes = int(lengths[:run].sum()) + max(end_of_file - int(starts[run]), 0)
    return [*parts[:index], *pieces.between(parts[index], 0, nbytes)]


def write(descriptor: Descriptor, parts: Pieces, data: Array) -> None:
    low, high = pieces.bounds(parts)
    is_dense = _is_worth_sieving(parts, high - low)
    if is_dense and not pieces.leave_holes(parts, low, high):
        block = np.empty(high - low, np.uint8)
        pieces.scatter(parts, block, -low, data)
        descriptor.write_run(block, low)
    elif is_dense and descriptor.has_locks and descriptor.is_readable:
        descriptor.locked(low, high, True, _write_sieved, descriptor, parts, data, low, high)
    else:
        descriptor.locked(low, high, False, _write_each_run, descriptor, parts, data)


def _write_sieved(descriptor: Descriptor, parts: Pieces, data: Array, low: int, high: int) -> None:
    block = np.empty(high - low, np.uint8)
    block[descriptor.read(block, low) :] = 0
    pieces.scatter(parts, block, -low, data)
    descriptor.write(block, low)


def _write_each_run(descriptor: Descriptor, parts: Pieces, data: Array) -> None:
    for run, offset in _each_run(parts, data):
        descriptor.write(run, offset)
