"""A sharded array's methods that reduce it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, overload

import numpy as np

from rankmesh.array import reductions
from rankmesh.array.agreement import refusing
from rankmesh.array.distribution import Shape
from rankmesh.array.shards import Shard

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
        self, axis: Axis = None, dtype: Any = None, out: Any = None, keepdims: bool = False
    ) -> "Reduced": ...
    def sum(
        self, axis: Axis = None, dtype: Any = None, out: Any = None, keepdims: bool = False
    ) -> Any:
        """The sum."""
        return self._reduce_by("sum", np.add, axis, dtype, out, keepdims)

    @overload
    def prod(self) -> Number: ...
    @overload
    def prod(
        self, axis: Axis = None, dtype: Any = None, out: Any = None, keepdims: bool = False
    ) -> "Reduced": ...
    def prod(
        self, axis: Axis = None, dtype: Any = None, out: Any = None, keepdims: bool = False
    ) -> Any:
        """The product."""
        return self._reduce_by("prod", np.multiply, axis, dtype, out, keepdims)

    @overload
    def min(self) -> Number: ...
    @overload
    def min(self, axis: Axis = None, out: Any = None, keepdims: bool = False) -> "Reduced": ...
    def min(self, axis: Axis = None, out: Any = None, keepdims: bool = False) -> Any:
        """The least element."""
        return self._reduce_by("min", np.minimum, axis, None, out, keepdims)

    @overload
    def max(self) -> Number: ...
    @overload
    def max(self, axis: Axis = None, out: Any = None, keepdims: bool = False) -> "Reduced": ...
    def max(self, axis: Axis = None, out: Any = None, keepdims: bool = False) -> Any:
        """The greatest element."""
        return self._reduce_by("max", np.maximum, axis, None, out, keepdims)

    @overload
    def any(self) -> np.bool: ...
    @overload
    def any(self, axis: Axis = None, out: Any = None, keepdims: bool = False) -> "Reduced": ...
    def any(self, axis: Axis = None, out: Any = None, keepdims: bool = False) -> Any:
        """Whether any element is true."""
        return self._reduce_by("any", np.logical_or, axis, bool, out, keepdims)

    @overload
    def all(self) -> np.bool: ...
    @overload
    def all(self, axis: Axis = None, out: Any = None, keepdims: bool = False) -> "Reduced": ...
    def all(self, axis: Axis = None, out: Any = None, keepdims: bool = False) -> Any:
        """Whether all elements are true."""
        return self._reduce_by("all", np.logical_and, axis, bool, out, keepdims)

    @overload
    def mean(self) -> Number: ...
    @overload
    def mean(
        self, axis: Axis = None, dtype: Any = None, out: Any = None, keepdims: bool = False
    ) -> "Reduced": ...
    def mean(
        self, axis: Axis = None, dtype: Any = None, out: Any = None, keepdims: bool = False
    ) -> Any:
        """The mean."""
        return self._reduce(lambda a, axes: reductions.mean(a, axes, dtype), axis, out, keepdims)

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
    ) -> "Reduced": ...
    def var(
        self,
        axis: Axis = None,
        dtype: Any = None,
        out: Any = None,
        ddof: float = 0,
        keepdims: bool = False,
    ) -> Any:
        """The variance."""
        return self._reduce(
            lambda a, axes: reductions.variance(a, axes, dtype, ddof), axis, out, keepdims
        )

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
    ) -> "Reduced": ...
    def std(
        self,
        axis: Axis = None,
        dtype: Any = None,
        out: Any = None,
        ddof: float = 0,
        keepdims: bool = False,
    ) -> Any:
        """The standard deviation."""
        return self._reduce(
            lambda a, axes: reductions.deviation(a, axes, dtype, ddof), axis, out, keepdims
        )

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
        self, name: str, ufunc: np.ufunc, axis: Axis, dtype: Any, out: Any, keepdims: bool
    ) -> Any:
        if dtype is None and isinstance(out, Reducing) and ufunc in (np.add, np.multiply):
            dtype = np.result_type(self._shard.dtype, out._shard.dtype)  # As NumPy accumulates.
        return self._reduce(
            lambda a, axes: reductions.reduce(a, name, ufunc, axes, dtype), axis, out, keepdims
        )

    def _reduce(
        self, work: Callable[[Shard, Shape], Shard], axis: Axis, out: Any, keepdims: bool
    ) -> Any:
        with refusing(self._shard.ranks.comm, "a reduction"):
            axes = reductions.read_axes(axis, len(self._shard.shape))
        return self._deliver(work(self._shard, axes), axes, out, keepdims)

    @abstractmethod
    def _deliver(self, kept: Shard, axes: Shape, out: Any, keepdims: bool) -> Any: ...
