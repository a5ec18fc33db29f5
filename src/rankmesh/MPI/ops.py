"""Reduction operations: on Python objects, and on the packed data of regions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from rankmesh.buffers.ops import OPS_BY_NAME
from rankmesh.deferred import np
from rankmesh.engines.windows.contract import Accumulation, keep, replace
from rankmesh.MPI.buffers import specs
from rankmesh.MPI.buffers.regions import Region
from rankmesh.MPI.constants import ERR_OP
from rankmesh.MPI.datatypes.datatype import Datatype
from rankmesh.MPI.datatypes.layout import Array
from rankmesh.MPI.datatypes.signature import Element, Kind
from rankmesh.MPI.datatypes.state import TypeState
from rankmesh.MPI.exceptions import MPIException
from rankmesh.MPI.handles import Handle

Combine: TypeAlias = Callable[[Array, Array], Array]
UserFunction: TypeAlias = Callable[[Any, Any, Any], Any]

_NO_KIND = Kind(0)
_NO_KERNELS = "gG"  # The type codes of long doubles.
# A lower bound beyond this is an address, in a type that is meant for BOTTOM.
_LARGEST_OFFSET = 1 << 32


class OpState:
    def __init__(
        self,
        name: str,
        on_objects: Callable[[Any, Any], Any],
        on_arrays: Callable[[Array, Array], Any] | None = None,
        kinds: Kind = _NO_KIND,
        core_name: str | None = None,
        core_name_on_bools: str | None = None,
        commutes: bool = True,
        function: UserFunction | None = None,
    ) -> None:
        self.name, self.commutes = name, commutes
        self.on_objects, self.on_arrays = on_objects, on_arrays
        self.kinds = kinds  # The predefined types that a predefined operation takes.
        # rankmesh's names for the same operation.
        self.core_name, self.core_name_on_bools = core_name, core_name_on_bools
        self.function = function  # The program's own, as given to `Create`.


@functools.cache
def _predefined_for(op: OpState, element: Element | None, dtype: np.dtype[Any]) -> str | Combine:
    if element is None or element.kind not in op.kinds:
        subject = f"MPI.{element.name}" if element else "a mixture of predefined types"
        raise MPIException(ERR_OP, f"MPI.{op.name} is not defined on {subject}")
    if dtype == element.dtype and dtype.char not in _NO_KERNELS:
        name = op.core_name_on_bools if dtype.kind == "b" else op.core_name
        if name:
            return name
    return _elementwise(op, element)


def _elementwise(op: OpState, element: Element) -> Combine:
    def combine(left: Array, right: Array) -> Array:
        assert op.on_arrays
        with np.errstate(all="ignore"):
            result: Array = op.on_arrays(left.view(element.dtype), right.view(element.dtype))
        return result.astype(element.dtype, copy=False).view(np.uint8)

    combine.__name__ = combine.__qualname__ = f"{op.name} on {element.name}"
    return combine


def _user_defined(op: OpState, state: TypeState) -> Combine:
    """The program's function, which expects both operands laid out as the datatype says."""
    from rankmesh.MPI.buffers.byte_buffer import buffer

    typemap = state.typemap
    size, element = typemap.signature.size, state.element

    def combine(left: Array, right: Array) -> Array:
        assert op.function
        if not len(right):
            return right
        count = len(right) // size
        layout = typemap.items(count)
        if layout.is_contiguous and layout.offset == 0 and typemap.extent == size:
            result = right if right.flags.writeable else right.copy()
            op.function(buffer._over(left), buffer._over(result), Datatype._of(state))
            return result
        low, high = layout.bounds()
        origin = -low if low < 0 or low > _LARGEST_OFFSET else 0
        operands = [
            np.zeros(max(origin + high, count * typemap.extent), np.uint8) for _ in range(2)
        ]
        for memory, packed in zip(operands, (left, right), strict=True):
            layout.scatter(memory, origin, packed)
        first, second = (buffer._over(memory[max(origin, 0) :]) for memory in operands)
        op.function(first, second, Datatype._of(state))
        return layout.gather(operands[1], origin)

    subject = element.name if element else f"items of {size} bytes"
    combine.__name__ = combine.__qualname__ = f"{op.name} on {subject}"
    return combine


