"""Filling a sharded array with draws that do not depend on the ranks or the cut.

The draws are numbered in C order and divided into batches. Each batch has a stream of its own,
seeded by the generator's key, the number of the call and the number of the batch, and NumPy draws
it in one call. Every rank draws an equal run of batches. The planner brings it the parameters of
its run and takes the values to their blocks, a slab at a time.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rankmesh.array.agreement import agree, sharing_errors
from rankmesh.array.distribution import Distribution, Shape, whole_on
from rankmesh.array.elementwise import broadcast, name_operand, shape_of
from rankmesh.array.flat import even_runs, flattened, unflatten
from rankmesh.array.making import Maker, Placing
from rankmesh.array.ranks import Over, Ranks, read_shape
from rankmesh.array.rounds import in_rounds
from rankmesh.array.sharded import ShardedArray, check_out
from rankmesh.array.shards import Shard, allocate
from rankmesh.array.storage.checksums import checksum
from rankmesh.buffers.dtypes import Array

# In elements. Seeding then takes a few percent of the time. A change would change every draw.
BATCH = 2**16

# Called with a NumPy generator, the parameters of some draws, and `size=` their count.
Sampler: TypeAlias = Callable[..., Array]


class Call(NamedTuple):
    name: str
    key: tuple[int, ...]
    number: int  # How many calls the generator has served.
    over: Over  # Where neither the call nor its arguments say.

    def stream(self, batch: int) -> np.random.Generator:
        seed = np.random.SeedSequence(self.key, spawn_key=(self.number, batch))
        return np.random.Generator(np.random.PCG64DXSM(seed))

    def placed(self, placing: Placing, arguments: Sequence[Any]) -> Placing:
        """With `over` filled in. A replicated argument may lie over more ranks than the others."""
        arrays = [each for each in arguments if isinstance(each, ShardedArray)]
        overs = [each.over for each in sorted(arrays, key=lambda each: each._shard.ranks.size)]
        over = next((o for o in (placing.get("over"), *overs) if o is not None), self.over)
        return {**placing, "over": over}

    def agree(self, ranks: Ranks, shown: Sequence[str], compared: Sequence[Any]) -> int:
        seed = f"{self.key[0]:08x}"
        text = f"{self.name}({', '.join(shown)}) as call {self.number} since the seed #{seed}"
        return agree(ranks.comm, text, self.key, [_fingerprint(each) for each in compared])


class Law(NamedTuple):
    """What to draw. `parameters` are broadcast to the draws, and `constants` are just compared."""

    sampler: Sampler
    parameters: Sequence[Any] = ()
    constants: Sequence[Any] = ()
    item: Shape = ()  # Of one draw.
    takes_items: bool = False  # Whether the last parameter ends with the axes of an item too.

    @property
    def cores(self) -> list[Shape]:
        """The shape that each parameter has for one draw."""
        last = [self.item] * self.takes_items
        return [*[()] * (len(self.parameters) - len(last)), *last]


def _fingerprint(value: Any) -> object:
    if isinstance(value, Shard):
        return value.key, value.dtype
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.shape, checksum(value)
    return value


def draw(call: Call, law: Law, size: Any, out: Any, placing: Placing) -> Any:
    """An array, or NumPy's own scalar for one draw without a size."""
    maker = Maker(call.name, **call.placed(placing, [out, *law.parameters]))
    ranks = maker.ranks
    with maker.checking():
        parameters = [_as_parameter(each, ranks) for each in law.parameters]
        pairs = list(zip(parameters, law.cores, strict=True))
        stacks = [shape_of(each)[: -len(core) or None] for each, core in pairs]
        draws = _shape_of_draws(stacks, size, out)
        shape = (*draws, *law.item)
        blanks = [np.ones((0, *core), p.dtype) if shape_of(p) else p for p, core in pairs]
        dtype = law.sampler(call.stream(0), *blanks, size=0).dtype
        if out is None:
            array = maker.allocate(_placing(maker, shape, law.parameters, placing), dtype)
        elif placing.keys() - {"over"}:
            raise TypeError(
                "with out, the result is cut as out is; leave out split, sizes and ghost"
            )
        elif out.dtype != dtype:
            raise TypeError(f"out has dtype {out.dtype}, and the draws have {dtype}")
        else:
            array = out
        target = array._shard.among(ranks)
        if out is not None:  # A round might overwrite the parameters of a later one.
            parameters = [_copied(each) if isinstance(each, Shard) else each for each in parameters]
    shown = [*(name_operand(each) if shape_of(each) else str(each) for each in parameters)]
    compared = [target, array.ghost, size is None, *parameters, *law.constants]
    tag = call.agree(ranks, [*shown, f"size={target}"], compared)
    if size is None and out is None and not shape:
        with sharing_errors(ranks.comm):
            return law.sampler(call.stream(0), *parameters, size=None)
    _fill(call, law._replace(parameters=parameters), target, draws, tag)
    return array


