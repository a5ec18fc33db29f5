"""A pass is the transform of all lines along one axis. Every function is a few passes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rankmesh.array.distribution import Shape
from rankmesh.buffers.dtypes import Array, DType


class Pass(NamedTuple):
    kind: str  # The name of the function in `np.fft`.
    axis: int
    n: int
    norm: Any

    @property
    def takes_real(self) -> bool:
        return self.kind in ("rfft", "ihfft")

    @property
    def gives_real(self) -> bool:
        return self.kind in ("irfft", "hfft")

    @property
    def is_inverse(self) -> bool:
        return self.kind.startswith("i")

    @property
    def length(self) -> int:
        """Of the lines that it gives."""
        return self.n // 2 + 1 if self.takes_real else self.n

    def may_precede(self, other: "Pass") -> bool:
        """Whether it gives the same if it runs before a pass that was to come first."""
        return not (self.axis == other.axis or self.gives_real or other.takes_real)


def shape_after(shape: Shape, passes: Sequence[Pass]) -> Shape:
    lengths = {each.axis: each.length for each in passes}
    return tuple(lengths.get(axis, extent) for axis, extent in enumerate(shape))


def dtype_after(dtype: DType, passes: Sequence[Pass]) -> DType:
    """NumPy says, and refuses what it does not take."""
    for each in passes:
        dtype = getattr(np.fft, each.kind)(np.zeros(2, dtype), norm=each.norm).dtype
    return dtype


def ready_among(passes: Sequence[Pass], whole_axes: Sequence[int]) -> tuple[list[Pass], list[Pass]]:
    """Those that can run while just these axes are whole, and those that must wait."""
    ready: list[Pass] = []
    waiting: list[Pass] = []
    for each in passes:
        can_run = each.axis in whole_axes and all(map(each.may_precede, waiting))
        (ready if can_run else waiting).append(each)
    return ready, waiting


def run_locally(block: Array, passes: Sequence[Pass], may_overwrite: bool) -> Array:
    import scipy.fft  # Several times as fast as NumPy's in single precision.

    dtype = dtype_after(block.dtype, passes)
    for kind, axis, n, norm in passes:
        block = getattr(scipy.fft, kind)(block, n, axis, norm, may_overwrite)
        may_overwrite = True
    return block.astype(dtype, copy=False)
