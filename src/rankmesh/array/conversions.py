"""A sharded array's methods that give a Python number, or an array of another library."""

import math
import operator
from abc import ABC, abstractmethod
from typing import Any, NoReturn

import numpy as np

from rankmesh.array.shards import Shard, gather
from rankmesh.buffers.dtypes import Array

MOST_BYTES_TO_MOVE = 2**26
_WOULD_GATHER = (
    "a sharded array does not turn into {} by itself, which would bring all of it to every rank; "
    "call its gather() if you mean to"
)


class Conversions(ABC):
    """None of these is collective if the array is replicated."""

    _shard: Shard

    @abstractmethod
    def __repr__(self) -> str: ...

    def _whole(self) -> Array:
        shard = self._shard
        whole = shard.local.view() if shard.distribution.is_replicated else gather(shard, None)
        assert whole is not None
        return whole

    def _needs_no_gather(self) -> bool:
        """A split array does not count on one rank either, so that a program runs on any number."""
        distribution = self._shard.distribution
        return not distribution.shape or (distribution.is_replicated and not distribution.cuts)

    def item(self, *index: Any) -> Any:
        """The only element, or the one at that index, as a Python scalar on every rank."""
        shape = self._shard.shape
        if index:
            place = index[0] if isinstance(index[0], tuple) else index
            if len(place) == 1 and len(shape) != 1:
                place = np.unravel_index(range(math.prod(shape))[place[0]], shape)
            return self[place].item()  # type: ignore[index]
        if any(extent != 1 for extent in shape):
            raise ValueError(f"only an array of one element has a single value, not {self!r}")
        return self._whole().item()

    def tolist(self) -> Any:
        """The whole array as nested lists, on every rank."""
        return self._whole().tolist()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self._shard.shape or self._shard.dtype.kind not in "iu":
            raise TypeError(f"only a 0-d array of integers can serve as an integer, not {self!r}")
        return operator.index(self.item())

    def __round__(self, ndigits: int | None = None) -> Any:
        if self._shard.shape:
            raise TypeError(f"round() takes a 0-d array; use np.round for {self!r}")
        value: Any = self._whole()[()]
        return round(value, ndigits)

    def __str__(self) -> str:
        return repr(self) if self._shard.shape else str(self._whole())

    def __format__(self, spec: str) -> str:
        if self._shard.shape and spec:
            raise TypeError(f"only a 0-d array takes the format {spec!r}, not {self!r}")
        return repr(self) if self._shard.shape else format(self._whole(), spec)

    def __array__(self, *args: Any, **keywords: Any) -> Array:
        if not self._needs_no_gather():
            raise TypeError(_WOULD_GATHER.format("a NumPy array"))
        whole: Array = self._whole().__array__(*args, **keywords)
        return whole

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: Any = None,
        copy: bool | None = None,
    ) -> Any:
        # Whoever names a device asks for a move, as scikit-learn does with labels and gradients.
        nbytes = math.prod(self._shard.shape) * self._shard.dtype.itemsize
        is_asked = dl_device is not None and copy is not False and nbytes <= MOST_BYTES_TO_MOVE
        if not (self._needs_no_gather() or is_asked):
            raise BufferError(_WOULD_GATHER.format("another library's array"))
        if copy is False and not self._shard.distribution.is_replicated:
            raise BufferError("copy is False, and not every rank has this element")
        given = {"max_version": max_version, "dl_device": dl_device, "copy": copy}
        # NumPy 2.0 takes none of the three.
        options: Any = {name: value for name, value in given.items() if value is not None}
        return self._whole().__dlpack__(stream=stream, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._shard.local.__dlpack_device__()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a sharded array cannot be pickled; use its gather(), or ra.save")
