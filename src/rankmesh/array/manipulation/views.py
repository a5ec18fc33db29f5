"""Functions that only give views. Like slicing, they are not collective."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from rankmesh.array.dispatch import implements
from rankmesh.array.operands import along, as_array, as_plain
from rankmesh.array.sharded import ShardedArray
from rankmesh.geometry import integer, partition

_ALL, _REVERSED = slice(None), slice(None, None, -1)


def expand_dims(x: Any, /, axis: int | tuple[int, ...] = 0) -> ShardedArray:
    """A view with an axis of length 1 at each of those places."""
    array = as_array(x)
    ndim = array.ndim + np.size(axis)
    new = normalize_axis_tuple(axis, ndim)
    return array[tuple(None if each in new else _ALL for each in range(ndim))]


def squeeze(x: Any, /, axis: int | tuple[int, ...] | None = None) -> ShardedArray:
    """A view without those axes of length 1, or without all such."""
    array = as_array(x)
    ones = [each for each, length in enumerate(array.shape) if length == 1]
    axes = ones if axis is None else normalize_axis_tuple(axis, array.ndim)
    if longer := [each for each in axes if each not in ones]:
        raise ValueError(
            f"cannot squeeze axis {longer[0]} of shape {array.shape}: it is not of length 1"
        )
    return array[tuple(0 if each in axes else _ALL for each in range(array.ndim))]


implements(np.expand_dims)(lambda a, axis: expand_dims(a, axis))
implements(np.squeeze)(lambda a, axis=None: squeeze(a, axis))


def unstack(x: Any, /, *, axis: int = 0) -> tuple[ShardedArray, ...]:
    """A view for each index along the axis."""
    x = as_array(x)
    axis = normalize_axis_index(axis, x.ndim)
    return tuple(x[along(axis, index)] for index in range(x.shape[axis]))


if hasattr(np, "unstack"):  # New in NumPy 2.1.
    implements(np.unstack)(unstack)


@implements(np.array_split)
def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[ShardedArray]:
    """Views of the parts between those indices, or of that many nearly equal parts."""
    ary, places = as_array(ary), as_plain(indices_or_sections)
    axis = normalize_axis_index(axis, ary.ndim)
    if np.ndim(places):
        edges = [0, *places, None]
    elif (count := integer("the number of sections", places)) > 0:
        edges = [*(span.start for span in partition(ary.shape[axis], count)), None]
    else:
        raise ValueError(f"the number of sections must be positive, not {count}")
    return [ary[along(axis, slice(start, stop))] for start, stop in pairwise(edges)]


@implements(np.split)
def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[ShardedArray]:
    """Views of the parts between those indices, or of that many equal parts."""
    parts = array_split(ary, indices_or_sections, axis)
    if not np.ndim(as_plain(indices_or_sections)) and parts[0].shape[axis] != parts[-1].shape[axis]:
        raise ValueError(
            f"axis {axis} of shape {np.shape(ary)} has no equal division into {len(parts)} parts"
        )
    return parts


def _with_axes(name: str, value: Any, least: int) -> ShardedArray:
    array = as_array(value)
    if array.ndim < least:
        raise ValueError(f"{name} needs {least} or more axes, and the shape is {array.shape}")
    return array


@implements(np.hsplit)
def hsplit(ary: Any, indices_or_sections: Any) -> list[ShardedArray]:
    """`split` into groups of columns."""
    ary = _with_axes("hsplit", ary, 1)
    return split(ary, indices_or_sections, min(ary.ndim - 1, 1))


@implements(np.vsplit)
def vsplit(ary: Any, indices_or_sections: Any) -> list[ShardedArray]:
    """`split` into groups of rows."""
    return split(_with_axes("vsplit", ary, 2), indices_or_sections, 0)


@implements(np.dsplit)
def dsplit(ary: Any, indices_or_sections: Any) -> list[ShardedArray]:
    """`split` along the third axis."""
    return split(_with_axes("dsplit", ary, 3), indices_or_sections, 2)


def _at_least(arrays: tuple[Any, ...], *new_axes: tuple[int, ...]) -> Any:
    """`new_axes` has the places to add for an array of no axes, of one, and so on."""
    # A plain array beside a sharded one may belong to a part of the job, so not to the world.
    is_mixed = any(isinstance(each, ShardedArray) for each in arrays)
    results = []
    for each in arrays:
        array = np.asanyarray(each) if is_mixed and not isinstance(each, ShardedArray) else each
        array = array if is_mixed else as_array(array)
        is_short = array.ndim < len(new_axes)
        results.append(np.expand_dims(array, new_axes[array.ndim]) if is_short else array)
    return results[0] if len(results) == 1 else tuple(results)


@implements(np.atleast_1d)
def atleast_1d(*arys: Any) -> Any:
    """A view of each array with at least one axis."""
    return _at_least(arys, (0,))


@implements(np.atleast_2d)
def atleast_2d(*arys: Any) -> Any:
    """A view of each array with at least two axes."""
    return _at_least(arys, (0, 1), (0,))


@implements(np.atleast_3d)
def atleast_3d(*arys: Any) -> Any:
    """A view of each array with at least three axes."""
    return _at_least(arys, (0, 1, 2), (0, 2), (2,))


@implements(np.fliplr)
def fliplr(m: Any) -> ShardedArray:
    """A view with the columns in reverse order."""
    return _with_axes("fliplr", m, 2)[:, ::-1]


@implements(np.flipud)
def flipud(m: Any) -> ShardedArray:
    """A view with the rows in reverse order."""
    return _with_axes("flipud", m, 1)[::-1]


@implements(np.rot90)
def rot90(m: Any, k: int = 1, axes: tuple[int, int] = (0, 1)) -> ShardedArray:
    """A view turned by `k` quarters, from the first of the axes towards the second."""
    turned = as_array(m)[...]
    if len(axes) != 2:
        raise ValueError(f"axes must name two axes, not {axes}")
    first, second = normalize_axis_tuple(axes, turned.ndim)
    order = list(range(turned.ndim))
    order[first], order[second] = second, first
    for _ in range(integer("k", k) % 4):
        turned = turned[along(second, _REVERSED)].transpose(order)
    return turned
