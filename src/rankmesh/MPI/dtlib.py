"""Conversion between NumPy's dtypes and MPI's datatypes, served as `mpi4py.util.dtlib`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from rankmesh.MPI.constants import ORDER_C
from rankmesh.MPI.datatypes.datatype import Datatype
from rankmesh.MPI.datatypes.signature import Kind
from rankmesh.MPI.datatypes.state import BY_CODE, TypeState

DType: TypeAlias = np.dtype[Any]


def from_numpy_dtype(dtype: DTypeLike) -> Datatype:
    """A new datatype, to be committed and freed by the caller."""
    dtype = np.dtype(dtype)
    if dtype.fields:
        fields = [dtype.fields[name] for name in dtype.names or ()]
        types = [from_numpy_dtype(field[0]) for field in fields]
        struct = Datatype.Create_struct([1] * len(fields), [field[1] for field in fields], types)
        return struct.Create_resized(0, dtype.itemsize)
    if dtype.subdtype:
        base, shape = from_numpy_dtype(dtype.base), dtype.shape
        if len(shape) == 1:
            return base.Create_contiguous(shape[0])
        return base.Create_subarray(shape, shape, [0] * len(shape))
    code = dtype.name if dtype.kind == "V" else dtype.char
    if code not in BY_CODE or not dtype.isnative:
        raise ValueError(f"no datatype corresponds to the dtype {dtype}")
    basic = Datatype.fromcode(code)
    length = dtype.itemsize // basic.size  # more than 1 in a string
    return basic.Create_contiguous(length) if length > 1 else basic.Dup()


def to_numpy_dtype(datatype: Datatype) -> DType:
    if not datatype:
        raise ValueError("the null datatype has no dtype")
    return _dtype(datatype._live())


def _record(formats: Sequence[DType], offsets: Sequence[int], itemsize: int) -> DType:
    """A structured dtype, marked as aligned if its offsets and size allow."""
    alignments = [field.alignment for field in formats]
    aligned = itemsize % max(alignments, default=1) == 0 and not any(
        offset % alignment for offset, alignment in zip(offsets, alignments, strict=True)
    )
    names = [f"f{number}" for number in range(len(formats))]
    fields: Any = {"names": names, "formats": formats, "offsets": offsets, "itemsize": itemsize}
    record: DType = np.dtype(fields, align=aligned)
    return record


def _dtype(state: TypeState) -> DType:
    given: Any = state.arguments
    combiner, typemap = state.combiner, state.typemap
    end = typemap.lb + typemap.extent
    if element := state.element:
        if element.kind is Kind.PAIR:
            return np.dtype([("", element.dtype[field]) for field in (0, 1)], align=True)
        return np.dtype("U1" if element.code == "U" else element.code or element.dtype)
    bases = [_dtype(source) for source in state.sources]
    if combiner == "STRUCT":
        lengths = zip(bases, given["blocklengths"], strict=True)
        formats = [base if n == 1 else np.dtype((base, (n,))) for base, n in lengths]
        # The extent is the size of an item, unless a lower bound pushes a field beyond it.
        fits = typemap.layout.bounds()[1] <= typemap.extent
        return _record(formats, given["displacements"], typemap.extent if fits else end)
    base, source = bases[0], state.sources[0].typemap
    if combiner == "DUP":
        return base
    if combiner == "CONTIGUOUS":
        return np.dtype((base, (given["count"],)))
    if combiner == "SUBARRAY" and given["subsizes"] == given["sizes"]:
        return np.dtype((base, given["sizes"][:: 1 if given["order"] == ORDER_C else -1]))
    if combiner == "RESIZED" and typemap.lb == 0:
        if base.fields:
            formats, offsets, *_ = map(list, zip(*base.fields.values(), strict=True))
            return _record(formats, offsets, end)
        if end == base.itemsize:
            return base
    if "VECTOR" in combiner or "INDEXED" in combiner:
        unit = 1 if combiner.startswith("H") else source.extent
        if "VECTOR" in combiner:
            starts = [block * given["stride"] for block in range(given["count"])]
        else:
            starts = given["displacements"]
        counts = given.get("blocklengths") or [given.get("blocklength")] * len(starts)
        formats = [np.dtype((base, (count,))) for count in counts]
        return _record(formats, [start * unit for start in starts], end)
    raise ValueError(f"no dtype corresponds to this {combiner.lower()} datatype")
