"""Summing only some of a bucket's elements in each step."""

import numpy as np

from rankmesh.buffers.dtypes import Array
from rankmesh.gradients.buckets import GradientSpecs, LossyBucket, Reduction
from rankmesh.gradients.compression import Sparse
from rankmesh.gradients.wire import Wire

_SAMPLE_STRIDE = 61  # A prime, so that it seldom falls in step with a matrix's rows.
_SAMPLE_MARGIN = 16


class TopKBucket(LossyBucket):
    """Ranks choose different elements, so each gathers everyone's indices and values."""

    def __init__(self, wire: Wire, specs: GradientSpecs, share: Sparse) -> None:
        super().__init__(wire, specs)
        count = share._count_of(self.size)
        index = np.uint32 if self.size <= 2**32 else np.int64
        entry = np.dtype([("index", index), ("value", self.carried.dtype)])
        self._own = wire.allocate(count, entry)
        self._everyones = np.empty(count * wire.comm.size, entry)

    def _exchange(self, step: int) -> Reduction:
        wire, own, everyones = self.wire, self._own, self._everyones
        chosen = find_largest(np.abs(self.unsent), len(own))
        own["index"], own["value"] = chosen, self.unsent[chosen]
        self.unsent[chosen] = 0
        yield wire.all_gather(wire.comm, own.view(np.uint8), everyones.view(np.uint8))
        total, indices = np.zeros(self.size, self.unsent.dtype), everyones["index"].astype(np.intp)
        np.add.at(total, indices, everyones["value"].copy())  # One by one, and so in rank order.
        total[indices] /= wire.divisor
        return total


def find_largest(magnitudes: Array, count: int) -> Array:
    """Their indices. A sample gives a floor that spares most elements the slow selection."""
    sample = magnitudes[::_SAMPLE_STRIDE]
    above = 2 * count // _SAMPLE_STRIDE + _SAMPLE_MARGIN
    if above < len(sample):
        floor = np.partition(sample, -above)[-above]
        candidates = np.flatnonzero(magnitudes > floor)
        if len(candidates) >= count:
            return candidates[np.argpartition(magnitudes[candidates], -count)[-count:]]
        ties = np.flatnonzero(magnitudes == floor)[: count - len(candidates)]
        if len(candidates) + len(ties) == count:
            return np.concatenate([candidates, ties])
    return np.argpartition(magnitudes, -count)[-count:]


class RandomKBucket(LossyBucket):
    """Ranks choose alike, so only values travel, in an ordinary reduction.

    The bucket is cut into a window for each value sent. A window's elements take turns, starting
    from a random one. Independent draws would leave some elements waiting many times as long, and
    their carried error would then arrive all at once.
    """

    def __init__(self, wire: Wire, specs: GradientSpecs, share: Sparse) -> None:
        super().__init__(wire, specs)
        count = share._count_of(self.size)
        shortest, longer = divmod(self.size, count)
        self._lengths = shortest + (np.arange(count) < longer)
        self._starts = np.cumsum(self._lengths) - self._lengths
        # Unlike a Generator's methods, the raw stream is the same in every version of NumPy.
        self._phases = (np.random.PCG64(self.size).random_raw(count) >> 2).astype(np.int64)
        self._values = wire.allocate(count, self.carried.dtype)

    def _exchange(self, step: int) -> Reduction:
        chosen = self._starts + (self._phases + step) % self._lengths
        self._values[...] = self.unsent[chosen]
        self.unsent[chosen] = 0
        values = yield self.wire.all_reduce(self._values)
        total = np.zeros(self.size, self.unsent.dtype)
        total[chosen] = values
        return total
