"""A communicator's collectives on arrays."""

from collections.abc import Callable, Iterable
from typing import Any, ParamSpec

from rankmesh._native import Family, Kind
from rankmesh.buffers.ops import ReduceOp
from rankmesh.comm import validation
from rankmesh.comm.base import Base
from rankmesh.core.methods import planned
from rankmesh.core.plans import Plan
from rankmesh.diagnostics.calls import Purpose

P = ParamSpec("P")


def _collective(kind: Kind) -> Callable[[Callable[P, Plan]], Callable[P, Any]]:
    return planned(Family.arrays, kind=kind, purpose=Purpose.ARRAYS)


class Collectives(Base):
    """Every rank makes the same calls in the same order.

    Inputs are never changed: the result is returned, in `out` if that is given. With
    `async_op=True` a call returns a `Request` for its result.
    """

    @_collective(Kind.barrier)
    def barrier(self, *, async_op: bool = False) -> Plan:
        """Returns once every rank has called it."""
        return validation.barrier(self)

    @_collective(Kind.broadcast)
    def broadcast(
        self, x: Any = None, root: int = 0, *, out: Any = None, async_op: bool = False
    ) -> Plan:
        """The root's `x`. It may be a tree. The other ranks' `x` may be None."""
        return validation.from_root(self, Kind.broadcast, x, root)

    @_collective(Kind.all_reduce)
    def all_reduce(
        self, x: Any, op: ReduceOp = "sum", *, out: Any = None, async_op: bool = False
    ) -> Plan:
        """The fold of every rank's `x` in rank order, with the same bits on all ranks.

        `x` may be a tree: a nested dict or a registered JAX pytree, of arrays and numbers.

        `op` is "sum", "prod", "min", "max", "mean", "and", "or", "xor", or an associative function
        of two arrays. On other engines than shared memory, floats are folded in that order only
        with the `reproducible` setting.
        """
        return validation.reduction(self, Kind.all_reduce, x, op)

    @_collective(Kind.reduce)
    def reduce(
        self,
        x: Any,
        op: ReduceOp = "sum",
        root: int = 0,
        *,
        out: Any = None,
        async_op: bool = False,
    ) -> Plan:
        """What `all_reduce` gives, on the root; None elsewhere."""
        return validation.reduction(self, Kind.reduce, x, op, root)

    @_collective(Kind.scan)
    def scan(
        self,
        x: Any,
        op: ReduceOp = "sum",
        *,
        exclusive: bool = False,
        out: Any = None,
        async_op: bool = False,
    ) -> Plan:
        """The fold over the ranks up to this one. An exclusive scan gives None on rank 0."""
        return validation.reduction(self, Kind.exclusive_scan if exclusive else Kind.scan, x, op)

    @_collective(Kind.reduce_scatter)
    def reduce_scatter(
        self,
        x: Any,
        op: ReduceOp = "sum",
        *,
        axis: int = 0,
        counts: Iterable[int] | None = None,
        out: Any = None,
        async_op: bool = False,
    ) -> Plan:
        """This rank's piece of the reduction, cut as `np.array_split` does or by `counts`."""
        return validation.reduction(self, Kind.reduce_scatter, x, op, axis=axis)

    @_collective(Kind.all_gather)
    def all_gather(
        self,
        x: Any,
        *,
        axis: int = 0,
        recv_counts: Iterable[int] | None = None,
        out: Any = None,
        return_counts: bool = False,
        async_op: bool = False,
    ) -> Plan:
        """Every rank's `x`, concatenated. Lengths along `axis` may differ; 0-d counts as length 1.

        With `return_counts` it gives `(result, counts)`, the length that came from each rank.
        `out` may then be longer than needed, and its filled prefix is returned. `recv_counts` are
        those lengths, if this rank knows them. They are checked, and `jax.jit` needs uneven ones.
        """
        return validation.gather(self, Kind.all_gather, x, 0, axis, return_counts)

    @_collective(Kind.gather)
    def gather(
        self,
        x: Any,
        root: int = 0,
        *,
        axis: int = 0,
        recv_counts: Iterable[int] | None = None,
        out: Any = None,
        return_counts: bool = False,
        async_op: bool = False,
    ) -> Plan:
        """What `all_gather` gives, on the root; None elsewhere."""
        return validation.gather(self, Kind.gather, x, root, axis, return_counts)

    @_collective(Kind.scatter)
    def scatter(
        self,
        x: Any = None,
        root: int = 0,
        *,
        axis: int = 0,
        counts: Iterable[int] | None = None,
        out: Any = None,
        async_op: bool = False,
    ) -> Plan:
        """This rank's piece of the root's `x`, cut as `np.array_split` does or by `counts`."""
        return validation.from_root(self, Kind.scatter, x, root, axis, out)

    @_collective(Kind.all_to_all)
    def all_to_all(
        self,
        x: Any,
        *,
        split_axis: int = 0,
        concat_axis: int = 0,
        counts: Iterable[int] | None = None,
        recv_counts: Iterable[int] | None = None,
        out: Any = None,
        return_counts: bool = False,
        async_op: bool = False,
    ) -> Plan:
        """Cuts `x`, sends piece i to rank i, and joins what arrives in rank order.

        `counts` are the lengths that this rank sends, and `recv_counts`, if it knows them, those
        that it receives. `return_counts` is as for `all_gather`.
        """
        return validation.all_to_all(self, x, split_axis, concat_axis, return_counts)
