"""torch.distributed's reductions as calls of a communicator; see `Start` in work.py."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.distributed import ReduceOp

from rankmesh.buffers.buffer import describe_array
from rankmesh.buffers.dtypes import Array
from rankmesh.buffers.tensors import tensor_of
from rankmesh.comm.communicator import Communicator
from rankmesh.torch.moves import one_for_each_rank
from rankmesh.torch.operands import Operands, end_to_end, overwrite
from rankmesh.torch.work import Start

OP_NAMES = {  # By number, since torch's enums are slow to hash.
    ReduceOp.SUM.value: "sum",
    ReduceOp.AVG.value: "mean",
    ReduceOp.PRODUCT.value: "prod",
    ReduceOp.MIN.value: "min",
    ReduceOp.MAX.value: "max",
    ReduceOp.BAND.value: "and",
    ReduceOp.BOR.value: "or",
    ReduceOp.BXOR.value: "xor",
}


def _terms(
    operands: Operands, comm: Communicator, op: Any, x: Array, out: Array | None
) -> tuple[Array, str]:
    """What to fold, and by which of our operations."""
    name = OP_NAMES.get(op.op.value)
    if name is None:
        if op.op != ReduceOp.RedOpType.PREMUL_SUM:
            raise ValueError(f"op must be one of torch's reduce operations, not {op.op}")
        _, given = op.__getstate__()  # Older releases have no `op.factor`.
        factor = torch.as_tensor(given, dtype=torch.float64).item()
        if x.dtype.kind in "biu":
            raise TypeError(f"PREMUL_SUM takes floating-point tensors, not {x.dtype}")
        return np.multiply(x, factor, out=np.empty_like(x), casting="unsafe"), "sum"
    if name == "mean" and x.dtype.kind in "biu":
        if x.dtype.kind == "b":
            raise TypeError("AVG takes numbers, and the tensor has dtype bool")
        if out is not None:  # Towards zero, as NCCL does.
            divide = tensor_of(out).div_
            operands.finishers.insert(0, lambda: divide(comm.size, rounding_mode="trunc"))
        return x, "sum"
    return x, name


def all_reduce(operands: Operands, comm: Communicator, tensors: Sequence[Any], op: Any) -> Start:
    if len(tensors) != 1:
        parts = operands.arrays(tensors, written=True)
        operands.spread(out := end_to_end(parts), parts)
    elif tensors[0].is_sparse:
        return _sum_sparse(operands, comm, tensors[0], op)
    else:
        out = operands.array(tensors[0], written=True)
    x, name = _terms(operands, comm, op, out, out)
    return lambda later: [comm.all_reduce(x, name, out=out, async_op=later)]


def _sum_sparse(operands: Operands, comm: Communicator, tensor: Any, op: Any) -> Start:
    if op.op != ReduceOp.SUM:
        raise ValueError(f"sparse tensors take only ReduceOp.SUM, not {op.op}")
    own = tensor.detach().coalesce().cpu()
    # An empty array whose shape the ranks compare.
    meta_array = np.empty((0, *own.shape), bool)
    results: list[Any] = []

    def start(later: bool) -> list[Any]:
        results.append(comm.all_gather(meta_array, async_op=later))
        results.append(comm.all_gather(own.indices(), axis=1, async_op=later))
        results.append(comm.all_gather(own.values(), async_op=later))
        return results

    def add_up() -> None:
        _, indices, values = (each.wait() if hasattr(each, "wait") else each for each in results)
        total = torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=False)
        overwrite(tensor, total.coalesce())

    operands.finishers.append(add_up)
    return start


def reduce(operands: Operands, comm: Communicator, tensor: Any, op: Any, root: int) -> Start:
    array = operands.array(tensor, written=comm.rank == root)
    out = array if comm.rank == root else None
    x, name = _terms(operands, comm, op, array, out)
    return lambda later: [comm.reduce(x, name, root, out=out, async_op=later)]


def reduce_scatter(
    operands: Operands, comm: Communicator, output: Any, inputs: Sequence[Any], op: Any
) -> Start:
    parts = one_for_each_rank(comm, operands.arrays(inputs), "input_list")
    out = operands.output(output, (output.numel(),))
    x, name = _terms(operands, comm, op, end_to_end(parts), out)
    counts = [part.size for part in parts]
    cut = counts if len(set(counts)) > 1 else None
    return lambda later: [comm.reduce_scatter(x, name, counts=cut, out=out, async_op=later)]


def reduce_scatter_single(
    operands: Operands, comm: Communicator, output: Any, tensor: Any, op: Any
) -> Start:
    whole, out = operands.array(tensor), operands.array(output, written=True)
    if whole.size != comm.size * out.size or whole.dtype != out.dtype:
        raise ValueError(
            f"the input is {describe_array(whole.dtype, whole.shape)}, and must hold {comm.size} "
            f"times the output, {describe_array(out.dtype, out.shape)}"
        )
    out = out if out.ndim else out.reshape(1)
    x, name = _terms(operands, comm, op, whole.reshape(comm.size * len(out), *out.shape[1:]), out)
    return lambda later: [comm.reduce_scatter(x, name, out=out, async_op=later)]
