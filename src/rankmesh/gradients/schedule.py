"""The buckets that the first step fixes, and their reductions in a step.

A reduction has one or more *stages*, each a collective. Every rank starts a stage's collectives in
bucket order, which is all that it takes for them to match.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from rankmesh.buffers.dtypes import Array, dtype_named
from rankmesh.core.request import Request
from rankmesh.gradients.buckets import (
    Bucket,
    GradientSpecs,
    LossyBucket,
    Reduction,
    group_into_buckets,
)
from rankmesh.gradients.compression import Compression, RandomK, TopK, applies_to
from rankmesh.gradients.quantized import QuantizedBucket
from rankmesh.gradients.sparse import RandomKBucket, TopKBucket
from rankmesh.gradients.trees import Name
from rankmesh.gradients.wire import Wire


def _make_bucket(wire: Wire, specs: GradientSpecs, compression: Compression) -> Bucket:
    dtype = next(iter(specs.values())).dtype
    if not (applies_to(dtype, compression) and any(each.size for each in specs.values())):
        return Bucket(wire, specs)
    if isinstance(compression, TopK):
        return TopKBucket(wire, specs, compression)
    if isinstance(compression, RandomK):
        return RandomKBucket(wire, specs, compression)
    return QuantizedBucket(wire, specs, dtype_named(str(compression)))


@dataclass
class _UnderWay:
    reduction: Reduction
    request: Request[Array]
    stage: int = 0
    result: Array | None = None

    def advance(self) -> None:
        arrived = self.request.wait()
        try:
            with np.errstate(all="ignore"):
                self.request = self.reduction.send(arrived)
            self.stage += 1
        except StopIteration as end:
            self.result = end.value


class Schedule:
    """Attributes:
    placements: Each gradient's bucket, its place there, and that view's shape and dtype.
    """

    def __init__(
        self, wire: Wire, specs: GradientSpecs, bucket_bytes: int, compression: Compression
    ) -> None:
        self.specs = specs
        groups = group_into_buckets(specs, bucket_bytes)
        self.buckets = [_make_bucket(wire, group, compression) for group in groups]
        self.nbytes = sum(bucket.gradients.nbytes for bucket in self.buckets)
        self.lossy = [bucket for bucket in self.buckets if isinstance(bucket, LossyBucket)]
        self.placements = {
            name: (bucket, view, view.shape, view.dtype)
            for bucket in self.buckets
            for name, view in bucket.views_of(bucket.gradients).items()
        }
        self._started: list[_UnderWay] = []
        self.multi_stage: list[_UnderWay] = []  # Those that need a call to start their next stage.

    def start_full(self, step: int, is_finishing: bool) -> None:
        """With nothing left to overlap with, a blocking call is cheaper for the last bucket."""
        end = len(self.buckets) - (is_finishing and type(self.buckets[-1]) is Bucket)
        while (at := len(self._started)) < end and not self.buckets[at].missing:
            reduction = self.buckets[at].reduce(step)
            with np.errstate(all="ignore"):
                self._started.append(_UnderWay(reduction, next(reduction)))
            if isinstance(self.buckets[at], QuantizedBucket):
                self.multi_stage.append(self._started[-1])

    def poll(self) -> None:
        """Starts the later stages that can be started without waiting."""
        ahead = None
        for each in self.multi_stage:
            while each.result is None and (not ahead or each.stage < ahead.stage):
                if not each.request.done():
                    break
                each.advance()
            if each.result is None:
                ahead = each
        self.multi_stage = [each for each in self.multi_stage if each.result is None]

    def finish(self, step: int) -> dict[Name, Array]:
        """Also reduces the buckets that are not full, since the other ranks may have begun them."""
        for bucket in self.buckets:
            bucket.missing = 0
        self.start_full(step, is_finishing=True)
        started, self._started, self.multi_stage = self._started, [], []
        last = [each.wire.all_reduce_now(each.gradients) for each in self.buckets[len(started) :]]
        # Stage by stage, so that no rank waits for a stage before it has started all earlier ones.
        while pending := [each for each in started if each.result is None]:
            earliest = min(each.stage for each in pending)
            for each in pending:
                if each.stage == earliest:
                    each.advance()
        results: dict[Name, Array] = {}
        for bucket, flat in zip(
            self.buckets, [each.result for each in started] + last, strict=True
        ):
            assert flat is not None
            results |= bucket.views_of(flat)
            bucket.missing = len(bucket.specs)
        return results

    def reduce_without_loss(self) -> dict[Name, Array]:
        """The lossy buckets once more, as they were added."""
        requests = [bucket.wire.all_reduce(bucket.gradients) for bucket in self.lossy]
        results: dict[Name, Array] = {}
        for bucket, request in zip(self.lossy, requests, strict=True):
            results |= bucket.views_of(request.wait())
        return results

    def carried(self) -> dict[Name, Array]:
        """Views, by gradient."""
        return {
            name: view
            for bucket in self.lossy
            for name, view in bucket.views_of(bucket.carried).items()
        }

    def load(self, carried: Mapping[Name, Array]) -> None:
        for name, view in self.carried().items():
            view[...] = carried.get(name, 0)
