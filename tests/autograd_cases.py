"""Each rule of rankmesh.autograd beside a serial model of it, for PyTorch's and JAX's tests.

A model takes every rank's input and gives every rank's result. It uses only indexing, arithmetic
and `join`, so the framework under test differentiates it by its own rules.
"""

from collections.abc import Callable
from itertools import accumulate, pairwise
from math import prod
from typing import NamedTuple

import numpy as np

from rankmesh import autograd as ag


class Case(NamedTuple):
    call: Callable  # Of x and comm.
    shapes: list  # Of each rank's x.
    model: Callable
    same_input: bool = False  # One array, which all ranks hold.
    same_loss: bool = False  # The result is the same on all ranks, and counts once.

    def inputs(self):
        """Filled by rank and position."""
        shapes = self.shapes[:1] if self.same_input else self.shapes
        return [filled(shape, rank) for rank, shape in enumerate(shapes)]

    def results(self, xs):
        return self.model(xs * len(self.shapes) if self.same_input else xs)

    def serial_loss(self, xs, loss_of):
        ys = self.results(xs)
        return sum(loss_of(y, rank) for rank, y in enumerate(ys[:1] if self.same_loss else ys))

    def own_loss(self, x, comm, loss_of):
        return loss_of(self.call(x, comm), 0 if self.same_loss else comm.rank)

    def as_one_function(self, comm):
        """From all inputs to all results, both flat, so that the ranks can check it in step."""
        sizes = [prod(shape) for shape in self.shapes]
        arriving = [np.size(y) for y in self.results(self.inputs())]

        def function(flat):
            x = flat if self.same_input else ag.split(flat, comm, counts=sizes)
            y = self.call(x.reshape(self.shapes[comm.rank]), comm).reshape(arriving[comm.rank])
            return y if self.same_loss else ag.all_gather(y, comm, counts=arriving, replicated=True)

        return function, np.concatenate([x.ravel() for x in self.inputs()])


def filled(shape, rank):
    return np.sin(1.0 + 7 * rank + np.arange(prod(shape))).reshape(shape)


def join(xs, axis):
    if hasattr(xs[0], "__array_namespace__"):
        return xs[0].__array_namespace__().concat(xs, axis=axis)
    import torch

    return torch.cat(xs, axis)


def cut(x, axis, counts):
    ahead = (slice(None),) * (axis % x.ndim)
    return [x[(*ahead, slice(*ends))] for ends in pairwise(accumulate(counts, initial=0))]


def even(length, size):
    return [len(piece) for piece in np.array_split(range(length), size)]


def cases(size, told=True):
    """Unless `told`, no call is given the lengths that other ranks have."""
    ranks, root = range(size), size - 1
    lengths = [2, 0, 3, 1][:size]
    total, known = sum(lengths), lengths if told else None
    table = [[(sender + 2 * receiver + 1) % 3 for receiver in ranks] for sender in ranks]
    alike, ragged = [(2, 3)] * size, [(2, length) for length in lengths]

    def everywhere(function):
        return lambda xs: [function(xs)] * size

    def exchanged(split_axis, concat_axis, counts_of):
        def model(xs):
            pieces = [cut(x, split_axis, counts_of(rank)) for rank, x in enumerate(xs)]
            return [join([each[rank] for each in pieces], concat_axis) for rank in ranks]

        return model

    def shifted(steps, periodic):
        return lambda xs: [
            xs[(rank - steps) % size] if periodic or rank - steps in ranks else xs[rank] * 0
            for rank in ranks
        ]

    def mean(xs):
        return sum(xs) / size

    return {
        "all_reduce": Case(ag.all_reduce, alike, everywhere(sum)),
        "all_reduce mean 0-d": Case(
            lambda x, comm: ag.all_reduce(x, comm, "mean"), [()] * size, everywhere(mean)
        ),
        "all_reduce replicated": Case(
            lambda x, comm: ag.all_reduce(x, comm, replicated=True),
            alike,
            everywhere(sum),
            same_loss=True,
        ),
        "all_reduce replicated mean": Case(
            lambda x, comm: ag.all_reduce(x, comm, "mean", replicated=True),
            alike,
            everywhere(mean),
            same_loss=True,
        ),
        "all_gather": Case(ag.all_gather, alike, everywhere(lambda xs: join(xs, 0))),
        "all_gather 0-d": Case(
            ag.all_gather, [()] * size, everywhere(lambda xs: join([x[None] for x in xs], 0))
        ),
        "all_gather uneven": Case(
            lambda x, comm: ag.all_gather(x, comm, axis=-1, counts=known),
            ragged,
            everywhere(lambda xs: join(xs, 1)),
        ),
        "all_gather replicated": Case(
            lambda x, comm: ag.all_gather(x, comm, 1, counts=known, replicated=True),
            ragged,
            everywhere(lambda xs: join(xs, 1)),
            same_loss=True,
        ),
        "reduce_scatter": Case(
            ag.reduce_scatter, [(3, 2)] * size, lambda xs: cut(sum(xs), 0, even(3, size))
        ),
        "reduce_scatter mean counts": Case(
            lambda x, comm: ag.reduce_scatter(x, comm, axis=-1, op="mean", counts=lengths),
            [(2, total)] * size,
            lambda xs: cut(mean(xs), 1, lengths),
        ),
        "all_to_all": Case(
            ag.all_to_all, [(3, 2)] * size, exchanged(0, 0, lambda _: even(3, size))
        ),
        "all_to_all counts": Case(
            lambda x, comm: ag.all_to_all(
                x,
                comm,
                counts=table[comm.rank],
                recv_counts=[row[comm.rank] for row in table] if told else None,
            ),
            [(sum(row), 2) for row in table],
            exchanged(0, 0, table.__getitem__),
        ),
        "all_to_all two axes": Case(
            lambda x, comm: ag.all_to_all(x, comm, split_axis=-2, concat_axis=1, recv_counts=known),
            [(3, length) for length in lengths],
            exchanged(0, 1, lambda _: even(3, size)),
        ),
        "broadcast": Case(
            lambda x, comm: ag.broadcast(x, comm, root),
            alike,
            everywhere(lambda xs: xs[root] + 0 * sum(xs)),
        ),
        "shift": Case(ag.shift, alike, shifted(1, False)),
        "shift back 0-d": Case(
            lambda x, comm: ag.shift(x, comm, -2), [()] * size, shifted(-2, False)
        ),
        "shift uneven": Case(
            lambda x, comm: ag.shift(x, comm, -1, counts=known),
            [(length, 2) for length in lengths],
            shifted(-1, False),
        ),
        "shift periodic uneven": Case(
            lambda x, comm: ag.shift(x, comm, 5, periodic=True, counts=known),
            [(length, 2) for length in lengths],
            shifted(5, True),
        ),
        "replicate": Case(ag.replicate, alike, list, same_input=True),
        "split": Case(
            lambda x, comm: ag.split(x, comm, -1),
            alike,
            lambda xs: cut(xs[0], 1, even(3, size)),
            same_input=True,
        ),
        "split counts": Case(
            lambda x, comm: ag.split(x, comm, counts=lengths),
            [(total, 2)] * size,
            lambda xs: cut(xs[0], 0, lengths),
            same_input=True,
        ),
    }


def own(case, xs, comm):
    return xs[0 if case.same_input else comm.rank]
