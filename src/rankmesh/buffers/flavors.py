"""Turning each kind of array into a NumPy view of its memory, and a result back into that kind."""

import array as stdlib_array
import sys
from enum import IntEnum
from typing import Any

import numpy as np

from rankmesh.buffers.dtypes import Array, dtype_named
from rankmesh.errors import UnsupportedError

USE_OBJECT_CALLS = "use the `_object` calls, such as broadcast_object, for picklable objects"


class Flavor(IntEnum):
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


WRITABLE = {
    Flavor.NUMPY,
    Flavor.TORCH,
    Flavor.BYTEARRAY,
    Flavor.MEMORYVIEW,
    Flavor.STDLIB_ARRAY,
    Flavor.OTHER,
}
_BY_TYPE: dict[type, Flavor] = {
    np.ndarray: Flavor.NUMPY,
    np.generic: Flavor.NUMPY_SCALAR,  # Ahead of float, from which np.float64 derives.
    int: Flavor.NUMBER,
    float: Flavor.NUMBER,
    complex: Flavor.NUMBER,
    bytes: Flavor.BYTES,
    bytearray: Flavor.BYTEARRAY,
    memoryview: Flavor.MEMORYVIEW,
    stdlib_array.array: Flavor.STDLIB_ARRAY,
}


def flavor_of(x: object) -> Flavor:
    if (known := _BY_TYPE.get(type(x))) is not None:
        return known
    # A program that has such an array has imported its library.
    if (torch := sys.modules.get("torch")) and isinstance(x, torch.Tensor):
        return Flavor.TORCH
    if (jax := sys.modules.get("jax")) and isinstance(x, jax.Array):
        return Flavor.JAX
    return next((flavor for base, flavor in _BY_TYPE.items() if isinstance(x, base)), Flavor.OTHER)


def view_of(x: Any, flavor: Flavor, argument: str, writing: bool = False) -> Array:
    """A NumPy array over `x`'s own memory, where it has any."""
    if type(x) is np.ndarray:
        return x
    if flavor is Flavor.TORCH:
        return _view_of_tensor(x, argument, writing)
    if flavor is Flavor.NUMBER:
        if isinstance(x, int) and not -(2**63) <= x < 2**63:
            raise ValueError(f"{argument} does not fit in 64 bits; {USE_OBJECT_CALLS}")
        return np.asarray(x)
    if (masked := sys.modules.get("numpy.ma")) and isinstance(x, masked.MaskedArray):
        raise TypeError(f"{argument} is a masked array; pass its data and its mask separately")
    if flavor in (Flavor.NUMPY, Flavor.NUMPY_SCALAR, Flavor.JAX):
        return np.asarray(x)
    if hasattr(x, "__dlpack__"):
        return np.from_dlpack(x)
    if isinstance(x, list | tuple | range) and not writing:
        return np.asarray(x)
    try:
        return np.asarray(memoryview(x))
    except TypeError:
        raise TypeError(
            f"{argument} must be an array or a number, not {type(x).__name__}; {USE_OBJECT_CALLS}"
        ) from None


def _view_of_tensor(tensor: Any, argument: str, writing: bool) -> Array:
    import torch

    if not tensor.is_cpu:
        raise UnsupportedError(
            f"{argument} is on {tensor.device}, and the shm engine moves only host memory"
        )
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_wrapper or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise TypeError(
            f"{argument} must be a plain dense tensor, not a {type(tensor).__name__} "
            f"of layout {tensor.layout} and dtype {tensor.dtype}"
        )
    if writing:  # So that autograd refuses to use what it had saved of the old values.
        torch.autograd.graph.increment_version(tensor)
    tensor = tensor.detach()
    if tensor.is_conj() or tensor.is_neg():
        if writing:
            raise ValueError(f"{argument} is a lazily conjugated or negated view, and not writable")
        tensor = tensor.resolve_conj().resolve_neg()
    # DLPack, because `numpy()` would leave the tensor's storage unable to be resized.
    dtype = dtype_named(str(tensor.dtype).removeprefix("torch."))
    if dtype.type.__module__ == "numpy":
        return np.from_dlpack(tensor)
    return np.from_dlpack(tensor.view(getattr(torch, f"int{8 * dtype.itemsize}"))).view(dtype)


def _tensor_of(result: Array) -> Any:
    import torch

    if result.dtype.type.__module__ == "numpy":
        return torch.from_numpy(result)
    as_integers = torch.from_numpy(result.view(f"i{result.itemsize}"))
    return as_integers.view(getattr(torch, result.dtype.name))


def restore(result: Array, flavor: int, like: Any = None) -> Any:
    """Gives a fresh result the flavor's type. `like` is the caller's own array, if any."""
    match flavor:
        case Flavor.NUMPY_SCALAR if result.ndim == 0:
            return result[()]
        case Flavor.NUMBER if result.ndim == 0:
            return result.item()
        case Flavor.TORCH:
            return _tensor_of(result)
        case Flavor.JAX:
            import jax

            # JAX would silently narrow 64-bit data. Only a mean, as in JAX itself, may lose bits.
            is_mean = like is not None and like.dtype.kind in "biu" and result.dtype == np.float64
            if jax.dtypes.canonicalize_dtype(result.dtype) != result.dtype and not is_mean:
                return result
            devices = like.devices() if like is not None else ()
            return jax.device_put(result, next(iter(devices)) if len(devices) == 1 else None)
        case Flavor.BYTES if result.dtype == np.uint8:
            return result.tobytes()
        case Flavor.BYTEARRAY if result.dtype == np.uint8:
            return bytearray(result.data)
        case Flavor.MEMORYVIEW:
            return result.data
        case Flavor.STDLIB_ARRAY if result.dtype.char in stdlib_array.typecodes:
            own = like is not None and np.dtype(like.typecode) == result.dtype
            return stdlib_array.array(like.typecode if own else result.dtype.char, result.tobytes())
        case Flavor.OTHER if hasattr(like, "__array_namespace__"):
            return like.__array_namespace__().from_dlpack(result)
    return result
