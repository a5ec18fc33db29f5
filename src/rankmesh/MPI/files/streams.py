"""A program's buffer as a sequence of the file's bytes, which is packed a part at a time."""

from __future__ import annotations

from rankmesh.deferred import np
from rankmesh.MPI.buffers.regions import Region
from rankmesh.MPI.constants import ERR_CONVERSION
from rankmesh.MPI.datatypes.external import convert, external_size
from rankmesh.MPI.datatypes.layout import Array
from rankmesh.MPI.datatypes.signature import Kind, Signature
from rankmesh.MPI.exceptions import MPIException
from rankmesh.MPI.files import pieces
from rankmesh.MPI.files.representations import EXTERNAL

_BYTES_CHECKED_AT_ONCE = 1 << 18


class Stream:
    """A write calls `take`. A read fills `room`, and passes what it has filled to `store`.

    Attributes:
        nbytes: Its length in the file.
        moved: How many of the buffer's bytes have been taken or stored.
        is_direct: Whether `take` and `room` give the program's own memory.
    """

    def __init__(self, region: Region) -> None:
        self.nbytes, self.moved, self._region = region.nbytes, 0, region
        view = region.view
        self.is_direct = view is not None and view.flags.c_contiguous
        self._bytes = view.ravel().view(np.uint8) if view is not None and self.is_direct else None
        if self._bytes is None:
            self._layout = region.datatype._live().typemap.items(region.count)

    def room(self, nbytes: int) -> Array:
        if self._bytes is None:
            return np.empty(nbytes, np.uint8)
        return self._bytes[self.moved : self.moved + nbytes]

    def take(self, nbytes: int) -> Array:
        data = Stream.room(self, nbytes)
        if self._bytes is None:
            parts = pieces.between(self._layout, self.moved, self.moved + nbytes)
            pieces.gather(parts, self._region._memory, self._region._origin, data)
        self.moved += nbytes
        return data

    def store(self, data: Array) -> None:
        if self._bytes is None:
            parts = pieces.between(self._layout, self.moved, self.moved + len(data))
            pieces.scatter(parts, self._region._memory, self._region._origin, data)
        self.moved += len(data)


class ExternalStream(Stream):
    """Converts to and from external32. A part may end inside an element, whose rest is kept."""

    def __init__(self, region: Region) -> None:
        super().__init__(region)
        self._unit = _repeating_unit(region.datatype._live().typemap.signature)
        self._unit_size = external_size(EXTERNAL, self._unit)
        self._rest: Array = np.empty(0, np.uint8)
        self.nbytes, self.is_direct = region.nbytes // self._unit.size * self._unit_size, False

    def room(self, nbytes: int) -> Array:
        return np.empty(nbytes, np.uint8)

    def take(self, nbytes: int) -> Array:
        data = self._rest
        if nbytes > len(data):
            count = -(-(nbytes - len(data)) // self._unit_size)
            more = convert(self._unit, super().take(count * self._unit.size), outward=True)
            data = np.concatenate([data, more]) if len(data) else more
        self._rest = data[nbytes:]
        return data[:nbytes]

    def store(self, data: Array) -> None:
        if len(self._rest):
            data = np.concatenate([self._rest, data])
        whole = len(data) - len(data) % self._unit_size
        native, self._rest = convert(self._unit, data[:whole], outward=False), data[whole:]
        if self._bytes is not None:
            super().room(len(native))[:] = native
        super().store(native)


def _repeating_unit(signature: Signature) -> Signature:
    while signature.parts and (
        len(signature.parts) == 1 or (signature.element and signature.element.kind is not Kind.PAIR)
    ):
        signature = signature.parts[0][0]
    return signature


def require_fit(region: Region, datarep: str) -> None:
    """A pass of its own over the buffer, so that a write fails before it has changed anything."""
    if datarep != EXTERNAL or not region.nbytes:
        return
    unit = _repeating_unit(region.datatype._live().typemap.signature)
    if _narrows(unit):
        stream, step = Stream(region), max(_BYTES_CHECKED_AT_ONCE // unit.size, 1) * unit.size
        while left := stream.nbytes - stream.moved:
            _require_items_fit(unit, stream.take(min(step, left)))


def _narrows(signature: Signature) -> bool:
    return external_size(EXTERNAL, signature) < signature.size


def _require_items_fit(signature: Signature, data: Array) -> None:
    if (element := signature.element) and not signature.parts:
        values = data.view(element.dtype)
        limits = np.iinfo(f"{element.dtype.kind}{element.external_size}")
        for value in (int(values.min()), int(values.max())):
            if not limits.min <= value <= limits.max:
                room = f"the {element.external_size} bytes that {EXTERNAL} has for a {element.name}"
                raise MPIException(ERR_CONVERSION, f"{value} does not fit in {room}")
        return
    rows, end = data.reshape(-1, signature.size), 0
    for part, count in signature.parts:
        start, end = end, end + count * part.size
        if _narrows(part):
            _require_items_fit(part, rows[:, start:end].ravel())


def stream_of(region: Region, datarep: str) -> Stream:
    return ExternalStream(region) if datarep == EXTERNAL and region.nbytes else Stream(region)
