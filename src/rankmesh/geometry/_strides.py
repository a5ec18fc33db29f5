"""Row-major arithmetic. A *position* is the flat index of a point in a box of given extents."""

from collections.abc import Collection, Iterable, Sequence


def strides(extents: Sequence[int]) -> list[int]:
    """How far the position moves for one step along each axis."""
    result = [1] * len(extents)
    for axis in range(len(extents) - 1, 0, -1):
        result[axis - 1] = result[axis] * extents[axis]
    return result


def ravel(coords: Iterable[int], extents: Iterable[int]) -> int:
    """The position of the point at `coords`."""
    position = 0
    for coord, extent in zip(coords, extents, strict=True):
        position = position * extent + coord
    return position


def unravel(position: int, extents: Sequence[int]) -> list[int]:
    """The coordinates of the point at `position`."""
    coords = [0] * len(extents)
    for axis in reversed(range(len(extents))):
        position, coords[axis] = divmod(position, extents[axis])
    return coords


def slab(position: int, extents: Sequence[int], axes: Collection[int]) -> list[int]:
    """The positions that differ from `position` only along `axes`, in increasing order."""
    steps = strides(extents)
    found = [position - sum(position // steps[a] % extents[a] * steps[a] for a in axes)]
    for axis in sorted(axes):
        offsets = range(0, extents[axis] * steps[axis], steps[axis])
        found = [start + offset for start in found for offset in offsets]
    return found
