"""Python's operators as ufuncs. Unlike with NumPy's mixin, errors then name the user's own line."""

import sys
from collections.abc import Callable, Sequence
from operator import eq, ne
from typing import Any, TypeVar, cast

import numpy as np

from rankmesh.array.elementwise import apply
from rankmesh.array.shards import Shard
from rankmesh.array.shifted import apply_ufunc
from rankmesh.array.temporaries import LEAST_BYTES, is_temporary

T = TypeVar("T")
_divmod: Callable[[Any, Any], tuple[Any, Any]] = np.divmod
_matmul: Any = np.matmul
_POWERS = {(int, 2): np.square, (int, -1): np.reciprocal, (float, 0.5): np.sqrt}
_NUMBERS = frozenset([bool, int, float, complex, *(np.dtype(c).type for c in "?bhilBHILefdFD")])


def on_blocks(ufunc: Any, inputs: Sequence[Any], out: Any = None) -> Any:
    """Calls a ufunc of one result on this rank's blocks, with no word to the other ranks.

    It gives None unless the operands are numbers and arrays that are cut alike. Small blocks
    depend on its speed, so it makes no call that it can avoid.
    """
    lead, parts = out, []
    for each in inputs:
        if type(each) in _NUMBERS:
            parts.append(each)
        elif isinstance(each, Operators):
            ranks, distribution, local = each._shard
            if lead is None:
                lead = each
            elif ranks.comm is not lead._shard[0].comm or (
                distribution.key != lead._shard[1].key
                and (distribution.shape or not distribution.is_replicated)
            ):
                return None
            parts.append(local)
        else:
            return None
    ranks, distribution, local = lead._shard
    if out is not None:
        ufunc(*parts, out=local)
        return out
    local = ufunc(*parts) if distribution.shape else np.asarray(ufunc(*parts))
    result = object.__new__(type(lead))
    result._shard = tuple.__new__(Shard, (ranks, distribution, local))
    return result


def _into_spare(ufunc: np.ufunc, inputs: Sequence[Any], spare: Any) -> Any:
    operands = [each._shard if isinstance(each, Operators) else each for each in inputs]
    [shard] = apply_ufunc(ufunc.__name__, ufunc, operands, spare=spare._shard)
    del spare._shard  # Should anything have kept it after all, it fails and gives no wrong values.
    return type(spare)(shard)


def _binary(ufunc: Any, side: int) -> Callable[[T, Any], T]:
    """`side` is 0 if the array is the left operand."""

    def operator(self: Any, other: Any) -> Any:
        spare = None
        if self._shard[2].nbytes >= LEAST_BYTES:
            own, others, caller = (
                sys.getrefcount(self),
                sys.getrefcount(other),
                sys._getframe().f_back,
            )
            is_sharded = isinstance(other, Operators)
            if is_sharded or type(other) in _NUMBERS or type(other) is np.ndarray:
                if is_temporary(self, own, side, caller):
                    spare = self
                elif is_sharded and is_temporary(other, others, 1 - side, caller):
                    spare = other
        inputs = (other, self) if side else (self, other)
        if spare is not None:
            return _into_spare(ufunc, inputs, spare)
        result = on_blocks(ufunc, inputs)
        return ufunc(*inputs) if result is None else result

    return operator


def _forward(ufunc: Any) -> Callable[[T, Any], T]:
    return _binary(ufunc, 0)


def _reflected(ufunc: Any) -> Callable[[T, Any], T]:
    return _binary(ufunc, 1)


def _in_place(ufunc: Any) -> Callable[[T, Any], T]:
    def operator(self: Any, other: Any) -> Any:
        result = on_blocks(ufunc, (self, other), self)
        return ufunc(self, other, out=(self,)) if result is None else result

    return operator


def _equality(ufunc: np.ufunc, compare: Callable[[Any, Any], Any]) -> Callable[[T, Any], T]:
    """Unlike the ufunc, NumPy's operator also compares records, and dtypes that do not mix."""

    def operator(self: Any, other: Any) -> Any:
        if (result := on_blocks(compare, (self, other))) is not None:
            return result
        try:
            return ufunc(self, other)
        except TypeError as error:
            if not hasattr(error, "ufunc"):  # Which it has if there is no loop for the dtypes.
                raise
        operands = [self._shard, other._shard if isinstance(other, Operators) else other]
        return type(self)(apply(ufunc.__name__, compare, operands)[0])

    return operator


def power(base: Any, exponent: Any, **out: Any) -> Any:
    """NumPy's `**` takes these short cuts, whose bits can differ from those of `np.power`."""
    is_plain = type(exponent) in (int, float) and base.dtype.kind in "fc"
    if is_plain and (shortcut := _POWERS.get((type(exponent), exponent))):
        return shortcut(base, **out)
    return np.power(base, exponent, **out)


def _unary(ufunc: Any) -> Callable[[T], T]:
    return lambda self: on_blocks(ufunc, (self,))


class Operators:
    _shard: Shard

    __lt__ = _forward(np.less)
    __le__ = _forward(np.less_equal)
    __gt__ = _forward(np.greater)
    __ge__ = _forward(np.greater_equal)
    __eq__ = _equality(np.equal, eq)  # type: ignore[assignment]
    __ne__ = _equality(np.not_equal, ne)  # type: ignore[assignment]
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
    __pow__, __rpow__ = _forward(power), _reflected(np.power)
    __ipow__ = _in_place(power)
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

    def __matmul__(self: T, other: Any) -> T:
        return cast(T, _matmul(self, other))

    def __rmatmul__(self: T, other: Any) -> T:
        return cast(T, _matmul(other, self))

    def __imatmul__(self: T, other: Any) -> T:
        return cast(T, _matmul(self, other, out=(self,)))

    def __divmod__(self: T, other: Any) -> tuple[T, T]:
        return _divmod(self, other)

    def __rdivmod__(self: T, other: Any) -> tuple[T, T]:
        return _divmod(other, self)
