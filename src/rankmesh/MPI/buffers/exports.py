"""The bytes behind an object: through the buffer protocol, DLPack or CUDA's array interface."""

from __future__ import annotations

import math
import operator
import os
import sys
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from rankmesh.buffers.array_kinds import ArrayKind, array_kind_of
from rankmesh.buffers.tensors import load_torch
from rankmesh.deferred import np

if TYPE_CHECKING:
    from numpy.typing import NDArray

_NATIVE = "<" if sys.byteorder == "little" else ">"


class Export(NamedTuple):
    memory: NDArray[np.uint8]
    """All the bytes, in memory order. It keeps them alive."""
    code: str
    """The type code of the elements. It starts with a byte order only if that is not ours."""


def export(obj: Any, writable: bool) -> Export:
    """The memory of `obj`, which must be contiguous in C or Fortran order."""
    if isinstance(obj, np.ndarray):  # MPI.buffer is one, and has nothing left once released
        return _from_array(obj.__array__(), writable)
    try:
        view = memoryview(obj)
    except (TypeError, BufferError):
        if hasattr(obj, "__dlpack__"):
            found = _from_dlpack(obj)
            if array_kind_of(obj) is ArrayKind.TORCH:
                load_torch()  # So that the handlers read the next tensor themselves.
        elif hasattr(obj, "__cuda_array_interface__"):
            found = _from_cuda_interface(obj)
        else:
            raise TypeError(
                f"expected a buffer such as a NumPy array, got {type(obj).__name__}; "
                "the methods with lower-case names take any object"
            ) from None
    else:
        found = _from_view(view)
    if writable and not found.memory.flags.writeable:
        raise BufferError(f"this {type(obj).__name__} is read-only, and the call writes to it")
    return found


def require_inside(bounds: tuple[int, int], nbytes: int, count: int) -> None:
    """Check that `count` items, which reach over the bytes `bounds`, lie in a buffer."""
    low, high = bounds
    if low < high and (low < 0 or high > nbytes):
        raise ValueError(
            f"{count} items of this datatype reach from byte {low} to byte {high}, "
            f"outside the buffer of {nbytes} bytes"
        )


class _Foreign:
    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__, self.owner = interface, owner


def memory_at(
    address: int, nbytes: int, readonly: bool = False, owner: object = None
) -> NDArray[np.uint8]:
    """The bytes at an address, as an array that keeps `owner` alive."""
    if not address:
        if nbytes:
            raise BufferError(f"there are no {nbytes} bytes at the null address")
        return np.empty(0, np.uint8)
    interface = {"version": 3, "data": (address, readonly), "shape": (nbytes,), "typestr": "|u1"}
    return np.asarray(_Foreign(interface, owner))


def is_host_memory(memory: NDArray[np.uint8]) -> bool:
    """Whether both ends can be read. The kernel tries: it reports a fault where we would crash."""
    reader, writer = os.pipe()
    try:
        os.writev(writer, [memory[:1].data])
        os.writev(writer, [memory[-1:].data])
    except OSError:
        return False
    finally:
        os.close(reader)
        os.close(writer)
    return True


def _require_host(memory: NDArray[np.uint8], obj: object) -> None:
    if not is_host_memory(memory):
        raise BufferError(
            f"this {type(obj).__name__} is in device memory, and rankmesh.MPI takes host memory "
            "only: copy it to the host, or use rankmesh's own communicators"
        )


def _from_array(array: NDArray[Any], writable: bool) -> Export:
    flags, dtype = array.flags, array.dtype
    if not flags.forc:
        raise ValueError(
            f"an array of shape {array.shape} and strides {array.strides} is not contiguous: "
            "pass a copy, or the whole array with a derived datatype"
        )
    if writable and not flags.writeable:
        raise ValueError("this array is read-only, and the call writes to it")
    if dtype.hasobject:
        raise TypeError("an array of objects is no buffer; use the methods with lower-case names")
    code = dtype.char if dtype.isnative else dtype.str
    return Export(array.ravel("K").view(np.uint8), dtype.name if dtype.kind == "V" else code)


