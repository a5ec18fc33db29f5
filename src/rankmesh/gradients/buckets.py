"""Flat arrays that hold gradients of one dtype side by side, and which gradient goes in which."""

import math
from collections.abc import Generator, Mapping
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeAlias

import numpy as np

from rankmesh.buffers.buffer import describe_array
from rankmesh.buffers.dtypes import Array, DType
from rankmesh.comm.request import Request
from rankmesh.gradients.trees import Name
from rankmesh.gradients.wire import Wire

# Yields each collective that it starts, is sent its result, and returns a fresh flat array.
Reduction: TypeAlias = Generator[Request[Array], Array, Array]


class Outline(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return describe_array(self.dtype, self.shape)


Outlines: TypeAlias = Mapping[Name, Outline]


def group_into_buckets(outlines: Outlines, bucket_bytes: int) -> list[Outlines]:
    """In the order in which they fill up. A gradient that is too large gets one to itself."""
    groups: list[dict[Name, Outline]] = []
    filling: dict[DType, tuple[dict[Name, Outline], int]] = {}
    for name, outline in outlines.items():
        nbytes = outline.size * outline.dtype.itemsize
        group, used = filling.get(outline.dtype, ({}, 0))
        if not group or used + nbytes > bucket_bytes:
            groups.append(group := {})
            used = 0
        group[name] = outline
        filling[outline.dtype] = group, used + nbytes
    position = {name: index for index, name in enumerate(outlines)}
    return sorted(groups, key=lambda group: max(position[name] for name in group))


class Bucket:
    """Reduces without loss.

    Attributes:
        gradients: This step's, as they were added. No reduction changes them.
        missing: How many of them are still to come.
    """

    def __init__(self, wire: Wire, outlines: Outlines) -> None:
        self.wire, self.outlines = wire, outlines
        self.bounds = [0, *accumulate(outline.size for outline in outlines.values())]
        self.size = self.bounds[-1]
        self.dtype = next(iter(outlines.values())).dtype
        self.gradients = self._allocate()
        self.missing = len(outlines)
        self._places = [
            (name, slice(*ends), outline.shape)
            for (name, outline), ends in zip(outlines.items(), pairwise(self.bounds), strict=True)
        ]

    def _allocate(self) -> Array:
        return self.wire.allocate(self.size, self.dtype)

    def views_of(self, flat: Array) -> dict[Name, Array]:
        return {
            name: flat[span] if len(shape) == 1 else flat[span].reshape(shape)
            for name, span, shape in self._places
        }

    def reduce(self, step: int) -> Reduction:
        return (yield self.wire.all_reduce(self.gradients))


class LossyBucket(Bucket):
    """Sends part of the gradients plus the carried error, and carries the rest.

    Attributes:
        carried: What earlier steps have left out. Only `commit` changes it.
        unsent: What this step leaves out.
        is_finite: Whether this step's result and `unsent` are. An inf or NaN that went in ends up
            in one of the two, so the methods need no care of their own for it.
    """

    def __init__(self, wire: Wire, outlines: Outlines) -> None:
        super().__init__(wire, outlines)
        self.carried = np.zeros(self.size, carry_dtype(self.dtype))
        self.unsent = np.empty_like(self.carried)
        self.is_finite = True

    def _allocate(self) -> Array:
        return np.empty(self.size, self.dtype)  # The pool is kept for what travels.

    def reduce(self, step: int) -> Reduction:
        np.add(self.carried, self.gradients, out=self.unsent)
        total = yield from self._exchange(step)
        result = total.astype(self.dtype, copy=False)
        self.is_finite = bool(np.isfinite(result).all() and np.isfinite(self.unsent).all())
        return result

    def _exchange(self, step: int) -> Reduction:
        """Takes what it sends out of `unsent`."""
        raise NotImplementedError

    def commit(self) -> None:
        self.carried, self.unsent = self.unsent, self.carried


def carry_dtype(dtype: DType) -> DType:
    return np.dtype(np.float64 if dtype.itemsize > 4 else np.float32)
