"""The indices that sort one rank's values, with equal ones in their order."""

import numpy as np

from rankmesh.buffers.dtypes import Array

LONG = 2**9  # From this length, a line is worth packing.


def merging_order(values: Array, axis: int = -1) -> Array:
    """For values with long sorted runs, which NumPy's stable sort finds and merges."""
    return np.argsort(values, axis, kind="stable")


def _keys(values: Array) -> Array:
    """Unsigned integers from 0, which are in the values' order and equal where those are."""
    if values.dtype.kind == "f":
        with np.errstate(all="ignore"):
            floats = np.add(values, 0.0, dtype=np.float64)  # Which leaves no -0.0.
        floats[np.isnan(floats)] = np.inf
        keys = floats.view(np.int64)
        keys ^= (keys >> 63) & np.int64(2**63 - 1)
    else:
        keys = values.astype(np.uint64 if values.dtype.kind == "u" else np.int64)
    keys -= keys.min()
    return keys.view(np.uint64)


def _rough_order(values: Array, axis: int) -> Array:
    """Stable by the keys' leading bits. The index takes the place of the others, for `np.sort`."""
    length, packed = values.shape[axis], _keys(values)
    index_bits = length.bit_length()
    packed >>= max(int(packed.max()).bit_length() + index_bits - 64, 0)
    packed <<= index_bits
    np.moveaxis(packed, axis, -1)[...] |= np.arange(length, dtype=np.uint64)
    packed.sort(axis)
    packed &= 2**index_bits - 1
    return packed.view(np.int64)


def stable_order(values: Array, axis: int = -1) -> Array:
    """NumPy's sort of plain integers is vectorized, and far faster than its stable argsort."""
    fields = [values[name] for name in values.dtype.names or ()]
    if fields and all(each.ndim == values.ndim for each in fields):
        order: Array = np.lexsort(fields[::-1], axis)  # Far faster than comparing records.
        return order
    is_packable = values.dtype.kind == "f" or (values.dtype.kind in "iu" and values.itemsize > 2)
    if not is_packable or values.shape[axis] < LONG:  # Narrow integers get a radix sort.
        return merging_order(values, axis)
    order = _rough_order(values, axis)
    corrections = merging_order(np.take_along_axis(values, order, axis), axis)
    return np.take_along_axis(order, corrections, axis)
