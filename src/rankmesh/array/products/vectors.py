"""The cross product."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from rankmesh.array.dispatch import implements
from rankmesh.array.products.calls import Call, taking_plain_arrays
from rankmesh.array.products.stacks import Output, apply_to_cores, stack_of
from rankmesh.array.sharded import ShardedArray
from rankmesh.array.shards import Shard


def _with_last(source: Shard, axis: int) -> Shard:
    axes = list(range(len(source.shape)))
    last = axes.pop(normalize_axis_index(axis, len(axes)))
    return source.transpose([*axes, last])


@implements(np.cross)
@taking_plain_arrays
def cross(
    a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> ShardedArray:
    """The cross products of vectors of three elements."""
    if axis is not None:
        axisa = axisb = axisc = axis
    with Call("cross", a, b, axes=(axisa, axisb, axisc)) as call:
        x, y = map(_with_last, call.operands, (axisa, axisb))
        if (x.shape[-1], y.shape[-1]) != (3, 3):
            raise ValueError(
                f"cross needs vectors of length 3, not {x.shape[-1]} and {y.shape[-1]}"
            )
        order = list(range(len(stack_of([x, y], 1))))
        order.insert(normalize_axis_index(axisc, len(order) + 1), len(order))
        dtype = np.cross(np.ones(3, x.dtype), np.ones(3, y.dtype)).dtype
    [result] = apply_to_cores(np.cross, [x, y], 1, [Output((3,), dtype)], call.tag)
    return ShardedArray(result.transpose(order))
