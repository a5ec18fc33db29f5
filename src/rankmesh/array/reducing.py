"""A sharded array's methods that reduce it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, overload

import numpy as np

from rankmesh.array import reductions
from rankmesh.array.agreement import refusing
from rankmesh.array.distribution import Shape
from rankmesh.array.shards import Shard, gather

Axis = int | Sequence[int] | None
Number: TypeAlias = np.number[Any]

if TYPE_CHECKING:
    from rankmesh.array.sharded import ShardedArray

    Reduced: TypeAlias = ShardedArray | Any  # A scalar if no axis is left, which no type can tell.


class Reducing(ABC):
    """The arguments are NumPy's. A result with no axes is a NumPy scalar, on every rank."""

    _shard: Shard

    @overload
    def sum(self) -> Number: ...
    @overload
    def sum(
        self,
        axis: Axis = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> "Reduced": ...
    def sum(
        self,
        axis: Axis = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Any:
        """The sum."""
        return self._reduce_by("sum", np.add, axis, dtype, out, keepdims, initial, where)

    @overload
    def prod(self) -> Number: ...
    @overload
    def prod(
        self,
        axis: Axis = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> "Reduced": ...
    def prod(
        self,
        axis: Axis = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Any:
        """The product."""
        return self._reduce_by("prod", np.multiply, axis, dtype, out, keepdims, initial, where)

    @overload
    def min(self) -> Number: ...
    @overload
    def min(
        self,
        axis: Axis = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> "Reduced": ...
    def min(
        self,
        axis: Axis = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Any:
        """The least element."""
        return self._reduce_by("min", np.minimum, axis, None, out, keepdims, initial, where)

    @overload
    def max(self) -> Number: ...
    @overload
    def max(
        self,
        axis: Axis = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> "Reduced": ...
    def max(
        self,
        axis: Axis = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Any:
        """The greatest element."""
        return self._reduce_by("max", np.maximum, axis, None, out, keepdims, initial, where)

    @overload
    def any(self) -> np.bool: ...
    @overload
    def any(
        self, axis: Axis = None, out: Any = None, keepdims: bool = False, *, where: Any = True
    ) -> "Reduced": ...
    def any(
        self, axis: Axis = None, out: Any = None, keepdims: bool = False, *, where: Any = True
    ) -> Any:
        """Whether any element is true."""
        return self._reduce_by("any", np.logical_or, axis, bool, out, keepdims, None, where)

    @overload
    def all(self) -> np.bool: ...
    @overload
    def all(
        self, axis: Axis = None, out: Any = None, keepdims: bool = False, *, where: Any = True
    ) -> "Reduced": ...
    def all(
        self, axis: Axis = None, out: Any = None, keepdims: bool = False, *, where: Any = True
    ) -> Any:
        """Whether all elements are true."""
        return self._reduce_by("all", np.logical_and, axis, bool, out, keepdims, None, where)

    @overload
    def mean(self) -> Number: ...
    @overload
    def mean(
        self,
        axis: Axis = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        *,
        where: Any = True,
    ) -> "Reduced": ...
    def mean(
        self,
        axis: Axis = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        *,
        where: Any = True,
    ) -> Any:
        """The mean."""
        return self._reduce(reductions.mean, axis, out, keepdims, dtype, where)

    @overload
    def var(self) -> Number: ...
    @overload
    def var(
        self,
        axis: Axis = None,
        dtype: Any = None,
        out: Any = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        where: Any = True,
        mean: Any = None,
    ) -> "Reduced": ...
    def var(
        self,
        axis: Axis = None,
        dtype: Any = None,
        out: Any = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        where: Any = True,
        mean: Any = None,
    ) -> Any:
        """The variance."""
        return self._reduce(reductions.variance, axis, out, keepdims, dtype, ddof, where, mean)

    @overload
    def std(self) -> Number: ...
    @overload
    def std(
        self,
        axis: Axis = None,
        dtype: Any = None,
        out: Any = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        where: Any = True,
        mean: Any = None,
    ) -> "Reduced": ...
    def std(
        self,
        axis: Axis = None,
        dtype: Any = None,
        out: Any = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        where: Any = True,
        mean: Any = None,
    ) -> Any:
        """The standard deviation."""
        return self._reduce(reductions.deviation, axis, out, keepdims, dtype, ddof, where, mean)

    @overload
    def argmin(self) -> np.intp: ...
    @overload
    def argmin(
        self, axis: int | None = None, out: Any = None, *, keepdims: bool = False
    ) -> "Reduced": ...
    def argmin(self, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Any:
        """The index of the first least element."""
        return self._deliver(*reductions.find_extreme(self._shard, np.argmin, axis), out, keepdims)

    @overload
    def argmax(self) -> np.intp: ...
    @overload
    def argmax(
        self, axis: int | None = None, out: Any = None, *, keepdims: bool = False
    ) -> "Reduced": ...
    def argmax(self, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Any:
        """The index of the first greatest element."""
        return self._deliver(*reductions.find_extreme(self._shard, np.argmax, axis), out, keepdims)

    def _reduce_by(
        self,
        name: str,
        ufunc: np.ufunc,
        axis: Axis,
        dtype: Any,
        out: Any,
        keepdims: bool,
        *options: Any,
    ) -> Any:
        if dtype is None and isinstance(out, Reducing) and ufunc in (np.add, np.multiply):
            dtype = np.result_type(self._shard.dtype, out._shard.dtype)  # As NumPy accumulates.

        def work(a: Shard, axes: Shape, initial: Any = None, where: Any = True) -> Shard:
            if isinstance(initial, Shard):
                initial = (
                    initial.local if initial.distribution.is_replicated else gather(initial, None)
                )
            return reductions.reduce(a, name, ufunc, axes, dtype, initial, where)

        return self._reduce(work, axis, out, keepdims, *options)

    def _reduce(
        self, work: Callable[..., Shard], axis: Axis, out: Any, keepdims: bool, *options: Any
    ) -> Any:
        with refusing(self._shard.ranks.comm, "a reduction"):
            axes = reductions.read_axes(axis, len(self._shard.shape))
        given = [each._shard if isinstance(each, Reducing) else each for each in options]
        return self._deliver(work(self._shard, axes, *given), axes, out, keepdims)

    @abstractmethod
    def _deliver(self, kept: Shard, axes: Shape, out: Any, keepdims: bool) -> Any: ...
