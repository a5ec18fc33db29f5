"""The values that `compression` takes."""

from dataclasses import dataclass
from numbers import Real
from typing import TypeAlias

from rankmesh.buffers.dtypes import DType

FORMAT_BYTES = {"float16": 2, "bfloat16": 2, "int8": 1}


@dataclass(frozen=True)
class Sparse:
    fraction: float

    def __post_init__(self) -> None:
        given: object = self.fraction
        if isinstance(given, bool) or not isinstance(given, Real):
            raise TypeError(f"fraction must be a number above 0 and at most 1, not {given!r}")
        if not 0 < float(given) <= 1:
            raise ValueError(f"fraction must be above 0 and at most 1, not {given}")
        object.__setattr__(self, "fraction", float(given))

    def _count_of(self, elements: int) -> int:
        return max(round(self.fraction * elements), 1)


class TopK(Sparse):
    """Each rank sends this fraction of each bucket: its elements of the largest magnitude."""

    __module__ = "rankmesh.gradients"


class RandomK(Sparse):
    """All ranks send the same fraction of each bucket, scattered at random.

    Elements take turns, so that none waits more than `1 / fraction` steps, rounded up.
    """

    __module__ = "rankmesh.gradients"


Compression: TypeAlias = str | TopK | RandomK | None


def is_real_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype.name == "bfloat16"


def applies_to(dtype: DType, compression: Compression) -> bool:
    if compression is None or not is_real_float(dtype):
        return False
    return not isinstance(compression, str) or FORMAT_BYTES[compression] < dtype.itemsize


def check_compression(compression: object, op: str) -> None:
    if compression is None:
        return
    is_text = isinstance(compression, str)
    if not (compression in FORMAT_BYTES if is_text else isinstance(compression, TopK | RandomK)):
        raise (ValueError if is_text else TypeError)(
            f"compression must be None, {', '.join(map(repr, FORMAT_BYTES))}, TopK(fraction) or "
            f"RandomK(fraction), not {compression!r}"
        )
    if op not in ("mean", "sum"):
        raise ValueError(f"op must be 'mean' or 'sum' with compression, not {op!r}")
