"""The Datatype handle: inquiry, decoding and packing."""

from __future__ import annotations

import operator
from typing import Any, Self

from rankmesh.deferred import np
from rankmesh.MPI import constants as c
from rankmesh.MPI.buffers.exports import export, is_host_memory, memory_at, require_inside
from rankmesh.MPI.datatypes.constructors import Constructors
from rankmesh.MPI.datatypes.external import convert, external_size
from rankmesh.MPI.datatypes.layout import Array, Layout
from rankmesh.MPI.datatypes.signature import Signature
from rankmesh.MPI.datatypes.state import BY_CODE, TypeState
from rankmesh.MPI.datatypes.typemap import require_count
from rankmesh.MPI.exceptions import MPIException
from rankmesh.MPI.handles import Handle
from rankmesh.MPI.info import text


def require_committed(state: TypeState) -> None:
    if not state.committed:
        raise MPIException(c.ERR_TYPE, "call Commit() on a derived datatype before using it")


def _window(packed: object, position: int, nbytes: int, *, writable: bool) -> Array:
    """The `nbytes` at `position` of a buffer of packed data."""
    memory = export(packed, writable).memory
    if not 0 <= operator.index(position) <= len(memory) - nbytes:
        raise MPIException(
            c.ERR_ARG if position < 0 else c.ERR_TRUNCATE,
            f"{nbytes} bytes at position {position} do not fit in a buffer of {len(memory)}",
        )
    return memory[position : position + nbytes]


def _reconstruct(cls: type[Datatype], base: Datatype, combiner: str, params: Any) -> Datatype:
    return cls(getattr(base, f"Create_{combiner.lower()}")(**params).Commit())


class Datatype(Handle[TypeState], Constructors):
    __slots__ = ()
    _error_class = c.ERR_TYPE

    def Commit(self) -> Self:
        self._live().committed = True
        return self

    def Free(self) -> None:
        self._require_created()
        self._delete_attributes()
        self._object = None

    def Get_size(self) -> int:
        return self._typemap.signature.size

    def Get_extent(self) -> tuple[int, int]:
        return self._typemap.lb, self._typemap.extent

    def Get_true_extent(self) -> tuple[int, int]:
        low, high = self._typemap.layout.bounds()
        return low, high - low

    def Get_name(self) -> str:
        return "MPI_DATATYPE_NULL" if self._object is None else self._object.name

    def Set_name(self, name: str) -> None:
        self._live().name = text(name, "a name")[: c.MAX_OBJECT_NAME - 1]

    def Get_envelope(self) -> tuple[int, int, int, int, int]:
        """The lengths of the four lists of `Get_contents`, and the combiner."""
        integers, addresses = self._live().numbers()
        return len(integers), len(addresses), 0, len(self._live().sources), self.combiner

    def Get_contents(self) -> tuple[list[int], list[int], list[int], list[Datatype]]:
        """The constructor's integers, addresses, large counts (never any) and datatypes."""
        if self.is_named:
            raise MPIException(c.ERR_TYPE, f"{self.name} is predefined and has no contents")
        return *self._live().numbers(), [], self._sources()

    def _sources(self) -> list[Datatype]:
        return [Datatype._of(source.twin()) for source in self._live().sources]

    def decode(self) -> tuple[Datatype, str, dict[str, Any]]:
        """The base type, the combiner's name and the keyword arguments of its constructor."""
        state, sources = self._live(), self._sources()
        params: dict[str, Any] = {
            name: value if isinstance(value, int) else list(value)
            for name, value in state.arguments.items()
        }
        if state.combiner == "NAMED":
            return self, "NAMED", params
        if state.combiner == "STRUCT":
            return Datatype(), "STRUCT", params | {"datatypes": sources}
        return sources[0] if sources else Datatype(), state.combiner, params

    def _constructor_call(self) -> tuple[Any, tuple[Any, ...]]:
        return _reconstruct, (type(self), *self.decode())

    size = property(Get_size)
    lb = property(lambda self: self.Get_extent()[0])
    extent = property(lambda self: self.Get_extent()[1])
    ub = property(lambda self: sum(self.Get_extent()))
    true_lb = property(lambda self: self.Get_true_extent()[0])
    true_extent = property(lambda self: self.Get_true_extent()[1])
    true_ub = property(lambda self: sum(self.Get_true_extent()))
    name = property(Get_name, Set_name)
    envelope = property(Get_envelope)
    contents = property(Get_contents)
    combiner = property(lambda self: getattr(c, f"COMBINER_{self._live().combiner}"))
    is_named = property(lambda self: not self or self._live().combiner == "NAMED")
    is_predefined = property(lambda self: not self or self._live().is_predefined)

    # Type codes

    @classmethod
    def fromcode(cls, code: str) -> Datatype:
        if code not in BY_CODE:
            raise ValueError(f"no datatype has the type code {code!r}")
        return Datatype._of(BY_CODE[code])

    def _code(self) -> str | None:
        element = self._object and self._object.element
        return element.code if element else None

    def tocode(self) -> str:
        code = self._code()
        if code is None:
            raise ValueError(f"{self.name or 'a derived datatype'} has no type code")
        return code

    @property
    def typestr(self) -> str:
        """NumPy's kind and size, such as "f8"."""
        if code := self._code():
            return "U1" if code == "U" else np.dtype(code).str[1:]
        return f"V{self.extent}" if self else ""

    @property
    def typechar(self) -> str:
        if code := self._code():
            return code if len(code) == 1 else np.dtype(code).char
        return "V" if self else ""

    # Packing. The unpacked buffer holds as many items as fit in it.

    def _items(self, unpacked: object, *, writable: bool) -> tuple[Array, Layout, Signature]:
        require_committed(self._live())
        memory, typemap = export(unpacked, writable).memory, self._typemap
        count = len(memory) // typemap.extent if typemap.extent > 0 else 0
        layout = typemap.items(count)
        if (address := getattr(unpacked, "_bare_address", None)) and (
            is_host_memory(reached := memory_at(address, layout.bounds()[1], not writable))
        ):
            memory = reached
        require_inside(layout.bounds(), len(memory), count)
        return memory, layout, typemap.signature.repeated(count)

    def Pack(self, inbuf: object, outbuf: object, position: int, comm: object) -> int:
        memory, layout, _ = self._items(inbuf, writable=False)
        _window(outbuf, position, layout.size, writable=True)[:] = layout.gather(memory, 0)
        return position + layout.size

    def Unpack(self, inbuf: object, position: int, outbuf: object, comm: object) -> int:
        memory, layout, _ = self._items(outbuf, writable=True)
        layout.scatter(memory, 0, _window(inbuf, position, layout.size, writable=False))
        return position + layout.size

    def Pack_size(self, count: int, comm: object) -> int:
        require_count(count)
        return operator.index(count) * self.Get_size()

    def Pack_external(self, datarep: str, inbuf: object, outbuf: object, position: int) -> int:
        memory, layout, signature = self._items(inbuf, writable=False)
        window = _window(outbuf, position, external_size(datarep, signature), writable=True)
        window[:] = convert(signature, layout.gather(memory, 0), outward=True)
        return position + len(window)

    def Unpack_external(self, datarep: str, inbuf: object, position: int, outbuf: object) -> int:
        memory, layout, signature = self._items(outbuf, writable=True)
        window = _window(inbuf, position, external_size(datarep, signature), writable=False)
        layout.scatter(memory, 0, convert(signature, window, outward=False))
        return position + len(window)

    def Pack_external_size(self, datarep: str, count: int) -> int:
        require_count(count)
        return operator.index(count) * external_size(datarep, self._typemap.signature)
