"""Norms and condition numbers."""

from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from rankmesh.array import reductions
from rankmesh.array.dispatch import implements
from rankmesh.array.distribution import Shape, whole_on
from rankmesh.array.linalg.factorizations import svdvals
from rankmesh.array.linalg.matrices import (
    check_fits_one_rank,
    for_each_matrix,
    read_matrices,
    real_dtype,
)
from rankmesh.array.linalg.solving import inv
from rankmesh.array.products.calls import (
    Call,
    ignoring_float_errors,
    taking_plain_arrays,
    with_scalars,
)
from rankmesh.array.products.contraction import Term, contract
from rankmesh.array.products.stacks import Output
from rankmesh.array.sharded import ShardedArray, deliver
from rankmesh.array.shards import Shard, stand_in

_EXTREMES: dict[Any, str] = {np.inf: "max", -np.inf: "min"}


def _reduced(x: Any, method: str, axes: Shape) -> Any:
    return getattr(x, method)(axis=axes, keepdims=True)


def _sum_of_squares(source: Shard, axes: Shape, tag: int) -> Any:
    """As a product, which needs no temporary array, in double precision only."""
    if source.dtype.kind == "c":
        real, imag = (source._replace(local=x) for x in (source.local.real, source.local.imag))
        return _sum_of_squares(real, axes, tag) + _sum_of_squares(imag, axes, tag)
    if source.dtype != np.float64:  # Only a pairwise sum keeps enough digits.
        return _reduced(np.square(ShardedArray(source)), "sum", axes)
    labels = tuple(range(len(source.shape)))
    kept = tuple(label for label in labels if label not in axes)
    term = Term(source, labels)
    result = source.distribution.with_axes(kept, [source.shape[axis] for axis in kept])
    total = contract(term, term, kept, source.dtype, tag, result if kept else None)
    return ShardedArray(total.view(tuple(None if a in axes else slice(None) for a in labels)))


def _of_vectors(source: Shard, axes: Shape, ord: Any, tag: int) -> Any:
    x: Any = ShardedArray(source)
    if ord in (None, 2, "fro", "f"):
        return np.sqrt(_sum_of_squares(source, axes, tag))
    if ord == 0:
        return _reduced((x != 0).astype(real_dtype(x.dtype)), "sum", axes)
    sizes = np.abs(x)
    if ord in _EXTREMES or ord == 1:
        return _reduced(sizes, _EXTREMES.get(ord, "sum"), axes)
    sizes **= ord
    return _reduced(sizes, "sum", axes) ** np.reciprocal(ord, dtype=sizes.dtype)


def _of_matrices(source: Shard, axes: Shape, ord: Any, tag: int) -> Any:
    if ord in (None, "fro", "f"):
        return _of_vectors(source, axes, ord, tag)
    method = "sum" if ord == "nuc" else "max" if ord > 0 else "min"
    if ord in (2, -2, "nuc"):
        order = [*(axis for axis in range(len(source.shape)) if axis not in axes), *axes]
        values = svdvals(ShardedArray(source.transpose(order)))
        return _reduced(values, method, (-1,))[..., None].transpose(np.argsort(order).tolist())
    summed = axes[:1] if ord in (1, -1) else axes[1:]
    return _reduced(_of_vectors(source, summed, 1, tag), method, axes)


@ignoring_float_errors
def _norm(function: Any, x: Any, ord: Any, axis: Any, keepdims: bool) -> ShardedArray:
    """`function` is NumPy's `norm` or `vector_norm`."""
    options = {"ord": ord, "axis": axis, "keepdims": keepdims}
    with Call(function.__name__, x, **options) as call:
        [source] = call.operands
        function(stand_in(source), **options)
        ndim = len(source.shape)
        axes = normalize_axis_tuple(range(ndim) if axis is None else axis, ndim)
    if 0 in source.shape:
        whole = np.asarray(function(np.empty(source.shape, source.dtype), **options))
        return ShardedArray(Shard(call.ranks, whole_on(call.ranks.size, whole.shape), whole))
    if source.dtype.kind not in "fc":
        source = source._replace(local=source.local.astype(float))
    if not ndim:
        source, axes, keepdims = source.view(None), (0,), False
    are_matrices = function is np.linalg.norm and len(axes) == 2
    kept = (_of_matrices if are_matrices else _of_vectors)(source, axes, ord, call.tag)._shard
    return ShardedArray(kept if keepdims else reductions.drop_axes(kept, axes))


@taking_plain_arrays
def vector_norm(
    x: Any, /, *, axis: int | tuple[int, ...] | None = None, keepdims: bool = False, ord: float = 2
) -> ShardedArray:
    """The norm of the elements along `axis`, or of all of them."""
    return _norm(np.linalg.vector_norm, x, ord, axis, keepdims)


@taking_plain_arrays
def matrix_norm(
    x: Any, /, *, keepdims: bool = False, ord: float | Literal["fro", "nuc"] | None = "fro"
) -> ShardedArray:
    """The norm of each matrix in the last two axes."""
    return _norm(np.linalg.norm, x, ord, (-2, -1), keepdims)


@implements(np.linalg.norm)
@taking_plain_arrays
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    """The norm of vectors along one axis, or of matrices along two."""
    return deliver(_norm(np.linalg.norm, x, ord, axis, keepdims)._shard, None)


@implements(np.linalg.cond)
@taking_plain_arrays
def cond(x: Any, p: Any = None) -> Any:
    """The condition numbers of matrices in the norm `p`, by default the 2-norm."""
    is_spectral = p in (None, 2, -2)
    with Call("cond", x, p=p) as call:
        m, n, dtype = read_matrices("cond", *call.operands, square=not is_spectral)
        np.linalg.cond(np.ones_like(stand_in(call.operands[0])), p)
        if is_spectral or p == "nuc":
            check_fits_one_rank("cond", min(m, n))

    def distributed(matrix: Shard) -> list[Shard]:
        a: Any = ShardedArray(matrix)
        if is_spectral:
            largest, least = svdvals(a).gather()[[0, -1]]
            value = least / largest if p == -2 else largest / least
        else:
            try:
                value = norm(a, p) * norm(inv(a), p)
            except np.linalg.LinAlgError:
                value = np.nan
        if np.isnan(value) and not np.isnan(a).any():
            value = np.inf
        return [
            Shard(call.ranks, whole_on(call.ranks.size, ()), np.array(value, real_dtype(dtype)))
        ]

    local, outputs = partial(np.linalg.cond, p=p), [Output((), real_dtype(dtype))]
    return deliver(
        for_each_matrix(local, distributed, call.operands, outputs, call.tag)[0]._shard, None
    )


implements(np.linalg.vector_norm)(with_scalars(vector_norm))
implements(np.linalg.matrix_norm)(with_scalars(matrix_norm))
