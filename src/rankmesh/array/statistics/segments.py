"""`ufunc.reduceat`: a segment starts with its first element, and `ufunc.at` folds in the rest."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from rankmesh.array.advanced_indexing.positions import counting
from rankmesh.array.advanced_indexing.selection import as_index
from rankmesh.array.agreement import refusing
from rankmesh.array.dispatch import implements
from rankmesh.array.elementwise import agree_on
from rankmesh.array.operands import along, as_shard, ranks_for
from rankmesh.array.sharded import ShardedArray, deliver


@implements(np.ufunc.reduceat)
def _reduceat(
    ufunc: np.ufunc, array: Any, indices: Any, axis: int = 0, dtype: Any = None, out: Any = None
) -> Any:
    ranks, name = ranks_for(array, indices), f"{ufunc.__name__}.reduceat"
    with refusing(ranks.comm, name):
        operands = [as_shard(array, ranks), as_index(indices, ranks)]
        a, starts = map(ShardedArray, operands)
        axis = normalize_axis_index(axis, a.ndim)
        dtype = ufunc.reduceat(np.zeros(1, a.dtype), [0], dtype=dtype).dtype
        if starts.ndim != 1:
            raise ValueError(f"indices must be a vector, and have shape {starts.shape}")
    agree_on(ranks, name, operands, axis=axis, dtype=dtype)
    a, starts = a.astype(dtype, copy=False), starts.astype(np.intp, copy=False)
    if (least := starts.min(initial=0)) < 0:
        raise IndexError(f"{name} takes no negative index, such as {least}")
    if (starts[1:] < starts[:-1]).any():
        raise ValueError(f"{name} of a sharded array takes only indices that never fall")
    result: Any = a[along(axis, starts)]
    places = counting(a, a.shape[axis])
    segments = np.searchsorted(starts, places, "right") - 1
    follows = (segments >= 0) & ~np.isin(places, starts)
    ufunc.at(result, along(axis, segments[follows]), a[along(axis, follows)])
    return deliver(result._shard, out)
