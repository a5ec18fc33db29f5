"""The standard's dtypes and constants, which are NumPy's own, and the functions on dtypes."""

import builtins
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from rankmesh.array.device import DeviceLike
from rankmesh.array.dispatch import implements
from rankmesh.array.distribution import Shape
from rankmesh.array.sharded import ShardedArray, replicated
from rankmesh.buffers.dtypes import DType

bool = np.bool
int8 = np.int8
int16 = np.int16
int32 = np.int32
int64 = np.int64
uint8 = np.uint8
uint16 = np.uint16
uint32 = np.uint32
uint64 = np.uint64
float32 = np.float32
float64 = np.float64
complex64 = np.complex64
complex128 = np.complex128

e = np.e
inf = np.inf
nan = np.nan
pi = np.pi
newaxis = None


def _dtype_of(x: Any) -> Any:
    return x.dtype if isinstance(x, ShardedArray | np.ndarray) else x


@implements(np.astype)
def astype(
    x: Any, dtype: DTypeLike, /, *, copy: builtins.bool = True, device: DeviceLike = None
) -> ShardedArray:
    """The same blocks with another dtype."""
    array = replicated(x) if device is None else replicated(x).to_device(device)
    return array.astype(dtype, copy=copy)


@implements(np.can_cast)
def can_cast(from_: Any, to: DTypeLike, /, casting: Any = "safe") -> builtins.bool:
    """Whether a dtype, or that of an array, casts to another without loss."""
    return np.can_cast(_dtype_of(from_), to, casting)


class FloatInfo(NamedTuple):
    """As `np.finfo`, with the Python floats that the standard demands."""

    bits: int
    dtype: DType
    eps: float
    max: float
    min: float
    smallest_normal: float


def finfo(type: Any, /) -> FloatInfo:
    """The limits of a floating-point dtype, or of an array's."""
    info = np.finfo(_dtype_of(type))
    limits = map(float, (info.eps, info.max, info.min, info.smallest_normal))
    return FloatInfo(info.bits, info.dtype, *limits)


def iinfo(type: Any, /) -> Any:
    """The limits of an integer dtype, or of an array's."""
    return np.iinfo(_dtype_of(type))


def isdtype(dtype: Any, kind: Any) -> builtins.bool:
    """Whether a dtype is of a kind such as "integral", or of any in a tuple of them."""
    return np.isdtype(dtype, kind)


@implements(np.result_type)
def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype that arrays, dtypes and numbers are promoted to."""
    return np.result_type(*map(_dtype_of, arrays_and_dtypes))


def broadcast_shapes(*shapes: Shape) -> Shape:
    """The shape that these broadcast to."""
    return np.broadcast_shapes(*shapes)


@implements(np.iscomplexobj)
def iscomplexobj(x: Any) -> builtins.bool:
    """Whether the dtype is complex."""
    return replicated(x).dtype.kind == "c"


@implements(np.isrealobj)
def isrealobj(x: Any) -> builtins.bool:
    """Whether the dtype is not complex."""
    return not iscomplexobj(x)
