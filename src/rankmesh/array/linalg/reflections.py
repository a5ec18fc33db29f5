"""QR factorization of one large matrix by Householder reflections.

The reflections for a block of columns are `I - V T Vᴴ`, as LAPACK's `geqrt` gives them. Both
factorizations here have `r`, and `q(top, columns)`, which may be called once. That gives the first
`columns` of Q, with the first of those multiplied by the square matrix `top`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from rankmesh.array.distribution import whole_on, without_replicas
from rankmesh.array.linalg.panels import (
    Panels,
    copy_by_columns,
    cut_by_columns,
    lapack,
    subtract_product,
)
from rankmesh.array.products.diagonals import identity
from rankmesh.array.products.stacks import is_small
from rankmesh.array.shards import Shard, allocate, fetch, move
from rankmesh.buffers.dtypes import Array, DType
from rankmesh.geometry import partition

Expand: TypeAlias = Callable[[Array], Array]

CHUNK_BYTES = 2**21  # What stays in the cache while it is factored.
_CHUNK_ASPECT = 16  # A chunk has at least so many times as many rows as columns.
_BLOCK_ASPECT = 4  # With fewer rows for each rank, R would be larger than a block.


def factor_qr(source: Shard, dtype: DType, columns: int, tag: int) -> TallQR | PanelQR:
    """`columns` is how many of Q's will be asked for."""
    m, n = source.shape
    is_tall = m >= _BLOCK_ASPECT * n * source.ranks.size or (m > n and is_small((n, n), dtype))
    if is_tall and columns <= n:
        return TallQR(source, dtype, bool(columns), tag)
    return PanelQR(source, dtype, tag)


def _reflect(v: Array) -> tuple[Array, Array]:
    """Turns a matrix in Fortran order into V, and returns T and R."""
    width = v.shape[1]
    _, t, _ = lapack("geqrt", v.dtype)(width, v, overwrite_a=True)
    r = np.triu(v[:width])
    v[:width] = np.tril(v[:width], -1) + np.eye(width, dtype=v.dtype)
    return np.triu(t), r


