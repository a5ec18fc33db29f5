"""The transform along an axis that stays cut.

A line of length `rows * columns` is taken as a matrix in C order. The four steps transform its
columns, multiply by the twiddle factors, transpose, and transform its rows. That leaves the
spectrum in the matrix in Fortran order. A length without two large factors becomes a convolution
of a length that has them, by Bluestein's method.

Here the lines run along the first axis, so a matrix has the first two.
"""

import math
from typing import Any

import numpy as np

from rankmesh.array.distribution import Cuts, Distribution, Shape
from rankmesh.array.fft.passes import Pass, dtype_after, run_locally
from rankmesh.array.flat import reshaped
from rankmesh.array.shards import Shard, allocate, move, moved_to
from rankmesh.buffers.dtypes import Array, DType


def transform_cut_axis(source: Shard, step: Pass, cuts: Cuts, tag: int) -> Shard:
    order = [step.axis, *(axis for axis in range(len(source.shape)) if axis != step.axis)]
    lines, n = source.transpose(order), step.n
    dtype = dtype_after(source.dtype, [step])
    work = _Work(lines, cuts, np.result_type(dtype, np.complex64), tag)
    if step.gives_real:
        lines = work.folded(lines, n, is_conjugate=step.kind == "hfft")
    is_backward = step.kind in ("ifft", "ihfft", "irfft", "hfft")
    # Each side must give every rank a few lines, or some would have far more than their share.
    rows = _middle_factor(n)
    if rows >= 4 * work.pieces:
        matrix = work.four_steps(work.matrix_of(lines, n, (rows, n // rows)), is_backward)
    else:
        matrix = work.bluestein(lines, n, is_backward)
    del lines
    if step.gives_real:
        matrix = matrix._replace(local=matrix.local.real)
    result = work.lines_of(matrix, step.length)
    if step.norm == "ortho" or (step.norm == "forward") != step.is_inverse:
        divisor = work.precise.type(n).real
        result.local[...] /= np.sqrt(divisor) if step.norm == "ortho" else divisor
    result = result._replace(local=result.local.astype(dtype, copy=False))
    return result.transpose(np.argsort(order).tolist())


def _middle_factor(n: int) -> int:
    """The largest that is at most the square root."""
    candidates = np.arange(1, math.isqrt(n) + 1)
    return int(candidates[n % candidates == 0][-1])


class _Work:
    def __init__(self, lines: Shard, cuts: Cuts, dtype: DType, tag: int) -> None:
        self._ranks, self._batch, self._names = lines.ranks, lines.shape[1:], list(cuts)
        self._dtype, self._tag = dtype, tag
        self.precise = np.result_type(dtype, np.complex128)  # Of the roots of unity.
        self.pieces, _ = self._ranks.pieces_along(dict.fromkeys(cuts, 0), 0)

    def _layout(self, front: Shape, axis: int) -> Distribution:
        return self._ranks.distribute((*front, *self._batch), dict.fromkeys(self._names, axis))

    def _resized(self, lines: Shard, kept: int, length: int) -> Shard:
        """A copy of at most `kept` elements of each line, and zeros after them."""
        target = allocate(self._ranks, self._layout((length,), 0), self._dtype)
        kept = min(kept, lines.shape[0])
        move(target.view(slice(kept)), lines.view(slice(kept)), self._tag)
        target.view(slice(kept, None)).local[...] = 0
        return target

    def folded(self, half: Shard, n: int, is_conjugate: bool) -> Shard:
        """Half a Hermitian spectrum, such that its backward transform has the right real part."""
        lines = self._resized(half, n // 2 + 1, n)
        lines.view(slice(1, (n + 1) // 2)).local[...] *= 2
        for unpaired in (slice(1), slice(n // 2, n // 2 + 1 - n % 2)):
            lines.view(unpaired).local.imag = 0
        if is_conjugate:
            np.conjugate(lines.local, out=lines.local)
        return lines

    def matrix_of(self, lines: Shard, n: int, sides: Shape) -> Shard:
        """A new one with whole columns, of the lines' first `n` elements."""
        if not lines.shape[0] == n == math.prod(sides):
            lines = self._resized(lines, n, math.prod(sides))
        matrix = reshaped(lines, self._layout(sides, 1), self._tag)
        return matrix._replace(local=matrix.local.astype(self._dtype, copy=False))

    def lines_of(self, matrix: Shard, length: int) -> Shard:
        total = math.prod(matrix.shape[:2])
        lines = reshaped(matrix, self._layout((total,), 0), self._tag)
        if length == total:
            return lines
        return moved_to(lines.view(slice(length)), self._layout((length,), 0), self._tag)

    def four_steps(self, matrix: Shard, is_backward: bool) -> Shard:
        """It overwrites the matrix. The result is in C order and has whole columns again."""

        def along(axis: int, shard: Shard) -> Shard:
            if not shard.is_filled:
                return shard
            kind, norm = ("ifft", "forward") if is_backward else ("fft", "backward")
            step = Pass(kind, axis, shard.shape[axis], norm)
            return shard._replace(local=run_locally(shard.local, [step], True))

        matrix = along(0, matrix)
        self._twiddle(matrix, is_backward)
        matrix = along(1, moved_to(matrix, self._layout(matrix.shape[:2], 0), self._tag))
        return matrix.transpose([1, 0, *range(2, len(matrix.shape))])

    def _roots(self, powers: Array, n: int, is_backward: bool) -> Array:
        """Of the nth root of unity, with axes added for the batch."""
        turn = 8 * np.arctan(self.precise.type(1).real) * (1 if is_backward else -1)
        roots: Array = np.exp(1j * (powers * (turn / n)))
        return roots.reshape(*powers.shape, *[1] * len(self._batch))

    def _twiddle(self, matrix: Shard, is_backward: bool) -> None:
        """A band's factors are those of the first band times one row, which saves most sines."""
        rows, n = matrix.shape[0], math.prod(matrix.shape[:2])
        own = matrix.distribution.box(self._ranks.rank)[1]
        columns, height = np.arange(own.start, own.stop), math.isqrt(rows)
        first = self._roots(np.outer(np.arange(height), columns), n, is_backward)
        for start in range(0, rows, height):
            band = matrix.local[start : start + height]
            band *= first[: len(band)] * self._roots(start * columns, n, is_backward)

    def bluestein(self, lines: Shard, n: int, is_backward: bool) -> Shard:
        """Since 2jk = j² + k² - (k - j)², the transform is a convolution between two chirps."""
        from scipy.fft import next_fast_len

        rows = next_fast_len(math.isqrt(2 * n) + 1)
        sides = rows, next_fast_len(-(-2 * n // rows))
        total = math.prod(sides)

        def times_chirp(matrix: Shard, is_kernel: bool = False) -> Shard:
            own = matrix.distribution.box(self._ranks.rank)[1]
            columns, height = np.arange(own.start, own.stop), math.isqrt(rows)
            for start in range(0, rows, height):
                band = matrix.local[start : start + height]
                index = np.add.outer((start + np.arange(len(band))) * sides[1], columns)
                if is_kernel:
                    index = np.minimum(index, total - index)
                if index.min(initial=n) < n:  # What lies beyond is zero, or is dropped.
                    band *= self._roots(_square_mod(index, 2 * n), 2 * n, is_backward != is_kernel)
            return matrix

        signal = self.four_steps(times_chirp(self.matrix_of(lines, n, sides)), False)
        kernel = allocate(self._ranks, self._layout(sides, 1), self._dtype)
        kernel.local[...] = 1 / self.precise.type(total)
        signal.local[...] *= self.four_steps(times_chirp(kernel, True), False).local
        del kernel
        return times_chirp(self.four_steps(signal, True))


def _square_mod(index: Array, modulus: int) -> Any:
    """The squares may pass 64 bits, but their difference from a near multiple does not."""
    return (index * index - (index * (index / modulus)).astype(np.int64) * modulus) % modulus
