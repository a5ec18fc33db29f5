"""The renumbering that refactoring puts between a layout and the one it came from.

Both layouts number their points row-major; those numbers are *old* and *new positions*. Refactoring
moves the merged axes next to each other, which is a transposition, and there they form one
*merged index*. Cutting that index into new axes moves nothing, so it needs no arithmetic here.
"""

import math
from collections.abc import Sequence

from rankmesh.geometry import _strides


class Recut:
    """Maps positions both ways, at a cost that does not grow with the number of ranks."""

    def __init__(
        self,
        extents: Sequence[int],
        before: Sequence[int],
        merged: Sequence[int],
        after: Sequence[int],
        members: Sequence[int] = (),
    ) -> None:
        """Reorder the axes of a box of `extents` as `before`, `merged`, `after`.

        `members` are the ranks of one group over the merged axes, in row-major order. If they do
        not increase, the merged index is permuted so that they do.
        """
        order = [*before, *merged, *after]
        old = _strides.strides(extents)
        new = _strides.strides([extents[axis] for axis in order])
        self._moves = [
            (extents[axis], old[axis], stride)
            for axis, stride in zip(order, new, strict=True)
            if extents[axis] > 1 and old[axis] != stride
        ]
        self._merged_extent = math.prod(extents[axis] for axis in merged)
        self._merged_stride = math.prod(extents[axis] for axis in after)
        self._to_old: list[int] = []
        self._to_new: list[int] = []
        if list(members) != sorted(members):
            self._to_old = _argsort(members)
            self._to_new = _argsort(self._to_old)

    @property
    def is_identity(self) -> bool:
        """Whether every point keeps its position."""
        return not self._moves and not self._to_old

    def new_position(self, position: int) -> int:
        """The new position of an old one."""
        position += sum(position // old % extent * (new - old) for extent, old, new in self._moves)
        return self._permute(position, self._to_new) if self._to_new else position

    def old_positions(self, positions: list[int]) -> list[int]:
        """The old position of each new one."""
        if self._to_old:
            positions = [self._permute(position, self._to_old) for position in positions]
        result = positions
        for extent, old, new in self._moves:
            result = [
                moved + position // new % extent * (old - new)
                for moved, position in zip(result, positions, strict=True)
            ]
        return result

    def _permute(self, position: int, table: list[int]) -> int:
        index = position // self._merged_stride % self._merged_extent
        return position + (table[index] - index) * self._merged_stride


def _argsort(values: Sequence[int]) -> list[int]:
    return sorted(range(len(values)), key=values.__getitem__)
