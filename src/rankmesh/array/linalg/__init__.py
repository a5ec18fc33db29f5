"""Linear algebra on sharded arrays: the array API standard's extension, and NumPy's additions."""

from numpy.linalg import LinAlgError

from rankmesh.array.linalg.eigenvalues import EighResult, EigResult, eig, eigh, eigvals, eigvalsh
from rankmesh.array.linalg.factorizations import QRResult, SVDResult, cholesky, qr, svd, svdvals
from rankmesh.array.linalg.least_squares import lstsq, matrix_rank, pinv
from rankmesh.array.linalg.norms import cond, matrix_norm, norm, vector_norm
from rankmesh.array.linalg.products import cross, diagonal, multi_dot, outer, trace
from rankmesh.array.linalg.solving import (
    SlogdetResult,
    det,
    inv,
    matrix_power,
    slogdet,
    solve,
    tensorinv,
    tensorsolve,
)
from rankmesh.array.products import matmul, tensordot, vecdot
from rankmesh.array.standard.views import matrix_transpose

__all__ = [
    "EigResult",
    "EighResult",
    "LinAlgError",
    "QRResult",
    "SVDResult",
    "SlogdetResult",
    "cholesky",
    "cond",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "lstsq",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "multi_dot",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "tensorinv",
    "tensorsolve",
    "trace",
    "vecdot",
    "vector_norm",
]
