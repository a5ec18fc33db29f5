"""How each product and each function of `linalg` begins and ends."""

import functools
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, Self, cast

import numpy as np

from rankmesh.array.agreement import agree, refusing
from rankmesh.array.dispatch import F
from rankmesh.array.distribution import Cuts, Distribution
from rankmesh.array.operands import is_split
from rankmesh.array.ranks import Ranks
from rankmesh.array.sharded import ShardedArray, deliver, replicated, unwrap
from rankmesh.array.shards import Shard
from rankmesh.bootstrap.world import world
from rankmesh.comm.communicator import Communicator


class Call:
    """Goes around a function's checks. At its end, the ranks compare their calls.

    The `operands` are shards over the same `ranks`, which are those of the first one that is split.
    A plain operand is replicated. If all are plain, each rank works alone.
    """

    tag: int

    def __init__(self, name: str, /, *values: Any, **arguments: object) -> None:
        self._name, self._arguments = name, arguments
        self._values = [unwrap(each) for each in values]
        shards = [each for each in self._values if isinstance(each, Shard)]
        # A replicated array may lie over more ranks than the others, such as over the world.
        fewest = min((each.ranks.size for each in shards), default=0)
        shards = [each for each in shards if each.ranks.size == fewest]
        self.ranks = first_split(shards).ranks if shards else _alone(world())
        self._comm = (shards[0].ranks if shards else self.ranks).comm

    def __enter__(self) -> Self:
        with refusing(self._comm, self._name):
            self.operands = [_shard_over(self.ranks, each) for each in self._values]
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        if error:
            with refusing(self._comm, self._name):
                raise error
        shown = [*map(str, self.operands), *(f"{k}={v}" for k, v in self._arguments.items())]
        keys = [each.key for each in self.operands]
        self.tag = agree(self._comm, f"{self._name}({', '.join(shown)})", keys)


@functools.cache
def _alone(comm: Communicator) -> Ranks:
    return Ranks(comm.subgroup([comm.rank]))


def taking_plain_arrays(function: F) -> F:
    """If it gets no sharded array, its results are replicated over the world without any talk."""

    def over_the_world(result: Any) -> Any:
        if isinstance(result, tuple):
            return getattr(result, "_make", tuple)(map(over_the_world, result))
        return replicated(result.local) if isinstance(result, ShardedArray) else result

    @functools.wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        result = function(*args, **keywords)
        return result if _has_sharded([*args, *keywords.values()]) else over_the_world(result)

    return cast(F, call)


def _has_sharded(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_sharded, value))
    return isinstance(value, ShardedArray)


def first_split(shards: Sequence[Shard]) -> Shard:
    return min(shards, key=lambda each: (each.distribution.is_replicated, not is_split(each)))


def _shard_over(ranks: Ranks, value: Any) -> Shard:
    if not isinstance(value, Shard):
        return replicated(value, ranks)._shard
    own = value.among(ranks).distribution
    if value.ranks.over is not ranks.over and own.cuts:  # Another mesh has other names.
        cuts: Cuts = {None: min(own.cuts.values())}
        own = Distribution(own.shape, own.starts, own.stops, own.holds, cuts)
    return Shard(ranks, own, value.local)


def ignoring_float_errors(function: F) -> F:
    """For a function of several steps. An error on one rank would leave the others waiting."""

    @functools.wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        with np.errstate(all="ignore"):
            return function(*args, **keywords)

    return cast(F, call)


def with_scalars(function: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy's form of one of the standard's functions, which gives a scalar for a 0-d array."""

    @functools.wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        result = function(*args, **keywords)
        if isinstance(result, ShardedArray):
            return deliver(result._shard, None)
        return result._make(deliver(each._shard, None) for each in result)

    return call