def _from_view(view: memoryview) -> Export:
    code = view.format.lstrip("@=" + _NATIVE)
    if view.c_contiguous:
        return Export(np.frombuffer(view, np.uint8), code)
    if not view.f_contiguous:
        raise BufferError(f"this {type(view.obj).__name__} is not contiguous")
    return Export(np.asarray(view).ravel("K").view(np.uint8), code)


def _contiguous_size(shape: Sequence[int], strides: Sequence[int] | None, step: int) -> int:
    """The number of elements, once they are known to lie `step` apart in C or Fortran order."""
    if any(length < 0 for length in shape):
        raise BufferError(f"an array cannot have the shape {tuple(shape)}")
    size = math.prod(shape)
    if strides is None or size == 0:
        return size
    axes = [axis for axis in zip(shape, strides, strict=True) if axis[0] > 1]
    for order in (axes[::-1], axes):
        expected = step
        for length, stride in order:
            if stride != expected:
                break
            expected *= length
        else:
            return size
    raise BufferError(f"shape {tuple(shape)} with strides {tuple(strides)} is not contiguous")


def _from_cuda_interface(obj: Any) -> Export:
    interface = obj.__cuda_array_interface__
    address, readonly = interface["data"]
    typestr = interface["typestr"]
    order, code, itemsize = typestr[0], typestr[1:], int(typestr[2:])
    size = _contiguous_size(interface["shape"], interface.get("strides"), itemsize)
    if interface.get("mask") is not None:
        raise BufferError("an array with a mask cannot be a buffer")
    if len(interface.get("descr") or ()) > 1:
        warnings.warn("an array's fields are ignored", RuntimeWarning, stacklevel=2)
    memory = memory_at(address, size * itemsize, bool(readonly), obj)
    _require_host(memory, obj)
    if order not in "|=" + _NATIVE:
        return Export(memory, ("<" if _NATIVE == ">" else ">") + code)
    return Export(memory, "B" if code[0] == "V" else code)


_DLPACK_CPU = 1
_DLPACK_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
_DLPACK_BFLOAT = 4


def _from_dlpack(obj: Any) -> Export:
    from rankmesh.buffers.dlpack import open_capsule  # It needs ctypes.

    # Not `np.from_dlpack`, which makes tensors of the unversioned protocol read-only and knows
    # only NumPy's dtypes. The capsule stays unconsumed, so it frees the tensor when it is dropped.
    device, _ = map(operator.index, obj.__dlpack_device__())
    stream = {} if device == _DLPACK_CPU else {"stream": -1}
    try:
        capsule = obj.__dlpack__(max_version=(1, 0), **stream)
    except TypeError:
        capsule = obj.__dlpack__(**stream)
    tensor, readonly = open_capsule(capsule, obj)
    ndim = tensor.ndim
    if ndim < 0 or (ndim and not tensor.shape):
        raise BufferError("a DLPack tensor has no valid shape")
    shape = tensor.shape[:ndim] if ndim else []
    size = _contiguous_size(shape, tensor.strides[:ndim] if tensor.strides else None, 1)
    nbytes = size * ((tensor.bits * tensor.lanes + 7) // 8)
    memory = memory_at(tensor.data + tensor.byte_offset, nbytes, readonly, (obj, capsule))
    if device != _DLPACK_CPU:
        _require_host(memory, obj)
    if tensor.kind in _DLPACK_KINDS and tensor.lanes == 1:
        return Export(memory, f"{_DLPACK_KINDS[tensor.kind]}{tensor.bits // 8}")
    if _DLPACK_KINDS.get(tensor.kind) == "f" and tensor.lanes == 2:
        return Export(memory, f"c{tensor.bits // 4}")
    return Export(memory, "bfloat16" if tensor.kind == _DLPACK_BFLOAT else "B")
