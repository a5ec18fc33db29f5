"""The public functions."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from rankmesh.autograd.dispatch import NUMBERS, as_scalar_like, dispatch
from rankmesh.comm.communicator import Communicator

Counts = Iterable[int] | None


def all_reduce(x: Any, comm: Communicator, op: str = "sum", *, replicated: bool = False) -> Any:
    """The sum or the mean of every rank's `x`. Its backward is an all_reduce too.

    With `replicated`, all ranks go on to compute the same loss, which counts once. The backward
    then passes the gradient on, divided by the number of ranks for a mean.
    """
    return dispatch("all_reduce", x, comm, op, replicated)[0]


def all_gather(
    x: Any,
    comm: Communicator,
    axis: int = 0,
    *,
    counts: Counts = None,
    return_counts: bool = False,
    replicated: bool = False,
) -> Any:
    """Every rank's `x`, concatenated. Its backward is a reduce_scatter.

    Lengths along `axis` may differ. Compiled or traced code then needs them all, as `counts`.
    With `replicated`, all ranks go on to compute the same loss, which counts once. The backward
    then takes this rank's piece of the gradient.
    """
    x = _as_vector(x) if _is_scalar(x) else x
    y, rule = dispatch("all_gather", x, comm, axis, counts, replicated)
    return (y, list(rule.recv_counts)) if return_counts else y


def reduce_scatter(
    x: Any, comm: Communicator, axis: int = 0, *, op: str = "sum", counts: Counts = None
) -> Any:
    """This rank's piece of the sum or the mean. Its backward is an all_gather.

    Pieces are cut as `np.array_split` does, or by `counts`.
    """
    return dispatch("reduce_scatter", x, comm, axis, counts, op)[0]


def all_to_all(
    x: Any,
    comm: Communicator,
    *,
    split_axis: int = 0,
    concat_axis: int = 0,
    counts: Counts = None,
    recv_counts: Counts = None,
    return_counts: bool = False,
) -> Any:
    """Cuts `x`, sends piece i to rank i, and joins what arrives. Its backward sends them back.

    `counts` are the lengths that this rank sends, and `recv_counts` those that it receives. JAX's
    transformations need `recv_counts` if the ranks pass different shapes or counts.
    """
    y, rule = dispatch("all_to_all", x, comm, split_axis, concat_axis, counts, recv_counts)
    return (y, list(rule.recv_counts)) if return_counts else y


def broadcast(x: Any, comm: Communicator, root: int = 0) -> Any:
    """The root's `x`. Its backward is a reduce to the root.

    The other ranks pass an array of the same shape and dtype, whose gradient is zero.
    """
    return dispatch("broadcast", x, comm, root)[0]


def shift(
    x: Any, comm: Communicator, steps: int = 1, periodic: bool = False, *, counts: Counts = None
) -> Any:
    """The `x` of the rank `steps` below, or zeros like `x` at an edge. Its backward shifts back.

    It is a collective, which every rank calls. Lengths along the first axis may differ. Compiled
    or traced code then needs them all, as `counts`.
    """
    if _is_scalar(x):
        y, _ = dispatch("shift", _as_vector(x), comm, steps, periodic, counts)
        return as_scalar_like(x, y.reshape(()))
    return dispatch("shift", x, comm, steps, periodic, counts)[0]


def replicate(x: Any, comm: Communicator) -> Any:
    """`x`, which is the same on every rank, for each to use in its own way.

    Its backward is an all_reduce, so that every rank gets the whole gradient.
    """
    return dispatch("replicate", x, comm)[0]


def split(x: Any, comm: Communicator, axis: int = 0, *, counts: Counts = None) -> Any:
    """This rank's piece of `x`, which is the same on every rank.

    Its backward is an all_gather, so that every rank gets the whole gradient. Pieces are cut as
    `np.array_split` does, or by `counts`.
    """
    return dispatch("split", x, comm, axis, counts)[0]


def _is_scalar(x: Any) -> bool:
    return isinstance(x, NUMBERS) or getattr(x, "ndim", None) == 0


def _as_vector(x: Any) -> Any:
    return np.array([x]) if isinstance(x, NUMBERS) else x.reshape(1)
