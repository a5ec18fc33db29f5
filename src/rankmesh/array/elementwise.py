"""Operations on matching elements, and assignment. Plain operands are the same on every rank."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rankmesh.array.agreement import agree, refusing
from rankmesh.array.distribution import Distribution, Shape
from rankmesh.array.ranks import Ranks
from rankmesh.array.shards import Shard, allocate, fetch, move
from rankmesh.buffers.array_kinds import ArrayKind, view_of
from rankmesh.buffers.buffer import describe_array
from rankmesh.buffers.dtypes import Array, DType

_SMALL_BLOCK = 2**16  # Elements.


def as_operand(value: Any, ranks: Ranks | None = None) -> Any:
    """Python numbers stay as they are, since NumPy promotes them differently."""
    if isinstance(value, Shard):
        return value.among(ranks or value.ranks)
    if isinstance(value, np.ndarray):
        return view_of(value, ArrayKind.NUMPY, "an operand")  # Which refuses a masked array.
    return value if value is None or np.isscalar(value) else np.asarray(value)


def shape_of(operand: Any) -> Shape:
    shape: Shape = getattr(operand, "shape", ())
    return shape


def name_operand(operand: Any) -> str:
    if isinstance(operand, np.ndarray):
        return describe_array(operand.dtype, operand.shape)
    return str(operand) if isinstance(operand, Shard) else type(operand).__name__


def agree_on(
    ranks: Ranks, name: str, operands: Sequence[Any], /, *details: object, **arguments: object
) -> int:
    """Compares the ranks' calls, and returns the tag. An error shows all but the `details`."""
    shown = [*map(name_operand, operands), *(f"{key}={value}" for key, value in arguments.items())]
    keys = [each.key for each in operands if isinstance(each, Shard)]
    return agree(ranks.comm, f"{name}({', '.join(shown)})", keys, *details)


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
        if operand.distribution.is_replicated:
            return part_of(operand.local, result, rank, tag)
        return fetch(operand, result.matched_to(shape), tag)
    return operand[result.matched_to(shape).box(rank)] if shape else operand


def _placing_for(shards: Sequence[Shard], shape: Shape) -> tuple[Ranks, Distribution]:
    """That of the first operand that is split, unless broadcasting leaves all to a few ranks."""
    candidates = [each for each in shards if not each.distribution.is_replicated] or shards[:1]
    if candidates[0].shape == shape:
        return candidates[0][:2]
    options = []
    for ranks, own, _ in candidates:
        added = len(shape) - len(own.shape)
        if own.shape == shape:
            options.append((ranks, own))
        elif own.cuts and all(own.shape[at] == shape[at + added] for at in own.cuts.values()):
            options.append((ranks, own.matched_to(shape)))
    if options:  # A short vector's few blocks must not draw a large array onto their ranks.
        most = max(2 * min(each.tiles.largest for _, each in options), _SMALL_BLOCK)
        return next(option for option in options if option[1].tiles.largest <= most)
    ranks, own, _ = candidates[0]
    added = len(shape) - len(own.shape)
    cuts = {name: axis + added for name, axis in own.cuts.items()} or own.cuts_to_inherit
    return ranks, ranks.distribute(shape, cuts)


def _needs_no_check(operand: Any, result: Distribution) -> bool:
    """This must hold of all that `on_blocks` takes, since only some ranks may go that way."""
    if not isinstance(operand, Shard):
        return not shape_of(operand)
    return operand.key == result.key or (not operand.shape and operand.distribution.is_replicated)


class Call(NamedTuple):
    ranks: Ranks
    result: Distribution
    operands: list[Any]
    tag: int


def apply(
    name: str,
    function: Callable[..., Any],
    operands: Sequence[Any],
    outs: Sequence[Shard | None] = (),
) -> list[Shard]:
    """Calls `function(*parts)` on each rank, with `out=` if there are `outs`."""
    return compute(prepare(name, operands, outs), function, outs)


