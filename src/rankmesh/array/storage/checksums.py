"""The CRC-32 of a plain array, and of data whose parts several ranks have seen."""

import zlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from rankmesh.array.exchange import slabs_of
from rankmesh.buffers.dtypes import Array

_POLYNOMIAL = 0xEDB88320  # The highest bit stands for 1, and the lowest for x to the 31st.
_ONE = 1 << 31


class Part(NamedTuple):
    offset: int
    nbytes: int
    crc: int

    @classmethod
    def of(cls, offset: int, data: bytes) -> "Part":
        return cls(offset, len(data), zlib.crc32(data))


def _product(a: int, b: int) -> int:
    result = 0
    for power in range(32):
        if a & _ONE >> power:
            result ^= b
        b = b >> 1 ^ _POLYNOMIAL * (b & 1)
    return result


def joined(parts: Iterable[Part]) -> int:
    """In any order. Each byte that follows multiplies a CRC by x to the 8th."""
    total = 0
    for _, length, crc in sorted(parts):
        factor = _ONE >> 8
        for bit in range(length.bit_length()):
            if length >> bit & 1:
                total = _product(total, factor)
            factor = _product(factor, factor)
        total ^= crc
    return total


def checksum(array: Array, crc: int = 0) -> int:
    """Of the values, for ranks to compare. The padding of records and long doubles is left out."""
    for name in array.dtype.names or ():
        crc = checksum(array[name], crc)
    for slab in () if array.dtype.names else slabs_of(array, array.itemsize):
        with np.errstate(all="ignore"):
            values = slab.astype(np.complex128) if slab.dtype.char in "gG" else slab
        crc = zlib.crc32(values.tobytes(), crc)
    return crc
