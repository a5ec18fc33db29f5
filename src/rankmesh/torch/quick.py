"""The commonest blocking calls on plain tensors, straight to a communicator's shortcuts.

Each puts the same call before the other ranks as its planner does, and gives whether it was made.
"""

from collections.abc import Sequence
from typing import Any

from rankmesh.buffers.tensors import plain_view
from rankmesh.comm.communicator import Communicator
from rankmesh.torch.reductions import OP_NAMES


def all_reduce(comm: Communicator, tensor: Any, op: Any) -> bool:
    x = plain_view(tensor)
    return comm._shortcuts.all_reduce(comm, x, OP_NAMES.get(op.op.value), x) is not NotImplemented


def broadcast(comm: Communicator, tensor: Any, root: int) -> bool:
    x = plain_view(tensor)
    return x is not None and comm._shortcuts.broadcast(comm, x, root, x) is not NotImplemented


def all_gather(comm: Communicator, output: Any, tensor: Any) -> bool:
    x, out = plain_view(tensor), plain_view(output)
    if x is None or out is None or out.size != comm.size * x.size or not out.flags.c_contiguous:
        return False
    stacked = out.reshape(comm.size, *x.shape)
    return comm._shortcuts.all_gather(comm, x[None], stacked) is not NotImplemented


def reduce_scatter(comm: Communicator, output: Any, tensor: Any, op: Any) -> bool:
    x, out = plain_view(tensor), plain_view(output)
    if x is None or out is None or x.size != comm.size * out.size:
        return False
    name = OP_NAMES.get(op.op.value)
    return comm._shortcuts.reduce_scatter(comm, x, name, out, None) is not NotImplemented


def all_to_all(comm: Communicator, output: Any, tensor: Any, *splits: Sequence[int]) -> bool:
    x, out = plain_view(tensor), plain_view(output)
    if any(splits) or x is None or out is None or x.shape != out.shape:
        return False
    if not (x.ndim and len(x) % comm.size == 0 and out.flags.c_contiguous):
        return False
    due = [x.size // comm.size] * comm.size
    return comm._shortcuts.all_to_all(comm, x.ravel(), out.ravel(), None, due) is not NotImplemented
