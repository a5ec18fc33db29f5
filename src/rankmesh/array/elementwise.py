"""Operations on matching elements, and assignment. Plain operands are the same on every rank."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rankmesh.array.agreement import agree, refusing
from rankmesh.array.distribution import Distribution, Shape
from rankmesh.array.ranks import Ranks
from rankmesh.array.shards import Shard, allocate, fetch, move
from rankmesh.buffers.buffer import describe_array
from rankmesh.buffers.dtypes import Array, DType


def as_operand(value: Any, ranks: Ranks) -> Any:
    """Python numbers stay as they are, since NumPy promotes them differently."""
    if isinstance(value, Shard):
        return value.among(ranks)
    return value if value is None or np.isscalar(value) else np.asarray(value)


def shape_of(operand: Any) -> Shape:
    shape: Shape = getattr(operand, "shape", ())
    return shape


def name_operand(operand: Any) -> str:
    if isinstance(operand, np.ndarray):
        return describe_array(operand.dtype, operand.shape)
    return str(operand) if isinstance(operand, Shard) else type(operand).__name__


def agree_on(ranks: Ranks, name: str, operands: Sequence[Any], *details: object) -> int:
    keys = [each.key for each in operands if isinstance(each, Shard)]
    return agree(ranks.comm, f"{name}({', '.join(map(name_operand, operands))})", keys, *details)


def check_dtype(dtype: DType) -> DType:
    if dtype.hasobject:
        raise TypeError(f"a sharded array holds data and not references, so not dtype {dtype}")
    return dtype


def part_of(operand: Any, result: Distribution, rank: int, tag: int) -> Any:
    """What broadcasts to this rank's block of the result."""
    shape = shape_of(operand)
    if isinstance(operand, Shard):
        if operand.key == result.key:
            return operand.local
        return fetch(operand, result.matched_to(shape), tag)
    return operand[result.matched_to(shape).box(rank)] if shape else operand


def _distribution_for(shards: Sequence[Shard], shape: Shape) -> Distribution:
    """That of the first operand that is split, unless that would leave all to a few ranks."""
    first = next((each for each in shards if not each.distribution.is_replicated), shards[0])
    if first.shape == shape:
        return first.distribution
    added, cuts = len(shape) - len(first.shape), first.distribution.cuts
    if cuts and all(first.shape[axis] == shape[axis + added] for axis in cuts.values()):
        return first.distribution.matched_to(shape)
    whole = next((each for each in shards if each.shape == shape and each.distribution.cuts), None)
    if whole:
        return whole.distribution
    return first.ranks.distribute(shape, {name: axis + added for name, axis in cuts.items()})


def apply(
    name: str,
    function: Callable[..., Any],
    operands: Sequence[Any],
    outs: Sequence[Shard | None] = (),
) -> list[Shard]:
    """Calls `function(*parts)` on each rank, with `out=` if there are `outs`."""
    given = [each for each in outs if each is not None]
    ranks = next(each for each in (*given, *operands) if isinstance(each, Shard)).ranks
    with refusing(ranks.comm, name):
        operands = [as_operand(each, ranks) for each in operands]
        given = [each.among(ranks) for each in given]
        shape = np.broadcast_shapes(*map(shape_of, (*operands, *given)))
        for out in given:
            if out.shape != shape:
                raise ValueError(f"out has shape {out.shape}, and the result has shape {shape}")
            if out.key != given[0].key:
                raise ValueError("the arrays in out must all be distributed in the same way")
    shards = [each for each in operands if isinstance(each, Shard)]
    result = given[0].distribution if given else _distribution_for(shards, shape)
    tag = 0
    if any(e.key != result.key if isinstance(e, Shard) else shape_of(e) for e in operands):
        tag = agree_on(ranks, name, [*operands, *given])
    parts = [part_of(each, result, ranks.rank, tag) for each in operands]

    if not result.is_filled[ranks.rank]:  # The call still gives the dtypes, or the error.
        nothing = result.block_shape(ranks.rank)
        parts = [np.empty(nothing, p.dtype) if isinstance(p, np.ndarray) else p for p in parts]
    keywords = {"out": tuple(None if out is None else out.local for out in outs)} if given else {}
    values = function(*parts, **keywords)
    arrays: list[Array] = [np.asarray(v) for v in (values if type(values) is tuple else [values])]
    for array in arrays:
        check_dtype(array.dtype)
    return [Shard(ranks, result, array) for array in arrays]


def check_assignable(target: Shard, source: Any) -> Any:
    """The source, less leading axes of length 1 that the target does not have."""
    shape = given = shape_of(source)
    while len(shape) > len(target.shape) and shape[0] == 1:
        source, shape = source.view(0) if isinstance(source, Shard) else source[0, ...], shape[1:]
    pairs = zip(reversed(shape), reversed(target.shape), strict=False)
    if len(shape) > len(target.shape) or any(n not in (1, wanted) for n, wanted in pairs):
        raise ValueError(f"could not broadcast an array of shape {given} into shape {target.shape}")
    return source


def assign(target: Shard, value: Any) -> None:
    ranks = target.ranks
    with refusing(ranks.comm, "assignment"):
        if not isinstance(value, Shard | np.ndarray):
            value = np.array(value, target.dtype)  # So that it overflows on all ranks or none.
        source = check_assignable(target, as_operand(value, ranks))
    tag = agree_on(ranks, "assign", [target, source])
    if isinstance(source, Shard) and source.shape == target.shape:
        move(target, source, tag)
        return
    part = part_of(source, target.distribution, ranks.rank, tag)
    if target.is_filled:
        target.local[...] = part


def broadcast(source: Shard, shape: Shape) -> Shard:
    if source.shape == shape:
        return source
    ranks, distribution = source.ranks, source.distribution.matched_to(shape)
    if not source.is_filled:
        return allocate(ranks, distribution, source.dtype)
    return Shard(
        ranks, distribution, np.broadcast_to(source.local, distribution.block_shape(ranks.rank))
    )
