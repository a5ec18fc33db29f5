"""The parser of mpi4py's buffer specifications.

A specification is a buffer, or a list or tuple of a buffer and some of: a count, a displacement
and a datatype, in that order. A count and a displacement may also come as one pair. The datatype
defaults to the buffer's own, and the count to all that the buffer holds.
"""

from __future__ import annotations

import functools
import itertools
from operator import index
from typing import Any

from rankmesh.deferred import np
from rankmesh.MPI.buffers.addresses import BOTTOM, IN_PLACE
from rankmesh.MPI.buffers.exports import export, memory_at
from rankmesh.MPI.buffers.regions import Region, items_at, whole
from rankmesh.MPI.constants import ERR_BUFFER, ERR_COUNT
from rankmesh.MPI.datatypes.datatype import Datatype
from rankmesh.MPI.datatypes.layout import Array
from rankmesh.MPI.datatypes.state import BY_CODE, NAMED, TypeState
from rankmesh.MPI.exceptions import MPIException

_SEQUENCES = (list, tuple)
_BYTE = NAMED["BYTE"]


def region(spec: Any, *, writable: bool) -> Region:
    """A whole message."""
    return _plain(spec, writable) or _equal_blocks(spec, 1, writable)


def blocks(spec: Any, n: int, *, writable: bool) -> Region:
    """One region over `n` equal blocks. A count in `spec` is that of one block."""
    found = _plain(spec, writable)
    return found if found and n and not found.count % n else _equal_blocks(spec, n, writable)


def vector(spec: Any, n: int, *, writable: bool) -> list[Region]:
    """The `n` blocks of a "v" call, whose displacements are in items of the datatype."""
    buf, counts, displacements, datatype = _fields(spec, pairs=tuple)
    memory, state = _resolve(buf, datatype, writable)
    if counts is None:
        share, extra = divmod(_capacity(memory, 0, state), n or 1)
        counts = [share + (block < extra) for block in range(n)]
    counts = _counts(counts, n)
    starts = _displacements(displacements, counts)
    extent = state.typemap.extent if state else 0
    return [
        _region(buf, memory, start * extent, count, state, writable)
        for start, count in zip(starts, counts, strict=True)
    ]


def mixed(spec: Any, n: int, *, writable: bool) -> list[Region]:
    """The `n` blocks of a "w" call, each with a datatype and a displacement in bytes."""
    if not isinstance(spec, _SEQUENCES):
        raise TypeError(f"expected [buffer, counts, displacements, datatypes], got {spec!r}")
    if len(spec) == 2:
        spec = spec[0], None, None, spec[1]
    buf, counts, displacements, datatypes = _fields(spec, pairs=_SEQUENCES)
    if buf is BOTTOM and (counts is None or displacements is None):
        raise ValueError("with BOTTOM, both counts and displacements must be given")
    memory, _ = _resolve(buf, "B", writable)
    states = [_state(datatype) for datatype in _one_each(datatypes, n, "datatypes")]
    counts = _counts(1 if counts is None else counts, n)
    extents = (state.typemap.extent if state else 0 for state in states)
    sizes = [count * extent for count, extent in zip(counts, extents, strict=True)]
    return [
        _region(buf, memory, start, count, state, writable)
        for start, count, state in zip(
            _displacements(displacements, sizes), counts, states, strict=True
        )
    ]


def _plain(spec: Any, writable: bool) -> Region | None:
    """The common cases: a C-contiguous array, alone or with the predefined type of its dtype."""
    kind = type(spec)
    if kind is np.ndarray:
        array = spec
        state = BY_CODE.get(array.dtype.char)
    elif (kind is list or kind is tuple) and len(spec) == 2:
        array, datatype = spec
        if type(array) is not np.ndarray or type(datatype) is not Datatype:
            return None
        state = datatype._object
    else:
        return None
    if state is None or (dtype := state.plain_dtype) is None or array.dtype != dtype:
        return None
    flags = array.flags
    if not flags.c_contiguous or (writable and not flags.writeable):
        return None
    return whole(array if array.ndim == 1 else array.ravel(), state, writable)


def _equal_blocks(spec: Any, n: int, writable: bool) -> Region:
    buf, count, displacement, datatype = _fields(spec, pairs=_SEQUENCES)
    memory, state = _resolve(buf, datatype, writable)
    origin = 0
    if displacement is not None and index(displacement):
        origin = index(displacement) * _extent(state, "a displacement")
        if origin < 0 or (memory is not None and origin > len(memory)):
            raise ValueError(f"displacement {displacement} lies outside the buffer")
    if count is None:
        total = _capacity(memory, origin, state) if n else 0
        if n and total % n:
            raise ValueError(f"a buffer of {total} items does not make {n} equal blocks")
    elif index(count) < 0:
        raise ValueError(f"a count cannot be negative, and this one is {count}")
    else:
        total = index(count) * n
    return _region(buf, memory, origin, total, state, writable)


