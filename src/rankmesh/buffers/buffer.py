"""A checked array as engines take it, and the description of one that travels ahead of it."""

from __future__ import annotations

import pickle
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

from rankmesh._native import Dtype
from rankmesh.buffers.array_kinds import (
    USE_OBJECT_CALLS,
    WRITABLE,
    ArrayKind,
    array_kind_of,
    view_of,
)
from rankmesh.buffers.dtypes import Array, DType, decode_dtype, encode_dtype
from rankmesh.buffers.tensors import plain_tensor
from rankmesh.deferred import np

if TYPE_CHECKING:
    from rankmesh.buffers.staging import HostCopy

_CUDA = ArrayKind.CUDA  # Quicker to look up, on a path that every call takes.


class ArraySpec(NamedTuple):
    code: Dtype
    text: bytes
    array_kind: int
    shape: tuple[int, ...]

    @property
    def dtype(self) -> DType:
        return decode_dtype(self.code, self.text)

    def __str__(self) -> str:
        if self.code is Dtype.none:
            return "None"
        return "an object" if self.code is Dtype.pickle else describe_array(self.dtype, self.shape)


class Buffer(NamedTuple):
    """Native code reads these fields by position."""

    array: Array
    code: Dtype
    text: bytes
    array_kind: int
    # For a CUDA tensor. `array` is then pinned memory, or for a lazy buffer a *meta array*,
    # which has the shape and dtype but none of the data.
    host_copy: HostCopy | None = None

    @property
    def spec(self) -> ArraySpec:
        return ArraySpec(self.code, self.text, self.array_kind, self.array.shape)

    def over(self, array: Array) -> Buffer:
        """Another array of the same dtype."""
        return Buffer(array, self.code, self.text, self.array_kind)

    def read(self) -> Buffer:
        """A CUDA tensor's buffer, with its data in host memory in place of the meta array."""
        assert self.host_copy
        return self._replace(array=self.host_copy.read().reshape(self.array.shape))

    def write_back(self, part: Any = ...) -> None:
        """Once it has been filled as an `out`, brings a CUDA tensor up to date."""
        if self.host_copy:
            self.host_copy.write_back(part)

    def apart_from(self, *outs: Buffer | None) -> Buffer:
        """Itself, or a copy if writing to one of `outs` might change it."""
        overlaps = any(out and np.may_share_memory(self.array, out.array) for out in outs)
        return self.over(self.array.copy()) if overlaps else self


def is_same_view(one: Array, other: Array) -> bool:
    return one is other or (
        np.may_share_memory(one, other) and one.__array_interface__ == other.__array_interface__
    )


def fill_start(target: Array, source: Array) -> None:
    """Copies `source`'s bytes over the first of `target`'s, both in index order."""
    if (target.shape, target.dtype) == (source.shape, source.dtype):
        target[...] = source
        return
    packed = np.ascontiguousarray(target)
    packed.reshape(-1).view(np.uint8)[: source.nbytes] = source.reshape(-1).view(np.uint8)
    if not target.flags.c_contiguous:
        target[...] = packed


def describe_array(dtype: DType, shape: tuple[int, ...]) -> str:
    return f"{dtype}{list(shape)}"


def buffer_of(array: Array, array_kind: int = ArrayKind.NUMPY) -> Buffer:
    return Buffer(array, *encode_dtype(array.dtype), array_kind)


def allocate(spec: ArraySpec) -> Buffer:
    return Buffer(np.empty(spec.shape, spec.dtype), spec.code, spec.text, spec.array_kind)


def _checked(
    x: object, array_kind: ArrayKind, argument: str, max_bytes: int, writing: bool = False
) -> Buffer:
    host_copy = None
    if array_kind is _CUDA:
        from rankmesh.buffers.staging import HostCopy

        host_copy = HostCopy(plain_tensor(x, argument, writing))
        array = host_copy.meta_array()
    else:
        array = view_of(x, array_kind, argument, writing)
    if array.dtype.hasobject:
        raise TypeError(
            f"{argument} has dtype {array.dtype}, which holds references and not data; "
            + USE_OBJECT_CALLS
        )
    if array.nbytes > max_bytes:
        raise ValueError(
            f"{argument} is {describe_array(array.dtype, array.shape)}, {array.nbytes} bytes, "
            f"and max_message_bytes allows {max_bytes}"
        )
    return Buffer(array, *encode_dtype(array.dtype), array_kind, host_copy)


def as_input(x: object, max_bytes: int, argument: str = "x", lazy: bool = False) -> Buffer:
    """A CUDA tensor is copied to the host, unless that is left for later by `lazy`."""
    buffer = _checked(x, array_kind_of(x), argument, max_bytes)
    return buffer.read() if buffer.host_copy and not lazy else buffer


def as_output(out: object, max_bytes: int, argument: str = "out", lazy: bool = False) -> Buffer:
    """Whoever has it filled calls `write_back` afterwards."""
    array_kind = array_kind_of(out)
    if array_kind not in WRITABLE:
        raise TypeError(
            f"{argument} must be a writable array, and the type {type(out).__name__} is immutable"
        )
    buffer = _checked(out, array_kind, argument, max_bytes, writing=True)
    host_copy = buffer.host_copy
    array = host_copy.layout() if host_copy else buffer.array
    if not array.flags.forc and _overlaps_itself(array):
        raise ValueError(
            f"{argument} overlaps itself (shape {array.shape}, strides {array.strides}); "
            "each of its elements needs memory of its own"
        )
    if host_copy:
        return buffer if lazy else buffer._replace(array=host_copy.reserve())
    if array.dtype.names and _is_some_fields(array):
        raise ValueError(
            f"{argument} is a view of some fields of a structured array, and whole items are "
            "written; use the whole array, or one field at a time"
        )
    if not array.flags.writeable:
        raise ValueError(f"{argument}, a {buffer.spec}, is read-only; it must be writable")
    return buffer


def _is_some_fields(array: Array) -> bool:
    own, base = set(array.dtype.names or ()), array.base
    while isinstance(base, np.ndarray):
        if base.itemsize == array.itemsize and own < set(base.dtype.names or ()):
            return True
        base = base.base
    return False


def _overlaps_itself(array: Array) -> bool:
    # Strides are the same everywhere, so if any two elements meet, so do a pair that first differ
    # along some axis with one of them at index 0.
    for _ in range(array.ndim):
        if np.shares_memory(array[:1], array[1:]):
            return True
        array = array[0, ...]
    return False


def pickle_fully(obj: object, pickler: Any = None) -> bytes:
    """Functions and classes that the other ranks may lack go by value."""
    return bytes((pickler or import_module("cloudpickle")).dumps(obj))


def oversized_pickle(nbytes: int, max_bytes: int) -> Exception:
    return ValueError(
        f"the object pickles to {nbytes} bytes, and max_message_bytes allows {max_bytes}"
    )


def pickled(obj: object) -> Buffer:
    """For the plain data that engines tell each other."""
    return Buffer(np.frombuffer(pickle.dumps(obj), np.uint8), Dtype.pickle, b"", ArrayKind.NUMPY)


def unpickled(data: Array) -> Any:
    return pickle.loads(data.data)
