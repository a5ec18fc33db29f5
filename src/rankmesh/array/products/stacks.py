"""Functions of small matrices or vectors, which each rank applies to its part of a stack.

As in NumPy's generalized ufuncs, an operand's last axes are its *core*, and the others, its
*stack*, broadcast. Without a stack, one rank does the work.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rankmesh.array.agreement import sharing_errors
from rankmesh.array.distribution import Distribution, Shape, without_replicas
from rankmesh.array.operands import is_split
from rankmesh.array.products.calls import first_split
from rankmesh.array.shards import Shard, allocate, fetch, placed
from rankmesh.buffers.dtypes import DType

SMALL_BYTES = 2**20


class Output(NamedTuple):
    core: Shape
    dtype: DType


def is_small(shape: Shape, dtype: DType) -> bool:
    """Whether it is better to hold such an array on one rank than to cut it."""
    return math.prod(shape) * dtype.itemsize <= SMALL_BYTES


def stack_of(operands: Sequence[Shard], ndim: int) -> Shape:
    return np.broadcast_shapes(*(each.shape[:-ndim] for each in operands))


def distribution_for(
    shape: Shape, dtype: DType, operands: Sequence[Shard], stack: Distribution | None = None
) -> Distribution:
    """That of an operand of the same shape, or else the stack's. A small result is replicated."""
    model = first_split(operands)
    if alike := [each for each in reversed(operands) if shape and each.shape == shape]:
        return first_split(alike).distribution
    if not is_split(model):
        return model.ranks.distribute(shape, {})
    if stack is not None and stack.shape:
        axes = [axis if axis < len(stack.shape) else None for axis in range(len(shape))]
        return stack.with_axes(axes, shape)
    fits = math.prod(shape) * model.ranks.size <= math.prod(model.shape)
    if fits or not shape or is_small(shape, dtype):
        return model.ranks.distribute(shape, {})
    return model.ranks.distribute(shape, {None: int(np.argmax(shape))})


def has_whole_cores(source: Shard, ndim: int) -> bool:
    """Whether it is cut, and along its stack alone."""
    own = source.distribution
    lengths = (own.stops - own.starts)[own.holds, -ndim:]
    is_stack_cut = any(axis < len(own.shape) - ndim for axis in own.cuts.values())
    return is_stack_cut and bool((lengths == own.shape[-ndim:]).all())


def apply_to_cores(
    function: Callable[..., Any],
    operands: Sequence[Shard],
    ndim: int,
    outputs: Sequence[Output],
    tag: int,
) -> list[Shard]:
    """`function` takes NumPy stacks whose cores have `ndim` axes. Its errors reach all ranks."""
    model, shape = first_split(operands), stack_of(operands, ndim)
    ranks = model.ranks
    if model.shape[:-ndim] == shape and has_whole_cores(model, ndim):
        stack = model.distribution.with_axes(range(len(shape)), shape)
    else:
        stack = ranks.distribute(shape, {None: int(np.argmax(shape))} if shape else {})
    work = without_replicas(stack)

    def with_core(own: Shape, core: Shape) -> Distribution:
        return work.matched_to(own).with_axes([*range(len(own)), *[None] * len(core)], own + core)

    parts = [fetch(x, with_core(x.shape[:-ndim], x.shape[-ndim:]), tag) for x in operands]
    values: Any = None
    with sharing_errors(ranks.comm):
        if work.holds[ranks.rank]:
            values = function(*parts)
    del parts
    results = []
    for number, (core, dtype) in enumerate(outputs):
        own = with_core(shape, core)
        if values is None:
            computed = allocate(ranks, own, dtype)
        else:
            block = values[number] if isinstance(values, tuple) else values
            computed = Shard(ranks, own, np.asarray(block, dtype))
        wanted = distribution_for(own.shape, dtype, operands, stack)
        results.append(placed(computed, wanted, tag))
    return results
