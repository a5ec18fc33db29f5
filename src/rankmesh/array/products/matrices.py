"""`@` and `np.dot`."""

from typing import Any

import numpy as np

from rankmesh.array.dispatch import implements
from rankmesh.array.products import panels
from rankmesh.array.sharded import ShardedArray, deliver, unwrap


@implements(np.matmul)
def matmul(x1: Any, x2: Any, /, out: Any = None) -> Any:
    return deliver(panels.matmul(unwrap(x1), unwrap(x2)), out, "same_kind")


@implements(np.dot)
def dot(a: Any, b: Any) -> Any:
    a, b = (each if isinstance(each, ShardedArray) else np.asarray(each) for each in (a, b))
    return np.matmul(a, b) if a.ndim and b.ndim else np.multiply(a, b)
