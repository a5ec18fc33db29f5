"""all_reduce, reduce, scan and reduce_scatter, each as the fold in rank order."""

from __future__ import annotations

from rankmesh import _native
from rankmesh._native import Kind
from rankmesh.buffers.buffer import buffer_of, is_same_view
from rankmesh.buffers.dtypes import Array
from rankmesh.buffers.ops import folded_dtype
from rankmesh.deferred import np
from rankmesh.diagnostics.calls import Call
from rankmesh.engines.composite import Steps
from rankmesh.engines.generic.agreement import FAN
from rankmesh.engines.generic.route import Route, pieces_of
from rankmesh.geometry import partition
from rankmesh.settings import KIB, MIB

_ROUND_BYTES = 4 * MIB
_SMALL = 16 * KIB


def _flat(array: Array) -> Array | np.flatiter[Array]:
    """Slicing it copies at most the slice."""
    return array.reshape(-1) if array.flags.c_contiguous else array.flat


def _ranks_folded_for(rank: int, call: Call, size: int) -> int:
    match call.kind:
        case Kind.scan:
            return rank + 1
        case Kind.exclusive_scan:
            return rank
        case Kind.reduce if rank != call.root:
            return 0
    return size


def suits_one_shot(call: Call, size: int) -> bool:
    assert call.x
    return call.kind is not Kind.reduce_scatter and size <= FAN and call.x.array.nbytes <= _SMALL


def fold_one_shot(route: Route, call: Call) -> Steps[None]:
    """In one round: each rank gets the arrays that it needs, and folds them itself."""
    assert call.x
    rank, size = route.rank, route.size
    own = np.array(call.x.array, order="C")
    depth = _ranks_folded_for(rank, call, size)
    parts = [own if peer == rank else np.empty_like(own) for peer in range(depth)]
    takers = [peer for peer in route.others if rank < _ranks_folded_for(peer, call, size)]
    yield from route.exchange(
        [(peer, buffer_of(own)) for peer in takers],
        [(peer, buffer_of(part)) for peer, part in enumerate(parts) if peer != rank],
    )
    if call.out:
        folded = np.empty(own.shape, call.out.array.dtype)
        _native.fold(folded, parts, call.op)
        call.out.array[...] = folded


def fold_two_shot(route: Route, call: Call) -> Steps[None]:
    """Each rank owns a slice. Round by round, it folds a window of that slice for everyone."""
    assert call.x
    rank, size = route.rank, route.size
    x, dtype = call.x.array, folded_dtype(call.x, call.op)
    out = call.out.array if call.out else np.empty(0, dtype)
    if not is_same_view(x, out):
        x = call.x.apart_from(call.out).array
    if call.kind is Kind.reduce_scatter:
        slices = [(piece, range(piece.size)) for piece in pieces_of(x, call, size)]
    else:
        slices = [(x, span) for span in partition(x.size, size)]
    step = max((route.engine.settings.chunk_bytes or _ROUND_BYTES) // size // dtype.itemsize, 1)

    for start in range(0, max(len(span) for _, span in slices), step):
        spans = [span[start : start + step] for _, span in slices]
        windows = [slice(span.start, span.stop) for span in spans]
        mine = [_flat(array)[window] for (array, _), window in zip(slices, windows, strict=True)]
        parts = [np.empty_like(mine[rank]) if peer != rank else mine[rank] for peer in range(size)]
        yield from route.exchange(
            [(peer, buffer_of(mine[peer])) for peer in route.others],
            [(peer, buffer_of(parts[peer])) for peer in route.others],
        )
        takers = [rank] if call.kind is Kind.reduce_scatter else range(size)
        depths = {peer: _ranks_folded_for(peer, call, size) for peer in takers}
        folds = {depth: np.empty(len(spans[rank]), dtype) for depth in depths.values() if depth}
        for depth, folded in folds.items():
            _native.fold(folded, parts[:depth], call.op)

        owners = takers if depths[rank] else []
        results = {owner: np.empty(len(spans[owner]), dtype) for owner in owners if owner != rank}
        yield from route.exchange(
            [(peer, buffer_of(folds[depths[peer]])) for peer in route.others if depths.get(peer)],
            [(owner, buffer_of(result)) for owner, result in results.items()],
        )
        for owner in owners:
            _flat(out)[windows[owner]] = folds[depths[rank]] if owner == rank else results[owner]


def fold_in_chain(route: Route, call: Call) -> Steps[None]:
    """A user's function need not work element by element, so it gets whole arrays, rank by rank."""
    assert call.x
    assert call.function
    rank, last = route.rank, route.size - 1
    out = call.out.array if call.out else None
    # A copy, since the function may write to its arguments.
    carried = call.x.array.astype(call.function.carry, order="C")
    if rank > 0:
        before = np.empty_like(carried)
        yield from route.exchange(receives=[(rank - 1, buffer_of(before))])
        if call.kind is Kind.exclusive_scan and out is not None:
            out[...] = before
        carried = call.function(before, carried)
    if rank < last:
        yield from route.exchange([(rank + 1, buffer_of(carried))])

    if call.kind is Kind.exclusive_scan:
        return
    total = carried.astype(call.x.array.dtype, copy=False)
    shares: dict[int, Array] = {rank: total}
    if call.kind is Kind.reduce:
        shares = {call.root: total}
    elif call.kind is Kind.reduce_scatter:
        shares = dict(enumerate(pieces_of(total, call, route.size)))

    if out is not None and (rank == last or call.kind is Kind.scan):
        out[...] = shares[rank]
    if call.kind is Kind.all_reduce:
        assert call.out
        yield from route.spread(call.out, last)
    elif rank == last:
        yield from route.exchange([(to, buffer_of(shares[to])) for to in shares if to != rank])
    elif call.out and call.kind is not Kind.scan:
        yield from route.exchange(receives=[(last, call.out)])
