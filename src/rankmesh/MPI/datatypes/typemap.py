"""Type maps: a signature, a layout and bounds, and the arithmetic of MPI's type constructors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from rankmesh.deferred import np
from rankmesh.MPI import constants as c
from rankmesh.MPI.datatypes.layout import EMPTY, Layout, ramps
from rankmesh.MPI.datatypes.signature import Signature
from rankmesh.MPI.exceptions import MPIException


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        raise MPIException(c.ERR_ARG, complaint)


def require_count(count: int) -> None:
    if count < 0:
        raise MPIException(c.ERR_COUNT, f"a count or block length is negative: {count}")


def _fastest_first(ndim: int, order: int) -> range:
    _require(ndim > 0, "an array type needs at least one dimension")
    _require(order in (c.ORDER_C, c.ORDER_F), f"order is ORDER_C or ORDER_FORTRAN, not {order}")
    return range(ndim) if order == c.ORDER_F else range(ndim)[::-1]


def _block_length(gsize: int, distrib: int, darg: int, psize: int) -> int:
    """How many consecutive indices of an axis a process is dealt at a time."""
    _require(gsize > 0 and psize > 0, f"cannot deal {gsize} indices to {psize} processes")
    if distrib == c.DISTRIBUTE_NONE:
        _require(psize == 1, f"an axis that is not distributed has 1 process, not {psize}")
        return gsize
    _require(distrib in (c.DISTRIBUTE_BLOCK, c.DISTRIBUTE_CYCLIC), f"no distribution is {distrib}")
    least = 1 if distrib == c.DISTRIBUTE_CYCLIC else -(-gsize // psize)
    if darg == c.DISTRIBUTE_DFLT_DARG:
        return least
    _require(darg >= least, f"blocks of {darg} are too short: this axis needs at least {least}")
    return darg


class Typemap(NamedTuple):
    """Where the standard leaves bounds open (empty blocks, padding), they are MPICH's."""

    signature: Signature
    layout: Layout
    lb: int
    extent: int
    alignment: int

    def items(self, count: int) -> Layout:
        """The layout of a message of `count` items."""
        return self.layout.repeated(count, self.extent)

    def resized(self, lb: int, extent: int) -> Typemap:
        return Typemap(self.signature, self.layout, lb, extent, self.alignment)

    def shifted(self, distance: int) -> Typemap:
        return self._replace(layout=self.layout.shifted(distance), lb=self.lb + distance)

    def repeated(self, count: int, stride: int) -> Typemap:
        require_count(count)
        if count == 0:
            return Typemap(self.signature.repeated(0), EMPTY, 0, 0, 1)
        reach = (count - 1) * stride
        return Typemap(
            self.signature.repeated(count),
            self.layout.repeated(count, stride),
            self.lb + min(reach, 0),
            self.extent + abs(reach),
            self.alignment,
        )

    def contiguous(self, count: int) -> Typemap:
        return self.repeated(count, self.extent)

    def vector(self, count: int, blocklength: int, stride: int) -> Typemap:
        """`stride` is in bytes."""
        return self.contiguous(blocklength).repeated(
            count if blocklength else min(count, 0), stride
        )

    def indexed(self, blocklengths: Sequence[int], offsets: Sequence[int], unit: int) -> Typemap:
        """`offsets` are in multiples of `unit` bytes."""
        counts, starts = np.array(blocklengths, np.int64), np.array(offsets, np.int64) * unit
        require_count(int(counts.min(initial=0)))
        counts, starts = counts[counts > 0], starts[counts > 0]
        if not len(counts):
            return self.contiguous(0)
        item = self.layout
        if (counts == counts[0]).all():
            layout = self.items(int(counts[0])).placed_at(starts)
        elif item.is_contiguous and 0 < item.cell_size == self.extent:
            layout = Layout.of_runs(starts + item.offset, counts * self.extent)
        else:
            layout = item.placed_at(np.repeat(starts, counts) + ramps(counts) * self.extent)
        ends = np.concatenate([starts, starts + (counts - 1) * self.extent])
        low, high = int(ends.min()), int(ends.max())
        signature = self.signature.repeated(int(counts.sum()))
        return Typemap(signature, layout, self.lb + low, self.extent + high - low, self.alignment)

    @staticmethod
    def joined(parts: Sequence[Typemap], *, padded: bool = False) -> Typemap:
        """The parts in order. If `padded`, the extent is rounded up as that of a C struct is."""
        lb = min((part.lb for part in parts), default=0)
        extent = max((part.lb + part.extent for part in parts), default=0) - lb
        alignment = max((part.alignment for part in parts), default=1)
        return Typemap(
            Signature.joined([part.signature for part in parts]),
            Layout.joined([part.layout for part in parts]),
            lb,
            extent + -extent % alignment if padded else extent,
            alignment,
        )

    def subarray(
        self, sizes: Sequence[int], subsizes: Sequence[int], starts: Sequence[int], order: int
    ) -> Typemap:
        result = self
        for axis in _fastest_first(len(sizes), order):
            size, count, start = sizes[axis], subsizes[axis], starts[axis]
            _require(
                0 <= start <= start + count <= size,
                f"{count} indices from {start} do not fit in the {size} of axis {axis}",
            )
            stride = result.extent
            result = result.contiguous(count).shifted(start * stride).resized(0, size * stride)
        return result

    def darray(
        self,
        size: int,
        rank: int,
        gsizes: Sequence[int],
        distribs: Sequence[int],
        dargs: Sequence[int],
        psizes: Sequence[int],
        order: int,
    ) -> Typemap:
        _require(0 <= rank < size, f"there is no rank {rank} among {size} processes")
        _require(math.prod(psizes) == size, f"a grid of {psizes} does not have {size} processes")
        result = self
        for axis in _fastest_first(len(gsizes), order):
            gsize, psize, stride = gsizes[axis], psizes[axis], result.extent
            length = _block_length(gsize, distribs[axis], dargs[axis], psize)
            # The grid of processes is in C order, whatever the order of the array.
            first = rank // math.prod(psizes[axis + 1 :]) % psize * length
            period = length * psize
            rounds, left = divmod(max(gsize - first, 0), period)
            if left >= length:
                rounds, left = rounds + 1, 0
            whole_blocks = result.vector(rounds, length, period * stride)
            last_block = result.contiguous(left).shifted(rounds * period * stride)
            result = Typemap.joined([whole_blocks, last_block])
            result = result.shifted(first * stride).resized(0, gsize * stride)
        return result
