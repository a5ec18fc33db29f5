"""Those methods of `ndarray` that are NumPy's functions of the same name."""

from collections.abc import Callable
from typing import Any

import numpy as np


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **keywords: Any) -> Any:
        return function(self, *args, **keywords)

    method.__name__ = method.__qualname__ = function.__name__
    method.__doc__ = f"`np.{function.__name__}` of the array."
    return method


class Methods:
    argpartition = _method(np.argpartition)
    argsort = _method(np.argsort)
    choose = _method(np.choose)
    cumprod = _method(np.cumprod)
    cumsum = _method(np.cumsum)
    diagonal = _method(np.diagonal)
    dot = _method(np.dot)
    nonzero = _method(np.nonzero)
    put = _method(np.put)
    ravel = _method(np.ravel)
    repeat = _method(np.repeat)
    round = _method(np.round)
    searchsorted = _method(np.searchsorted)
    squeeze = _method(np.squeeze)
    swapaxes = _method(np.swapaxes)
    take = _method(np.take)
    trace = _method(np.trace)

    def flatten(self: Any, order: str = "C") -> Any:
        """A copy with one axis."""
        return self.reshape(-1, order=order)

    def clip(self: Any, min: Any = None, max: Any = None, out: Any = None, **keywords: Any) -> Any:
        """`np.clip` of the array."""
        return np.clip(self, min, max, out, **keywords)

    def compress(self: Any, condition: Any, *args: Any, **keywords: Any) -> Any:
        """`np.compress` of the array."""
        return np.compress(condition, self, *args, **keywords)

    def conj(self: Any) -> Any:
        """The complex conjugates. An array of other numbers gives itself."""
        return self if self.dtype.kind in "biuf" else np.conjugate(self)

    conjugate = conj

    def fill(self: Any, value: Any) -> None:
        """Sets every element."""
        if np.ndim(value):
            raise ValueError(f"fill takes a single value, not one of shape {np.shape(value)}")
        self[...] = value

    def sort(self: Any, axis: int = -1, *args: Any, **keywords: Any) -> None:
        """Sorts in place, by way of a sorted copy."""
        if axis is None:
            raise TypeError("sorting in place takes an axis, not None")
        self[...] = np.sort(self, axis, *args, **keywords)

    def partition(self: Any, kth: Any, axis: int = -1, *args: Any, **keywords: Any) -> None:
        """Partitions in place, by way of a copy."""
        if axis is None:
            raise TypeError("partitioning in place takes an axis, not None")
        self[...] = np.partition(self, kth, axis, *args, **keywords)

    def __contains__(self: Any, value: Any) -> bool:
        return bool((self == value).any())
