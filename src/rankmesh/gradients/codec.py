"""Floats in 16 or 8 bits each.

A *slice* of a bucket is cut into *blocks*, each with a scale of its own, so that neither the narrow
format's range nor a neighbour's magnitude matters. No block spans two gradients. A slice travels as
a *packet*: the scales, and then the scaled values.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from rankmesh.buffers.dtypes import Array, DType

_BLOCK = 512
_BLOCKS_PER_RUN = 64  # A run takes several passes, and should stay in the cache meanwhile.
_PACKET_ALIGNMENT = 8
_INT8_PEAK = 127
_FLOAT_PEAK_EXPONENT = 15  # float16's largest power of two.


class _Run(NamedTuple):
    elements: slice
    blocks: slice
    starts: Array
    lengths: Array


class Codec:
    """For one slice. `bounds` are where the bucket's gradients meet."""

    def __init__(self, span: range, bounds: Array, wide: DType, narrow: DType) -> None:
        self._span = slice(span.start, span.stop)
        self._wide, self._narrow = wide, narrow
        inside = bounds[(span.start < bounds) & (bounds < span.stop)] - span.start
        edges = np.union1d(np.arange(0, len(span), _BLOCK), [*inside, len(span)])
        count = len(edges) - 1
        self._runs = []
        for first, last in pairwise([*range(0, count, _BLOCKS_PER_RUN), count]):
            own = edges[first : last + 1]
            elements = slice(int(own[0]), int(own[-1]))
            self._runs.append(_Run(elements, slice(first, last), own[:-1] - own[0], np.diff(own)))
        self._scales_end = count * wide.itemsize
        self._values_end = self._scales_end + len(span) * narrow.itemsize
        self.nbytes = -(-self._values_end // _PACKET_ALIGNMENT) * _PACKET_ALIGNMENT

    def encode(self, flat: Array, packet: Array) -> None:
        """Moves the slice into the packet. What rounding leaves out stays in `flat`."""
        source, (scales, values) = flat[self._span], self._parts_of(packet)
        for elements, blocks, starts, lengths in self._runs:
            run = source[elements]
            scales[blocks] = self._scales_for(np.maximum.reduceat(np.abs(run), starts))
            factors = scales[blocks].repeat(lengths)
            scaled = run / factors
            if self._narrow == np.int8:
                values[elements] = np.rint(scaled, out=scaled)
            else:
                values[elements] = scaled
                scaled[...] = values[elements]
            run -= np.multiply(scaled, factors, out=scaled)

    def add_decoded(self, packet: Array, flat: Array) -> None:
        target, (scales, values) = flat[self._span], self._parts_of(packet)
        for elements, blocks, _, lengths in self._runs:
            run = values[elements].astype(self._wide)
            run *= scales[blocks].repeat(lengths)
            target[elements] += run

    def decode(self, packet: Array, flat: Array, divisor: int) -> None:
        target, (scales, values) = flat[self._span], self._parts_of(packet)
        for elements, blocks, _, lengths in self._runs:
            run = target[elements]
            run[...] = values[elements]
            run *= (scales[blocks] / divisor).repeat(lengths)

    def _parts_of(self, packet: Array) -> tuple[Array, Array]:
        scales, values = packet[: self._scales_end], packet[self._scales_end : self._values_end]
        return scales.view(self._wide), values.view(self._narrow)

    def _scales_for(self, peaks: Array) -> Array:
        if self._narrow == np.int8:
            scales = np.where(peaks == 0, 1, peaks / _INT8_PEAK)  # A tiny scale would be slow.
        else:  # A power of two adds no rounding of its own.
            scales = np.ldexp(np.ones_like(peaks), np.frexp(peaks)[1] - _FLOAT_PEAK_EXPONENT)
        usable: Array = np.maximum(scales, np.finfo(self._wide).smallest_normal)
        return usable
