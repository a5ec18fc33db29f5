"""Python's operators as ufuncs. Unlike with NumPy's mixin, errors then name the user's own line."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
_divmod: Callable[[Any, Any], tuple[Any, Any]] = np.divmod


def _forward(ufunc: Any) -> Callable[[T, Any], T]:
    return lambda self, other: ufunc(self, other)


def _reflected(ufunc: Any) -> Callable[[T, Any], T]:
    return lambda self, other: ufunc(other, self)


def _in_place(ufunc: Any) -> Callable[[T, Any], T]:
    return lambda self, other: ufunc(self, other, out=(self,))


def _unary(ufunc: Any) -> Callable[[T], T]:
    return lambda self: ufunc(self)


class Operators:
    __lt__ = _forward(np.less)
    __le__ = _forward(np.less_equal)
    __gt__ = _forward(np.greater)
    __ge__ = _forward(np.greater_equal)
    __eq__ = _forward(np.equal)  # type: ignore[assignment]
    __ne__ = _forward(np.not_equal)  # type: ignore[assignment]
    __neg__ = _unary(np.negative)
    __pos__ = _unary(np.positive)
    __abs__ = _unary(np.absolute)
    __invert__ = _unary(np.invert)
    __add__, __radd__ = _forward(np.add), _reflected(np.add)
    __iadd__ = _in_place(np.add)
    __sub__, __rsub__ = _forward(np.subtract), _reflected(np.subtract)
    __isub__ = _in_place(np.subtract)
    __mul__, __rmul__ = _forward(np.multiply), _reflected(np.multiply)
    __imul__ = _in_place(np.multiply)
    __truediv__, __rtruediv__ = _forward(np.divide), _reflected(np.divide)
    __itruediv__ = _in_place(np.divide)
    __floordiv__, __rfloordiv__ = _forward(np.floor_divide), _reflected(np.floor_divide)
    __ifloordiv__ = _in_place(np.floor_divide)
    __mod__, __rmod__ = _forward(np.remainder), _reflected(np.remainder)
    __imod__ = _in_place(np.remainder)
    __pow__, __rpow__ = _forward(np.power), _reflected(np.power)
    __ipow__ = _in_place(np.power)
    __matmul__, __rmatmul__ = _forward(np.matmul), _reflected(np.matmul)
    __imatmul__ = _in_place(np.matmul)
    __lshift__, __rlshift__ = _forward(np.left_shift), _reflected(np.left_shift)
    __ilshift__ = _in_place(np.left_shift)
    __rshift__, __rrshift__ = _forward(np.right_shift), _reflected(np.right_shift)
    __irshift__ = _in_place(np.right_shift)
    __and__, __rand__ = _forward(np.bitwise_and), _reflected(np.bitwise_and)
    __iand__ = _in_place(np.bitwise_and)
    __or__, __ror__ = _forward(np.bitwise_or), _reflected(np.bitwise_or)
    __ior__ = _in_place(np.bitwise_or)
    __xor__, __rxor__ = _forward(np.bitwise_xor), _reflected(np.bitwise_xor)
    __ixor__ = _in_place(np.bitwise_xor)

    def __divmod__(self: T, other: Any) -> tuple[T, T]:
        return _divmod(self, other)

    def __rdivmod__(self: T, other: Any) -> tuple[T, T]:
        return _divmod(other, self)
