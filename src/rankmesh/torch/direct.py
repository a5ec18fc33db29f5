"""The commonest blocking calls on plain tensors, handed to a communicator as they are.

Each makes the same rankmesh call as its general version in moves.py or reductions.py, so ranks may
take either. It gives whether it made the call.
"""

from collections.abc import Sequence
from typing import Any

from rankmesh._native import view_plain_tensor
from rankmesh.comm import attempts
from rankmesh.comm.communicator import Communicator
from rankmesh.torch.reductions import OP_NAMES


def all_reduce(comm: Communicator, tensor: Any, op: Any) -> bool:
    x = view_plain_tensor(tensor)
    name = OP_NAMES.get(op.op.value)
    return x is not None and attempts.all_reduce(comm, x, name, out=x) is not NotImplemented


def broadcast(comm: Communicator, tensor: Any, root: int) -> bool:
    x = view_plain_tensor(tensor)
    return x is not None and attempts.broadcast(comm, x, root, out=x) is not NotImplemented


def all_gather(comm: Communicator, output: Any, tensor: Any) -> bool:
    x, out = view_plain_tensor(tensor), view_plain_tensor(output)
    if x is None or out is None or out.size != comm.size * x.size or not out.flags.c_contiguous:
        return False
    stacked = out.reshape(comm.size, *x.shape)
    return attempts.all_gather(comm, x[None], out=stacked) is not NotImplemented


def reduce_scatter(comm: Communicator, output: Any, tensor: Any, op: Any) -> bool:
    x, out = view_plain_tensor(tensor), view_plain_tensor(output)
    if x is None or out is None or x.size != comm.size * out.size:
        return False
    name = OP_NAMES.get(op.op.value)
    return attempts.reduce_scatter(comm, x, name, out=out) is not NotImplemented


def all_to_all(comm: Communicator, output: Any, tensor: Any, *splits: Sequence[int]) -> bool:
    x, out = view_plain_tensor(tensor), view_plain_tensor(output)
    if any(splits) or x is None or out is None or x.shape != out.shape:
        return False
    if not (x.ndim and len(x) % comm.size == 0 and out.flags.c_contiguous):
        return False
    due = [x.size // comm.size] * comm.size
    result = attempts.all_to_all(comm, x.ravel(), out=out.ravel(), recv_counts=due)
    return result is not NotImplemented
