"""Two-phase I/O, for ranks whose short runs alternate in the file.

In each round every rank has one block of the file, which it reads or writes in one system call.
The ranks tell each other which pieces of the blocks are theirs, and pass the data in an all-to-all.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rankmesh import errors
from rankmesh.comm.communicator import Communicator
from rankmesh.deferred import np
from rankmesh.MPI.constants import ERR_IO
from rankmesh.MPI.datatypes.layout import Layout, Runs
from rankmesh.MPI.exceptions import MPIException
from rankmesh.MPI.files import pieces, sieving
from rankmesh.MPI.files.descriptor import Descriptor
from rankmesh.MPI.files.streams import Stream
from rankmesh.MPI.files.view import Range

Summary = tuple[int, int, int, int, bool]  # Bounds, bytes, runs, and whether the range ascends.

# Up to this many ranks that sieve the same bytes are faster than one that reads for them.
_MOST_READERS = 3
_MOST_BYTES_IN_A_ROUND = 256 << 20


def summarize(where: Range) -> Summary | None:
    if not where.nbytes:
        return None
    parts = where.pieces()
    return *pieces.bounds(parts), where.nbytes, pieces.count_runs(parts), where.ascends


def is_chosen(summaries: Sequence[Summary], writes: bool, wanted: bool | None) -> bool:
    """`wanted` is the program's hint."""
    if not summaries or wanted is False:
        return False
    lows, highs, sizes, runs, ascending = zip(*summaries, strict=True)
    if wanted or not all(ascending):
        return all(ascending)
    if sum(runs) == len(summaries) or sum(sizes) >= sum(runs) * sieving.BYTES_WORTH_A_CALL:
        return False
    covered = reach = 0
    for low, high in sorted(zip(lows, highs, strict=True)):
        covered, reach = covered + max(high - max(low, reach), 0), max(reach, high)
    # On average, so many ranks would sieve each byte.
    depth: float = (sum(highs) - sum(lows)) / covered
    return depth > (1.25 if writes else _MOST_READERS)


class _Round(NamedTuple):
    own_counts: list[int]  # This rank's bytes in each rank's block.
    counts: list[int]  # Each rank's bytes in this rank's block.
    parts: list[Layout]  # Where those lie, in the order of the ranks.


class Aggregation:
    """A rank whose system call fails stays for the round, and all stop before the next."""

    def __init__(self, core: Communicator, descriptor: Descriptor, buffer_size: int) -> None:
        self._core, self._descriptor = core, descriptor
        self._block_size = min(buffer_size, _MOST_BYTES_IN_A_ROUND // core.size)
        self._failure: Exception | None = None

    def write(self, where: Range, stream: Stream, low: int) -> None:
        """`low` is the lowest offset of any rank."""
        for own_counts, counts, parts in self._rounds(where, low):
            own, data = stream.take(sum(own_counts)), np.empty(sum(counts), np.uint8)
            self._core.all_to_all(own, counts=own_counts, recv_counts=counts, out=data)
            try:
                if parts:
                    sieving.write(self._descriptor, parts, data)
            except (MPIException, errors.TimeoutError) as error:
                self._failure = error

    def read(self, where: Range, stream: Stream, low: int) -> None:
        """`where` must lie within the file."""
        for own_counts, counts, parts in self._rounds(where, low):
            own, data = stream.room(sum(own_counts)), np.empty(sum(counts), np.uint8)
            try:
                if parts and sieving.read(self._descriptor, parts, data) < len(data):
                    raise MPIException(ERR_IO, f"{self._descriptor.path!r} shrank during the read")
            except MPIException as error:
                self._failure, data[:] = error, 0
            self._core.all_to_all(data, counts=counts, recv_counts=own_counts, out=own)
            stream.store(own)

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure

    def _rounds(self, rest: Range, low: int | None) -> Iterator[_Round]:
        while low is not None:
            end, shares = low - low % self._block_size, []
            for _ in range(self._core.size):
                shares.append(rest.before(end := end + self._block_size))
                rest = rest.after(shares[-1])
            # The next round starts where some rank has data, however long the hole before that.
            state = rest.first_offset if rest.nbytes else None, self._failure is not None
            told = self._core.all_to_all_object(
                [(*state, each.nbytes, list(map(_encode, each.pieces()))) for each in shares]
            )
            offsets, failures, counts, encoded = zip(*told, strict=True)
            if any(failures):
                return
            parts = [_decode(*part) for each in encoded for part in each]
            yield _Round([each.nbytes for each in shares], list(counts), parts)
            low = min((offset for offset in offsets if offset is not None), default=None)


def _encode(piece: Layout) -> tuple[Any, ...]:
    """As plain data, which travels faster than a pickle."""
    runs = piece.runs and (piece.runs.starts.tobytes(), piece.runs.lengths.tobytes())
    return *piece[:3], runs


def _decode(offset: int, size: int, dims: Any, runs: tuple[bytes, bytes] | None) -> Layout:
    if runs is None:
        return Layout(offset, size, dims)
    return Layout(offset, size, dims, Runs(*(np.frombuffer(each, np.int64) for each in runs)))
