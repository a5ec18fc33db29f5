"""The class `MPI.buffer`. It derives from NumPy's array, so it is imported only when it is used."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankmesh.MPI.buffers.exports import export, memory_at

# Before Python 3.12 a class can only inherit the buffer protocol, and only arrays can be views.
_Exporter: Any = np.ndarray
_NO_BYTES = np.empty(0, np.uint8)


class buffer(_Exporter):  # type: ignore[misc]
    """A view of contiguous bytes.

    `release` empties it, but the memory is let go only when nothing refers to the buffer, so
    that arrays made from it never dangle.
    """

    __module__ = "rankmesh.MPI.buffers.addresses"  # Where pickles look for it.

    obj: object = None
    format = "B"
    _released = False
    _bare_address: int | None = None  # From `fromaddress`, whose length bounds no datatype.

    def __new__(cls, buf: object = _NO_BYTES, /) -> buffer:
        return cls._over(export(buf, False).memory, None if buf is _NO_BYTES else buf)

    @staticmethod
    def _over(data: NDArray[np.uint8], obj: object = None) -> buffer:
        view: buffer = _Exporter.view(data, buffer)
        view.obj = obj.obj if isinstance(obj, buffer) else obj
        view._bare_address = obj._bare_address if isinstance(obj, buffer) else None
        return view

    @staticmethod
    def allocate(nbytes: int, clear: bool = False) -> buffer:
        return buffer((np.zeros if clear else np.empty)(operator.index(nbytes), np.uint8))

    @staticmethod
    def frombuffer(obj: object, readonly: bool = False) -> buffer:
        view = buffer._over(export(obj, not readonly).memory, obj)
        return view.toreadonly() if readonly else view

    @staticmethod
    def fromaddress(address: int, nbytes: int, readonly: bool = False) -> buffer:
        address, nbytes = operator.index(address), operator.index(nbytes)
        if nbytes < 0 or (nbytes and not address):
            raise ValueError(f"there are no {nbytes} bytes at address {address}")
        view = buffer._over(memory_at(address, nbytes, bool(readonly)))
        view._bare_address = address
        return view

    def __array__(self, *args: object, **kwargs: object) -> NDArray[np.uint8]:
        return _NO_BYTES if self._released else np.asarray(self)

    @property
    def address(self) -> int:
        if self._bare_address is not None:
            return self._bare_address
        data = self.__array__()
        return 0 if self.obj is None and not len(data) else int(data.ctypes.data)

    @property
    def nbytes(self) -> int:
        return len(self)

    @property
    def readonly(self) -> bool:
        return not self.__array__().flags.writeable

    def cast(self, format: Any, shape: list[int] | tuple[int, ...] | None = None) -> memoryview:
        view = self.__array__().data
        cast: memoryview = view.cast(format) if shape is None else view.cast(format, shape)
        return cast

    def tobytes(self, order: str | None = None) -> bytes:
        return self.__array__().tobytes()

    def toreadonly(self) -> buffer:
        data = self.__array__().view()
        data.flags.writeable = False
        return self._over(data, self)

    def release(self) -> None:
        self._released, self.obj, self._bare_address = True, None, None

    def _part(self, item: slice) -> NDArray[np.uint8]:
        if item.step not in (None, 1):
            raise IndexError("a slice of a buffer cannot have a step")
        return self.__array__()[item]

    def __len__(self) -> int:
        return len(self.__array__())

    def __getitem__(self, item: int | slice) -> Any:
        if isinstance(item, slice):
            part = self._over(self._part(item), self)
            if part._bare_address is not None:
                part._bare_address += item.indices(len(self))[0]
            return part
        return self.__array__().data[operator.index(item)]

    def __setitem__(self, item: int | slice, value: Any) -> None:
        if self.readonly:
            raise TypeError("this buffer is read-only")
        if not isinstance(item, slice):
            self.__array__().data[operator.index(item)] = value
        elif isinstance(value, int):
            self._part(item).fill(value)
        else:
            self._part(item).data[:] = export(value, False).memory.data

    def __delitem__(self, item: object) -> None:
        raise NotImplementedError("bytes cannot be deleted from a buffer")

    def __bool__(self) -> bool:
        return len(self) > 0

    def __repr__(self) -> str:
        return f"<MPI.buffer of {len(self)} bytes at {self.address:#x}>"

    __str__ = __repr__
    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__
