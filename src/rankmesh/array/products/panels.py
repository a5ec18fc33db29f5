"""The product of matrices and vectors."""

from typing import Any

import numpy as np

from rankmesh.array.agreement import refusing
from rankmesh.array.distribution import Distribution, whole_on
from rankmesh.array.elementwise import agree_on, as_operand, shape_of
from rankmesh.array.reductions import combine
from rankmesh.array.shards import Shard, allocate, fetch, moved_to
from rankmesh.buffers.dtypes import DType

_PANEL_BYTES = 2**25


def matmul(left: Any, right: Any) -> Shard:
    shards = [each for each in (left, right) if isinstance(each, Shard)]
    model = next((each for each in shards if not each.distribution.is_replicated), shards[0])
    ranks, is_model_right = model.ranks, model is not left
    with refusing(shards[0].ranks.comm, "matmul"):
        operands = [as_operand(each, ranks) for each in (left, right)]
        shapes = [shape_of(each) for each in operands]
        if not all(len(shape) in (1, 2) for shape in shapes):
            raise ValueError(
                f"@ takes matrices and vectors, not shapes {shapes[0]} and {shapes[1]}"
            )
        if shapes[0][-1] != shapes[1][0]:
            raise ValueError(f"@ needs equal inner lengths, and has {shapes[0]} and {shapes[1]}")
        dtype = np.matmul(*(np.zeros((1, 1), each.dtype) for each in operands)).dtype
    tag = agree_on(shards[0].ranks, "matmul", operands)
    a, b = (
        each if isinstance(each, Shard) else Shard(ranks, whole_on(ranks.size, each.shape), each)
        for each in operands
    )
    is_row, is_column = (len(shape) == 1 for shape in shapes)
    a, b = a.view(None) if is_row else a, b.view((..., None)) if is_column else b
    result = _distribution_for(a, b, int(is_model_right), is_row, is_column)
    product = _multiply(a._replace(ranks=ranks), b, result, dtype, tag)
    return product.view((0 if is_row else slice(None), 0 if is_column else slice(None)))


def _distribution_for(
    a: Shard, b: Shard, outer: int, is_row: bool, is_column: bool
) -> Distribution:
    """The split of the first operand that has one, with its own blocks where they still fit."""
    shape = a.shape[0], b.shape[1]
    model = (a, b)[outer]
    cuts = model.distribution.cuts_to_inherit
    if is_row and is_column:
        return whole_on(a.ranks.size, shape)
    if is_row or is_column:
        cuts = dict.fromkeys(cuts, int(is_row))
    if cuts == model.distribution.cuts and set(cuts.values()) == {outer}:
        return model.distribution.with_axes([None, 1] if outer else [0, None], shape)
    return model.ranks.distribute(shape, cuts)


def _multiply(a: Shard, b: Shard, result: Distribution, dtype: DType, tag: int) -> Shard:
    (rows, inner), columns, ranks = a.shape, b.shape[1], a.ranks
    carry = np.dtype(np.float32) if dtype == np.float16 else dtype
    is_thin = 0 < rows * columns * ranks.size < inner * (rows + columns)
    if is_thin and a.distribution.is_cut(1) and not a.distribution.is_cut(0):
        return moved_to(_sum_of_products(a, b, carry, dtype, tag), result, tag)
    if is_thin and b.distribution.is_cut(0) and not b.distribution.is_cut(1):
        turned = _sum_of_products(b.transpose((1, 0)), a.transpose((1, 0)), carry, dtype, tag)
        return moved_to(turned.transpose((1, 0)), result, tag)

    # Panel by panel along the inner axis, so that no rank ever holds a whole operand.
    result = result.only_filled()
    total = np.zeros(result.block_shape(ranks.rank), carry)
    width = int((result.stops - result.starts).sum(axis=1).max())
    step = max(_PANEL_BYTES // max(width * carry.itemsize, 1), 1)
    for start in range(0, inner, step):
        span = slice(start, start + step)
        left, right = a.view((..., span)), b.view(span)
        left_part = fetch(left, result.with_axes([0, None], left.shape), tag)
        right_part = fetch(right, result.with_axes([None, 1], right.shape), tag)
        if total.size:
            total += np.matmul(left_part, right_part, dtype=carry)
    return Shard(ranks, result, total.astype(dtype, copy=False))


def _sum_of_products(a: Shard, b: Shard, carry: DType, dtype: DType, tag: int) -> Shard:
    """For a long inner axis that is cut: the operands stay, and only the products travel."""
    ranks, shape = a.ranks, (a.shape[0], b.shape[1])
    right = fetch(b, a.distribution.only_filled().with_axes([1, None], b.shape), tag)
    partials = allocate(ranks, ranks.distribute((ranks.size, *shape), {None: 0}), carry)
    counts = a.distribution.is_first_holder(ranks.rank)
    partials.local[0] = np.matmul(a.local, right, dtype=carry) if counts else 0
    result = whole_on(ranks.size, (1, *shape))
    total = combine([partials], (0,), lambda x: x.sum(0, carry, keepdims=True), result, dtype, tag)
    return total.view(0)
