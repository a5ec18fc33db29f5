"""A user's function on each block, or on each line along an axis."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from rankmesh.array.agreement import refusing, sharing_errors
from rankmesh.array.dispatch import implements
from rankmesh.array.distribution import Distribution, Shape, whole_on
from rankmesh.array.elementwise import agree_on, check_dtype, part_of
from rankmesh.array.operands import as_shard, is_split, ranks_of
from rankmesh.array.placing import end_to_end
from rankmesh.array.ranks import Ranks
from rankmesh.array.sharded import ShardedArray
from rankmesh.array.shards import Shard, allocate, fetch, move
from rankmesh.buffers.buffer import describe_array
from rankmesh.buffers.dtypes import Array, DType
from rankmesh.diagnostics.wording import name_ranks, table
from rankmesh.errors import MismatchError

# A line that is cut is brought to one rank. It may be this long, or as large as a block.
MAX_LINE_BYTES = 256 * 2**20

Form = tuple[Shape, DType]


def _name_of(name: str, function: Any) -> str:
    if not callable(function):
        raise TypeError(f"{name} takes a function first, not a {type(function).__name__}")
    return f"{name}[{getattr(function, '__name__', type(function).__name__)}]"


def _as_result(value: Any) -> Array:
    if value is None:
        raise TypeError("the function must return an array or a number, and returned None")
    result = np.asarray(value)
    check_dtype(result.dtype)
    return result


def _with_equal_replicas(result: Shard, tag: int) -> ShardedArray:
    """A user's function may draw random numbers, so each replica takes the first one's bits."""
    ranks, own, local = result
    is_first = np.zeros(ranks.size, bool)
    is_first[[holders[0] for holders in own.tiles.holders]] = True
    if (is_first != own.is_filled).any():
        firsts, others = (
            Shard(ranks, Distribution(own.shape, own.starts, own.stops, holds, own.cuts), local)
            for holds in (is_first, own.is_filled & ~is_first)
        )
        move(others, firsts, tag)
    return ShardedArray(result)


def _cut_axes(own: Distribution) -> list[int]:
    return [axis for axis in range(len(own.shape)) if axis in own.cuts.values() or own.is_cut(axis)]


def _check_matching(lead: Shard, other: Shard) -> None:
    """Lengths may differ only along axes that are whole, in arrays with as many axes."""
    missing, cut = len(lead.shape) - len(other.shape), _cut_axes(lead.distribution)
    for axis, length in enumerate(other.shape, missing):
        if axis < 0 or length in (1, lead.shape[axis]):
            continue
        if axis in cut or (missing and lead.shape[axis] != 1):
            raise ValueError(
                f"the blocks of shapes {lead.shape} and {other.shape} cannot be paired; "
                "their axes are matched from the back, as in broadcasting"
            )


def map_blocks(f: Callable[..., Any], /, *arrays: Any, **keywords: Any) -> ShardedArray:
    """The array of what `f(*blocks, **keywords)` returns, for each block that has elements."""
    ranks = ranks_of(*arrays)
    with refusing(ranks.comm, "map_blocks"):
        name = _name_of("map_blocks", f)
        operands = [each if np.isscalar(each) else as_shard(each, ranks) for each in arrays]
        if not (shards := [each for each in operands if isinstance(each, Shard)]):
            raise TypeError("map_blocks needs at least one array")
        lead = max(shards, key=lambda each: (is_split(each), len(each.shape), _size(each)))
        for each in shards:
            _check_matching(lead, each)
    tag = agree_on(ranks, name, operands)
    # Without any element, only a call on the whole array can give the dtype.
    own = lead.distribution if _size(lead) else whole_on(ranks.size, lead.shape)
    blocks = [_block_for(each, own, tag) for each in operands]
    block = None
    with sharing_errors(ranks.comm):
        if own.is_filled[ranks.rank] or not _size(lead):
            if isinstance(value := f(*blocks, **keywords), tuple):
                raise TypeError("the function must return one array, and returned a tuple")
            block = _as_result(value)
            inputs = [each.local for each in shards]
            if not block.flags.writeable or any(np.may_share_memory(block, x) for x in inputs):
                block = block.copy()
    forms = ranks.comm.all_gather_object(None if block is None else (block.shape, block.dtype))
    placed, dtype = _fit_together(ranks, own, forms)
    result = allocate(ranks, placed, dtype) if block is None else Shard(ranks, placed, block)
    return _with_equal_replicas(result, tag)


def _size(shard: Shard) -> int:
    return math.prod(shard.shape)


def _block_for(operand: Any, own: Distribution, tag: int) -> Any:
    if not isinstance(operand, Shard):
        return operand
    if not _size(operand) and own.is_replicated:
        return np.empty(operand.shape, operand.dtype)
    return part_of(operand, own, operand.ranks.rank, tag).view()


def _fit_together(
    ranks: Ranks, own: Distribution, forms: Sequence[Form | None]
) -> tuple[Distribution, DType]:
    """Along a cut axis the blocks keep their order, and may change their lengths."""
    given = {rank: form for rank, form in enumerate(forms) if form}
    (shape, dtype), cut = next(iter(given.values())), _cut_axes(own)
    if all((len(each), kind) == (len(shape), dtype) for each, kind in given.values()) and all(
        axis < len(shape) for axis in cut
    ):
        axes = [axis if axis in cut else None for axis in range(len(shape))]
        whole = [own.shape[axis] if axis in cut else n for axis, n in enumerate(shape)]
        placed = own.with_axes(axes, whole)
        # With other axes than the array's, only the same lengths show which are the cut ones.
        for axis in cut if len(shape) == len(own.shape) else ():
            lengths = [form[0][axis] if form else 0 for form in forms]
            if lengths != ((own.stops - own.starts)[:, axis] * own.is_filled).tolist():
                new = end_to_end(own, axis, lengths)
                spans = new.starts[:, axis], new.stops[:, axis]
                placed = placed.with_spans(axis, new.shape[axis], *spans)
        if all(placed.block_shape(rank) == each for rank, (each, _) in given.items()):
            return placed, dtype
    alike: dict[str, list[int]] = {}
    for rank, (extents, kind) in given.items():
        text = f"{describe_array(kind, extents)} from a block of shape {own.block_shape(rank)}"
        alike.setdefault(text, []).append(ranks.comm.group[rank])
    raise MismatchError(
        "the results of map_blocks do not fit together: they need one dtype, the axes that are "
        f"cut ({cut}), and equal lengths along all others\n"
        + table([(name_ranks(members), text) for text, members in alike.items()])
    )


def _with_whole_lines(source: Shard, axis: int) -> Distribution:
    ranks, own, _ = source
    if not own.is_cut(axis):
        return own
    size = source.dtype.itemsize
    if (line := own.shape[axis] * size) > max(MAX_LINE_BYTES, own.tiles.largest * size):
        raise ValueError(
            f"apply_along_axis brings each line to one rank, so a line may have "
            f"{MAX_LINE_BYTES // 2**20} MiB or as much as a block; those of {source} along axis "
            f"{axis} have {line / 2**20:.0f} MiB"
        )
    if len(own.shape) == 1:
        return whole_on(ranks.size, own.shape, 0)
    others = [each for each in range(len(own.shape)) if each != axis]
    longest = max(others, key=own.shape.__getitem__)
    cuts = {name: longest if each == axis else each for name, each in own.cuts_to_inherit.items()}
    return ranks.distribute(own.shape, cuts)


@implements(np.apply_along_axis)
def apply_along_axis(
    func1d: Callable[..., Any], axis: int, arr: Any, *args: Any, **kwargs: Any
) -> ShardedArray:
    """What the function returns for each whole line along the axis, in that axis's place."""
    ranks = ranks_of(arr)
    with refusing(ranks.comm, "apply_along_axis"):
        name, source = _name_of("apply_along_axis", func1d), as_shard(arr, ranks)
        axis = normalize_axis_index(axis, len(source.shape))
        before, after = source.shape[:axis], source.shape[axis + 1 :]
        if 0 in before + after:
            raise ValueError(f"shape {source.shape} has no lines along axis {axis}")
        own = _with_whole_lines(source, axis)
    tag = agree_on(ranks, name, [source], axis)
    others = [each for each in range(len(source.shape)) if each != axis]
    boxes = own.only_filled().with_axes(others, before + after)
    if source.shape[axis]:
        lines = np.moveaxis(fetch(source, own, tag), axis, -1)
    else:
        boxes = ranks.distribute_like(before + after, own.cuts)
        lines = np.empty((*boxes.block_shape(ranks.rank), 0), source.dtype)
    places = np.ndindex(lines.shape[:-1] if boxes.is_filled[ranks.rank] else (0,))

    # As in NumPy, the array's first line decides the shape and dtype of all results.
    first = None
    with sharing_errors(ranks.comm):
        if (place := next(places, None)) is not None:
            first = _as_result(func1d(lines[place], *args, **kwargs))
    root = int(np.flatnonzero(boxes.is_filled & ~boxes.starts.any(axis=1))[0])
    form = None if first is None else (first.shape, first.dtype)
    shape, dtype = ranks.comm.broadcast_object(form, root)
    placed = boxes.with_axes([*range(len(others)), *[None] * len(shape)], before + after + shape)
    result = allocate(ranks, placed, dtype)
    with sharing_errors(ranks.comm):
        if place is not None:
            _store(result.local, place, first)
        for place in places:
            _store(result.local, place, func1d(lines[place], *args, **kwargs))
    if not others:  # It is small, and is no more one rank's than another's.
        whole = whole_on(ranks.size, shape)
        result = Shard(ranks, whole, fetch(result, whole, tag))
    count = len(others)
    order = [*range(axis), *range(count, count + len(shape)), *range(axis, count)]
    return _with_equal_replicas(result, tag).transpose(order)


def _store(results: Array, place: Shape, value: Any) -> None:
    try:
        results[place] = value
    except ValueError as error:
        raise ValueError(
            f"the function returned {describe_array(results.dtype, results.shape[len(place) :])} "
            f"for the first line, and what it returned for another does not fit that: {error}"
        ) from None
