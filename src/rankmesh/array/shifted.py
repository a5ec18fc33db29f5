"""Ufuncs on operands whose blocks nearly match, as the shifted slices of a stencil do.

A block of the result has a core, for which the rank has every operand already, and borders around
it. Only the borders are fetched, and the core is computed from views.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from rankmesh.array import elementwise
from rankmesh.array.distribution import Distribution
from rankmesh.array.planner import Tiles, Where
from rankmesh.array.shards import Shard, bind, tiled
from rankmesh.buffers.dtypes import Array

_LEAST_ELEMENTS = 2**15  # Of a block. Copying a smaller one is quicker than more calls.


class _Pieces(NamedTuple):
    tiles: Tiles  # The borders of all ranks.
    borders: list[Where]  # This rank's, in its block of the result.
    cores: list[Where]  # In its block of the result, and then in that of each operand.


def _within(distribution: Distribution, rank: int, start: Array, stop: Array) -> Where:
    origin = distribution.starts[rank]
    return tuple(map(slice, (start - origin).tolist(), (stop - origin).tolist()))


@lru_cache(maxsize=256)
def _find_pieces(distributions: tuple[Distribution, ...], rank: int) -> _Pieces | None:
    """The first distribution is the result's. None if the cores are less than half of it."""
    result = distributions[0]
    lows = np.max([each.starts for each in distributions], axis=0)
    highs = np.min([each.stops for each in distributions], axis=0)
    core_sizes = np.maximum(highs - lows, 0).prod(axis=1)
    if 2 * core_sizes.sum() < (result.stops - result.starts).prod(axis=1).sum():
        return None
    boxes = []
    for holder in np.flatnonzero(result.is_filled).tolist():
        rest = np.array([result.starts[holder], result.stops[holder]])
        if not core_sizes[holder]:
            boxes.append((rest, holder))
            continue
        for axis, edges in enumerate(zip(lows[holder], highs[holder], strict=True)):
            for side, edge in enumerate(edges):
                if rest[side, axis] != edge:
                    border = rest.copy()
                    border[1 - side, axis] = rest[side, axis] = edge
                    boxes.append((border, holder))
    corners = np.array([box for box, _ in boxes])
    return _Pieces(
        Tiles(corners[:, 0], corners[:, 1], [[holder] for _, holder in boxes]),
        [_within(result, rank, *box) for box, holder in boxes if holder == rank],
        [_within(e, rank, lows[rank], highs[rank]) for e in distributions if core_sizes[rank]],
    )


def apply_ufunc(
    name: str,
    function: Callable[..., Any],
    operands: Sequence[Any],
    outs: Sequence[Shard | None] = (),
    spare: Shard | None = None,
) -> list[Shard]:
    """As `elementwise.apply`. The result may take the memory of `spare`, on any of the ranks."""
    ranks, result, operands, tag = call = elementwise.prepare(name, operands, outs)
    if result.tiles.largest < _LEAST_ELEMENTS:
        return elementwise.compute(call, function, outs)
    shifted = {
        at: each
        for at, each in enumerate(operands)
        if isinstance(each, Shard)
        and each.shape == result.shape
        and not each.distribution.covers(result)
    }
    distributions = (result, *(each.distribution for each in shifted.values()))
    pieces = _find_pieces(distributions, ranks.rank) if shifted else None
    if pieces is None and spare is None:
        return elementwise.compute(call, function, outs)
    block = result.block_shape(ranks.rank)
    borders: list[Where] = pieces.borders if pieces else []
    cores: list[Where] = pieces.cores if pieces else [()] * bool(result.is_filled[ranks.rank])

    columns = []  # For each operand, its part in each border and then in the core.
    for at, operand in enumerate(operands):
        if pieces and at in shifted:
            parts = [np.empty([s.stop - s.start for s in box], operand.dtype) for box in borders]
            bind(ranks, tag, (pieces.tiles, parts), tiled(operand), operand.dtype).run()
            parts += [operand.local[cores[1 + list(shifted).index(at)]]] if cores else []
        else:
            own = elementwise.part_of(operand, result, ranks.rank, tag)
            boxes = borders + cores[:1]
            parts = [np.broadcast_to(own, block)[box] if np.ndim(own) else own for box in boxes]
        columns.append(parts)

    targets = _targets(call, function, outs, spare)
    calls = list(zip(*columns, strict=True))
    # The borders are written last, since the core may read what they overwrite.
    saved = [tuple(target[box].copy() for target in targets) for box in borders]
    for arguments, out in zip(calls, saved, strict=False):
        function(*arguments, out=out)
    if cores:
        function(*calls[-1], out=tuple(target[cores[0]] for target in targets))
    for box, values in zip(borders, saved, strict=True):
        for target, value in zip(targets, values, strict=True):
            target[box] = value
    return [Shard(ranks, result, target) for target in targets]


def _targets(
    call: elementwise.Call,
    function: Callable[..., Any],
    outs: Sequence[Shard | None],
    spare: Shard | None,
) -> list[Array]:
    """This rank's block of each result. A call on no elements gives the dtypes, or the error."""

    def hollow(each: Any) -> Any:
        return np.empty(0, each.dtype) if isinstance(each, Shard | np.ndarray) else each

    given = {"out": tuple(map(hollow, outs))} if outs else {}
    values = function(*map(hollow, call.operands), **given)
    dtypes = [each.dtype for each in (values if type(values) is tuple else [values])]
    block = call.result.block_shape(call.ranks.rank)
    if spare is not None and [spare.dtype] == dtypes and spare.local.shape == block:
        return [spare.local]
    return [
        np.empty(block, elementwise.check_dtype(dtype)) if out is None else out.local
        for dtype, out in zip(dtypes, outs or [None] * len(dtypes), strict=True)
    ]
