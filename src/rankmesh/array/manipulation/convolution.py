"""Convolution of a long vector with a short one."""

from typing import Any

import numpy as np

from rankmesh.array.agreement import refusing
from rankmesh.array.dispatch import implements
from rankmesh.array.elementwise import agree_on
from rankmesh.array.manipulation.windows import fetch_window
from rankmesh.array.operands import as_arrays, as_shard, checksum, ranks_of, with_ndim
from rankmesh.array.placing import placed_like
from rankmesh.array.sharded import ShardedArray
from rankmesh.array.shards import allocate

# Every rank holds the whole of the shorter vector.
MAX_KERNEL_BYTES = 64 * 2**20
_AT_ONCE = 2**15  # Elements, so that NumPy's temporary arrays stay in the cache.


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: str = "full") -> ShardedArray:
    """The convolution of two vectors. Every rank gets the whole of the shorter one."""
    ranks = ranks_of(a, v)
    with refusing(ranks.comm, "convolve"):
        vectors = [with_ndim(as_shard(each, ranks), 1) for each in (a, v)]
        if any(len(each.shape) > 1 or each.shape == (0,) for each in vectors):
            shapes = " and ".join(str(each.shape) for each in vectors)
            raise ValueError(f"convolve takes two vectors that are not empty, not shapes {shapes}")
        signal, shorter = sorted(vectors, key=lambda each: -each.shape[0])
        if ShardedArray(shorter).nbytes > MAX_KERNEL_BYTES:
            raise ValueError(
                f"the shorter vector of convolve may have {MAX_KERNEL_BYTES // 2**20} MiB, "
                f"and is {shorter}; multiply their FFTs instead"
            )
        [length], reach = signal.shape, shorter.shape[0] - 1
        # What each mode leaves out of the full convolution, at its start and in all.
        left_out = {"full": (0, 0), "same": (reach // 2, reach), "valid": (reach, 2 * reach)}
        if mode not in left_out:
            raise ValueError(f"mode must be 'full', 'same' or 'valid', not {mode!r}")
        dtype = np.convolve(np.zeros(1, signal.dtype), np.zeros(1, shorter.dtype)).dtype
    tag = agree_on(ranks, f"convolve[{mode}]", vectors, checksum(shorter))
    kernel, (skipped, fewer) = ShardedArray(shorter).gather(), left_out[mode]
    placed = placed_like(signal, (length + reach - fewer,))
    result = allocate(ranks, placed, dtype)

    # Element i of the full convolution follows from the signal's i - reach to i.
    firsts, lasts = placed.starts[:, 0] + skipped, placed.stops[:, 0] + skipped
    first, step = firsts[ranks.rank], max(_AT_ONCE, 8 * reach)
    own = signal.distribution
    inner_firsts = np.clip(own.starts[:, 0] + reach, firsts, lasts)
    inner_lasts = np.clip(own.stops[:, 0], inner_firsts, lasts)
    for lows, highs in ((firsts, inner_firsts), (inner_firsts, inner_lasts), (inner_lasts, lasts)):
        starts = np.maximum(lows - reach, 0)
        stops = np.where(lows < highs, np.minimum(highs, length), 0)
        if (window := fetch_window(signal, placed, 0, starts, stops, tag)) is None:
            continue
        origin = starts[ranks.rank]
        for low in range(lows[ranks.rank], highs[ranks.rank], step):
            high, start = min(low + step, highs[ranks.rank]), max(low - reach, 0)
            full = np.convolve(window[start - origin : high - origin], kernel)
            result.local[low - first : high - first] = full[low - start : high - start]
    return ShardedArray(result)


@implements(np.correlate)
def correlate(a: Any, v: Any, mode: str = "valid") -> ShardedArray:
    """The cross-correlation of two vectors. Every rank gets the whole of the shorter one."""
    a, v = as_arrays("correlate", a, v)
    with refusing(a._shard.ranks.comm, "correlate"):
        if (a.ndim, v.ndim) != (1, 1):
            raise ValueError(f"correlate takes two vectors, not shapes {a.shape} and {v.shape}")
    if len(a) < len(v):  # NumPy then cuts the mode "same" from the other end.
        return convolve(v.conj(), a[::-1], mode)[::-1]
    return convolve(a, v[::-1].conj(), mode)