def prepare(name: str, operands: Sequence[Any], outs: Sequence[Shard | None]) -> Call:
    """Decides where the result lies. The ranks compare their calls unless all blocks match."""
    given = [each for each in outs if each is not None]
    shards = [each for each in (*given, *operands) if isinstance(each, Shard)]
    ranks, result, _ = shards[0]
    if all(each.key == result.key and each.ranks.comm is ranks.comm for each in shards) and all(
        isinstance(each, Shard | int | float | None) for each in operands
    ):
        return Call(ranks, result, list(operands), 0)
    # A replicated array may lie over more ranks than the others, as one made with no device does.
    first = min((each.ranks for each in shards), key=lambda ranks: ranks.size)
    shards = [e for e in shards if e.ranks.size == first.size or not e.distribution.is_replicated]
    with refusing(first.comm, name):
        operands = [as_operand(each) for each in operands]
        shape = np.broadcast_shapes(*map(shape_of, (*operands, *given)))
        ranks, result = given[0][:2] if given else _placing_for(shards, shape)
        operands = [each.among(ranks) if isinstance(each, Shard) else each for each in operands]
        for out in given:
            if out.shape != shape:
                raise ValueError(f"out has shape {out.shape}, and the result has shape {shape}")
            if out.among(ranks).key != result.key:
                raise ValueError("the arrays in out must all be distributed in the same way")
    tag = 0
    if not all(_needs_no_check(each, result) for each in operands):
        tag = agree_on(first, name, [*operands, *given])
    return Call(ranks, result, operands, tag)


def compute(call: Call, function: Callable[..., Any], outs: Sequence[Shard | None]) -> list[Shard]:
    ranks, result, operands, tag = call
    parts = [part_of(each, result, ranks.rank, tag) for each in operands]
    if not result.is_filled[ranks.rank]:  # The call still gives the dtypes.
        nothing = result.block_shape(ranks.rank)
        parts = [np.empty(nothing, p.dtype) if isinstance(p, np.ndarray) else p for p in parts]
    keywords = {"out": tuple(None if out is None else out.local for out in outs)} if outs else {}
    values = function(*parts, **keywords)
    arrays: list[Array] = [np.asarray(v) for v in (values if type(values) is tuple else [values])]
    for array in arrays:
        check_dtype(array.dtype)
    return [Shard(ranks, result, array) for array in arrays]


def beside(source: Shard, name: str, operand: Any) -> Any:
    """What of `operand` broadcasts to this rank's block of the source."""
    ranks = source.ranks
    with refusing(ranks.comm, name):
        operand = as_operand(operand, ranks)
        if np.broadcast_shapes(shape_of(operand), source.shape) != source.shape:
            raise ValueError(f"could not broadcast shape {shape_of(operand)} to {source.shape}")
    return part_of(
        operand, source.distribution, ranks.rank, agree_on(ranks, name, [source, operand])
    )


def check_writable(target: Shard) -> None:
    if not target.local.flags.writeable:
        raise ValueError("assignment destination is read-only")


def check_broadcast(given: Shape, shape: Shape) -> None:
    pairs = zip(reversed(given), reversed(shape), strict=False)
    if len(given) > len(shape) or any(n not in (1, wanted) for n, wanted in pairs):
        raise ValueError(f"could not broadcast an array of shape {given} into shape {shape}")


def assignable(source: Any, shape: Shape) -> Any:
    """The source, less leading axes of length 1 that the shape does not have."""
    while len(shape_of(source)) > len(shape) and source.shape[0] == 1:
        source = source.view(0) if isinstance(source, Shard) else source[0, ...]
    check_broadcast(shape_of(source), shape)
    return source


def assign(target: Shard, value: Any) -> None:
    ranks = target.ranks
    with refusing(ranks.comm, "assignment"):
        check_writable(target)
        if np.isscalar(value):  # So that it overflows on all ranks or none.
            scalar, value = value, np.empty((), target.dtype)
            value[()] = scalar
        elif not isinstance(value, Shard | np.ndarray):
            value = np.array(value, target.dtype)
        source = assignable(as_operand(value, ranks), target.shape)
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
