"""NumPy's indices and assignment rules, for an array that may be on another host."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rankmesh.buffers.array_kinds import array_kind_of, view_of
from rankmesh.buffers.dtypes import Array, DType
from rankmesh.engines.windows.contract import Runs

Shape = tuple[int, ...]


def _items(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def is_basic(index: Any) -> bool:
    """Whether it gives a view, in which no element comes twice."""
    kinds = (int, np.integer, slice, type(None), type(...))
    return all(isinstance(item, kinds) and not isinstance(item, bool) for item in _items(index))


def view_at(array: Array, index: Any) -> Array:
    """What a basic index selects, as an array even if that is one element."""
    items = _items(index)
    view: Array = array[items if any(item is ... for item in items) else (*items, ...)]
    return view


class Selection:
    """The elements that an index selects from a C-ordered array. Raises IndexError as NumPy does.

    Attributes:
        shape: That of `array[index]`.
        is_scalar: Whether NumPy would give a scalar.
    """

    def __init__(self, shape: Shape, index: Any) -> None:
        chosen = np.broadcast_to(np.False_, shape)[index]
        self.shape: Shape = chosen.shape
        self.is_scalar = not isinstance(chosen, np.ndarray)
        self.is_basic = is_basic(index)
        self._whole, self._index = shape, index

    def positions(self) -> Array:
        """Of each element in the flattened array."""
        starts, length = self._rows()
        flat: Array = (starts[:, None] + np.arange(length)).reshape(-1)
        return flat

    def runs(self, itemsize: int) -> Runs:
        starts, length = self._rows()
        return runs_at(starts, length, itemsize)

    def _rows(self) -> tuple[Array, int]:
        """Where each run of consecutive elements starts, and the length that they all have."""
        whole = self._whole
        if not math.prod(self.shape):
            return np.empty(0, np.int64), 1
        strides = [math.prod(whole[axis + 1 :]) for axis in range(len(whole))]
        if not self.is_basic:
            return self._advanced_positions(strides).reshape(-1), 1
        # Only its address and its strides are used, and none of its memory.
        outline = np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), whole, strides)
        view = view_at(outline, self._index)
        axes = [each for each in zip(view.shape, view.strides, strict=True) if each[0] > 1]
        starts, length = np.array([view.ctypes.data - outline.ctypes.data]), 1
        while axes and axes[-1][1] == length:
            length *= axes.pop()[0]
        for count, stride in axes:
            starts = np.add.outer(starts, np.arange(count) * stride).reshape(-1)
        return starts, length

    def _advanced_positions(self, strides: list[int]) -> Array:
        whole, items = self._whole, [np.asarray(item) for item in _items(self._index)]
        positions = np.zeros(self.shape, np.int64)
        if len(items) == len(whole) and all(item.dtype.kind in "iu" for item in items):
            # The usual case, which costs nothing for the elements that are left out.
            for item, extent, stride in zip(items, whole, strides, strict=True):
                positions += item.astype(np.int64) % extent * stride
            return positions
        for along, stride in zip(np.indices(whole, sparse=True), strides, strict=True):
            positions += np.broadcast_to(along, whole)[self._index] * stride
        return positions


def runs_at(starts: Array, length: int, itemsize: int) -> Runs:
    """`starts` and `length` count elements."""
    return np.stack([starts * itemsize, np.full_like(starts, length * itemsize)], axis=1)


def values_for(x: Any, dtype: DType, shape: Shape, argument: str) -> Array:
    """`x` in that dtype and shape. It is cast only within its kind, so that 1.5 never becomes 1."""
    if isinstance(x, np.integer) and dtype.kind in "iu":
        x = int(x)
    is_python = isinstance(x, int | float | complex | list | tuple | range)
    if is_python and dtype.names:
        array = np.array(x, dtype)
    else:
        array = np.asarray(x) if is_python else view_of(x, array_kind_of(x), argument)
    are_integers = array.dtype.kind in "iu" or isinstance(x, int)
    if is_python and (not array.size or (are_integers and dtype.kind in "iu")):
        array = np.array(x, dtype)  # Raises if a number does not fit.
    if not (np.can_cast(array.dtype, dtype, "same_kind") or _is_short_float(array.dtype, dtype)):
        raise TypeError(f"{argument} has dtype {array.dtype}, and the window has {dtype}")
    extra = max(array.ndim - len(shape), 0)
    try:
        array = array.astype(dtype, copy=False).reshape(array.shape[extra:])
        return array if array.shape == shape else np.broadcast_to(array, shape)
    except ValueError:
        raise ValueError(
            f"{argument} has shape {array.shape}, and the index selects shape {shape}"
        ) from None


def _is_short_float(source: DType, target: DType) -> bool:
    """NumPy does not know that bfloat16 and its kin are floats."""
    is_float = target.type.__module__ == "ml_dtypes" and "float" in target.name
    return is_float and source.kind in "biuf"