class Op(Handle[OpState]):
    __slots__ = ()
    _error_class = ERR_OP

    @classmethod
    def Create(cls, function: UserFunction, commute: bool = False) -> Self:
        """`function(a, b, datatype)` leaves `a op b` in `b`, or on objects (None) returns it."""
        if not callable(function):
            raise TypeError(f"an operation needs a function, got {type(function).__name__}")
        name = getattr(function, "__name__", type(function).__name__)
        return cls._of(
            OpState(
                name, lambda x, y: function(x, y, None), commutes=bool(commute), function=function
            )
        )

    def Free(self) -> None:
        self._require_created()
        self._object = None

    def Is_commutative(self) -> bool:
        return self._live().commutes

    is_commutative = property(Is_commutative)
    is_predefined = property(Handle._is_predefined)

    def __call__(self, x: Any, y: Any, /) -> Any:
        if self._object is None:
            raise ValueError("OP_NULL cannot be called")
        return self._object.on_objects(x, y)

    def Reduce_local(self, inbuf: object, inoutbuf: object) -> None:
        left, right = specs.region(inbuf, writable=False), specs.region(inoutbuf, writable=True)
        if left.count != right.count or left.datatype != right.datatype:
            raise ValueError(
                f"the buffers differ: {left.count} of {left.datatype.name or 'a derived type'} "
                f"and {right.count} of {right.datatype.name or 'a derived type'}"
            )
        right.write(self._fold(right, [left.packed(), right.packed()]))

    def _for(self, region: Region) -> str | Combine:
        """rankmesh's name for this operation on `region.dtype`, if it has a kernel for that.

        Otherwise a function of two arrays of packed bytes, which may overwrite the second.
        """
        op, state = self._live(), region._type
        if op.function:
            return _user_defined(op, state)
        return _predefined_for(op, state.typemap.signature.element, region.dtype)

    def _fold(self, region: Region, parts: Sequence[Array]) -> Array:
        """Combine arrays of packed bytes in order, and change none of them."""
        op, combine = self._live(), self._for(region)
        if isinstance(combine, str):
            element = region._type.typemap.signature.element
            assert element
            combine = _elementwise(op, element)
        result = parts[0]
        for part in parts[1:]:
            result = combine(result, part.copy() if op.function else part)
        return result

    def _accumulation(self, element: Element | None) -> Accumulation:
        """For a window's accumulates, on a datatype that is made of `element` alone, or mixed."""
        op, dtype = self._live(), element.dtype if element else np.dtype(np.uint8)
        if self in (REPLACE, NO_OP):
            return Accumulation(dtype, replace if self == REPLACE else keep)
        if op.function:
            raise MPIException(ERR_OP, "an accumulate takes only predefined operations")
        name = _predefined_for(op, element, dtype)
        assert element
        how = Accumulation(dtype, _elementwise(op, element))
        return how._replace(op=OPS_BY_NAME[name]) if isinstance(name, str) else how

    def _constructor_call(self) -> tuple[Any, tuple[Any, ...]]:
        return type(self).Create, (self._live().function, self._live().commutes)


def _located(name: str, beats: Callable[[Any, Any], Any]) -> Op:
    """MINLOC or MAXLOC: the better value, and of equal ones that with the lower index."""

    def on_objects(x: Any, y: Any) -> tuple[Any, Any]:
        (u, i), (v, j) = x, y
        return (v, j) if beats(v, u) or (not beats(u, v) and j < i) else (u, i)

    def on_arrays(x: Array, y: Array) -> Array:
        u, v = x["value"], y["value"]
        return np.where(beats(v, u) | ((u == v) & (y["index"] < x["index"])), y, x)

    return _define(name, on_objects, on_arrays, Kind.PAIR)


def _ufunc(name: str) -> Combine:
    return lambda x, y: getattr(np, name)(x, y)


def _define(name: str, *definition: Any, **options: Any) -> Op:
    return Op._predefined(name, OpState(name, *definition, **options))


_ORDERED = Kind.INTEGER | Kind.FLOATING
_NUMBERS = _ORDERED | Kind.COMPLEX
_TRUTHS = Kind.INTEGER | Kind.LOGICAL
_BITS = Kind.INTEGER | Kind.BYTE

OP_NULL = Op._predefined("OP_NULL", None)
MAX = _define("MAX", max, _ufunc("maximum"), _ORDERED, "max")
MIN = _define("MIN", min, _ufunc("minimum"), _ORDERED, "min")
SUM = _define("SUM", operator.add, _ufunc("add"), _NUMBERS, "sum")
PROD = _define("PROD", operator.mul, _ufunc("multiply"), _NUMBERS, "prod")
BAND = _define("BAND", operator.and_, _ufunc("bitwise_and"), _BITS, "and")
BOR = _define("BOR", operator.or_, _ufunc("bitwise_or"), _BITS, "or")
BXOR = _define("BXOR", operator.xor, _ufunc("bitwise_xor"), _BITS, "xor")
LAND = _define(
    "LAND", lambda x, y: bool(x) and bool(y), _ufunc("logical_and"), _TRUTHS, None, "and"
)
LOR = _define("LOR", lambda x, y: bool(x) or bool(y), _ufunc("logical_or"), _TRUTHS, None, "or")
LXOR = _define("LXOR", lambda x, y: bool(x) != bool(y), _ufunc("logical_xor"), _TRUTHS, None, "xor")
MAXLOC = _located("MAXLOC", operator.gt)
MINLOC = _located("MINLOC", operator.lt)
# These two are for one-sided windows, and take no datatype in a reduction.
REPLACE = _define("REPLACE", lambda x, y: y, commutes=False)
NO_OP = _define("NO_OP", lambda x, y: x, commutes=False)

if not TYPE_CHECKING:  # A type checker would take a computed list for an empty one.
    __all__ = ["Op", *(name for name, value in list(globals().items()) if isinstance(value, Op))]
