"""Linear interpolation in a table. A large one stays split: a point fetches only two rows."""

from typing import Any

import numpy as np

from rankmesh.array.agreement import refusing
from rankmesh.array.dispatch import implements
from rankmesh.array.elementwise import agree_on, apply
from rankmesh.array.manipulation.joining import concat
from rankmesh.array.operands import as_plain, as_shard, ranks_for
from rankmesh.array.ordering.searching import fits_everywhere
from rankmesh.array.ordering.sorts import argsort
from rankmesh.array.sharded import ShardedArray
from rankmesh.array.shards import gathered
from rankmesh.buffers.dtypes import Array


def _on_line(x: Array, x0: Array, x1: Array, f0: Array, f1: Array) -> Any:
    """Between two rows of the table. An infinite value may give NaN from one end only."""
    with np.errstate(all="ignore"):
        slope = (f1 - f0) / (x1 - x0)
        ahead, behind = slope * (x - x0) + f0, slope * (x - x1) + f1
    cases = [np.isnan(x), x == x1, x == x0, ~np.isnan(ahead), f0 == f1]
    return np.select(cases, [x, f1, f0, ahead, f0], behind)


def _in_split_table(x: Any, xp: Any, fp: Any, left: Any, right: Any, period: Any) -> ShardedArray:
    x, xp, fp = (a.astype(complex if a.dtype.kind == "c" else float) for a in (x, xp, fp))
    if period is not None:
        period, left, right = abs(period), None, None
        x, order = x % period, argsort(xp := xp % period)
        xp, fp = xp[order], fp[order]
        xp, fp = concat([xp[-1:] - period, xp, xp[:1] + period]), concat([fp[-1:], fp, fp[:1]])
    above = np.clip(np.searchsorted(xp, x, "right"), 1, len(xp) - 1)
    rows = [table[index] for table in (xp, fp) for index in (above - 1, above)]

    def interpolate(x: Array, x0: Array, x1: Array, f0: Array, f1: Array) -> Any:
        inside = _on_line(x, x0, x1, f0.real, f1.real).astype(f0.dtype)
        if f0.dtype.kind == "c":
            inside.imag = np.where(np.isnan(x), 0, _on_line(x, x0, x1, f0.imag, f1.imag))
        beyond = [f0 if left is None else left, f1 if right is None else right]
        return np.select([x < x0, x > x1], beyond, inside)

    return ShardedArray(apply("interp", interpolate, [each._shard for each in (x, *rows)])[0])


@implements(np.interp)
def interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> Any:
    """Linear interpolation in a table whose `xp` ascend. The result is cut as `x` is."""
    ranks, options = ranks_for(x, xp, fp), as_plain([left, right, period])
    with refusing(ranks.comm, "interp"):
        points, *table = operands = [as_shard(each, ranks) for each in (x, xp, fp)]
        if len(table[0].shape) != 1 or table[0].shape != table[1].shape:
            shapes = " and ".join(str(each.shape) for each in table)
            raise ValueError(f"xp and fp must have one axis and the same length, not {shapes}")
        samples: Any = [np.zeros(int(0 not in each.shape), each.dtype) for each in operands]
        np.interp(*samples, *options)
    tag = agree_on(ranks, "interp", operands, options)
    if not all(fits_everywhere(each, points) for each in table) and table[0].shape != (1,):
        result = _in_split_table(*map(ShardedArray, operands), *options)._shard
    else:
        rest: Any = [*(gathered(each, tag) for each in table), *options]
        [result] = apply("interp", lambda block: np.interp(block, *rest), [points])
    return ShardedArray(result) if result.shape else as_plain(ShardedArray(result))
