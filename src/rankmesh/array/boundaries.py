"""Which element of an axis each cell beyond its ends stands for, by `np.pad`'s modes."""

from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

from rankmesh.core.arguments import listed

MODES = ("constant", "edge", "reflect", "symmetric", "wrap")
Sides: TypeAlias = tuple[str, str]  # The modes before an axis and after it.


class Run(NamedTuple):
    """Consecutive elements of an axis, and the cells of a padded block that stand for them."""

    start: int
    stop: int
    cells: slice


def _is_one(value: Any) -> bool:
    return isinstance(value, str) or not isinstance(value, Iterable)


def read_boundary(boundary: Any, ndim: int) -> tuple[Sides, ...]:
    given = [boundary] * ndim if _is_one(boundary) else list(boundary)
    if ndim == 1 and len(given) == 2:  # With one axis, a pair can only be its sides.
        given = [given]
    sides = [
        [each] * 2 if _is_one(each) else listed(each, "an axis's boundary", 2, "side")
        for each in listed(given, "boundary", ndim, "axis")
    ]
    if unknown := [mode for pair in sides for mode in pair if mode not in MODES]:
        raise ValueError(f"a boundary must be one of {MODES}, not {unknown[0]!r}")
    return tuple((str(before), str(after)) for before, after in sides)


def _element_for(index: int, length: int, mode: str) -> int:
    if mode == "wrap":
        return index % length
    if mode == "edge" or length == 1:
        return 0 if index < 0 else length - 1
    repeats_end = mode == "symmetric"
    period = 2 * (length - 1 + repeats_end)
    return min(index % period, period - index % period - repeats_end)


def runs_beyond(low: int, high: int, length: int, sides: Sides) -> list[Run]:
    """Of the cells from `low` to `high` that lie beyond the axis, and are not constant."""
    runs = []
    for cells, mode in zip((range(low, 0), range(length, high)), sides, strict=True):
        elements = [_element_for(i, length, mode) for i in cells if length and mode != "constant"]
        first = 0
        while first < len(elements):
            last = first
            step = -1 if elements[first + 1 : first + 2] == [elements[first] - 1] else 1
            while elements[last + 1 : last + 2] == [elements[last] + step]:
                last += 1
            near, far = cells[first] - low, cells[last] - low
            where = slice(near, far + 1) if step > 0 else slice(far, near - 1 if near else None, -1)
            least = min(elements[first], elements[last])
            runs.append(Run(least, least + last - first + 1, where))
            first = last + 1
    return runs
