"""Handing a collective to the library, which knows only flat arrays."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from rankmesh import _native
from rankmesh._native import Dtype, Kind, Op
from rankmesh.buffers.buffer import ArraySpec, allocate, is_same_view
from rankmesh.buffers.dtypes import Array
from rankmesh.diagnostics.calls import CUT, JOINED, Call, Record
from rankmesh.engines.contract import Arrival
from rankmesh.engines.generic.route import cut_at, pieces_of
from rankmesh.engines.network.frames import bytes_of
from rankmesh.engines.network.transports.base import BackendCall, Transport
from rankmesh.settings import Settings

_MOST_BYTES = 2**31 - 1


class Extent(NamedTuple):
    """What all ranks know of each other's arrays, and so may choose a method by."""

    spec: ArraySpec  # Of the largest.
    is_even: bool  # All have that shape, and cut it at the same places.

    @property
    def nbytes(self) -> int:
        return math.prod(self.spec.shape) * self.spec.dtype.itemsize


@lru_cache(maxsize=256)
def _read(record: bytes, size: int) -> tuple[ArraySpec, bool]:
    """Its array, and whether it gives counts of its own."""
    fields = Record(*_native.read_record(record, size))
    return ArraySpec(*fields.spec), fields.kind is Kind.all_to_all and bool(fields.bounds)


def extent_of(records: Iterable[bytes], size: int) -> Extent:
    found = [_read(record, size) for record in set(records)]
    specs = [spec for spec, _ in found if spec.code is not Dtype.none]
    largest = max(specs, key=lambda spec: math.prod(spec.shape))
    return Extent(
        largest, len({spec.shape for spec in specs}) == 1 and not any(own for _, own in found)
    )


def suits_library(
    transport: Transport, call: Call, extent: Extent, size: int, settings: Settings
) -> bool:
    dtype, total = extent.spec.dtype, extent.nbytes
    if call.kind in JOINED or call.kind is Kind.reduce_scatter:
        total *= size
    if size == 1 or call.op is Op.custom or not 0 < total <= _MOST_BYTES:
        return False
    if call.kind is Kind.reduce_scatter:
        return transport.performs(Kind.all_to_all, Op.none, dtype, extent.is_even)
    if call.op is not Op.none and dtype.kind in "fc" and settings.reproducible and size > 2:
        return False
    if call.op is Op.mean:
        return dtype.kind == "f" and transport.performs(call.kind, Op.sum, dtype, extent.is_even)
    return transport.performs(call.kind, call.op, dtype, extent.is_even)


def join_flat(pieces: Sequence[Array], flat: Array) -> None:
    for piece, place in zip(pieces, _places_in(flat, pieces), strict=True):
        place[...] = piece


def split_flat(flat: Array, pieces: Sequence[Array]) -> None:
    for piece, place in zip(pieces, _places_in(flat, pieces), strict=True):
        piece[...] = place


def _places_in(flat: Array, pieces: Sequence[Array]) -> list[Array]:
    ends = pairwise([0, *accumulate(piece.size for piece in pieces)])
    return [flat[a:b].reshape(piece.shape) for piece, (a, b) in zip(pieces, ends, strict=True)]


def _is_flat(array: Array, axis: int) -> bool:
    """Whether its pieces along that axis lie one after another, as the libraries need."""
    flags = array.flags
    return flags.c_contiguous and flags.aligned and math.prod(array.shape[:axis]) == 1


def flatten(
    call: Call, agreed: Arrival, extent: Extent, rank: int, size: int, private: bool
) -> tuple[BackendCall, Callable[[], Arrival]]:
    """The library's call, and what to call at its end. A `private` one has its own arrays."""
    kind, x, out = call.kind, call.x, call.out
    if kind is Kind.reduce_scatter:
        return _exchange_and_fold(call, agreed, size, private)
    if out is None and agreed.spec:
        out = allocate(agreed.spec)
        agreed = agreed._replace(array=out.array)
    elif x and out and is_same_view(x.array, out.array):
        x = out if kind in (Kind.all_reduce, Kind.broadcast) else x.apart_from(out)
    elif x:
        x = x.apart_from(out)

    source = target = None
    pieces: list[Array] = []
    places: list[Array] = []
    if x:
        pieces = pieces_of(x.array, call, size) if kind in CUT else [x.array]
        if _is_flat(x.array, call.axis) and not private:
            source = x.array.reshape(-1)
        else:
            join_flat(pieces, source := np.empty(x.array.size, x.array.dtype))
    is_direct = False
    if out:
        bounds = [0, *accumulate(agreed.counts)]
        places = cut_at(out.array, call.join_axis, bounds) if kind in JOINED else [out.array]
        count = sum(place.size for place in places)
        is_direct = _is_flat(out.array, call.join_axis) and not private
        if x is out:
            target = source
        else:
            target = (
                out.array.reshape(-1)[:count] if is_direct else np.empty(count, out.array.dtype)
            )
    if kind is Kind.broadcast and source is not None:
        target, is_direct = source, x is out

    def finish() -> Arrival:
        if target is not None:
            if call.op is Op.mean:
                np.divide(target, rank + 1 if kind is Kind.scan else size, out=target)
            if not is_direct:
                split_flat(target, places)
        return agreed

    is_even = extent.is_even and len({piece.size for piece in pieces}) <= 1
    if call.op is not Op.none:
        op = Op.sum if call.op is Op.mean else call.op
        return BackendCall(kind, op, call.root, source, target, (), (), is_even), finish
    sent, received = (None if each is None else bytes_of(each) for each in (source, target))
    send_counts, receive_counts = ([each.nbytes for each in side] for side in (pieces, places))
    backend_call = BackendCall(
        kind, Op.none, call.root, sent, received, send_counts, receive_counts, is_even
    )
    return backend_call, finish


def _exchange_and_fold(
    call: Call, agreed: Arrival, size: int, private: bool
) -> tuple[BackendCall, Callable[[], Arrival]]:
    """A reduce_scatter that sends what the library's own would, is quicker, and keeps the order."""
    assert call.x
    assert call.out
    x, out = call.x.array, call.out.array
    pieces, parts = pieces_of(x, call, size), np.empty((size, out.size), x.dtype)
    source = x
    if private or not _is_flat(x, call.axis):
        join_flat(pieces, source := np.empty(x.size, x.dtype))

    def finish() -> Arrival:
        folded = out if _is_flat(out, 0) else np.empty(out.shape, out.dtype)
        _native.fold(folded, list(parts), call.op)
        if folded is not out:
            out[...] = folded
        return agreed

    sent, received = [piece.nbytes for piece in pieces], [parts[0].nbytes] * size
    flat = bytes_of(source), bytes_of(parts)
    return BackendCall(
        Kind.all_to_all, Op.none, 0, *flat, sent, received, len(set(sent)) == 1
    ), finish
