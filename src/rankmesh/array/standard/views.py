"""Rearranging the axes, which gives views, and reshaping."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from rankmesh.array.agreement import refusing
from rankmesh.array.dispatch import implements
from rankmesh.array.distribution import Shape
from rankmesh.array.ranks import read_shape
from rankmesh.array.reducing import Axis
from rankmesh.array.sharded import ShardedArray, replicated


def _rearranged(function: Callable[..., Any], x: Any, *args: Any) -> ShardedArray:
    """For functions that only permute axes. An empty array whose extents are its axes shows how."""
    a = replicated(x)
    return a.transpose(function(np.empty(range(a.ndim)), *args).shape)


@implements(np.transpose)
def transpose(a: Any, axes: Sequence[int] | None = None) -> ShardedArray:
    """A view with its axes in that order, or reversed."""
    return _rearranged(np.transpose, a, axes)


def permute_dims(x: Any, /, axes: Sequence[int]) -> ShardedArray:
    """A view with its axes in that order."""
    return transpose(x, axes)


@implements(np.swapaxes)
def swapaxes(a: Any, axis1: int, axis2: int) -> ShardedArray:
    """A view with those two axes swapped."""
    return _rearranged(np.swapaxes, a, axis1, axis2)


@implements(np.moveaxis)
def moveaxis(a: Any, source: Axis, destination: Axis) -> ShardedArray:
    """A view with those axes in other places."""
    return _rearranged(np.moveaxis, a, source, destination)


@implements(np.matrix_transpose)
def matrix_transpose(x: Any, /) -> ShardedArray:
    """A view with the last two axes swapped."""
    return replicated(x).mT


@implements(np.flip)
def flip(x: Any, /, axis: Axis = None) -> ShardedArray:
    """A view with the elements reversed along those axes, or along all."""
    a = replicated(x)
    axes = range(a.ndim) if axis is None else normalize_axis_tuple(axis, a.ndim)
    return a[tuple(slice(None, None, -1 if each in axes else 1) for each in range(a.ndim))]


def _view_as(a: ShardedArray, shape: Shape) -> ShardedArray | None:
    """If only axes of length 1 come or go. Other views would exist for some cuts and not others."""
    if [n for n in a.shape if n != 1] != [n for n in shape if n != 1]:
        return None
    if shape == a.shape:
        return a[...]
    squeezed = a[tuple(0 if n == 1 else slice(None) for n in a.shape)]
    return squeezed[tuple(None if n == 1 else slice(None) for n in shape)]


def reshape(x: Any, /, shape: Any, *, copy: bool | None = None) -> ShardedArray:
    """The elements in another shape: a view if only axes of length 1 differ, or else a copy."""
    a = replicated(x)
    with refusing(a._shard.ranks.comm, "reshape"):
        new = read_shape(shape, a.size)
    if not copy and (view := _view_as(a, new)) is not None:
        return view
    if copy is False:
        raise ValueError(f"copy is False, and shape {a.shape} has no view of shape {new}")
    return a.reshape(new)


@implements(np.reshape)
def _reshape(
    a: ShardedArray, shape: Any, order: str = "C", *, copy: bool | None = None
) -> ShardedArray:
    return reshape(a, shape, copy=False) if copy is False else a.reshape(shape, order=order)


@implements(np.ravel)
def ravel(a: Any, order: str = "C") -> ShardedArray:
    """A copy with one axis."""
    return replicated(a).reshape(-1, order=order)
