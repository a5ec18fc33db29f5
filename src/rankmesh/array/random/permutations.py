"""Random orders and choices. A permutation is the order that sorts random keys."""

import math
from collections.abc import MutableSequence
from typing import Any, Unpack

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from rankmesh.array.agreement import refusing
from rankmesh.array.making import Maker, Placing, shard
from rankmesh.array.operands import as_plain
from rankmesh.array.random.drawing import BATCH
from rankmesh.array.random.univariate import Size, Univariate
from rankmesh.array.ranks import Over, Ranks, read_shape
from rankmesh.array.sharded import ShardedArray, check_out
from rankmesh.geometry import integer

_WEIGHT_SCALE = 2.0**62  # As integers, probabilities add up alike however they are cut.


class Permutations(Univariate):
    def permutation(self, x: Any, axis: int = 0, **placing: Unpack[Placing]) -> ShardedArray:
        """A copy of `x` with its slices along that axis in random order, or of `arange(x)`."""
        where, pool, count = self._population("permutation", x, axis, placing)
        order = self._order(count, where["over"])
        if pool is None:
            return _placed("permutation", order, where)
        like = x if isinstance(x, ShardedArray) and not placing else None
        return _placed("permutation", np.take(pool, order, axis), where, like)

    def shuffle(self, x: Any, axis: int = 0, *, over: Over = None) -> None:
        """Puts the slices of `x` along that axis in random order, in place."""
        if isinstance(x, ShardedArray) and x.ndim:
            x[...] = self.permutation(x, axis)
            return
        with refusing(Ranks(self._over if over is None else over).comm, "shuffle"):
            if not (isinstance(x, MutableSequence) or (isinstance(x, np.ndarray) and x.ndim)):
                raise TypeError(f"x must be a list or an array with an axis, not {x!r}")
            shape = x.shape if isinstance(x, np.ndarray) else [len(x)]
            count = shape[normalize_axis_index(axis, len(shape))]
        order = self.permutation(count, over=over).gather()
        x[:] = x.take(order, axis) if isinstance(x, np.ndarray) else [x[at] for at in order]

    def permuted(
        self, x: Any, *, axis: int | None = None, out: Any = None, **placing: Unpack[Placing]
    ) -> ShardedArray:
        """A copy with each line along that axis, or all elements, in a random order of its own."""
        where = self._call("permuted").placed(placing, [x, out])
        pool = _sharded(x, where["over"])
        with refusing(Ranks(where["over"]).comm, "permuted"):
            axis = None if axis is None else normalize_axis_index(axis, pool.ndim)
            if out is not None and (check_out(out).shape, out.dtype) != (pool.shape, pool.dtype):
                raise ValueError(f"out must have the shape and the dtype of x, and is {out!r}")
        if axis is None:
            result = np.take(pool.reshape(-1), self._order(pool.size, pool.over)).reshape(
                pool.shape
            )
        else:
            keys = self.integers(2**63, size=pool.shape, over=pool.over, split=pool.split or 0)
            result = np.take_along_axis(pool, np.argsort(keys, axis, stable=True), axis)
        if out is None:
            return _placed("permuted", result, where, pool if pool is x and not placing else None)
        out[...] = result
        return check_out(out)

    def choice(
        self,
        a: Any,
        size: Size = None,
        replace: bool = True,
        p: Any = None,
        axis: int = 0,
        shuffle: bool = True,
        **placing: Unpack[Placing],
    ) -> Any:
        """Random slices of `a` along that axis, or numbers below `a`, by the probabilities `p`."""
        where, pool, count = self._population("choice", a, axis, placing, p)
        over = where["over"]
        weights = None if p is None else _sharded(p, over)
        with refusing(Ranks(over).comm, "choice"):
            shape = () if size is None else read_shape(size)
            if (wanted := math.prod(shape)) > count and not (replace and count):
                how = "" if replace else " without replacement"
                raise ValueError(f"cannot choose {wanted} of {count}{how}")
            if weights is not None and weights.shape != (count,):
                raise ValueError(f"p must have shape {(count,)}, and has shape {weights.shape}")
        if weights is not None:
            chosen = self._weighted(_probabilities(weights), wanted, replace)
        elif replace:
            chosen = self.integers(count, size=wanted, over=over)
        else:
            chosen = self._distinct(count, wanted, over)
        if pool is not None:
            axis %= pool.ndim
            chosen = np.take(pool, chosen, axis)
            shape = (*pool.shape[:axis], *shape, *pool.shape[axis + 1 :])
        if size is None and not shape:
            return chosen.item() if pool is None else chosen.gather()[0]
        return _placed("choice", chosen if chosen.shape == shape else chosen.reshape(shape), where)

    def _population(
        self, name: str, x: Any, axis: int, placing: Placing, *others: Any
    ) -> tuple[Placing, Any, int]:
        """Where to draw, the array or None for a number, and how many there are to draw from."""
        where = self._call(name).placed(placing, [x, *others])
        is_number = np.isscalar(x) or getattr(x, "ndim", None) == 0
        pool = as_plain(x) if is_number else _sharded(x, where["over"])
        with refusing(Ranks(where["over"]).comm, name):
            if not is_number:
                return where, pool, pool.shape[normalize_axis_index(axis, pool.ndim)]
            if (count := integer("the population", pool)) < 0:
                raise ValueError(f"the population must not be negative, and is {count}")
            return where, None, count

    def _order(self, count: int, over: Over) -> Any:
        return np.argsort(self.integers(2**63, size=count, over=over), stable=True)

    def _distinct(self, count: int, wanted: int, over: Over) -> Any:
        """Time and memory follow `wanted`, however large `count` is."""
        if wanted <= BATCH // 8:  # Every rank can afford to draw them all.
            call, ranks = self._call("choice"), Ranks(over)
            call.agree(ranks, [f"{wanted} of {count}"], [])
            self._calls += 1
            return shard(call.stream(0).choice(count, wanted, replace=False), over=over)
        if count <= 3 * wanted:
            return self._order(count, over)[:wanted]
        while (
            True
        ):  # On average over 1.18 times `wanted` are distinct, so one turn nearly always does.
            drawn = self.integers(count, size=wanted * 3 // 2, over=over)
            _, firsts = np.unique(drawn, return_index=True)
            if len(firsts) >= wanted:
                return np.take(drawn, np.sort(firsts)[:wanted])

    def _weighted(self, p: Any, wanted: int, replace: bool) -> Any:
        if replace:
            ends = np.cumsum((p * _WEIGHT_SCALE).astype(np.int64))
            points = self.integers(ends[-1].item(), size=wanted, over=p.over)
            return np.searchsorted(ends, points, side="right")
        if (possible := (p > 0).sum()) < wanted:
            raise ValueError(f"cannot choose {wanted}, since p has only {possible} that are not 0")
        # Of exponential times with these rates, each is the earliest with its probability.
        times = self.standard_exponential(len(p), over=p.over) / np.maximum(p, 1e-300)
        return np.argsort(np.where(p > 0, times, np.inf), stable=True)[:wanted]


def _sharded(x: Any, over: Over) -> ShardedArray:
    if isinstance(x, ShardedArray):
        return x
    with refusing(Ranks(over).comm, "a random choice"):
        array = np.asarray(x)
    return shard(array, over=over)


def _probabilities(p: ShardedArray) -> Any:
    coarsest = p.dtype if p.dtype.kind == "f" else np.float64
    precise: Any = p.astype(np.float64, copy=False)
    if not (precise >= 0).all():
        raise ValueError("p must hold no negative number and no NaN")
    if not abs((total := precise.sum()) - 1) <= np.sqrt(max(np.finfo(coarsest).eps, 2.0**-52)):
        raise ValueError(f"p must add up to 1, and adds up to {total}")
    return precise


def _placed(name: str, values: Any, placing: Placing, like: Any = None) -> ShardedArray:
    """A copy that is cut as the call asks, or as `like` is."""
    maker = Maker(name, **placing)
    with maker.checking():
        layout = maker.distribute(values.shape) if like is None else like._shard.distribution
        array = maker.allocate(layout, values.dtype)
    array[...] = values
    return array