def _as_parameter(value: Any, ranks: Ranks) -> Any:
    if isinstance(value, ShardedArray):
        return value._shard.among(ranks) if value.shape else np.asarray(value)[()]
    if value is None or np.isscalar(value):
        return value
    array = np.asarray(value)
    if array.ndim and array.dtype.hasobject:
        raise TypeError("a parameter must be a number or an array of numbers")
    return array if array.ndim else array[()]


def _copied(shard: Shard) -> Shard:
    return shard._replace(local=shard.local.copy())


def _shape_of_draws(stacks: Sequence[Shape], size: Any, out: Any) -> Shape:
    common = np.broadcast_shapes(*stacks)
    shape = common if size is None else read_shape(size)
    if out is not None:
        if size is not None and shape != check_out(out).shape:
            raise ValueError(f"out has shape {out.shape}, and size is {shape}")
        shape = check_out(out).shape
    if np.broadcast_shapes(common, shape) != shape:
        raise ValueError(f"the parameters have shape {common}, which does not fit into {shape}")
    return shape


def _placing(maker: Maker, shape: Shape, parameters: Sequence[Any], given: Placing) -> Distribution:
    """Unless the call says, it is that of the first sharded parameter, if it has that shape."""
    arrays = [each for each in parameters if isinstance(each, ShardedArray)]
    first = next((each for each in arrays if each.over is maker.ranks.over), None)
    if first is None or first.shape != shape or given.keys() - {"ghost"}:
        return maker.distribute(shape)
    return first._shard.distribution


def _scaled(runs: Distribution, factor: int, total: int) -> Distribution:
    starts, stops = (np.minimum(each * factor, total) for each in (runs.starts, runs.stops))
    return Distribution([total], starts, stops, runs.holds, {})


def _fill(call: Call, law: Law, target: Shard, draws: Shape, tag: int) -> None:
    ranks, count, width = target.ranks, math.prod(draws), math.prod(law.item)
    if not count * width:
        return
    length = max(BATCH // width, 1)  # Of a batch, in draws.
    sources = [
        Shard(ranks, whole_on(ranks.size, each.shape), each)
        if isinstance(each, np.ndarray)
        else each
        for each in law.parameters
    ]

    def part_of(source: Any, core: Shape, runs: Distribution) -> Any:
        if not isinstance(source, Shard):
            return source
        size = math.prod(core)
        flat = flattened(broadcast(source, draws + core), _scaled(runs, size, count * size), tag)
        return flat.local.reshape(-1, *core)

    for batches in in_rounds(even_runs(-(-count // length), ranks.size), 8 * length * width):
        runs = _scaled(batches, length, count)
        parts = [part_of(*pair, runs) for pair in zip(sources, law.cores, strict=True)]
        values = allocate(ranks, _scaled(runs, width, count * width), target.dtype)
        rows = values.local.reshape(-1, *law.item)
        [own] = batches.box(ranks.rank)
        with sharing_errors(ranks.comm):
            for batch, start in enumerate(range(0, len(rows), length), own.start):
                where = slice(start, start + length)
                given = [each[where] if shape_of(each) else each for each in parts]
                rows[where] = law.sampler(call.stream(batch), *given, size=len(rows[where]))
        unflatten(target, values, tag)
