"""A communicator's collectives on arrays."""

from collections.abc import Iterable
from typing import Any

from rankmesh._native import Kind
from rankmesh.buffers.ops import ReduceOp
from rankmesh.comm import preparation
from rankmesh.comm.base import Base
from rankmesh.comm.doors import with_door

# An axis is compared with this by identity, which is quick and false for 0.0, False and arrays.
_ZERO = 0


class Collectives(Base):
    """Every rank makes the same calls in the same order.

    Inputs are never changed: the result is returned, in `out` if that is given. With
    `async_op=True` a call returns a `Request` for its result.
    """

    @with_door
    def barrier(self, *, async_op: bool = False) -> Any:
        """Returns once every rank has called it."""
        result = (self._starters if async_op else self._shortcuts).barrier(self)
        if result is not NotImplemented:
            return result
        return self._collective(preparation.barrier, Kind.barrier, async_op)

    @with_door
    def broadcast(
        self, x: Any = None, root: int = 0, *, out: Any = None, async_op: bool = False
    ) -> Any:
        """The root's `x`. The other ranks' `x` is ignored and may be None."""
        result = (self._starters if async_op else self._shortcuts).broadcast(self, x, root, out)
        if result is not NotImplemented:
            return result
        return self._collective(
            preparation.from_root, Kind.broadcast, async_op, x, root, 0, None, out
        )

    @with_door
    def all_reduce(
        self, x: Any, op: ReduceOp = "sum", *, out: Any = None, async_op: bool = False
    ) -> Any:
        """The fold of every rank's `x` in rank order, with the same bits on all ranks.

        `op` is "sum", "prod", "min", "max", "mean", "and", "or", "xor", or an associative function
        of two arrays. On other engines than shared memory, floats are folded in that order only
        with the `reproducible` setting.
        """
        result = (self._starters if async_op else self._shortcuts).all_reduce(self, x, op, out)
        if result is not NotImplemented:
            return result
        return self._collective(preparation.reduction, Kind.all_reduce, async_op, x, op, out)

    def reduce(
        self,
        x: Any,
        op: ReduceOp = "sum",
        root: int = 0,
        *,
        out: Any = None,
        async_op: bool = False,
    ) -> Any:
        """What `all_reduce` gives, on the root; None elsewhere."""
        result = (self._starters if async_op else self._shortcuts).reduce(self, x, op, out, root)
        if result is not NotImplemented:
            return result
        return self._collective(preparation.reduction, Kind.reduce, async_op, x, op, out, root=root)

    def scan(
        self,
        x: Any,
        op: ReduceOp = "sum",
        *,
        exclusive: bool = False,
        out: Any = None,
        async_op: bool = False,
    ) -> Any:
        """The fold over the ranks up to this one. An exclusive scan gives None on rank 0."""
        kind = Kind.exclusive_scan if exclusive else Kind.scan
        return self._collective(preparation.reduction, kind, async_op, x, op, out)

    @with_door
    def reduce_scatter(
        self,
        x: Any,
        op: ReduceOp = "sum",
        *,
        axis: int = 0,
        counts: Iterable[int] | None = None,
        out: Any = None,
        async_op: bool = False,
    ) -> Any:
        """This rank's piece of the reduction, cut as `np.array_split` does or by `counts`."""
        if axis is _ZERO:
            shortcuts = self._starters if async_op else self._shortcuts
            result = shortcuts.reduce_scatter(self, x, op, out, counts)
            if result is not NotImplemented:
                return result
        kind = Kind.reduce_scatter
        return self._collective(
            preparation.reduction, kind, async_op, x, op, out, axis=axis, counts=counts
        )

    @with_door
    def all_gather(
        self,
        x: Any,
        *,
        axis: int = 0,
        out: Any = None,
        return_counts: bool = False,
        async_op: bool = False,
    ) -> Any:
        """Every rank's `x`, concatenated. Lengths along `axis` may differ; 0-d counts as length 1.

        With `return_counts` it gives `(result, counts)`, the length that came from each rank.
        `out` may then be longer than needed, and its filled prefix is returned.
        """
        if axis is _ZERO and not return_counts:
            result = (self._starters if async_op else self._shortcuts).all_gather(self, x, out)
            if result is not NotImplemented:
                return result
        return self._collective(
            preparation.join, Kind.all_gather, async_op, x, out, return_counts, concat_axis=axis
        )

    def gather(
        self,
        x: Any,
        root: int = 0,
        *,
        axis: int = 0,
        out: Any = None,
        return_counts: bool = False,
        async_op: bool = False,
    ) -> Any:
        """What `all_gather` gives, on the root; None elsewhere."""
        if axis is _ZERO and not return_counts:
            result = (self._starters if async_op else self._shortcuts).gather(self, x, root, out)
            if result is not NotImplemented:
                return result
        prepare = preparation.join
        return self._collective(
            prepare, Kind.gather, async_op, x, out, return_counts, root=root, concat_axis=axis
        )

    def scatter(
        self,
        x: Any = None,
        root: int = 0,
        *,
        axis: int = 0,
        counts: Iterable[int] | None = None,
        out: Any = None,
        async_op: bool = False,
    ) -> Any:
        """This rank's piece of the root's `x`, cut as `np.array_split` does or by `counts`."""
        if axis is _ZERO and counts is None:
            result = (self._starters if async_op else self._shortcuts).scatter(self, x, root, out)
            if result is not NotImplemented:
                return result
        return self._collective(
            preparation.from_root, Kind.scatter, async_op, x, root, axis, counts, out
        )

    @with_door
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
    ) -> Any:
        """Cuts `x`, sends piece i to rank i, and joins what arrives in rank order.

        `counts` are the lengths that this rank sends, and `recv_counts`, if it knows them, those
        that it receives. `return_counts` is as for `all_gather`.
        """
        if split_axis is _ZERO and concat_axis is _ZERO and not return_counts:
            shortcuts = self._starters if async_op else self._shortcuts
            result = shortcuts.all_to_all(self, x, out, counts, recv_counts)
            if result is not NotImplemented:
                return result
        return self._collective(
            preparation.join,
            Kind.all_to_all,
            async_op,
            x,
            out,
            return_counts,
            split_axis=split_axis,
            concat_axis=concat_axis,
            counts=counts,
            recv_counts=recv_counts,
        )
