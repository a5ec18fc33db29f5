"""NumPy's rules for the width of a histogram's bins, from the statistics of a sharded array."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rankmesh.array.sharded import ShardedArray
from rankmesh.array.statistics.quantiles import percentile
from rankmesh.diagnostics.user_warnings import warn_caller


class Data(NamedTuple):
    values: Any  # A sharded array of one axis, with no replicas and at least one element.
    extent: Any  # From the least to the greatest of them.
    edges_for: Callable[[int], Any]  # Of that many bins.


def _sqrt(data: Data) -> Any:
    return data.extent / np.sqrt(data.values.size)


def _sturges(data: Data) -> Any:
    return data.extent / (np.log2(data.values.size) + 1)


def _rice(data: Data) -> Any:
    return data.extent / (2 * data.values.size ** (1 / 3))


def _scott(data: Data) -> Any:
    return (24 * math.sqrt(math.pi) / data.values.size) ** (1 / 3) * data.values.std()


def _freedman_diaconis(data: Data) -> Any:
    lower, upper = percentile(data.values, [25, 75]).local
    return 2 * (upper - lower) * data.values.size ** (-1 / 3)


def _auto(data: Data) -> Any:
    return min(max(_freedman_diaconis(data), _sqrt(data) / 2), _sturges(data))


def _doane(data: Data) -> Any:
    values, count = data.values, data.values.size
    if count <= 2 or not (deviation := values.std()):
        return 0
    skewness = (((values - values.mean()) / deviation) ** 3).mean()
    its_error = np.sqrt(6 * (count - 2) / ((count + 1) * (count + 3)))
    return data.extent / (1 + np.log2(count) + np.log2(1 + abs(skewness) / its_error))


def _stone(data: Data) -> Any:
    """The width with the least cross-validated risk, among up to the square root of the count."""
    values: ShardedArray = data.values
    if not data.extent:
        return 0
    comm, own, count = values._shard.ranks.comm, np.sort(values.local), values.size

    def risk(bins: int) -> Any:
        before = np.searchsorted(own, data.edges_for(bins)[:-1])
        shares = comm.all_reduce(np.diff(before, append=len(own))) / count
        return (2 - (count + 1) * shares.dot(shares)) / (data.extent / bins)

    most = max(100, math.isqrt(count))
    if (best := min(range(1, most + 1), key=risk)) == most:
        warn_caller("The number of bins estimated may be suboptimal.")
    return data.extent / best


RULES: dict[str, Callable[[Data], Any]] = {
    "auto": _auto,
    "doane": _doane,
    "fd": _freedman_diaconis,
    "rice": _rice,
    "scott": _scott,
    "sqrt": _sqrt,
    "stone": _stone,
    "sturges": _sturges,
}
