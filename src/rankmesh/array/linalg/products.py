"""The products and diagonals whose arguments in `linalg` differ from NumPy's main functions'."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from rankmesh.array import products, reductions
from rankmesh.array.dispatch import implements
from rankmesh.array.products.calls import Call, taking_plain_arrays, with_scalars
from rankmesh.array.products.contraction import Term
from rankmesh.array.products.diagonals import diagonal_of
from rankmesh.array.products.summation import contract_all
from rankmesh.array.sharded import ShardedArray, deliver
from rankmesh.array.standard.views import matrix_transpose


@implements(np.linalg.cross)
@taking_plain_arrays
def cross(x1: Any, x2: Any, /, *, axis: int = -1) -> ShardedArray:
    """The cross products of the vectors of three elements along `axis`."""
    return products.cross(x1, x2, axis=axis)


@implements(np.linalg.diagonal)
def diagonal(x: Any, /, *, offset: int = 0) -> ShardedArray:
    """A read-only view of a diagonal of each matrix in the last two axes."""
    return products.diagonal(x, offset, -2, -1)


@taking_plain_arrays
def trace(x: Any, /, *, offset: int = 0, dtype: Any = None) -> ShardedArray:
    """The sum along a diagonal of each matrix in the last two axes."""
    with Call("trace", x, offset=offset) as call:
        view = diagonal_of(call.operands[0], offset)
    last = (len(view.shape) - 1,)
    total = reductions.reduce(view, "trace", np.add, last, dtype)
    return ShardedArray(reductions.drop_axes(total, last))


implements(np.linalg.matrix_transpose)(matrix_transpose)
implements(np.linalg.trace)(with_scalars(trace))


@implements(np.linalg.outer)
@taking_plain_arrays
def outer(x1: Any, x2: Any, /) -> ShardedArray:
    """The outer product of two vectors."""
    with Call("outer", x1, x2) as call:
        a, b = call.operands
        if (len(a.shape), len(b.shape)) != (1, 1):
            raise ValueError(f"outer takes two vectors, not shapes {a.shape} and {b.shape}")
    return products.outer(ShardedArray(a), ShardedArray(b))


@implements(np.linalg.multi_dot)
@taking_plain_arrays
def multi_dot(arrays: Sequence[Any], *, out: Any = None) -> Any:
    """The product of a chain of matrices, whose first and last may be vectors."""
    if len(arrays) == 2:
        return products.dot(arrays[0], arrays[1], out)
    with Call("multi_dot", *arrays) as call:
        shapes, last = [each.shape for each in call.operands], len(arrays) - 1
        labels = [(i, i + 1) for i in range(len(arrays))]
        if len(arrays) < 2:
            raise ValueError(f"multi_dot needs at least two arrays, not {len(arrays)}")
        first, final = labels[0][-len(shapes[0]) :], labels[last][: len(shapes[last])]
        terms = list(map(Term, call.operands, [first, *labels[1:-1], final]))
        if any(not each.labels or len(each.labels) != len(each.shard.shape) for each in terms):
            raise np.linalg.LinAlgError(f"multi_dot takes matrices, not shapes {shapes}")
        if any(a[-1] != b[0] for a, b in pairwise(shapes)):
            raise ValueError(f"multi_dot needs equal inner lengths, and has shapes {shapes}")
        dtype = np.linalg.multi_dot([np.ones((1, 1), each.dtype) for each in call.operands]).dtype
    return deliver(contract_all(terms, (*first[:-1], *final[1:]), dtype, call.tag), out, "no")
