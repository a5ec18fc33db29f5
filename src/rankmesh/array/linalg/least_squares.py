"""What follows from the singular value decomposition: ranks, pseudo-inverses and least squares."""

from typing import Any

import numpy as np

from rankmesh.array import reductions
from rankmesh.array.dispatch import implements
from rankmesh.array.distribution import whole_on
from rankmesh.array.linalg.factorizations import decompose
from rankmesh.array.linalg.matrices import in_double, read_matrices, real_dtype
from rankmesh.array.linalg.norms import vector_norm
from rankmesh.array.products.calls import (
    Call,
    ignoring_float_errors,
    taking_plain_arrays,
    with_scalars,
)
from rankmesh.array.products.contraction import Labels, Term, contract
from rankmesh.array.products.matrices import conjugate
from rankmesh.array.products.stacks import distribution_for
from rankmesh.array.sharded import ShardedArray
from rankmesh.array.shards import Shard, moved_to

_UNSET: Any = object()


def _read_tolerance(call: Call, name: str) -> Any:
    """The second operand, with an axis for the singular values, or else the standard's default."""
    source, *given = call.operands
    m, n, dtype = read_matrices(name, source)
    if not given:
        return max(m, n) * np.finfo(dtype).eps
    np.broadcast_shapes(given[0].shape, source.shape[:-2])
    return ShardedArray(given[0])[..., None]


def _optional(value: Any) -> list[Any]:
    return [] if value is None else [value]


def _is_significant(values: Any, tolerance: Any) -> Any:
    return values > values[..., :1] * tolerance


def _reciprocals(values: Any, tolerance: Any) -> Any:
    """Of the singular values that count, and 0 for the others."""
    counts = _is_significant(values, tolerance)
    return counts / np.where(counts, values, 1)


@ignoring_float_errors
def _rank(x: Any, tolerance: Any, is_relative: bool, hermitian: bool) -> ShardedArray:
    with Call("matrix_rank", x, *_optional(tolerance), is_relative=is_relative) as call:
        limit = _read_tolerance(call, "matrix_rank")
    values = decompose(ShardedArray(call.operands[0]), compute_uv=False, hermitian=hermitian)
    counts = _is_significant(values, limit) if is_relative else values > limit
    total = counts.sum(-1, np.intp, keepdims=True)
    return ShardedArray(reductions.drop_axes(total._shard, (total.ndim - 1,)))


@taking_plain_arrays
def matrix_rank(x: Any, /, *, rtol: Any = None) -> ShardedArray:
    """How many singular values exceed `rtol` times the largest."""
    return _rank(x, rtol, True, False)


@implements(np.linalg.matrix_rank)
def _matrix_rank(A: Any, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Any:
    with Call("matrix_rank", A):
        if tol is not None and rtol is not None:
            raise ValueError("tol and rtol cannot both be given")
    if np.ndim(A) < 2:
        return int(np.any(A != 0))
    return with_scalars(_rank)(A, rtol if tol is None else tol, tol is None, hermitian)


def _product(a: Shard, of_a: Labels, b: Shard, of_b: Labels, call: Call) -> ShardedArray:
    """Of stacks of matrices, over `k`, and distributed as a result for the call's operands."""
    terms = [Term(x, (*range(2 - len(x.shape), 0), *own)) for x, own in ((a, of_a), (b, of_b))]
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    dtype = np.result_type(a.dtype, b.dtype)
    shape = (*stack, terms[0].lengths["i"], terms[1].lengths["j"])
    result = None if stack else distribution_for(shape, dtype, call.operands)
    labels = (*range(-len(stack), 0), "i", "j")
    return ShardedArray(contract(terms[0], terms[1], labels, dtype, call.tag, result))


@ignoring_float_errors
def _pseudo_inverse(x: Any, tolerance: Any, hermitian: bool) -> ShardedArray:
    with Call("pinv", x, *_optional(tolerance)) as call:
        limit = _read_tolerance(call, "pinv")
    u, values, vh = decompose(ShardedArray(call.operands[0]), False, hermitian=hermitian)
    scaled = vh * _reciprocals(values, limit)[..., None]
    result = _product(scaled._shard, ("k", "i"), u._shard, ("j", "k"), call)
    np.conjugate(result.local, out=result.local)
    return result


@taking_plain_arrays
def pinv(x: Any, /, *, rtol: Any = None) -> ShardedArray:
    """The pseudo-inverse, for which singular values up to `rtol` times the largest are zero."""
    return _pseudo_inverse(x, rtol, False)


@implements(np.linalg.pinv)
def _pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = _UNSET) -> Any:
    with Call("pinv", a):
        if rcond is not None and rtol is not _UNSET:
            raise ValueError("rcond and rtol cannot both be given")
    tolerance = rcond if rcond is not None else 1e-15 if rtol is _UNSET else rtol
    return _pseudo_inverse(a, tolerance, hermitian)


@implements(np.linalg.lstsq)
@taking_plain_arrays
@ignoring_float_errors
def lstsq(
    a: Any, b: Any, rcond: float | None = None
) -> tuple[ShardedArray, ShardedArray, np.int32, ShardedArray]:
    """The least-squares solution of least norm, its residuals, the rank and the singular values."""
    with Call("lstsq", a, b, rcond=rcond) as call:
        matrix, given = call.operands
        if (
            len(matrix.shape) != 2
            or len(given.shape) not in (1, 2)
            or given.shape[0] != matrix.shape[0]
        ):
            raise np.linalg.LinAlgError(
                "lstsq needs a matrix, and a vector or matrix with as many rows, not shapes "
                f"{matrix.shape} and {given.shape}"
            )
        right = given.view((..., None)) if len(given.shape) == 1 else given
        m, n, own = read_matrices("lstsq", matrix)
        dtype = np.result_type(own, read_matrices("lstsq", right)[2])
        # NumPy's `rcond` is meant for double precision, in which it always computes.
        eps = np.finfo(float).eps
        limit = eps * max(m, n) if rcond is None else float(rcond) if 0 < rcond < 1 else eps / 2
    u, values, vh = decompose(ShardedArray(matrix).astype(in_double(dtype), copy=False), False)
    rank = np.int32(_is_significant(values, limit).sum())
    along = _product(conjugate(u._shard), ("k", "i"), right, ("k", "j"), call)
    scaled = along * _reciprocals(values, limit)[:, None]
    solution = _product(conjugate(vh._shard), ("k", "i"), scaled._shard, ("k", "j"), call)
    residuals = ShardedArray(Shard(call.ranks, whole_on(call.ranks.size, (0,)), np.empty(0)))
    if rank == n < m:
        errors = _product(u._shard, ("i", "k"), along._shard, ("k", "j"), call)
        errors -= ShardedArray(right)
        squares = (vector_norm(errors, axis=0) ** 2)._shard
        residuals = ShardedArray(
            moved_to(squares, whole_on(call.ranks.size, squares.shape), call.tag)
        )
    solution, real = solution.astype(dtype, copy=False), real_dtype(dtype)
    return (
        solution if right is given else solution[:, 0],
        residuals.astype(real),
        rank,
        values.astype(real),
    )