def _fields(spec: Any, pairs: Any) -> tuple[Any, Any, Any, Any]:
    """Buffer, count, displacement and datatype. A count of a class in `pairs` has both numbers."""
    if not isinstance(spec, _SEQUENCES):
        return spec, None, None, None
    if len(spec) == 4:
        return tuple(spec)
    if len(spec) == 3:
        buf, count, datatype = spec
    elif len(spec) != 2:
        raise ValueError(f"a buffer specification has 2 to 4 items, not {len(spec)}")
    elif isinstance(spec[1], Datatype | str):
        return spec[0], None, None, spec[1]
    else:
        buf, count, datatype = spec[0], spec[1], None
    if not isinstance(count, pairs):
        return buf, count, None, datatype
    if len(count) != 2:
        raise ValueError(f"expected the pair (counts, displacements), got {count!r}")
    return buf, count[0], count[1], datatype


def _resolve(buf: Any, datatype: Any, writable: bool) -> tuple[Array | None, TypeState | None]:
    """The memory (None for absolute addresses) and the datatype (None for the null one)."""
    memory: Array | None
    if buf is None or buf is BOTTOM:
        memory, code = None, "B"
    elif buf is IN_PLACE:
        raise MPIException(ERR_BUFFER, "IN_PLACE cannot stand for this buffer")
    else:
        memory, code = export(buf, writable)
    if datatype is not None:
        return memory, _state(datatype)
    if code[0] in "<>!":
        raise BufferError(f"elements of type {code!r} do not have this machine's byte order")
    if code not in BY_CODE:
        raise KeyError(f"no predefined datatype is {code!r}: pass [buffer, datatype]")
    return memory, BY_CODE[code]


def _state(datatype: Any) -> TypeState | None:
    if not isinstance(datatype, str):
        return Datatype._checked(datatype)._object
    if datatype not in BY_CODE:
        raise KeyError(f"no datatype has the type code {datatype!r}")
    return BY_CODE[datatype]


def _extent(state: TypeState | None, purpose: str) -> int:
    if state is None or state.typemap.extent <= 0:
        raise ValueError(f"{purpose} needs a datatype that is not null and has a positive extent")
    return state.typemap.extent


def _capacity(memory: Array | None, origin: int, state: TypeState | None) -> int:
    """How many items fill the memory from `origin` on."""
    if memory is None or len(memory) == origin:
        return 0
    nbytes, extent = len(memory) - origin, _extent(state, "leaving out the count")
    if nbytes % extent:
        raise ValueError(f"{nbytes} bytes are no whole number of items of {extent}: give a count")
    return nbytes // extent


def _is_number(value: object) -> bool:
    return hasattr(value, "__index__") and not getattr(value, "ndim", 0)


def _one_each(values: Any, n: int, what: str) -> list[Any]:
    listed = list(values)
    if len(listed) != n:
        raise ValueError(f"expected {n} {what}, one for each block, got {len(listed)}")
    return listed


def _counts(counts: Any, n: int) -> list[int]:
    listed = [counts] * n if _is_number(counts) else _one_each(counts, n, "counts")
    numbers = [index(count) for count in listed]
    if min(numbers, default=0) < 0:
        raise MPIException(ERR_COUNT, f"a count is negative in {numbers}")
    return numbers


def _displacements(displacements: Any, sizes: list[int]) -> list[int]:
    """By default each block follows the last. One number is the distance between blocks."""
    if displacements is None:
        return [0, *itertools.accumulate(sizes)][:-1]
    if _is_number(displacements):
        return [block * index(displacements) for block in range(len(sizes))]
    return [index(start) for start in _one_each(displacements, len(sizes), "displacements")]


@functools.cache
def _no_memory() -> Array:
    return memory_at(0, 0)


def _region(
    buf: Any, memory: Array | None, origin: int, count: int, state: TypeState | None, writable: bool
) -> Region:
    if count == 0:
        return items_at(_no_memory(), 0, 0, state or _BYTE, writable)
    if buf is None:
        raise ValueError(f"the buffer is None, so the count must be 0, not {count}")
    state = state or Datatype()._live()
    if memory is not None and (address := getattr(buf, "_bare_address", None)):
        low, high = state.typemap.items(count).bounds()
        if origin + low < 0 or origin + high > len(memory):
            memory, origin = None, address + origin
    return items_at(memory, origin, count, state, writable)
