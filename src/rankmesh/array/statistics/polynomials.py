"""Fitting a polynomial by least squares."""

from typing import Any

import numpy as np

from rankmesh.array.agreement import refusing
from rankmesh.array.dispatch import implements
from rankmesh.array.elementwise import agree_on
from rankmesh.array.manipulation.mapping import map_blocks
from rankmesh.array.operands import as_arrays, as_plain
from rankmesh.array.sharded import ShardedArray, replicated
from rankmesh.diagnostics.user_warnings import warn_caller
from rankmesh.geometry import integer


@implements(np.vander)
def vander(x: Any, N: int | None = None, increasing: bool = False) -> ShardedArray:
    """A column for each of `N` powers of a vector, the highest first unless `increasing`."""
    [x] = as_arrays("vander", x)
    with refusing(x._shard.ranks.comm, "vander"):
        if x.ndim != 1:
            raise ValueError(f"vander takes a vector, not shape {x.shape}")
    agree_on(x._shard.ranks, "vander", [x._shard], N=N, increasing=bool(increasing))
    return map_blocks(np.vander, x, N=len(x) if N is None else N, increasing=increasing)


@implements(np.polyfit)
def polyfit(
    x: Any, y: Any, deg: int, rcond: Any = None, full: bool = False, w: Any = None, cov: Any = False
) -> Any:
    """The coefficients, highest first, of the polynomial that fits best. They are replicated."""
    x, y, *weights = as_arrays("polyfit", x, y, *([] if w is None else [w]))
    ranks = x._shard.ranks
    with refusing(ranks.comm, "polyfit"):
        if (count := integer("deg", deg) + 1) < 1:
            raise ValueError(f"deg must not be negative, and is {deg}")
        shapes = [x.shape, y.shape[:1], *(each.shape for each in weights)]
        if x.ndim != 1 or not x.size or y.ndim > 2 or len(set(shapes)) > 1:
            raise TypeError(
                f"polyfit takes a vector x that is not empty, and as many y and w, not {shapes}"
            )
        if cov and not full and cov != "unscaled" and len(x) <= count:
            raise ValueError("to scale the covariance, there must be more points than coefficients")
    x, y = x + 0.0, y + 0.0
    powers: Any = vander(x, count)
    for each in weights:
        powers *= each[:, None]
        y *= each[:, None] if y.ndim == 2 else each
    lengths = np.sqrt((powers * powers).sum(0).gather())
    powers /= lengths  # Columns of one length are better conditioned.
    rcond = len(x) * np.finfo(x.dtype).eps if rcond is None else rcond
    scaled, residuals, rank, singular_values = np.linalg.lstsq(powers, y, rcond)
    fit = replicated((as_plain(scaled).T / lengths).T, ranks)
    if full:
        return fit, residuals, rank, singular_values, rcond
    if rank < count:
        warn_caller("Polyfit may be poorly conditioned", np.exceptions.RankWarning)
    if not cov:
        return fit
    covariance = np.linalg.inv(as_plain(powers.T @ powers)) / np.outer(lengths, lengths)
    variances = 1 if cov == "unscaled" else as_plain(residuals) / (len(x) - count)
    return fit, replicated(
        (covariance[..., None] if y.ndim == 2 else covariance) * variances, ranks
    )
