"""Basic indexing, which gives each rank a view of its own block."""

import operator
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from rankmesh.array.distribution import Distribution, Shape

# An item for each axis of the array, and None for each new one.
Index: TypeAlias = tuple[int | range | None, ...]


def parse_index(key: Any, shape: Shape) -> Index:
    items = list(key) if isinstance(key, tuple) else [key]
    ellipses = [place for place, item in enumerate(items) if item is ...]
    if len(ellipses) > 1:
        raise IndexError("an index can have only one ellipsis")
    used = sum(item is not None and item is not ... for item in items)
    if used > len(shape):
        raise IndexError(f"the array has {len(shape)} axes, and {used} were indexed")
    place = ellipses[0] if ellipses else len(items)
    items[place : place + 1] = [slice(None)] * (len(shape) - used)
    axes = iter(enumerate(shape))
    return tuple(None if item is None else _parse_item(item, *next(axes)) for item in items)


def _parse_item(item: Any, axis: int, length: int) -> int | range:
    if isinstance(item, slice):
        span = range(length)[item]
        return span if len(span) > 1 else range(span[0], span[0] + 1) if span else range(0)
    if isinstance(item, bool | np.bool) or np.ndim(item) or not hasattr(item, "__index__"):
        raise TypeError(
            "a sharded array is indexed by integers, slices, None and ..., "
            f"not by {type(item).__name__}"
        )
    index = operator.index(item)
    if not -length <= index < length:
        raise IndexError(f"index {index} is out of bounds for axis {axis} with size {length}")
    return index % length


@lru_cache(maxsize=256)
def apply_index(whole: Distribution, index: Index, rank: int) -> tuple[Distribution, Any]:
    """The view's distribution, and the index that gives this rank's part of it from its block."""
    axes = iter(range(len(whole.shape)))
    olds = [None if item is None else next(axes) for item in index]
    kept = [(old, item) for old, item in zip(olds, index, strict=True) if not isinstance(item, int)]
    shape = [1 if item is None else len(item) for _, item in kept]
    view = whole.with_axes([old for old, _ in kept], shape)
    starts, stops, holds = view.starts, view.stops, whole.holds.copy()
    local: list[Any] = []
    new = 0
    for old, item in zip(olds, index, strict=True):
        if old is None or item is None:
            local.append(None)
        else:
            low, high = whole.starts[:, old], whole.stops[:, old]
            origin = int(low[rank])
            if isinstance(item, int):
                holds &= (low <= item) & (item < high)
                local.append(item - origin)
                continue
            # The positions k at which low <= start + k * step < high.
            near, far = (low, high - 1) if item.step > 0 else (high - 1, low)
            starts[:, new] = np.clip(-((item.start - near) // item.step), 0, len(item))
            stops[:, new] = np.clip((far - item.start) // item.step + 1, starts[:, new], len(item))
            local.append(_as_slice(item[starts[rank, new] : stops[rank, new]], origin))
        new += 1
    return Distribution(shape, starts, stops, holds, view.cuts), (*local, ...)


def _as_slice(span: range, origin: int) -> slice:
    if not span:
        return slice(0)
    stop = span.stop - origin
    return slice(span.start - origin, stop if stop >= 0 else None, span.step)


def _is_integer(item: Any) -> bool:
    if hasattr(item, "dtype"):
        return getattr(item, "ndim", None) == 0 and "int" in str(item.dtype)
    return hasattr(item, "__index__") and not isinstance(item, bool)


def is_basic(key: Any) -> bool:
    """Whether the key has only integers, slices, `None` and `...`, and so gives a view."""
    return all(
        type(item) in (slice, int) or item is None or item is ... or _is_integer(item)
        for item in (key if isinstance(key, tuple) else (key,))
    )
