"""Turning each kind of array into a NumPy view of its memory, and a result back into that kind."""

from __future__ import annotations

import array as stdlib_array
import sys
from enum import IntEnum
from typing import Any

from rankmesh.buffers.dtypes import Array
from rankmesh.buffers.tensors import array_of, plain_tensor, tensor_of
from rankmesh.deferred import np
from rankmesh.errors import UnsupportedError

USE_OBJECT_CALLS = "use the `_object` calls, such as broadcast_object, for picklable objects"
_DLPACK_HOST_DEVICES = (1, 3, 11, 13)  # Plain memory, pinned by CUDA or ROCm, and managed by CUDA.


class ArrayKind(IntEnum):
    NUMPY = 0
    NUMPY_SCALAR = 1
    NUMBER = 2
    TORCH = 3
    JAX = 4
    BYTES = 5
    BYTEARRAY = 6
    MEMORYVIEW = 7
    STDLIB_ARRAY = 8
    OTHER = 9
    CUDA = 10  # A torch tensor on a GPU.
    TREE = 11  # The bytes of a whole tree, which only a broadcast sends.


WRITABLE = {
    ArrayKind.NUMPY,
    ArrayKind.TORCH,
    ArrayKind.CUDA,
    ArrayKind.BYTEARRAY,
    ArrayKind.MEMORYVIEW,
    ArrayKind.STDLIB_ARRAY,
    ArrayKind.OTHER,
}
_BY_TYPE: dict[type, ArrayKind] = {
    int: ArrayKind.NUMBER,
    float: ArrayKind.NUMBER,
    complex: ArrayKind.NUMBER,
    bytes: ArrayKind.BYTES,
    bytearray: ArrayKind.BYTEARRAY,
    memoryview: ArrayKind.MEMORYVIEW,
    stdlib_array.array: ArrayKind.STDLIB_ARRAY,
    list: ArrayKind.OTHER,
    tuple: ArrayKind.OTHER,
}


def array_kind_of(x: object) -> ArrayKind:
    if (known := _BY_TYPE.get(type(x))) is not None:
        return known
    if isinstance(x, np.ndarray):
        return ArrayKind.NUMPY
    if isinstance(x, np.generic):  # Ahead of float's subclasses, of which np.float64 is one.
        return ArrayKind.NUMPY_SCALAR
    # A program that has such an array has imported its library.
    if (torch := sys.modules.get("torch")) and isinstance(x, torch.Tensor):
        return ArrayKind.CUDA if x.is_cuda else ArrayKind.TORCH
    if (jax := sys.modules.get("jax")) and isinstance(x, jax.Array):
        return ArrayKind.JAX
    return next(
        (array_kind for base, array_kind in _BY_TYPE.items() if isinstance(x, base)),
        ArrayKind.OTHER,
    )


def is_array(x: object) -> bool:
    """Or a number. Whatever else it may be, it is then no tree."""
    return array_kind_of(x) is not ArrayKind.OTHER or hasattr(x, "__dlpack__")


def view_of(x: Any, array_kind: ArrayKind, argument: str, writing: bool = False) -> Array:
    """A NumPy array over `x`'s own memory, where it has any on the host, and otherwise a copy."""
    if type(x) is np.ndarray:
        return x
    if array_kind is ArrayKind.JAX or (type(x) in (list, tuple) and not writing):
        return np.asarray(x)
    if array_kind is ArrayKind.TORCH:
        return array_of(plain_tensor(x, argument, writing))
    if array_kind is ArrayKind.CUDA:
        from rankmesh.buffers.staging import download

        return download(plain_tensor(x, argument, writing))
    if array_kind is ArrayKind.NUMBER:
        if isinstance(x, int) and not -(2**63) <= x < 2**63:
            raise ValueError(f"{argument} does not fit in 64 bits; {USE_OBJECT_CALLS}")
        return np.asarray(x)
    if (masked := sys.modules.get("numpy.ma")) and isinstance(x, masked.MaskedArray):
        raise TypeError(f"{argument} is a masked array; pass its data and its mask separately")
    if array_kind in (ArrayKind.NUMPY, ArrayKind.NUMPY_SCALAR):
        return np.asarray(x)
    if hasattr(x, "__dlpack__"):
        return _view_by_dlpack(x, argument)
    if isinstance(x, list | tuple | range) and not writing:
        return np.asarray(x)
    try:
        return np.asarray(memoryview(x))
    except TypeError:
        raise TypeError(
            f"{argument} must be an array or a number, not {type(x).__name__}; {USE_OBJECT_CALLS}"
        ) from None


def _view_by_dlpack(x: Any, argument: str) -> Array:
    if hasattr(x, "__dlpack_device__") and x.__dlpack_device__()[0] not in _DLPACK_HOST_DEVICES:
        raise UnsupportedError(
            f"{argument} is a {type(x).__name__} in a device's memory; for CUDA, pass "
            f"torch.from_dlpack({argument}), which shares that memory"
        )
    from rankmesh.buffers.dlpack import view_of_exporter

    return view_of_exporter(x, argument)


def _is_exportable(array: Array) -> bool:
    """NumPy's DLPack export has only its own numbers."""
    return array.dtype.kind in "biufc" and array.dtype.isbuiltin == 1


def restore_result(result: Any, array_kind: int, like: Any) -> Any:
    """Like `restore`, for what an engine has made, which may be on a GPU already."""
    if isinstance(result, np.ndarray):
        return restore(result, array_kind, like)
    from rankmesh.buffers import staging

    if array_kind == ArrayKind.CUDA:
        return staging.hand_over(result, like)
    return restore(staging.download(result), array_kind, like)


def restore(result: Array, array_kind: int, like: Any = None) -> Any:
    """Gives a fresh result the array kind's type. `like` is the caller's own array, if any."""
    match array_kind:
        case ArrayKind.NUMPY_SCALAR if result.ndim == 0:
            return result[()]
        case ArrayKind.NUMBER if result.ndim == 0:
            return result.item()
        case ArrayKind.TORCH:
            return tensor_of(result)
        case ArrayKind.CUDA:
            from rankmesh.buffers.staging import upload

            return upload(result, like)
        case ArrayKind.JAX:
            from rankmesh.buffers.jax_arrays import jax_array_of

            return jax_array_of(result, like)
        case ArrayKind.BYTES if result.dtype == np.uint8:
            return result.tobytes()
        case ArrayKind.BYTEARRAY if result.dtype == np.uint8:
            return bytearray(result.data)
        case ArrayKind.MEMORYVIEW:
            return result.data
        case ArrayKind.STDLIB_ARRAY if result.dtype.char in stdlib_array.typecodes:
            own = like is not None and np.dtype(like.typecode) == result.dtype
            return stdlib_array.array(like.typecode if own else result.dtype.char, result.tobytes())
        case ArrayKind.OTHER if hasattr(like, "__array_namespace__") and _is_exportable(result):
            return like.__array_namespace__().from_dlpack(result)
    return result
