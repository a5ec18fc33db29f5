"""Reading a DLPack capsule.

`np.from_dlpack` makes tensors of the unversioned protocol read-only, and knows only NumPy's dtypes.
Here the capsule stays unconsumed, so it frees the tensor when it is dropped.
"""

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

from rankmesh.buffers.dtypes import Array, DType, dtype_named


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("kind", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", Tensor),
    )


_READ_ONLY = 1
_capsule_is = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def open_capsule(capsule: object, obj: object) -> tuple[Tensor, bool]:
    """The tensor that `obj` has exported, and whether it is read-only."""
    if _capsule_is(capsule, b"dltensor_versioned"):
        managed = _VersionedTensor.from_address(_capsule_pointer(capsule, b"dltensor_versioned"))
        if managed.version[0] != 1:
            raise BufferError(f"DLPack {managed.version[0]} is not known")
        return managed.tensor, bool(managed.flags & _READ_ONLY)
    if _capsule_is(capsule, b"dltensor"):
        return Tensor.from_address(_capsule_pointer(capsule, b"dltensor")), False
    raise BufferError(f"{type(obj).__name__}.__dlpack__ returned no unused DLPack capsule")


# By DLPack's type code. The first few are followed by their number of bits.
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_NAMES = {6: "bool", 7: "float8_e3m4", 8: "float8_e4m3", 9: "float8_e4m3b11fnuz"}
_NAMES |= {10: "float8_e4m3fn", 11: "float8_e4m3fnuz", 12: "float8_e5m2", 13: "float8_e5m2fnuz"}
_NAMES |= {14: "float8_e8m0fnu"}


def _dtype_of(tensor: Tensor, argument: str) -> DType:
    name = _NAMES.get(tensor.kind) or f"{_KINDS.get(tensor.kind, 'unknown')}{tensor.bits}"
    try:
        dtype = dtype_named(name)
    except TypeError:
        dtype = None
    if dtype is None or 8 * dtype.itemsize != tensor.bits or tensor.lanes != 1:
        raise TypeError(
            f"{argument} has DLPack type {tensor.kind} of {tensor.bits} bits and {tensor.lanes} "
            "lanes, for which there is no dtype; pass a view of it as bytes"
        )
    return dtype


def view_of_exporter(x: Any, argument: str) -> Array:
    """Over the host memory that `x.__dlpack__` gives."""
    try:
        capsule = x.__dlpack__(max_version=(1, 0))
    except TypeError:  # It is older than that keyword.
        capsule = x.__dlpack__()
    tensor, is_read_only = open_capsule(capsule, x)
    dtype, shape = _dtype_of(tensor, argument), tuple(tensor.shape[: tensor.ndim])
    if 0 in shape:
        return np.empty(shape, dtype)
    if not tensor.data:
        raise ValueError(f"{argument} has shape {list(shape)}, and no memory")
    steps = tensor.strides[: tensor.ndim] if tensor.strides else None
    interface = {
        "version": 3,
        "data": (tensor.data + tensor.byte_offset, is_read_only),
        "shape": shape,
        "strides": tuple(step * dtype.itemsize for step in steps) if steps else None,
        "typestr": f"|V{dtype.itemsize}",
    }
    owner = SimpleNamespace(__array_interface__=interface, capsule=capsule, exporter=x)
    return np.asarray(owner).view(dtype)
