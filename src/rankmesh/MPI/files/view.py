"""A rank's view of a file, and the bytes that one access covers in it."""

from __future__ import annotations

from typing import NamedTuple

from rankmesh.MPI import constants as c
from rankmesh.MPI.datatypes.datatype import Datatype, require_committed
from rankmesh.MPI.datatypes.layout import EMPTY, Layout
from rankmesh.MPI.exceptions import MPIException
from rankmesh.MPI.files import pieces
from rankmesh.MPI.files.offsets import LARGEST_OFFSET
from rankmesh.MPI.files.representations import EXTERNAL, in_file


class Range(NamedTuple):
    """The positions from `start` to `end` of a layout in the file."""

    layout: Layout
    start: int
    end: int
    ascends: bool

    def pieces(self) -> list[Layout]:
        return pieces.between(self.layout, self.start, self.end)

    def before(self, offset: int) -> Range:
        """Of one that ascends, the part that lies before `offset`."""
        end = max(self.start, min(pieces.position_at(self.layout, offset), self.end))
        return Range(self.layout, self.start, end, True)

    def after(self, part: Range) -> Range:
        return Range(self.layout, part.end, self.end, self.ascends)

    @property
    def nbytes(self) -> int:
        return self.end - self.start

    @property
    def first_offset(self) -> int:
        return pieces.offset_at(self.layout, self.start)


class View:
    """The filetype repeats from the displacement on. An `index` counts the etypes in it."""

    def __init__(
        self, displacement: int, etype: Datatype, filetype: Datatype, datarep: str, writable: bool
    ) -> None:
        self.displacement, self.datarep = displacement, datarep
        self.etype, self.filetype = etype._live(), filetype._live()
        require_committed(self.etype)
        require_committed(self.filetype)
        self.etype_size, self.etype_extent = (
            (stored := in_file(etype, datarep)).Get_size(),
            stored.Get_extent()[1],
        )
        typemap = in_file(filetype, datarep)._live().typemap
        self._tile, self._extent = typemap.layout.shifted(displacement), typemap.extent
        self._tile_size = self._tile.size
        self._tile_ascends = pieces.ascends(self._tile)
        low, high = typemap.layout.bounds()
        self._tiles_ascend = self._tile_ascends and high - low <= self._extent
        self._has_no_holes = self._tile.is_contiguous and 0 < self._tile_size == self._extent
        self._is_plain = self._has_no_holes and datarep != EXTERNAL
        if not self.etype_size or self._tile_size % self.etype_size:
            sizes = f"{self._tile_size} bytes is no whole number of etypes of {self.etype_size}"
            raise MPIException(c.ERR_ARG, f"a filetype of {sizes}")
        if low < 0 or self._extent < 0:
            raise MPIException(c.ERR_TYPE, "the filetype has a negative displacement or extent")
        if not self._tile_ascends:
            if not pieces.ascends(self._tile, overlapping=True):
                raise MPIException(c.ERR_TYPE, "a filetype's displacements must not decrease")
            if writable:
                raise MPIException(c.ERR_TYPE, "a filetype may overlap itself only in MODE_RDONLY")

    def range(self, index: int, nbytes: int, writes: bool = False) -> Range:
        if index < 0:
            raise MPIException(c.ERR_ARG, f"an offset cannot be negative, and this is {index}")
        if not nbytes:
            return Range(EMPTY, 0, 0, True)
        start = index * self.etype_size
        if self._has_no_holes:
            found = Range(Layout(self._tile.offset + start, nbytes), 0, nbytes, True)
            high = found.layout.offset + nbytes
        elif self._tile_size:
            skipped, start = divmod(start, self._tile_size)
            count = -(-(start + nbytes) // self._tile_size)
            layout = self._tile.shifted(skipped * self._extent).repeated(count, self._extent)
            ascends = self._tiles_ascend or (self._tile_ascends and count == 1)
            found, high = Range(layout, start, start + nbytes, ascends), layout.bounds()[1]
        else:
            raise MPIException(c.ERR_TYPE, f"an empty filetype has no room for {nbytes} bytes")
        if high > LARGEST_OFFSET:
            raise MPIException(c.ERR_ARG, f"offset {index} lies beyond the largest possible file")
        if writes and not found.ascends:
            raise MPIException(
                c.ERR_TYPE,
                f"this write repeats a filetype whose data is longer than its extent of "
                f"{self._extent} bytes, so the copies run into each other",
            )
        return found

    def plain_offset(self, index: int, nbytes: int) -> int | None:
        """Where a valid access starts, if it is one run that needs no conversion."""
        offset = self._tile.offset + index * self.etype_size
        return (
            offset if self._is_plain and index >= 0 and offset + nbytes <= LARGEST_OFFSET else None
        )

    def byte_offset(self, index: int) -> int:
        found = self.range(index, min(self._tile_size, 1))
        return found.first_offset if found.nbytes else self.displacement

    def index_at(self, offset: int) -> int:
        """That of the first etype that starts at `offset` or later."""
        if not self._tile_size or offset <= self._tile.offset:
            return 0
        count = (offset - self._tile.offset) // self._extent + 1 if self._extent else 1
        position = pieces.position_at(self._tile.repeated(count, self._extent), offset)
        return -(-position // self.etype_size)
