"""The header of a .npy file. NumPy's public calls handle every version only by mapping the file."""

import io
import math
from typing import IO, NamedTuple

from numpy.lib import format as npy

from rankmesh.array.distribution import Shape
from rankmesh.buffers.dtypes import DType

_MOST_HEADER = 2**24  # NumPy's own bound is too low for a record of 700 fields.
_SPARE_DIGITS = 21  # NumPy leaves room for the first extent to grow.
_ALIGNMENT = 64


class Header(NamedTuple):
    shape: Shape
    dtype: DType
    offset: int  # Of the data.
    is_fortran: bool


def header_for(shape: Shape, dtype: DType) -> bytes:
    """As `np.save` writes it, in the oldest version that can hold it."""
    if npy.descr_to_dtype(npy.dtype_to_descr(dtype)) != dtype:
        raise TypeError(f"a .npy file cannot name dtype {dtype}; use astype first")
    shape = tuple(map(int, shape))  # NumPy's integers would show their type.
    text = f"{{'descr': {npy.dtype_to_descr(dtype)!r}, 'fortran_order': False, 'shape': {shape}, }}"
    text += " " * (_SPARE_DIGITS - len(str(shape[0])) if shape else 0)

    def padded(version: int) -> tuple[bytes, int]:
        body, width = text.encode("utf-8" if version == 3 else "latin-1"), 2 if version == 1 else 4
        used = npy.MAGIC_LEN + width + len(body) + 1
        return body + b" " * (_ALIGNMENT - used % _ALIGNMENT) + b"\n", width

    version = 3 if max(text) > "\xff" else 1 if len(padded(1)[0]) < 2**16 else 2
    body, width = padded(version)
    return npy.magic(version, 0) + len(body).to_bytes(width, "little") + body


def read_header(file: IO[bytes], name: str, nbytes: int) -> Header:
    """`file` is at the start of the `nbytes` that `name` has."""
    if (start := file.read(len(npy.MAGIC_PREFIX))) != npy.MAGIC_PREFIX:
        found = f"starts with {start!r}" if start else "is empty"
        raise ValueError(f"{name} is not a .npy file: it {found}")
    try:
        return _parse(file, nbytes)
    except EOFError:
        raise ValueError(f"{name} is truncated") from None
    except Exception as error:
        raise ValueError(f"{name} cannot be read: {error}") from None


def _parse(file: IO[bytes], nbytes: int) -> Header:
    def take(count: int) -> bytes:
        if len(data := file.read(count)) < count:
            raise EOFError
        return data

    if (version := tuple(take(2))) not in ((1, 0), (2, 0), (3, 0)):
        raise ValueError(f"its format has the unknown version {version}")
    if (length := int.from_bytes(take(2 if version == (1, 0) else 4), "little")) > _MOST_HEADER:
        raise ValueError(f"its header has {length} bytes, and at most {_MOST_HEADER} are accepted")
    text = take(length)
    if version == (3, 0):  # It differs from version 2 in its encoding alone.
        text = text.decode().encode("latin-1", "backslashreplace")
    as_version_2 = io.BytesIO(len(text).to_bytes(4, "little") + text)
    shape, is_fortran, dtype = npy.read_array_header_2_0(as_version_2, len(text))
    if dtype.hasobject:
        raise ValueError("it holds Python objects")
    if min(shape, default=0) < 0:
        raise ValueError(f"its shape is {shape}")
    if file.tell() + math.prod(shape) * dtype.itemsize > nbytes:
        raise EOFError
    return Header(shape, dtype, file.tell(), is_fortran and len(shape) > 1)
