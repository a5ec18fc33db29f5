"""torch.distributed's collectives that only move data; see `Start` in work.py.

A communicator lets the lengths of gathered arrays differ, and torch does not. So a rank's tensor
gets a leading axis of 1, and the rest of its shape is compared.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rankmesh.buffers.buffer import describe_array
from rankmesh.buffers.dtypes import Array
from rankmesh.comm.communicator import Communicator
from rankmesh.torch.operands import Operands, end_to_end
from rankmesh.torch.work import Start


def one_for_each_rank(comm: Communicator, parts: list[Array], argument: str) -> list[Array]:
    if len(parts) != comm.size:
        raise ValueError(
            f"{argument} has {len(parts)} tensors, and needs one per rank: {comm.size}"
        )
    return parts


def _check_alike(parts: Sequence[Array], own: Array, argument: str) -> None:
    for part in parts:
        if part.size != own.size or part.dtype != own.dtype:
            raise ValueError(
                f"{argument} holds a {describe_array(part.dtype, part.shape)}, "
                f"and the tensor is {describe_array(own.dtype, own.shape)}"
            )


def _collector(operands: Operands, parts: Sequence[Array]) -> Array:
    flat = np.empty(sum(part.size for part in parts), parts[0].dtype)
    operands.spread(flat, parts)
    return flat


def barrier(operands: Operands, comm: Communicator) -> Start:
    return lambda later: [comm.barrier(async_op=later)]


def broadcast(operands: Operands, comm: Communicator, tensor: Any, root: int) -> Start:
    x = operands.array(tensor, written=comm.rank != root)
    # The root's tensor may be one that cannot be written, such as an expanded one.
    out = x if comm.rank != root or x.flags.c_contiguous else None
    return lambda later: [comm.broadcast(x, root, out=out, async_op=later)]


def all_gather(
    operands: Operands, comm: Communicator, outputs: Sequence[Any], tensor: Any
) -> Start:
    x = operands.array(tensor)
    parts = one_for_each_rank(comm, operands.arrays(outputs, written=True), "tensor_list")
    _check_alike([parts[comm.rank]], x, "tensor_list")
    flat = _collector(operands, parts)
    counts = [part.size for part in parts]
    if len(set(counts)) == 1:
        out = flat.reshape(comm.size, *x.shape)
        return lambda later: [comm.all_gather(x[None], out=out, async_op=later)]
    # Only an all_to_all checks the length that comes from each rank.
    copies = end_to_end([x] * comm.size)
    return lambda later: [comm.all_to_all(copies, recv_counts=counts, out=flat, async_op=later)]


def _stacked(operands: Operands, comm: Communicator, output: Any, tensor: Any, x: Array) -> Array:
    if output.numel() != comm.size * x.size or output.dtype != tensor.dtype:
        raise ValueError(
            f"the output is {str(output.dtype).removeprefix('torch.')}{list(output.shape)}, and "
            f"must hold {comm.size} times the input, {describe_array(x.dtype, x.shape)}"
        )
    return operands.output(output, (comm.size, *x.shape))


def all_gather_single(operands: Operands, comm: Communicator, output: Any, tensor: Any) -> Start:
    x = operands.array(tensor)
    out = _stacked(operands, comm, output, tensor, x)
    return lambda later: [comm.all_gather(x[None], out=out, async_op=later)]


def gather(
    operands: Operands, comm: Communicator, outputs: Sequence[Any], tensor: Any, root: int
) -> Start:
    x, out = operands.array(tensor), None
    if comm.rank == root:
        parts = one_for_each_rank(comm, operands.arrays(outputs, written=True), "gather_list")
        _check_alike(parts, x, "gather_list")
        out = _collector(operands, parts).reshape(comm.size, *x.shape)
    return lambda later: [comm.gather(x[None], root, out=out, async_op=later)]


def gather_single(
    operands: Operands, comm: Communicator, output: Any, tensor: Any, root: int
) -> Start:
    x = operands.array(tensor)
    out = _stacked(operands, comm, output, tensor, x) if comm.rank == root else None
    return lambda later: [comm.gather(x[None], root, out=out, async_op=later)]


def scatter(
    operands: Operands, comm: Communicator, output: Any, inputs: Sequence[Any], root: int
) -> Start:
    out, x = operands.array(output, written=True), None
    if comm.rank == root:
        parts = one_for_each_rank(comm, operands.arrays(inputs), "scatter_list")
        _check_alike(parts, out, "scatter_list")
        x = end_to_end(parts).reshape(comm.size, *out.shape)
    return lambda later: [comm.scatter(x, root, out=out[None], async_op=later)]


def all_to_all(
    operands: Operands, comm: Communicator, outputs: Sequence[Any], inputs: Sequence[Any]
) -> Start:
    sent = one_for_each_rank(comm, operands.arrays(inputs), "input_tensor_list")
    parts = one_for_each_rank(comm, operands.arrays(outputs, written=True), "output_tensor_list")
    counts, recv_counts = [each.size for each in sent], [each.size for each in parts]
    return _exchange(comm, end_to_end(sent), _collector(operands, parts), counts, recv_counts)


def all_to_all_single(
    operands: Operands,
    comm: Communicator,
    output: Any,
    tensor: Any,
    output_splits: Sequence[int],
    input_splits: Sequence[int],
) -> Start:
    x = operands.array(tensor)
    counts = _elements(comm, x.shape, input_splits, "input")
    recv_counts = _elements(comm, output.shape, output_splits, "output")
    out = operands.output(output, (output.numel(),))
    return _exchange(comm, x.reshape(-1), out, counts, recv_counts)


def _elements(
    comm: Communicator, shape: Sequence[int], splits: Sequence[int], which: str
) -> list[int]:
    """For each rank."""
    if not shape:
        raise ValueError(f"the {which} is 0-d, and has no rows to split")
    rows, row = shape[0], math.prod(shape[1:])
    if not splits:
        if rows % comm.size:
            raise ValueError(
                f"the {which} has {rows} rows, which {comm.size} ranks cannot share equally; "
                f"pass {which}_split_sizes"
            )
        return [rows // comm.size * row] * comm.size
    if len(splits) != comm.size or sum(splits) != rows or min(splits) < 0:
        raise ValueError(
            f"{which}_split_sizes is {list(splits)}, and must be {comm.size} lengths that add up "
            f"to the {which}'s {rows} rows"
        )
    return [split * row for split in splits]


def _exchange(
    comm: Communicator, x: Array, out: Array, counts: list[int], recv_counts: list[int]
) -> Start:
    return lambda later: [
        comm.all_to_all(x, counts=counts, recv_counts=recv_counts, out=out, async_op=later)
    ]
