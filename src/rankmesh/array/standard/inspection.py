"""What the namespace says about itself, and NumPy's functions that ask about an array."""

from typing import Any

import numpy as np

from rankmesh.array.device import Device, DeviceLike, read_device
from rankmesh.array.dispatch import implements
from rankmesh.array.sharded import API_VERSIONS, ShardedArray
from rankmesh.buffers.dtypes import DType

__array_api_version__ = API_VERSIONS[-1]

_DTYPES = (
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float32 float64 complex64 complex128"
)


class Info:
    """Every device has the same dtypes."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> Device:
        return Device()

    def devices(self) -> tuple[Device, ...]:
        """The world's. Any other communicator or mesh is a device too."""
        return (Device(),)

    def default_dtypes(self, *, device: DeviceLike = None) -> dict[str, DType]:
        read_device(device)
        kinds = {"real floating": float, "complex floating": complex, "integral": int}
        return {kind: np.dtype(each) for kind, each in (kinds | {"indexing": np.intp}).items()}

    def dtypes(self, *, device: DeviceLike = None, kind: Any = None) -> dict[str, DType]:
        read_device(device)
        dtypes = map(np.dtype, _DTYPES.split())
        return {each.name: each for each in dtypes if kind is None or np.isdtype(each, kind)}


def __array_namespace_info__() -> Info:
    """The standard's account of capabilities, devices and dtypes."""
    return Info()


@implements(np.shape)
def _shape(a: ShardedArray) -> tuple[int, ...]:
    return a.shape


@implements(np.ndim)
def _ndim(a: ShardedArray) -> int:
    return a.ndim


@implements(np.size)
def _size(a: ShardedArray, axis: Any = None) -> int:
    return np.size(np.broadcast_to(False, a.shape), axis)
