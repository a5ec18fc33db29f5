"""Eigenproblems. Each is solved on one rank, so that all get the same bits."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rankmesh.array.dispatch import implements
from rankmesh.array.linalg.matrices import (
    check_fits_one_rank,
    for_each_matrix,
    read_matrices,
    real_dtype,
)
from rankmesh.array.products.calls import Call, taking_plain_arrays
from rankmesh.array.products.stacks import Output
from rankmesh.array.sharded import ShardedArray


class EighResult(NamedTuple):
    """The results of `eigh`. Each eigenvector is a column."""

    eigenvalues: ShardedArray
    eigenvectors: ShardedArray


class EigResult(NamedTuple):
    """The results of `eig`. Each eigenvector is a column."""

    eigenvalues: ShardedArray
    eigenvectors: ShardedArray


def _solve(function: Callable[..., Any], x: Any, **triangle: str) -> list[ShardedArray]:
    """Only a Hermitian problem has a `triangle`."""
    name, local = function.__name__, partial(function, **triangle)
    with Call(name, x, **triangle) as call:
        n, _, dtype = read_matrices(name, *call.operands, square=True)
        check_fits_one_rank(name, n)
        has_vectors = isinstance(local(np.ones((1, 1))), tuple)
    if not triangle:
        dtype = np.result_type(dtype, np.complex64)
    outputs = [Output((n,), real_dtype(dtype) if triangle else dtype), Output((n, n), dtype)]
    return for_each_matrix(local, None, call.operands, outputs[: 1 + has_vectors], call.tag)


@implements(np.linalg.eigh)
def _eigh(a: Any, UPLO: str = "L") -> EighResult:
    return EighResult(*_solve(np.linalg.eigh, a, UPLO=UPLO))


@implements(np.linalg.eigvalsh)
def _eigvalsh(a: Any, UPLO: str = "L") -> ShardedArray:
    return _solve(np.linalg.eigvalsh, a, UPLO=UPLO)[0]


@taking_plain_arrays
def eigh(x: Any, /) -> EighResult:
    """The eigenvalues of Hermitian matrices, in ascending order, and their eigenvectors."""
    return _eigh(x)


@taking_plain_arrays
def eigvalsh(x: Any, /) -> ShardedArray:
    """The eigenvalues of Hermitian matrices, in ascending order."""
    return _eigvalsh(x)


@taking_plain_arrays
def eig(x: Any, /) -> EigResult:
    """The eigenvalues and right eigenvectors of square matrices, as complex numbers."""
    return EigResult(*_solve(np.linalg.eig, x))


@taking_plain_arrays
def eigvals(x: Any, /) -> ShardedArray:
    """The eigenvalues of square matrices, as complex numbers."""
    return _solve(np.linalg.eigvals, x)[0]


def _real_where_numpy_is(a: ShardedArray, results: list[ShardedArray]) -> list[ShardedArray]:
    """It gives real results for a real array, if all its eigenvalues are real."""
    stays_real = np.linalg.eigvals(np.ones((1, 1), a.dtype)).dtype.kind == "f"
    if stays_real and not results[0].imag.any():
        return [each.real.copy() for each in results]
    return results


@implements(np.linalg.eig)
def _eig(a: ShardedArray) -> EigResult:
    return EigResult(*_real_where_numpy_is(a, list(eig(a))))


@implements(np.linalg.eigvals)
def _eigvals(a: ShardedArray) -> ShardedArray:
    return _real_where_numpy_is(a, [eigvals(a)])[0]
