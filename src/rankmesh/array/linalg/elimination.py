"""LU and Cholesky factorization of one large matrix, by panels."""

from __future__ import annotations

import numpy as np

from rankmesh.array.agreement import sharing_errors
from rankmesh.array.linalg.panels import Panels, lapack, solve_triangular, subtract_product
from rankmesh.buffers.dtypes import Array


def factor_lu(a: Panels, right: Array | None = None) -> tuple[Array, int]:
    """Leaves U in `a`, and does the same to the rows of `right`, which has whole columns.

    Returns U's diagonal and the number of rows that were exchanged.
    """
    diagonal, exchanges = np.empty(a.shape[0], a.dtype), 0
    for number, span in enumerate(a.spans):
        rows, width, pivots = slice(span.start, None), span.stop - span.start, None
        if number in a.own:
            a[number][rows], pivots, _ = lapack("getrf", a.dtype)(a[number][rows])
        panel, pivots = a.share(number, rows), a.broadcast(number, pivots)
        diagonal[span] = panel.diagonal()
        order = np.arange(len(panel))
        for row, pivot in enumerate(pivots.tolist()):
            order[row], order[pivot] = order[pivot], order[row]
            exchanges += row != pivot
        moved = np.flatnonzero(order != np.arange(len(panel)))
        for columns in [a.after(number)] if right is None else [a.after(number), right]:
            rest = columns[rows]
            rest[moved] = rest[order[moved]]
            top = solve_triangular(panel[:width], rest[:width], lower=True, unit_diagonal=True)
            rest[:width] = top
            subtract_product(rest[width:], panel[width:], top)
    return diagonal, exchanges


def solve_in_place(a: Panels, right: Array) -> None:
    diagonal, _ = factor_lu(a, right)
    if not diagonal.all():
        raise np.linalg.LinAlgError("Singular matrix")
    for number, span in reversed(list(enumerate(a.spans))):
        panel = a.share(number, slice(span.stop))
        right[span] = solve_triangular(panel[span], right[span])
        subtract_product(right[: span.start], panel[: span.start], right[span])


def factor_cholesky(a: Panels) -> None:
    """Reads the lower triangle, and leaves L."""
    for number, span in enumerate(a.spans):
        with sharing_errors(a.ranks.comm):
            if number in a.own:
                own = a[number]
                own[: span.start] = 0
                own[span] = np.linalg.cholesky(own[span])
                below = own[span.stop :].T
                below[...] = solve_triangular(own[span].conj(), below, lower=True)
        panel = a.share(number, slice(span.stop, None))
        for later in (each for each in a.own if each > number):
            start, stop = a.spans[later].start, a.spans[later].stop
            left = panel[start - span.stop :]
            subtract_product(a[later][start:], left, left[: stop - start].conj().T)
