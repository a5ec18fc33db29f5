"""Several arrays in one buffer of bytes: their elements in index order, and nothing else."""

import operator
from typing import Any

import numpy as np

from rankmesh.buffers.buffer import as_input, as_output
from rankmesh.buffers.dtypes import Array

_NO_LIMIT = 2**63


def _view_at(buffer: Array, position: int, like: Array, verb: str) -> Array:
    """The part of the buffer from `position` on, with the dtype and shape of `like`."""
    if not buffer.flags.c_contiguous:
        raise ValueError(f"buffer must be contiguous, and has strides {buffer.strides}")
    if not 0 <= operator.index(position) <= buffer.nbytes:
        raise ValueError(f"position must be from 0 to {buffer.nbytes}, not {position}")
    if position + like.nbytes > buffer.nbytes:
        raise ValueError(
            f"buffer is too short to {verb} {like.nbytes} bytes at position {position}: "
            f"it has {buffer.nbytes}, and needs {position + like.nbytes}"
        )
    return np.ndarray(like.shape, like.dtype, buffer.reshape(-1).view(np.uint8)[position:])


def pack_size(*arrays: Any) -> int:
    """How many bytes `pack` makes of the arrays."""
    return sum(as_input(x, _NO_LIMIT, lazy=True).array.nbytes for x in arrays)


def pack(*arrays: Any) -> bytes:
    """The arrays' bytes, one after another. Shapes and dtypes are not included."""
    return b"".join(as_input(x, _NO_LIMIT).array.tobytes() for x in arrays)


def pack_into(buffer: Any, position: int, x: Any) -> int:
    """Writes `x` into the buffer at byte `position`, and returns the position after it."""
    source = as_input(x, _NO_LIMIT).array
    target = as_output(buffer, _NO_LIMIT, "buffer", lazy=True)
    if target.host_copy:  # All of it goes back.
        target = target.read()
    _view_at(target.array, position, source, "pack")[...] = source
    target.write_back()
    return int(position) + source.nbytes


def unpack_into(buffer: Any, position: int, out: Any) -> int:
    """Fills `out` from the buffer at byte `position`, and returns the position after it."""
    target, source = as_output(out, _NO_LIMIT), as_input(buffer, _NO_LIMIT, "buffer")
    target.array[...] = _view_at(source.array, position, target.array, "unpack")
    target.write_back()
    return int(position) + target.array.nbytes
