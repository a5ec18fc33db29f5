"""Square systems of equations, inverses, determinants and powers."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from rankmesh.array.dispatch import implements
from rankmesh.array.distribution import whole_on
from rankmesh.array.linalg.elimination import factor_lu, solve_in_place
from rankmesh.array.linalg.matrices import for_each_matrix, in_double, read_matrices, real_dtype
from rankmesh.array.linalg.panels import Panels, copy_by_columns, cut_by_columns
from rankmesh.array.products.calls import Call, taking_plain_arrays, with_scalars
from rankmesh.array.products.diagonals import identity
from rankmesh.array.products.matrices import matmul
from rankmesh.array.products.stacks import Output, stack_of
from rankmesh.array.sharded import ShardedArray
from rankmesh.array.shards import Shard, allocate


class SlogdetResult(NamedTuple):
    """The results of `slogdet`."""

    sign: ShardedArray
    logabsdet: ShardedArray


@taking_plain_arrays
def solve(x1: Any, x2: Any, /) -> ShardedArray:
    """The solution `x` of `x1 @ x == x2`, where `x2` is one vector or a stack of matrices."""
    with Call("solve", x1, x2) as call:
        a, given = call.operands
        b = given.view((..., None)) if len(given.shape) == 1 else given
        n, _, own = read_matrices("solve", a, square=True)
        rows, columns, other = read_matrices("solve", b)
        if rows != n:
            raise ValueError(f"solve needs as many rows in shape {given.shape} as in {a.shape}")
        stack_of([a, b], 2)
    dtype = np.result_type(own, other)

    def distributed(matrix: Shard, right: Shard) -> list[Shard]:
        result = copy_by_columns(right, in_double(dtype), call.tag)
        solve_in_place(Panels(matrix, result.dtype, call.tag), result.local)
        return [result]

    outputs = [Output((n, columns), dtype)]
    [result] = for_each_matrix(np.linalg.solve, distributed, [a, b], outputs, call.tag)
    return result if b is given else result[..., 0]


@taking_plain_arrays
def inv(x: Any, /) -> ShardedArray:
    """The inverses of square matrices."""
    with Call("inv", x) as call:
        n, _, dtype = read_matrices("inv", *call.operands, square=True)

    def distributed(matrix: Shard) -> list[Shard]:
        result = identity(matrix, cut_by_columns(call.ranks, (n, n)), in_double(dtype))
        solve_in_place(Panels(matrix, result.dtype, call.tag), result.local)
        return [result]

    outputs = [Output((n, n), dtype)]
    return for_each_matrix(np.linalg.inv, distributed, call.operands, outputs, call.tag)[0]


def _determinant(function: Any, x: Any) -> list[ShardedArray]:
    with Call(function.__name__, x) as call:
        _, _, dtype = read_matrices(function.__name__, *call.operands, square=True)
    is_logarithmic = function is np.linalg.slogdet
    outputs = [Output((), dtype), Output((), real_dtype(dtype))][: 1 + is_logarithmic]

    def distributed(matrix: Shard) -> list[Shard]:
        diagonal, exchanges = factor_lu(Panels(matrix, in_double(dtype), call.tag))
        sign, logarithm = 0, -np.inf
        if diagonal.all():
            sign = (-1) ** exchanges * np.sign(diagonal).prod()
            logarithm = np.log(np.abs(diagonal)).sum()
        values = (sign, logarithm) if is_logarithmic else (sign * np.exp(logarithm),)
        results = [allocate(call.ranks, whole_on(call.ranks.size, (), 0), t) for _, t in outputs]
        for result, value in zip(results, values, strict=True):
            result.local[...] = value
        return results

    return for_each_matrix(function, distributed, call.operands, outputs, call.tag)


@taking_plain_arrays
def det(x: Any, /) -> ShardedArray:
    """The determinants of square matrices."""
    return _determinant(np.linalg.det, x)[0]


@taking_plain_arrays
def slogdet(x: Any, /) -> SlogdetResult:
    """The determinants' signs, and the natural logarithms of their absolute values."""
    return SlogdetResult(*_determinant(np.linalg.slogdet, x))


@taking_plain_arrays
def matrix_power(x: Any, n: int, /) -> ShardedArray:
    """Square matrices to an integer power."""
    with Call("matrix_power", x, n=n) as call:
        [source], n = call.operands, operator.index(n)
        if len(source.shape) < 2 or source.shape[-1] != source.shape[-2]:
            raise np.linalg.LinAlgError(f"matrix_power needs square matrices, not {source.shape}")
    if n == 0:
        return ShardedArray(identity(source, source.distribution, source.dtype))
    result = base = ShardedArray(source) if n > 0 else inv(ShardedArray(source))
    for bit in f"{abs(n):b}"[1:]:
        result = matmul(result, result)
        if bit == "1":
            result = matmul(result, base)
    return result.copy() if n == 1 else result


@implements(np.linalg.tensorsolve)
@taking_plain_arrays
def tensorsolve(a: Any, b: Any, axes: Sequence[int] | None = None) -> ShardedArray:
    """The solution `x` of `tensordot(a, x, x.ndim) == b`, once `axes` of `a` are moved last."""
    with Call("tensorsolve", a, b, axes=axes) as call:
        left, right = map(ShardedArray, call.operands)
        last = normalize_axis_tuple(() if axes is None else axes, left.ndim)
        left = left.transpose([*(axis for axis in range(left.ndim) if axis not in last), *last])
        shape = left.shape[right.ndim :]
        if (left.size, math.prod(shape)) != (right.size**2, right.size):
            raise np.linalg.LinAlgError(
                f"shapes {left.shape} and {right.shape} make no square system"
            )
    return solve(left.reshape(right.size, right.size), right.reshape(right.size)).reshape(shape)


@implements(np.linalg.tensorinv)
@taking_plain_arrays
def tensorinv(a: Any, ind: int = 2) -> ShardedArray:
    """The inverse of `a` for a `tensordot` over its first `ind` axes."""
    with Call("tensorinv", a, ind=ind) as call:
        source = ShardedArray(call.operands[0])
        if operator.index(ind) < 1:
            raise ValueError(f"ind must be at least 1, not {ind}")
    first, last = source.shape[:ind], source.shape[ind:]
    return inv(source.reshape(math.prod(first), math.prod(last))).reshape(last + first)


implements(np.linalg.solve)(lambda a, b: solve(a, b))
implements(np.linalg.inv)(lambda a: inv(a))
implements(np.linalg.det)(with_scalars(lambda a: det(a)))
implements(np.linalg.slogdet)(with_scalars(lambda a: slogdet(a)))
implements(np.linalg.matrix_power)(lambda a, n: matrix_power(a, n))
