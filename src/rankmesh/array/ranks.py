"""The ranks that an array lies over, and the ways to cut it among them."""

import itertools
import math
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from rankmesh.array.distribution import Cuts, Distribution, Shape, cut
from rankmesh.bootstrap.world import world
from rankmesh.comm.communicator import Communicator
from rankmesh.comm.intercomm import Intercommunicator
from rankmesh.comm.mesh import Mesh
from rankmesh.core.arguments import counts_of
from rankmesh.geometry import integer, partition

Over: TypeAlias = Communicator | Mesh | None
Split: TypeAlias = int | Mapping[str, int | None] | None
Sizes: TypeAlias = Sequence[int] | Mapping[Any, Sequence[int]] | None

_serials: "weakref.WeakKeyDictionary[Communicator, Iterator[int]]" = weakref.WeakKeyDictionary()
_channels: "weakref.WeakKeyDictionary[Communicator, Communicator]" = weakref.WeakKeyDictionary()


class Ranks:
    def __init__(self, over: Over) -> None:
        self.over = world() if over is None else over
        self.mesh = self.over if isinstance(self.over, Mesh) else None
        comm = self.over.comm if isinstance(self.over, Mesh) else self.over
        if not isinstance(comm, Communicator) or isinstance(comm, Intercommunicator):
            raise TypeError(f"over must be a communicator or a mesh, not {over!r}")
        self.comm, self.rank, self.size = comm, comm.rank, comm.size
        if comm not in _channels:
            # Not `dup`, which counts its calls: the ranks need not get here at the same point.
            _channels[comm] = Communicator(*comm._derive("arrays", range(comm.size)))
        self.channel = _channels[comm]  # Out of reach of the program's own receives.

    def next_serial(self) -> int:
        """Tells apart transfers that look alike, and whose later runs are not compared."""
        return next(_serials.setdefault(self.comm, itertools.count()))

    def read_split(self, split: Split, ndim: int) -> Cuts:
        if split is None:
            return {}
        if not isinstance(split, Mapping):
            # The default of 0 must also serve a 0-d array, which can only be replicated.
            return {None: _axis("split", split, ndim)} if ndim or split else {}
        if self.mesh is None:
            raise TypeError(f"split={dict(split)} names mesh axes, and needs a mesh as `over`")
        names = list(self.mesh.layout.axes)
        if unknown := [name for name in split if name not in names]:
            raise ValueError(f"split names {unknown[0]!r}, and the mesh's layout has only {names}")
        wanted = {name: split.get(name) for name in names}
        return {
            n: _axis(f"split[{n!r}]", axis, ndim) for n, axis in wanted.items() if axis is not None
        }

    def show_split(self, cuts: Cuts) -> int | dict[str, int] | None:
        if None in cuts:
            return cuts[None]
        return {name: axis for name, axis in cuts.items() if name} or None

    def pieces_along(self, cuts: Cuts, axis: int) -> tuple[int, list[int]]:
        """How many pieces that axis has, and which is each rank's."""
        names = tuple(name for name, each in cuts.items() if each == axis and name)
        if not names:
            return self.size, list(range(self.size))
        assert self.mesh
        piece_of_rank = [0] * self.size
        groups = self.mesh.layout.groups(names)
        for group in groups:
            for piece, rank in enumerate(group):
                piece_of_rank[rank] = piece
        return groups[0].size, piece_of_rank

    def distribute(self, shape: Shape, cuts: Cuts, sizes: Sizes = None) -> Distribution:
        given = _sizes_by_axis(sizes, cuts)
        pieces = {}
        for axis in set(cuts.values()):
            count, piece_of_rank = self.pieces_along(cuts, axis)
            lengths = [len(span) for span in partition(shape[axis], count)]
            if axis in given:
                lengths = counts_of(given[axis], count, "sizes")
                if sum(lengths) != shape[axis]:
                    raise ValueError(
                        f"sizes {lengths} add up to {sum(lengths)}, and must add up to "
                        f"{shape[axis]}, the length of shape {shape} along axis {axis}"
                    )
            pieces[axis] = lengths, piece_of_rank
        return cut(shape, self.size, pieces, cuts)

    def distribute_like(self, shape: Shape, cuts: Cuts) -> Distribution:
        """A cut along an axis that the shape lacks moves to its last one."""
        last = len(shape) - 1
        return self.distribute(shape, {n: min(axis, last) for n, axis in cuts.items() if shape})


def _axis(argument: str, value: object, ndim: int) -> int:
    axis = integer(argument, value)
    if not -ndim <= axis < ndim:
        raise ValueError(f"{argument} is {axis}, and the array has {ndim} axes")
    return axis % ndim


def _sizes_by_axis(sizes: Sizes, cuts: Cuts) -> dict[int, Sequence[int]]:
    axes = set(cuts.values())
    if sizes is None:
        return {}
    if not axes:
        raise ValueError("sizes are given, and the array is not split")
    if not isinstance(sizes, Mapping):
        if len(axes) > 1:
            raise ValueError("with several axes split, sizes must map mesh axes to lengths")
        return {axes.pop(): sizes}
    if unknown := [key for key in sizes if key not in cuts and key not in axes]:
        raise ValueError(f"sizes names {unknown[0]!r}, along which the array is not split")
    return {cuts.get(key, key): lengths for key, lengths in sizes.items()}


def read_shape(shape: Any, total: int | None = None) -> Shape:
    """Given the `total` number of elements, one extent may be -1."""
    extents = shape if isinstance(shape, Sequence) or np.ndim(shape) else [shape]
    given = tuple(integer("each extent of shape", extent) for extent in extents)
    lengths = given
    if total is not None and given.count(-1) == 1 and (rest := -math.prod(given)) > 0:
        lengths = tuple(total // rest if extent == -1 else extent for extent in given)
    if total is not None and (math.prod(lengths) != total or min(lengths, default=0) < 0):
        raise ValueError(f"cannot reshape an array of {total} elements into shape {given}")
    if min(lengths, default=0) < 0:
        raise ValueError(f"shape must not have negative extents, and is {given}")
    return lengths
