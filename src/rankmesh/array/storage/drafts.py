"""A file that all ranks write together, and that takes its name only once it is whole."""

import contextlib
import errno
import math
import os
import shutil
import stat
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import IO

import numpy as np

from rankmesh.array.agreement import sharing_errors
from rankmesh.array.distribution import Distribution, without_replicas
from rankmesh.array.flat import even_runs, flattened, runs_of
from rankmesh.array.rounds import in_rounds
from rankmesh.array.shards import Shard
from rankmesh.array.storage.checksums import Part
from rankmesh.comm.communicator import Communicator

PathLike = str | os.PathLike[str]
Piece = tuple[int, bytes]  # With its offset in the file.

# An NFS client may widen a write to whole pages, and so undo another host's write to the same page.
# Each page of a file therefore has one writer. This is the largest page size in use.
_PAGE = 2**16
_LONGEST_STEM = 200  # In bytes. With its suffix, the name of a draft must not pass 255.


class Draft:
    def __init__(self, comm: Communicator, path: str) -> None:
        self._comm, self._name, self._has_written = comm, path, False
        self._final = os.path.realpath(path)
        directory, stem = os.path.split(self._final)
        while len(os.fsencode(stem)) > _LONGEST_STEM:
            stem = stem[:-1]
        mark = comm.broadcast_object(os.urandom(4).hex())
        self._path = os.path.join(directory, f"{stem}.{mark}.partial")
        self.pieces: list[Piece] = []  # Rank 0 writes those of all ranks at the end.

    def start(self, nbytes: int) -> None:
        with sharing_errors(self._comm):
            if self._comm.rank == 0:
                check_regular(self._name, "save")
                with self._open("wb") as file:
                    file.truncate(nbytes)

    @contextlib.contextmanager
    def _open(self, mode: str) -> Iterator[IO[bytes]]:
        """Errors name the file that the program asked for."""
        try:
            with open(self._path, mode) as file:
                yield file
        except OSError as error:
            if error.errno:
                error.filename = self._name
            if error.errno == errno.ENOENT and self._comm.rank:
                error.add_note(f"All ranks must see the same {os.path.dirname(self._path)}.")
            raise

    def write_array(self, offset: int, source: Shard, tag: int, is_summed: bool) -> Part:
        """Collective. Returns this rank's part, whose CRC is 0 unless `is_summed`."""
        size, rank = source.dtype.itemsize, self._comm.rank
        if not size:
            return Part(offset, 0, 0)
        runs = _runs_to_write(source.distribution)
        [own] = runs.box(rank)
        position, stop = offset + own.start * size, offset + own.stop * size
        first = -(-position // _PAGE) * _PAGE
        last = max(stop // _PAGE * _PAGE, first)
        self._has_written |= position < stop
        crc = 0
        for slabs in in_rounds(runs, size):
            data = flattened(source, slabs, tag).local.view(np.uint8).data
            low, high = max(first - position, 0), max(last - position, 0)
            edges = (position, data[:low]), (position + high, data[high:])
            self.pieces += [(where, bytes(edge)) for where, edge in edges if edge]
            with sharing_errors(self._comm):
                if inner := data[low:high]:
                    self._write([(position + low, inner)])
            crc = zlib.crc32(data, crc) if is_summed else 0
            position += len(data)
        return Part(offset + own.start * size, (own.stop - own.start) * size, crc)

    def _write(self, pieces: Iterable[tuple[int, bytes | memoryview]], sync: bool = False) -> None:
        with self._open("r+b") as file:
            for position, data in pieces:
                file.seek(position)
                file.write(data)
            if sync:
                file.flush()
                os.fsync(file.fileno())

    def finish(self) -> None:
        with sharing_errors(self._comm):
            if self._has_written:
                self._write([], sync=True)
        pieces = self._comm.gather_object(self.pieces)
        with sharing_errors(self._comm):
            if pieces is not None:
                self._write(chain(*pieces), sync=True)
                with contextlib.suppress(FileNotFoundError):
                    shutil.copymode(self._final, self._path)
                os.replace(self._path, self._final)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._path)


def _runs_to_write(blocks: Distribution) -> Distribution:
    """The blocks themselves if they are runs, and of replicas the first."""
    runs = runs_of(blocks)
    return without_replicas(runs) if runs else even_runs(math.prod(blocks.shape), len(blocks.holds))


@contextlib.contextmanager
def replacing(comm: Communicator, path: str, nbytes: int) -> Iterator[Draft]:
    draft = Draft(comm, path)
    try:
        draft.start(nbytes)
        yield draft
        draft.finish()
    except BaseException:
        draft.discard()
        raise


def check_regular(path: str, call: str) -> None:
    """A save would replace anything else by a file, and a load could wait for it for good."""
    with contextlib.suppress(FileNotFoundError):
        if stat.S_ISDIR(mode := os.stat(path).st_mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        if not stat.S_ISREG(mode):
            kind = "pipe" if stat.S_ISFIFO(mode) else "socket" if stat.S_ISSOCK(mode) else "device"
            raise ValueError(
                f"{path} is a {kind}, and {call} needs a regular file, in which each rank can seek"
            )
