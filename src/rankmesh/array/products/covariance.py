"""Covariance and correlation matrices."""

import warnings
from typing import Any

import numpy as np

from rankmesh.array.dispatch import implements
from rankmesh.array.distribution import Cuts
from rankmesh.array.operands import is_split
from rankmesh.array.products.calls import Call, ignoring_float_errors, taking_plain_arrays
from rankmesh.array.products.contraction import Term, contract
from rankmesh.array.products.diagonals import diagonal_of
from rankmesh.array.products.matrices import conjugate
from rankmesh.array.products.stacks import distribution_for
from rankmesh.array.sharded import ShardedArray
from rankmesh.array.shards import Shard, allocate, move
from rankmesh.buffers.dtypes import DType


@implements(np.cov)
@taking_plain_arrays
@ignoring_float_errors
def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Any:
    """The covariance matrix of variables that are rows, or columns if not `rowvar`."""
    arrays = {"m": m, "y": y, "fweights": fweights, "aweights": aweights}
    given = {name: each for name, each in arrays.items() if each is not None}
    ddof = int(not bias) if ddof is None else ddof
    with Call("cov", *given.values(), of=[*given], rowvar=rowvar, ddof=ddof, dtype=dtype) as call:
        shards = dict(zip(given, call.operands, strict=True))
        groups = [_as_rows(name, shards.pop(name), rowvar) for name in ("m", "y") if name in given]
        count = groups[0].shape[1]
        if ddof != int(ddof):
            raise ValueError(f"ddof must be an integer, not {ddof}")
        if groups[-1].shape[1] != count:
            raise ValueError(f"m has {count} observations, and y has {groups[-1].shape[1]}")
        for name, each in shards.items():
            if each.shape != (count,):
                raise RuntimeError(f"{name} has shape {each.shape}, for {count} observations")
        if dtype is None:
            dtype = np.result_type(np.float64, *(each.dtype for each in groups))
        dtype = np.cov(np.ones(2), dtype=dtype).dtype
    weights, freedom = _read_weights(shards, count, ddof)
    if freedom <= 0:
        warnings.warn("Degrees of freedom <= 0 for slice", RuntimeWarning, stacklevel=4)
        freedom = 0.0

    data = ShardedArray(_joined(groups, dtype, call.tag))
    if weights is None:
        data -= data.mean(axis=1, keepdims=True)
    else:
        data -= (data @ weights / weights.sum())[:, None]
    left = data._shard
    right = conjugate(left if weights is None else (data * weights)._shard)
    result = distribution_for((len(data),) * 2, right.dtype, [left.view(None)])
    terms = Term(left, ("i", "k")), Term(right, ("j", "k"))
    matrix = contract(*terms, ("i", "j"), right.dtype, call.tag, result)
    matrix.local[...] *= np.true_divide(1, freedom)
    return ShardedArray(matrix.view((0, 0)) if len(data) == 1 else matrix)


def _as_rows(name: str, source: Shard, rowvar: bool) -> Shard:
    if len(source.shape) > 2:
        raise ValueError(f"{name} must have at most 2 axes, and has shape {source.shape}")
    rows = source.view((None,) * (2 - len(source.shape)))
    # NumPy takes one row of `y` for one variable in any case.
    stays = rowvar or len(source.shape) < 2 or (name == "y" and rows.shape[0] == 1)
    return rows if stays else rows.transpose((1, 0))


def _read_weights(given: dict[str, Shard], count: int, ddof: int) -> tuple[Any, Any]:
    """The product of the weights, if there are any, and the degrees of freedom."""
    arrays = {name: ShardedArray(each).astype(float) for name, each in given.items()}
    if "fweights" in arrays and (np.rint(arrays["fweights"]) != arrays["fweights"]).any():
        raise TypeError("fweights must be integers")
    for name, each in arrays.items():
        if (each < 0).any():
            raise ValueError(f"{name} cannot be negative")
    if not arrays:
        return None, count - ddof
    weights: Any = arrays.get("fweights", 1) * arrays.get("aweights", 1)
    total = weights.sum()
    if total == 0:
        raise ZeroDivisionError("the weights add up to zero")
    return weights, total - ddof * (weights * arrays.get("aweights", 1)).sum() / total


def _joined(groups: list[Shard], dtype: DType, tag: int) -> Shard:
    """A copy, with the rows of all the groups."""
    first = groups[0]
    if len(groups) == 1:
        return first._replace(local=first.local.astype(dtype))
    shape = sum(each.shape[0] for each in groups), first.shape[1]
    cuts: Cuts = {None: int(np.argmax(shape))} if any(map(is_split, groups)) else {}
    data = allocate(first.ranks, first.ranks.distribute(shape, cuts), dtype)
    move(data.view(slice(first.shape[0])), first, tag)
    move(data.view(slice(first.shape[0], None)), groups[1], tag)
    return data


@implements(np.corrcoef)
@taking_plain_arrays
@ignoring_float_errors
def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    """The matrix of Pearson's correlation coefficients."""
    with Call("corrcoef", *([x] if y is None else [x, y])) as call:
        arrays = [ShardedArray(each) for each in call.operands]
    matrix = cov(arrays[0], None if y is None else arrays[1], rowvar, dtype=dtype)
    if not matrix.ndim:
        value = matrix.gather()
        return value / value
    deviations = np.sqrt(ShardedArray(diagonal_of(matrix._shard)).real.gather())
    rows, columns = matrix.bounds or (slice(0), slice(0))
    if (block := matrix.local).size:
        block /= deviations[rows, None]
        block /= deviations[columns]
        for part in (block.real, block.imag) if block.dtype.kind == "c" else (block,):
            np.clip(part, -1, 1, out=part)
    return matrix
