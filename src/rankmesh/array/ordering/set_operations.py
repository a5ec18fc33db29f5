"""Unions, intersections and differences of two arrays' elements."""

from typing import Any

import numpy as np

from rankmesh.array.dispatch import implements
from rankmesh.array.manipulation.joining import concat
from rankmesh.array.operands import as_arrays
from rankmesh.array.ordering.searching import isin
from rankmesh.array.ordering.sets import unique
from rankmesh.array.ordering.sorts import sort
from rankmesh.array.sharded import ShardedArray


def _without(a: ShardedArray, b: ShardedArray) -> ShardedArray:
    return a[isin(a, b, invert=True)]


@implements(np.union1d)
def union1d(ar1: Any, ar2: Any) -> Any:
    """The sorted, distinct elements that are in either array."""
    return unique(concat([ar1, ar2], axis=None))


@implements(np.intersect1d)
def intersect1d(
    ar1: Any, ar2: Any, assume_unique: bool = False, return_indices: bool = False
) -> Any:
    """The sorted, distinct elements that are in both arrays, and where each first occurs."""
    arrays = as_arrays("intersect1d", ar1, ar2)
    dtype = np.result_type(*arrays)
    if not return_indices:
        a = unique(arrays[0])
        return a[isin(a, arrays[1])].astype(dtype, copy=False)
    (a, in_first), (b, in_second) = (unique(each, return_index=True) for each in arrays)
    is_common = isin(a, b)
    return a[is_common].astype(dtype, copy=False), in_first[is_common], in_second[isin(b, a)]


@implements(np.setdiff1d)
def setdiff1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> ShardedArray:
    """The distinct elements that only the first array has, sorted unless `assume_unique`."""
    a, b = as_arrays("setdiff1d", ar1, ar2)
    return _without(a.reshape(-1) if assume_unique else unique(a), b)


@implements(np.setxor1d)
def setxor1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    """The sorted, distinct elements that exactly one of the arrays has."""
    a, b = map(unique, as_arrays("setxor1d", ar1, ar2))
    return sort(concat([_without(a, b), _without(b, a)]))
