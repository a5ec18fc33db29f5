"""Checks of single arguments. Each error names the argument, the value and what is allowed."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum
from typing import TYPE_CHECKING, Any, Final

from rankmesh.buffers.buffer import Buffer
from rankmesh.buffers.dtypes import DType, dtype_named
from rankmesh.deferred import np
from rankmesh.engines.contract import WILDCARD
from rankmesh.geometry import integer

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

_TAG_LIMIT = 2**63 - 1
_MOST_AXES = 64


class Wildcard(Enum):
    ANY = "ANY"

    def __repr__(self) -> str:
        return "rankmesh.ANY"


ANY: Final = Wildcard.ANY
"""As a source or a tag, matches any."""


def rank_in(size: int, value: object, argument: str) -> int:
    rank = integer(argument, value)
    if not 0 <= rank < size:
        raise ValueError(f"{argument} must be a rank from 0 to {size - 1}, not {rank}")
    return rank


def tag_of(value: object, wildcard: bool) -> int:
    if wildcard and value is ANY:
        return WILDCARD
    tag = integer("tag", value)
    if not 0 <= tag < _TAG_LIMIT:
        raise ValueError(f"tag must be from 0 to 2**63 - 2{', or rm.ANY' * wildcard}, not {tag}")
    return tag


def axis_of(array: Buffer | None, value: object, argument: str) -> int:
    """Counted from the front, unless this rank has no array to count from the back of."""
    axis = integer(argument, value)
    ndim = array.array.ndim if array else _MOST_AXES
    if ndim == 0:
        raise ValueError(f"a 0-d array has no {argument} {axis} to cut along")
    if not -ndim <= axis < ndim:
        raise ValueError(f"{argument} must be from {-ndim} to {ndim - 1}, not {axis}")
    return axis % ndim if array else axis


def flag(value: object, argument: str) -> bool:
    if not isinstance(value, int | np.bool | np.integer) or value not in (0, 1):
        raise TypeError(f"{argument} must be True or False, not {value!r}")
    return bool(value)


def listed(
    values: object, argument: str, length: int | None = None, per: str = "rank"
) -> list[Any]:
    if not isinstance(values, Iterable) or isinstance(values, str | bytes | dict | set):
        raise TypeError(f"{argument} must be a sequence, not {values!r:.80}")
    items = list(values)
    if length not in (None, len(items)):
        raise ValueError(f"{argument} has {len(items)} items, and needs one per {per}: {length}")
    return items


def ranks_in(size: int, values: object, argument: str) -> list[int]:
    return [rank_in(size, each, f"each of {argument}") for each in listed(values, argument)]


def counts_of(values: object, size: int, argument: str) -> list[int]:
    counts = [integer(f"each of {argument}", each) for each in listed(values, argument, size)]
    if min(counts) < 0 or sum(counts) >= 2**63:
        raise ValueError(f"{argument} must be lengths of 0 or more, not {counts}")
    return counts


def shape_and_dtype(shape: int | Iterable[int], dtype: DTypeLike) -> tuple[tuple[int, ...], DType]:
    """Of an array that is to be made in shared memory."""
    extents = shape if isinstance(shape, Iterable) else [shape]
    lengths = tuple(integer("each extent of shape", extent) for extent in extents)
    if any(length < 0 for length in lengths):
        raise ValueError(f"shape must not have negative extents, and is {lengths}")
    dtype = dtype_named(dtype) if isinstance(dtype, str) else np.dtype(dtype)
    if dtype.hasobject:
        raise TypeError(f"dtype must hold data and not references, and is {dtype}")
    return lengths, dtype