def _compress(rows: Array, dtype: DType, store: Array | None) -> tuple[Array, Expand]:
    """No more rows than columns, which some Q with orthonormal columns turns into `rows`.

    Also gives the function that multiplies by Q, which needs a `store` of the rows' shape. That
    holds the reflections, until the function overwrites them with its result.
    """
    m, n = rows.shape

    def copy(top: Array) -> Array:
        assert store is not None
        store[...] = top
        return store

    if m <= n:
        return rows.astype(dtype), copy
    height = max(CHUNK_BYTES // (n * dtype.itemsize), _CHUNK_ASPECT * n)
    spans = [slice(each.start, each.stop) for each in partition(m, max(m // height, 1))]
    triangles, reflections = np.empty((len(spans), n, n), dtype), []
    for number, span in enumerate(spans):
        memory = np.empty(rows[span].shape, dtype) if store is None else store[span]
        v = memory.reshape(n, -1).T
        v[...] = rows[span]
        t, triangles[number] = _reflect(v)
        if store is not None:
            reflections.append((memory, v, t))
    stacked = triangles.reshape(-1, n)
    r, expand_triangles = _compress(
        stacked, dtype, None if store is None else np.empty_like(stacked)
    )

    def expand(top: Array) -> Array:
        assert store is not None
        tops = expand_triangles(top).reshape(-1, n, n)
        scratch = np.empty_like(reflections[0][0])
        for (memory, v, t), own in zip(reflections, tops, strict=True):
            product = np.matmul(v, -t @ (v[:n].conj().T @ own), out=scratch[: len(v)])
            product[:n] += own
            memory[...] = product
        return store

    return r, expand


class TallQR:
    """Tall-skinny QR: each rank compresses its rows, and pairs of ranks theirs, up to rank 0.

    The first rows, as many as there are columns, join only at the last step. Nothing that happens
    to the other rows changes what LAPACK would do to these, so the factors have LAPACK's signs.
    """

    def __init__(self, source: Shard, dtype: DType, needs_q: bool, tag: int) -> None:
        ranks, n = source.ranks, source.shape[1]
        self._ranks, self._tag, self._dtype = ranks, tag, dtype
        rows = without_replicas(source.distribution)
        if rows.is_cut(1) or rows.holds.sum() < ranks.size:
            rows = ranks.distribute(source.shape, {None: 0})
        block = fetch(source, rows, tag)
        self._square = whole_on(ranks.size, (n, n), 0)
        head = fetch(source.view(slice(n)), self._square, tag)
        skipped = max(n - int(rows.starts[ranks.rank, 0]), 0)
        self._q = allocate(ranks, rows, dtype) if needs_q else None
        store = None if self._q is None else self._q.local[skipped:]
        r, self._expand_own = _compress(block[skipped:], dtype, store)

        self._merges: list[tuple[int, int, Expand]] = []

        def merge(first: Array, second: Array, peer: int) -> Array:
            both = np.vstack([first, second], dtype=dtype)
            r, expand = _compress(both, dtype, np.empty_like(both, order="C") if needs_q else None)
            self._merges.append((peer, len(first), expand))
            return r

        # A rank's parent is the rank without its lowest bit, and its children differ in lower ones.
        self._parent = ranks.rank & (ranks.rank - 1)
        step = 1
        while not ranks.rank & step and ranks.rank + step < ranks.size:
            r = merge(r, ranks.channel.recv(ranks.rank + step, tag), ranks.rank + step)
            step *= 2
        if ranks.rank:
            ranks.channel.send(r, self._parent, tag)
            self.r = allocate(ranks, self._square, dtype)
        else:
            self.r = Shard(ranks, self._square, merge(head, r, 0))

    def q(self, top: Shard | None, columns: int) -> Shard:
        ranks, tag, head = self._ranks, self._tag, self.r
        assert self._q is not None
        own: Any = (
            np.eye(columns, dtype=self._dtype) if top is None else fetch(top, self._square, tag)
        )
        if ranks.rank:
            own = ranks.channel.recv(self._parent, tag)
        while self._merges:
            peer, count, expand = self._merges.pop()
            both = expand(own)
            if peer:
                ranks.channel.send(both[count:], peer, tag)
                own = both[:count]
            else:
                head, own = head._replace(local=both[:count]), both[count:]
        self._expand_own(own)
        move(self._q.view(slice(columns)), head, tag)
        return self._q


class PanelQR:
    """For any shape. Columns beyond the first square need no panels, and are only reflected."""

    def __init__(self, source: Shard, dtype: DType, tag: int) -> None:
        ranks, side = source.ranks, min(source.shape)
        self._panels = a = Panels(source.view((..., slice(side))), dtype, tag)
        beyond = copy_by_columns(source.view((..., slice(side, None))), dtype, tag)
        self._triangles = []
        for number, span in enumerate(a.spans):
            t = None
            if number in a.own:
                v = np.array(a[number][span.start :], order="F")
                t, r = _reflect(v)
                a[number][span.start :] = v
                np.copyto(a[number][span], r, where=np.tri(len(r), dtype=bool).T)
            self._triangles.append(a.broadcast(number, t))
            adjoint = self._triangles[number].conj().T
            self._apply(number, adjoint, a.after(number), beyond.local)
        shape = side, source.shape[1]
        self.r = allocate(ranks, ranks.distribute(shape, {None: int(side < shape[1])}), dtype)
        a.copy_to(self.r.view((..., slice(side))))
        move(self.r.view((..., slice(side, None))), beyond.view(slice(side)), tag)
        height, width = self.r.local.shape
        row, column = self.r.distribution.starts[ranks.rank].tolist()
        self.r.local[np.tri(height, width, row - column - 1, bool)] = 0

    def _apply(self, number: int, t: Array, *targets: Array) -> None:
        rows = slice(self._panels.spans[number].start, None)
        v = np.tril(self._panels.share(number, rows), -1)
        np.fill_diagonal(v, 1)
        for target in targets:
            subtract_product(target[rows], v, t @ (v.conj().T @ target[rows]))

    def q(self, top: Shard | None, columns: int) -> Shard:
        a = self._panels
        result = identity(self.r, cut_by_columns(a.ranks, (a.shape[0], columns)), a.dtype)
        if top is not None:
            move(result.view((slice(a.shape[1]), slice(a.shape[1]))), top, a.tag)
        origin = int(result.distribution.starts[a.ranks.rank, 1])
        for number, span in reversed(list(enumerate(a.spans))):
            # The identity's columns before the panel are zero in the rows that it reflects.
            first = max(span.start - origin, 0) if top is None else 0
            self._apply(number, self._triangles[number], result.local[:, first:])
        return result
