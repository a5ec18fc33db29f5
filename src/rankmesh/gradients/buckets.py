"""Flat arrays that hold gradients of one dtype side by side, and which gradient goes in which."""

import math
from collections.abc import Generator, Mapping
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeAlias

import numpy as np

from rankmesh.buffers.buffer import describe_array
from rankmesh.buffers.dtypes import Array, DType
from rankmesh.core.request import Request
from rankmesh.gradients.trees import Name
from rankmesh.gradients.wire import Wire

# Yields each collective that it starts, is sent its result, and returns a fresh flat array.
Reduction: TypeAlias = Generator[Request[Array], Array, Array]


class GradientSpec(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return describe_array(self.dtype, self.shape)


GradientSpecs: TypeAlias = Mapping[Name, GradientSpec]


def group_into_buckets(specs: GradientSpecs, bucket_bytes: int) -> list[GradientSpecs]:
    """In the order in which they fill up. A gradient that is too large gets one to itself."""
    groups: list[dict[Name, GradientSpec]] = []
    filling: dict[DType, tuple[dict[Name, GradientSpec], int]] = {}
    for name, spec in specs.items():
        nbytes = spec.size * spec.dtype.itemsize
        group, used = filling.get(spec.dtype, ({}, 0))
        if not group or used + nbytes > bucket_bytes:
            groups.append(group := {})
            used = 0
        group[name] = spec
        filling[spec.dtype] = group, used + nbytes
    position = {name: index for index, name in enumerate(specs)}
    return sorted(groups, key=lambda group: max(position[name] for name in group))


class Bucket:
    """Reduces without loss.

    Attributes:
        gradients: This step's, as they were added. No reduction changes them.
        missing: How many of them are still to come.
    """

    def __init__(self, wire: Wire, specs: GradientSpecs) -> None:
        self.wire, self.specs = wire, specs
        self.bounds = [0, *accumulate(spec.size for spec in specs.values())]
        self.size = self.bounds[-1]
        self.dtype = next(iter(specs.values())).dtype
        self.gradients = self._allocate()
        self.missing = len(specs)
        self._places = [
            (name, slice(*ends), spec.shape)
            for (name, spec), ends in zip(specs.items(), pairwise(self.bounds), strict=True)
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

    def __init__(self, wire: Wire, specs: GradientSpecs) -> None:
        super().__init__(wire, specs)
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
