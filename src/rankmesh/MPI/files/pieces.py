"""Cutting layouts into *pieces*, which are layouts too, without listing their runs.

A *position* counts the bytes that a layout covers, in their order. An *offset* is a place in the
file or in memory. A layout *ascends* if each of its bytes lies behind the one before.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence

from rankmesh.deferred import np
from rankmesh.MPI.datatypes.layout import Array, Layout, Offsets, Runs

Pieces = Sequence[Layout]

_LONGEST_ELEMENT = 1 << 12
_positions: weakref.WeakKeyDictionary[Runs, Offsets] = weakref.WeakKeyDictionary()


def _positions_of(runs: Runs) -> Offsets:
    """That of each run's first byte."""
    if (found := _positions.get(runs)) is None:
        found = _positions[runs] = np.cumsum(runs.lengths) - runs.lengths
    return found


def between(layout: Layout, start: int, end: int) -> list[Layout]:
    """The pieces that cover the positions from `start` to `end`, in order."""
    if start >= end:
        return []
    offset, _, dims, runs = layout
    if not dims and runs is None:
        return [Layout(offset + start, end - start)]
    if end - start == layout.size:
        return [layout]
    if not dims:
        assert runs is not None
        return [_some_runs(offset, runs, start, end)]
    stride, row = dims[0][1], Layout(offset, layout.cell_size, dims[1:], runs)
    size = row.size
    (first, skipped), (last, rest) = divmod(start, size), divmod(end, size)
    if first == last:
        return between(row.shifted(first * stride), skipped, rest)
    pieces = []
    if skipped:
        pieces += between(row.shifted(first * stride), skipped, size)
        first += 1
    if first < last:
        pieces.append(row.shifted(first * stride).repeated(last - first, stride))
    return pieces + between(row.shifted(last * stride), 0, rest)


def _some_runs(offset: int, runs: Runs, start: int, end: int) -> Layout:
    positions = _positions_of(runs)
    first, last = positions.searchsorted((start, end - 1), "right") - 1
    starts, lengths = runs.starts[first : last + 1].copy(), runs.lengths[first : last + 1].copy()
    lengths[-1] = end - positions[last]
    starts[0] += start - positions[first]
    lengths[0] -= start - positions[first]
    lowest = int(starts.min())
    return Layout(offset + lowest, end - start, (), Runs(starts - lowest, lengths))


def offset_at(layout: Layout, position: int) -> int:
    return between(layout, position, position + 1)[0].offset


def position_at(layout: Layout, offset: int) -> int:
    """How many bytes of an ascending layout lie before `offset`."""
    position, size, distance = 0, layout.size, offset - layout.offset
    if distance <= 0:
        return 0
    for count, stride in layout.dims:
        size //= count
        rows = min(distance // stride, count - 1) if stride else count - 1
        position, distance = position + rows * size, distance - rows * stride
    if (runs := layout.runs) is None:
        return position + min(distance, size)
    run = runs.starts.searchsorted(distance, "right") - 1
    inside = min(distance - runs.starts[run], runs.lengths[run])
    return position + int(_positions_of(runs)[run] + inside)


def ascends(layout: Layout, *, overlapping: bool = False) -> bool:
    """With `overlapping`, a run may also start inside the one before it."""
    reach = 0 if overlapping else layout.cell_size
    if (runs := layout.runs) is not None:
        if (np.diff(runs.starts) < (0 if overlapping else runs.lengths[:-1])).any():
            return False
        reach = int(runs.starts[-1]) if overlapping else runs.span
    for count, stride in reversed(layout.dims):
        if stride < reach:
            return False
        reach += (count - 1) * stride
    return True


def bounds(pieces: Pieces) -> tuple[int, int]:
    lows, highs = zip(*map(Layout.bounds, pieces), strict=True)
    return min(lows), max(highs)


def size_of(pieces: Pieces) -> int:
    return sum(piece.size for piece in pieces)


def count_runs(pieces: Pieces) -> int:
    return sum(
        piece.size // piece.cell_size * (len(piece.runs.starts) if piece.runs else 1)
        for piece in pieces
    )


def list_runs(pieces: Pieces) -> tuple[Offsets, Offsets]:
    """Their offsets and their lengths."""
    starts, lengths = zip(*(piece._all_runs() for piece in pieces), strict=True)
    return np.concatenate(starts), np.concatenate(lengths)


def _cells(piece: Layout, memory: Array, origin: int) -> Array:
    """A strided piece as an array. NumPy moves one wide element faster than a short row."""
    size = piece.cell_size
    width = size if size <= _LONGEST_ELEMENT else 1
    return piece.view(memory, origin, np.dtype(f"u{width}" if 8 % width == 0 else f"V{width}"))


def gather(pieces: Pieces, memory: Array, origin: int, packed: Array) -> None:
    """Fills `packed`. The pieces' offsets count from the byte `origin` of `memory`."""
    end = 0
    for piece in pieces:
        part = packed[end : (end := end + piece.size)]
        if piece.runs is None:
            cells = _cells(piece, memory, origin)
            part.view(cells.dtype).reshape(cells.shape)[...] = cells
        else:
            part[:] = piece.gather(memory, origin)


def scatter(pieces: Pieces, memory: Array, origin: int, packed: Array) -> None:
    end = 0
    for piece in pieces:
        part = packed[end : (end := end + piece.size)]
        if piece.runs is None:
            cells = _cells(piece, memory, origin)
            cells[...] = part.view(cells.dtype).reshape(cells.shape)
        else:
            piece.scatter(memory, origin, part)


def leave_holes(pieces: Pieces, low: int, high: int) -> bool:
    """Whether a byte from `low` to `high` is in none of them.

    Their sizes alone do not tell, since the pieces of two ranks may overlap.
    """
    if size_of(pieces) < high - low:
        return True
    unit = math.gcd(*(_unit_of(piece.shifted(-low)) for piece in pieces))
    covered = np.zeros((high - low) // unit, np.uint8)
    ones = np.ones_like(covered)
    for offset, size, dims, runs in pieces:
        scaled = Layout(
            (offset - low) // unit,
            size // unit,
            tuple((count, stride // unit) for count, stride in dims),
            runs and Runs(runs.starts // unit, runs.lengths // unit),
        )
        scatter([scaled], covered, 0, ones)
    return bool(np.count_nonzero(covered) < len(covered))


def _unit_of(piece: Layout) -> int:
    """What all of its offsets and lengths are multiples of."""
    unit = math.gcd(piece.offset, piece.cell_size, *(stride for _, stride in piece.dims))
    return math.gcd(unit, piece.runs.words[0].itemsize) if piece.runs else unit
