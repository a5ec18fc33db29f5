"""Matrix and tensor products."""

from rankmesh.array.products.covariance import corrcoef, cov
from rankmesh.array.products.diagonals import diag, diagonal, fill_diagonal, trace
from rankmesh.array.products.matrices import matmul, vecdot
from rankmesh.array.products.summation import einsum
from rankmesh.array.products.tensors import dot, inner, kron, outer, tensordot, vdot
from rankmesh.array.products.vectors import cross

__all__ = [
    "corrcoef",
    "cov",
    "cross",
    "diag",
    "diagonal",
    "dot",
    "einsum",
    "fill_diagonal",
    "inner",
    "kron",
    "matmul",
    "outer",
    "tensordot",
    "trace",
    "vdot",
    "vecdot",
]
