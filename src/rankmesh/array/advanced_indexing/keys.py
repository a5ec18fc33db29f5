"""`a[key]` and `a[key] = value`, where the key has a mask or an integer array."""

from typing import Any

import numpy as np

from rankmesh.array import elementwise
from rankmesh.array.agreement import refusing
from rankmesh.array.sharded import ShardedArray, unwrap


def read(a: ShardedArray, key: Any) -> ShardedArray:
    return ShardedArray(a._shard.view(key))


def write(a: ShardedArray, key: Any, value: Any) -> None:
    if isinstance(key, ShardedArray) and key.dtype == np.bool and np.isscalar(value):
        if key.shape != a.shape[: key.ndim]:
            raise IndexError(f"a mask of shape {key.shape} does not fit shape {a.shape}")
        mask: Any = key[(..., *[None] * (a.ndim - key.ndim))]
        np.copyto(a, np.array(value, a.dtype), where=mask)  # type: ignore[arg-type]
        return
    with refusing(a._shard.ranks.comm, "assignment"):
        target = a._shard.view(key)
    elementwise.assign(target, unwrap(value))
