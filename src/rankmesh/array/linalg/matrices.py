"""What the functions of matrices share: their checks, and where each matrix is worked on."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rankmesh.array.agreement import sharing_errors
from rankmesh.array.products.stacks import (
    Output,
    apply_to_cores,
    distribution_for,
    has_whole_cores,
    is_small,
    stack_of,
)
from rankmesh.array.sharded import ShardedArray
from rankmesh.array.shards import Shard, allocate, move, placed
from rankmesh.buffers.dtypes import DType

ONE_RANK_ROWS = 8192


def read_matrices(name: str, source: Shard, *, square: bool = False) -> tuple[int, int, DType]:
    """Their rows and columns, and the dtype that LAPACK gives for them."""
    if len(source.shape) < 2:
        raise np.linalg.LinAlgError(f"{name} needs at least two axes, not shape {source.shape}")
    rows, columns = source.shape[-2:]
    if square and rows != columns:
        raise np.linalg.LinAlgError(f"{name} needs square matrices, not shape {source.shape}")
    return rows, columns, np.linalg.inv(np.ones((1, 1), source.dtype)).dtype


def real_dtype(dtype: DType) -> DType:
    return np.empty(0, dtype).real.dtype


def in_double(dtype: DType) -> DType:
    """As in NumPy, all is factored in double precision, and only the results are rounded."""
    return np.result_type(dtype, float)


def check_fits_one_rank(name: str, side: int) -> None:
    if side > ONE_RANK_ROWS:
        raise ValueError(
            f"{name} has to work on a square matrix of {side} rows on one rank, and takes at most "
            f"{ONE_RANK_ROWS}; use NumPy on what gather(root) gives, if that rank has the memory"
        )


def for_each_matrix(
    local: Callable[..., Any],
    distributed: Callable[..., Sequence[Shard]] | None,
    operands: Sequence[Shard],
    outputs: Sequence[Output],
    tag: int,
) -> list[ShardedArray]:
    """All ranks work on each large matrix by `distributed`, unless there are enough to go round.

    Otherwise they call `local` on NumPy stacks of whole matrices. The results of either are cast
    to the dtypes of the `outputs`.
    """
    ranks, stack = operands[0].ranks, stack_of(operands, 2)
    cores = [(each.shape[:-2], each.shape[-2:], each.dtype) for each in operands]
    cores += [(stack, *output) for output in outputs]
    is_needed = any(
        max(own, default=1) < max(ranks.size, 2) and not is_small(core, dtype)
        for own, core, dtype in cores
    )
    is_cut_well = all(has_whole_cores(x, 2) and x.shape[:-2] == stack for x in operands)
    if not (distributed and is_needed) or is_cut_well or any(0 in x.shape for x in operands):
        return [*map(ShardedArray, apply_to_cores(local, operands, 2, outputs, tag))]

    wanted = [distribution_for(stack + core, dtype, operands) for core, dtype in outputs]
    with sharing_errors(ranks.comm):  # A result that is far too large fails before any work.
        results = [allocate(ranks, own, x.dtype) for own, x in zip(wanted, outputs, strict=True)]
    with np.errstate(all="ignore"):  # As within LAPACK.
        if not stack:
            del results
            results = [
                each._replace(local=each.local.astype(output.dtype, copy=False))
                for each, output in zip(distributed(*operands), outputs, strict=True)
            ]
            pairs = zip(results, wanted, strict=True)
            return [ShardedArray(placed(each, own, tag)) for each, own in pairs]
        for index in np.ndindex(stack):
            matrices = [_matrix_at(each, index) for each in operands]
            for result, each in zip(results, distributed(*matrices), strict=True):
                move(result.view(index), each, tag)
    return [*map(ShardedArray, results)]


def _matrix_at(source: Shard, index: tuple[int, ...]) -> Shard:
    stack = source.shape[:-2]
    return source.view(
        tuple(i % n for i, n in zip(index[len(index) - len(stack) :], stack, strict=True))
    )
