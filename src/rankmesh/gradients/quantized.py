"""Summing a bucket in a narrow format, at a cost per rank that does not grow with the rank count.

Packets with different scales cannot be added as they are. So in each round a rank cuts its part of
the bucket into a slice per peer, sends the others theirs, and adds what it receives to its own. It
then encodes the one slice that it has the whole sum of, and all ranks gather those. Each element
leaves a rank exactly once, and whoever rounds a value carries the error.
"""

from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from rankmesh.buffers.dtypes import Array, DType
from rankmesh.comm.communicator import Communicator
from rankmesh.geometry import partition
from rankmesh.gradients.buckets import GradientSpecs, LossyBucket, Reduction
from rankmesh.gradients.codec import Codec
from rankmesh.gradients.wire import Wire


class _Round(NamedTuple):
    comm: Communicator
    codecs: list[Codec]  # Of each peer's slice.
    counts: list[int]
    outbox: Array
    inbox: Array  # A packet in each row.


class QuantizedBucket(LossyBucket):
    def __init__(self, wire: Wire, specs: GradientSpecs, narrow: DType) -> None:
        super().__init__(wire, specs)
        levels, bounds = wire.levels, np.array(self.bounds)

        @cache
        def codec_at(place: tuple[int, ...]) -> Codec:
            span = range(self.size)
            for comm, rank in zip(levels.rounds, place, strict=False):
                part = partition(len(span), comm.size)[rank]
                span = span[part.start : part.stop]
            return Codec(span, bounds, self.carried.dtype, narrow)

        self._rounds = []
        for depth, comm in enumerate(levels.rounds):
            so_far = levels.places[wire.comm.rank][:depth]
            codecs = [codec_at((*so_far, peer)) for peer in range(comm.size)]
            counts = [0 if peer == comm.rank else each.nbytes for peer, each in enumerate(codecs)]
            inbox = np.empty((comm.size - 1, codecs[comm.rank].nbytes), np.uint8)
            self._rounds.append(_Round(comm, codecs, counts, self._outbox(sum(counts)), inbox))
        self._owners = [codec_at(place) for place in levels.places]
        self._summed = self._outbox(self._owners[wire.comm.rank].nbytes)
        self._gathered = np.empty(sum(codec.nbytes for codec in self._owners), np.uint8)

    def _outbox(self, nbytes: int) -> Array:
        outbox = self.wire.allocate(nbytes, np.uint8)
        outbox.fill(0)  # Padding travels too.
        return outbox

    def _exchange(self, step: int) -> Reduction:
        wire = self.wire
        for comm, codecs, counts, outbox, inbox in self._rounds:
            for codec, packet in zip(codecs, _cut(outbox, counts), strict=True):
                if packet.size:
                    codec.encode(self.unsent, packet)
            yield wire.all_to_all(comm, outbox, counts, inbox.reshape(-1))
            for packet in inbox:
                codecs[comm.rank].add_decoded(packet, self.unsent)

        self._owners[wire.comm.rank].encode(self.unsent, self._summed)
        yield wire.all_gather(wire.levels.everyone, self._summed, self._gathered)
        total = np.empty_like(self.unsent)
        packets = _cut(self._gathered, [codec.nbytes for codec in self._owners])
        for codec, packet in zip(self._owners, packets, strict=True):
            codec.decode(packet, total, wire.divisor)
        return total


def _cut(flat: Array, lengths: list[int]) -> list[Array]:
    return [flat[start:stop] for start, stop in pairwise([0, *accumulate(lengths)])]
