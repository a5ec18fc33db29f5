"""Which bytes of memory a datatype covers, and in what order.

A layout is a *cell* that is repeated along strided *dimensions*. The cell is one *run* of bytes,
which makes the layout a strided view, or a list of runs. Repeating a layout only adds or widens a
dimension, so it takes no time or memory to speak of, whatever the count.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from rankmesh.deferred import np

if TYPE_CHECKING:
    from numpy.typing import NDArray

Array: TypeAlias = "NDArray[Any]"
Offsets: TypeAlias = "NDArray[np.int64]"

# A NumPy call costs about as much as moving this many bytes through an index.
_BYTES_WORTH_A_CALL = 512


def ramps(lengths: Offsets) -> Offsets:
    """`arange(length)` for each length, joined."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def common_step(offsets: Offsets) -> int | None:
    """The distance from each offset to the next, if it is always the same."""
    steps = np.diff(offsets)
    if not len(steps):
        return 0
    return int(steps[0]) if (steps == steps[0]).all() else None


class Runs:
    """The runs of an irregular cell. The lowest starts at 0."""

    def __init__(self, starts: Offsets, lengths: Offsets) -> None:
        self.starts, self.lengths = starts, lengths
        self.span = int((starts + lengths).max())

    @functools.cached_property
    def words(self) -> tuple[np.dtype[Any], Offsets]:
        """The widest word that all runs are made of, and the index of each word in order."""
        width = int(np.gcd.reduce(np.concatenate([self.starts, self.lengths])))
        counts = self.lengths // width
        word = np.dtype(f"u{width}" if width in (1, 2, 4, 8) else f"V{width}")
        return word, np.repeat(self.starts // width, counts) + ramps(counts)


class Layout(NamedTuple):
    """In the methods, `memory` is a contiguous array, and offsets count from its byte `origin`."""

    offset: int
    cell_size: int
    dims: tuple[tuple[int, int], ...] = ()
    """(count, stride in bytes), from the outermost to the innermost."""
    runs: Runs | None = None

    @staticmethod
    def of_runs(starts: Offsets, lengths: Offsets) -> Layout:
        """The simplest layout with these runs, of which there is one at least and none is empty."""
        first = np.flatnonzero(np.append(True, starts[1:] != starts[:-1] + lengths[:-1]))
        starts, lengths = starts[first], np.add.reduceat(lengths, first)
        step = common_step(starts)
        if step is not None and (lengths == lengths[0]).all():
            return Layout(int(starts[0]), int(lengths[0])).repeated(len(starts), step)
        lowest = int(starts.min())
        return Layout(lowest, int(lengths.sum()), (), Runs(starts - lowest, lengths))

    @staticmethod
    def joined(parts: Sequence[Layout]) -> Layout:
        parts = [part for part in parts if part.cell_size]
        if len(parts) < 2:
            return parts[0] if parts else EMPTY
        if all(part[1:] == parts[0][1:] for part in parts):
            offsets = np.array([part.offset for part in parts])
            return parts[0].shifted(-parts[0].offset).placed_at(offsets)
        starts, lengths = zip(*(part._all_runs() for part in parts), strict=True)
        return Layout.of_runs(np.concatenate(starts), np.concatenate(lengths))

    def shifted(self, distance: int) -> Layout:
        return Layout(self.offset + distance, *self[1:]) if self.cell_size else self

    def repeated(self, count: int, stride: int) -> Layout:
        offset, size, dims, runs = self
        if count == 1:
            return self
        if count == 0 or size == 0:
            return EMPTY
        if not dims and runs is None and stride == size:
            return Layout(offset, size * count)
        if dims and dims[0][0] * dims[0][1] == stride:
            return Layout(offset, size, ((count * dims[0][0], dims[0][1]), *dims[1:]), runs)
        return Layout(offset, size, ((count, stride), *dims), runs)

    def placed_at(self, offsets: Offsets) -> Layout:
        """A copy at each of one or more offsets."""
        step = common_step(offsets)
        if step is not None or not self.cell_size:
            return self.shifted(int(offsets[0])).repeated(len(offsets), step or 0)
        starts, lengths = self._all_runs()
        return Layout.of_runs(np.add.outer(offsets, starts).ravel(), np.tile(lengths, len(offsets)))

    def _all_runs(self) -> tuple[Offsets, Offsets]:
        if self.runs is None:
            starts, lengths = np.array([self.offset]), np.array([self.cell_size])
        else:
            starts, lengths = self.runs.starts + self.offset, self.runs.lengths
        for count, stride in reversed(self.dims):
            starts = np.add.outer(np.arange(count) * stride, starts).ravel()
            lengths = np.tile(lengths, count)
        return starts, lengths

    @property
    def is_contiguous(self) -> bool:
        return not self.dims and self.runs is None

    @property
    def size(self) -> int:
        return self.cell_size * math.prod(count for count, _ in self.dims)

    def bounds(self) -> tuple[int, int]:
        """The offset of the lowest byte, and that just past the highest."""
        low = self.offset
        high = low + (self.cell_size if self.runs is None else self.runs.span)
        for count, stride in self.dims:
            if stride < 0:
                low += (count - 1) * stride
            else:
                high += (count - 1) * stride
        return low, high

    def may_overlap(self) -> bool:
        """For a strided view: False if no byte is covered twice, and its dimensions nest."""
        reach = self.cell_size
        for stride, count in sorted((abs(stride), count) for count, stride in self.dims):
            if stride < reach:
                return True
            reach += (count - 1) * stride
        return False

    def _cells(self, memory: Array, origin: int, dtype: np.dtype[Any], span: int) -> Array:
        """A view whose last axis has the first `span` bytes of a cell, gaps included."""
        shape = [*(count for count, _ in self.dims), span // dtype.itemsize]
        strides = [*(stride for _, stride in self.dims), dtype.itemsize]
        return np.ndarray(shape, dtype, memory, origin + self.offset, strides)

    def view(self, memory: Array, origin: int, dtype: np.dtype[Any]) -> Array:
        """This layout, which has no list of runs, as a view of `memory`."""
        if not self.cell_size:
            return np.empty(0, dtype)
        if not self.dims:
            return np.ndarray(self.cell_size // dtype.itemsize, dtype, memory, origin + self.offset)
        cells = self._cells(memory, origin, dtype, self.cell_size)
        return cells[..., 0] if self.cell_size == dtype.itemsize else cells

    def gather(self, memory: Array, origin: int) -> Array:
        """A copy of the covered bytes, in order."""
        packed = np.empty(self.size, np.uint8)
        for cells, index, piece in self._pieces(memory, origin, packed):
            piece[...] = cells[..., index]
        return packed

    def scatter(self, memory: Array, origin: int, packed: Array) -> None:
        """Store `packed`, a contiguous array of at most `size` bytes, in the first bytes."""
        if len(packed) == self.size:
            for cells, index, piece in self._pieces(memory, origin, packed):
                cells[..., index] = piece
            return
        for part in self._prefix(len(packed)):
            part.scatter(memory, origin, packed[: part.size])
            packed = packed[part.size :]

    def _pieces(
        self, memory: Array, origin: int, packed: Array
    ) -> list[tuple[Array, slice | Offsets, Array]]:
        """Triples in which `cells[..., index]` in memory corresponds to `piece` in `packed`."""
        if not len(packed):
            return []
        runs, shape = self.runs, [*(count for count, _ in self.dims), -1]
        if runs is None:
            # NumPy moves one wide element faster than a short row of narrow ones.
            word = np.dtype(f"u{math.gcd(self.cell_size, 8)}")
            cells = self._cells(memory, origin, word, self.cell_size)
            return [(cells, slice(None), packed.view(word).reshape(shape))]
        if len(packed) < len(runs.starts) * _BYTES_WORTH_A_CALL:
            word, index = runs.words
            cells = self._cells(memory, origin, word, runs.span)
            return [(cells, index, packed.view(word).reshape(shape))]
        cells, rows = (
            self._cells(memory, origin, np.dtype(np.uint8), runs.span),
            packed.reshape(shape),
        )
        spans = np.stack([runs.starts, runs.lengths, np.cumsum(runs.lengths)], axis=1).tolist()
        return [
            (cells, slice(start, start + length), rows[..., end - length : end])
            for start, length, end in spans
        ]

    def _prefix(self, nbytes: int) -> list[Layout]:
        """Layouts that together cover the first `nbytes`, which are fewer than all."""
        if not nbytes:
            return []
        if self.dims:
            stride = self.dims[0][1]
            row = self._replace(dims=self.dims[1:])
            whole, rest = divmod(nbytes, row.size)
            return [row.repeated(whole, stride), *row.shifted(whole * stride)._prefix(rest)]
        starts, lengths = self._all_runs()
        lengths = np.minimum(lengths, nbytes - (np.cumsum(lengths) - lengths))
        return [Layout.of_runs(starts[lengths > 0], lengths[lengths > 0])]


EMPTY = Layout(0, 0)
