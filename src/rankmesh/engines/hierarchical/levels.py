"""Collectives in which data crosses between hosts once per host.

What is bound for just one rank crosses once anyway, and goes by plain messages.
"""

from functools import partial
from itertools import accumulate

import numpy as np

from rankmesh._native import Dtype, Kind, Op
from rankmesh.buffers.buffer import ArraySpec, Buffer, allocate, buffer_of
from rankmesh.buffers.dtypes import Array
from rankmesh.diagnostics.calls import Call
from rankmesh.engines.composite import Steps
from rankmesh.engines.contract import Arrival, Engine, Subcontext
from rankmesh.engines.generic.route import cut_at, pieces_of
from rankmesh.engines.hierarchical.pipelines import Pipeline
from rankmesh.engines.network.collectives.delegation import Extent, join_flat, split_flat
from rankmesh.engines.network.collectives.hosts import Hosts
from rankmesh.engines.network.collectives.library import Leaders

# Of each rank's array. Below it, one message between two hosts is quicker than one for each rank.
_LEAST_GATHERED_DIRECTLY = 2**16


class Levels:
    def __init__(self, engine: Engine, hosts: Hosts, outer: Leaders | None) -> None:
        self._pipeline = partial(Pipeline, engine, hosts)
        self.inner, self.outer = hosts.inner, outer
        self._hosts, self._host = hosts.ranks, hosts.own
        self._locate, self._within = hosts.locate, hosts.within
        self._spread_within = hosts.spread_within
        self._order = [rank for ranks in hosts.ranks for rank in ranks]
        self._is_in_order = self._order == sorted(self._order)

    def steps_for(self, call: Call, agreed: Arrival, extent: Extent) -> Steps[Arrival] | None:
        """None where plain messages do as well, or are needed for the fold in rank order."""
        if call.kind is Kind.broadcast:
            return self._broadcast(call, agreed)
        if call.kind is Kind.all_gather:
            return self._all_gather(call, agreed)
        if call.op in (Op.none, Op.custom) or call.kind in (Kind.scan, Kind.exclusive_scan):
            return None
        is_integer = extent.spec.dtype.kind in "biu"
        if call.op is Op.mean if is_integer else self.inner.settings.reproducible:
            return None
        return self._reduce(call, agreed)

    def _broadcast(self, call: Call, agreed: Arrival) -> Steps[Arrival]:
        out, agreed = _out_of(call, agreed)
        if out.array.nbytes:
            yield from self._pipeline(agreed.tag).broadcast(call.x, out, call.root)
        return agreed

    def _all_gather(self, call: Call, agreed: Arrival) -> Steps[Arrival]:
        assert call.x
        out, agreed = _out_of(call, agreed)
        axis, counts = call.join_axis, agreed.counts
        [filled] = cut_at(out.array, axis, [0, sum(counts)])
        if filled.nbytes >= _LEAST_GATHERED_DIRECTLY * len(counts):
            places = cut_at(filled, axis, [0, *accumulate(counts)])
            yield from self._pipeline(agreed.tag).all_gather(call.x, places)
            return agreed
        lengths = [sum(counts[rank] for rank in ranks) for ranks in self._hosts]
        if not self.outer:
            yield from self._within(Call(Kind.gather, x=call.x, join_axis=axis))
        else:
            shapes = [(*filled.shape[:axis], n, *filled.shape[axis + 1 :]) for n in lengths]
            block = allocate(out.spec._replace(shape=shapes[self._host]))
            yield from self._within(Call(Kind.gather, x=call.x, out=block, join_axis=axis))
            by_host = filled if self._is_in_order else np.empty(filled.shape, filled.dtype)
            largest = out.spec._replace(shape=shapes[lengths.index(max(lengths))])
            yield from self.outer.perform(
                Call(Kind.all_gather, x=block, out=out.over(by_host), join_axis=axis),
                Arrival(tag=agreed.tag, counts=lengths),
                Extent(largest, len(set(lengths)) == 1),
            )
            if not self._is_in_order:
                places = cut_at(filled, axis, [0, *accumulate(counts)])
                bounds = [0, *accumulate(counts[rank] for rank in self._order)]
                for rank, piece in zip(self._order, cut_at(by_host, axis, bounds), strict=True):
                    places[rank][...] = piece
        yield from self._spread_within(out.over(filled))
        return agreed

    def _reduce(self, call: Call, agreed: Arrival) -> Steps[Arrival]:
        """Folds in the carrying dtype, which is rounded, or divided for a mean, only at the end."""
        assert call.x
        x, out, op = call.x.array, call.out, Op.sum if call.op is Op.mean else call.op
        if out and call.kind is Kind.all_reduce:
            yield from self._pipeline(agreed.tag).all_reduce(call.x, out, call.op)
            return agreed
        is_short = call.x.code in (Dtype.float16, Dtype.bfloat16) and op not in (Op.min, Op.max)
        carry = np.dtype(np.float32) if is_short else x.dtype
        total = out
        if out and out.array.dtype != carry:
            total = buffer_of(np.empty(out.array.shape, carry))
        if call.kind is Kind.reduce_scatter:
            assert total
            pieces = pieces_of(x, call, len(self._order))
            yield from self._reduce_scatter(pieces, total, op, agreed.tag)
        else:
            carried = buffer_of(x.astype(carry, copy=False))
            yield from self._reduce_to(call.root, carried, total, op, agreed.tag)
        if out and total:
            with np.errstate(all="ignore"):
                if call.op is Op.mean:
                    np.divide(total.array, carry.type(len(self._order)), out=total.array)
                if total is not out:
                    out.array[...] = total.array
        return agreed

    def _reduce_to(
        self, root: int, x: Buffer, out: Buffer | None, op: Op, sequence: int
    ) -> Steps[None]:
        host, place = self._locate(root)
        subtotal, total = allocate(x.spec) if self.outer else None, None
        yield from self._within(Call(Kind.reduce, x=x, out=subtotal, op=op))
        if self.outer:
            total = (out or allocate(x.spec)) if host == self._host else None
            across = Call(Kind.reduce, x=subtotal, out=total, op=op, root=host)
            yield from self.outer.perform(across, Arrival(tag=sequence), Extent(x.spec, True))
        if out and place:
            yield self.inner.receive(out, 0, sequence, Subcontext.COLLECTIVE)
        elif total and place:
            yield self.inner.send(total, place, sequence, Subcontext.COLLECTIVE)

    def _reduce_scatter(
        self, pieces: list[Array], out: Buffer, op: Op, sequence: int
    ) -> Steps[None]:
        sizes = [[pieces[rank].size for rank in ranks] for ranks in self._hosts]
        by_host = out.over(np.empty(sum(map(sum, sizes)), out.array.dtype))
        join_flat([pieces[rank] for rank in self._order], by_host.array)
        own = sizes[self._host]
        subtotal, share = by_host if self.outer else None, None
        yield from self._within(Call(Kind.reduce, x=by_host, out=subtotal, op=op))
        if self.outer:
            share = allocate(ArraySpec(out.code, out.text, out.array_kind, (sum(own),)))
            bounds = [0, *accumulate(map(sum, sizes))]
            across = Call(Kind.reduce_scatter, x=by_host, out=share, op=op, bounds=bounds)
            yield from self.outer.perform(across, Arrival(tag=sequence), Extent(by_host.spec, True))
        flat = out.over(np.empty(out.array.size, out.array.dtype))
        yield from self._within(Call(Kind.scatter, x=share, out=flat, bounds=[0, *accumulate(own)]))
        split_flat(flat.array, [out.array])


def _out_of(call: Call, agreed: Arrival) -> tuple[Buffer, Arrival]:
    if call.out:
        return call.out, agreed
    assert agreed.spec
    out = allocate(agreed.spec)
    return out, agreed._replace(array=out.array)
