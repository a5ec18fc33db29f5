"""Cholesky, QR and singular value decomposition."""

from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from rankmesh.array.agreement import sharing_errors
from rankmesh.array.dispatch import implements
from rankmesh.array.distribution import whole_on
from rankmesh.array.linalg.elimination import factor_cholesky
from rankmesh.array.linalg.matrices import (
    check_fits_one_rank,
    for_each_matrix,
    in_double,
    read_matrices,
    real_dtype,
)
from rankmesh.array.linalg.panels import Panels
from rankmesh.array.linalg.reflections import factor_qr
from rankmesh.array.products.calls import Call, taking_plain_arrays
from rankmesh.array.products.diagonals import zeros
from rankmesh.array.products.stacks import Output
from rankmesh.array.sharded import ShardedArray
from rankmesh.array.shards import Shard, allocate, fetch, move


class QRResult(NamedTuple):
    """The factors of `qr`."""

    Q: ShardedArray
    R: ShardedArray


class SVDResult(NamedTuple):
    """The factors of `svd`."""

    U: ShardedArray
    S: ShardedArray
    Vh: ShardedArray


@implements(np.linalg.cholesky)
@taking_plain_arrays
def cholesky(x: Any, /, *, upper: bool = False) -> ShardedArray:
    """The lower or upper Cholesky factor of Hermitian positive definite matrices."""
    with Call("cholesky", x, upper=upper) as call:
        n, _, dtype = read_matrices("cholesky", *call.operands, square=True)

    def distributed(matrix: Shard) -> list[Shard]:
        result, axes = allocate(matrix.ranks, matrix.distribution, dtype), (1, 0) if upper else ()
        panels = Panels(matrix.transpose(axes), in_double(dtype), call.tag)
        factor_cholesky(panels)
        panels.copy_to(result.transpose(axes))
        return [result]

    local = partial(np.linalg.cholesky, upper=upper)
    return for_each_matrix(local, distributed, call.operands, [Output((n, n), dtype)], call.tag)[0]


def _factor_qr(x: Any, mode: Any, modes: tuple[str, ...]) -> list[ShardedArray]:
    with Call("qr", x, mode=mode) as call:
        m, n, dtype = read_matrices("qr", *call.operands)
        if mode not in modes:
            raise ValueError(f"mode must be one of {modes}, not {mode!r}")
    k = m if mode == "complete" else min(m, n)
    outputs = [Output((m, k), dtype), Output((k, n), dtype)][mode == "r" :]

    def distributed(matrix: Shard) -> list[Shard]:
        factors = factor_qr(matrix, in_double(dtype), 0 if mode == "r" else k, call.tag)
        r = factors.r
        if k > r.shape[0]:
            r = zeros(r, call.ranks.distribute((k, n), {None: 0}), dtype)
            move(r.view(slice(n)), factors.r, call.tag)
        return [r] if mode == "r" else [factors.q(None, k), r]

    local = partial(np.linalg.qr, mode=mode)
    return for_each_matrix(local, distributed, call.operands, outputs, call.tag)


@taking_plain_arrays
def qr(x: Any, /, *, mode: Literal["reduced", "complete"] = "reduced") -> QRResult:
    """Q with orthonormal columns and upper triangular R, whose product is `x`."""
    return QRResult(*_factor_qr(x, mode, ("reduced", "complete")))


@implements(np.linalg.qr)
def _qr(a: Any, mode: str = "reduced") -> QRResult | ShardedArray:
    factors = _factor_qr(a, mode, ("reduced", "complete", "r"))
    return factors[0] if mode == "r" else QRResult(*factors)


@implements(np.linalg.svd)
def decompose(
    a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    options: Any = {
        "full_matrices": full_matrices,
        "compute_uv": compute_uv,
        "hermitian": hermitian,
    }
    with Call("svd", a, **options) as call:
        m, n, dtype = read_matrices("svd", *call.operands, square=hermitian)
        check_fits_one_rank("svd", k := min(m, n))
    ranks, tag = call.ranks, call.tag
    longest = 0 if not compute_uv else max(m, n) if full_matrices else k
    outputs = [Output((k,), real_dtype(dtype))]
    if compute_uv:
        u, vh = ((m, m), (n, n)) if full_matrices else ((m, k), (k, n))
        outputs = [Output(u, dtype), *outputs, Output(vh, dtype)]

    def local(matrices: Any) -> Any:
        if compute_uv and not np.isfinite(matrices).all():  # LAPACK may loop for good on these.
            raise np.linalg.LinAlgError("SVD did not converge: the matrix has a NaN or an infinity")
        return np.linalg.svd(matrices, **options)

    def distributed(matrix: Shard) -> list[Shard]:
        """From the decomposition of R, for the matrix or for its transpose, whichever is tall."""
        axes = (1, 0) if m < n else ()
        factors = factor_qr(matrix.transpose(axes), in_double(dtype), longest, tag)
        square = fetch(factors.r.transpose(axes), whole_on(ranks.size, (k, k), 0), tag)
        parts = [
            allocate(ranks, whole_on(ranks.size, (k,) * len(x), 0), in_double(t))
            for x, t in outputs
        ]
        with sharing_errors(ranks.comm):
            if ranks.rank == 0:
                values: Any = local(square) if compute_uv else [local(square)]
                parts = [p._replace(local=v) for p, v in zip(parts, values, strict=True)]
        if compute_uv:
            long = 2 if m < n else 0
            parts[long] = factors.q(parts[long].transpose(axes), longest).transpose(axes)
        return parts

    results = for_each_matrix(local, None if m == n else distributed, call.operands, outputs, tag)
    return SVDResult(*results) if compute_uv else results[0]


@taking_plain_arrays
def svd(x: Any, /, *, full_matrices: bool = True) -> SVDResult:
    """The singular value decomposition. For a tall or wide matrix, pass `full_matrices=False`."""
    result: SVDResult = decompose(x, full_matrices)
    return result


@implements(np.linalg.svdvals)
@taking_plain_arrays
def svdvals(x: Any, /) -> ShardedArray:
    """The singular values, from the largest down."""
    result: ShardedArray = decompose(x, compute_uv=False)
    return result
