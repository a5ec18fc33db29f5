"""`a.flat`: the elements by their indices in C order, with no flattened copy."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rankmesh.array.advanced_indexing.positions import counting, flatnonzero
from rankmesh.array.advanced_indexing.putting import put
from rankmesh.array.advanced_indexing.selection import as_index
from rankmesh.array.agreement import refusing
from rankmesh.array.elementwise import agree_on
from rankmesh.array.sharded import ShardedArray


class FlatView:
    def __init__(self, array: ShardedArray) -> None:
        self._array = array

    def __len__(self) -> int:
        return self._array.size

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __array__(self, *args: Any, **keywords: Any) -> Any:
        return self._array.__array__(*args, **keywords).flatten()

    def __getitem__(self, key: Any) -> Any:
        return np.take(self._array, self._positions(key))

    def __setitem__(self, key: Any, values: Any) -> None:
        put(self._array, self._positions(key), values)

    def _positions(self, key: Any) -> Any:
        ranks, key = self._array._shard.ranks, slice(None) if key is ... else key
        with refusing(ranks.comm, "flat"):
            if isinstance(key, tuple):
                raise IndexError("flat has one axis, so it takes no tuple")
            if isinstance(key, slice):
                span = range(len(self))[key]
            elif (index := ShardedArray(as_index(key, ranks))).dtype != np.bool:
                return index
            elif index.shape != (len(self),):
                raise IndexError(f"a mask of shape {index.shape} does not fit {len(self)} elements")
        if not isinstance(key, slice):
            return flatnonzero(index)
        agree_on(ranks, "flat", [self._array._shard], key=span)
        return np.add(np.multiply(counting(self._array, len(span)), span.step), span.start)
