"""broadcast, gather, all_gather, scatter and all_to_all."""

from itertools import accumulate

from rankmesh._native import Kind
from rankmesh.buffers.buffer import Buffer, allocate
from rankmesh.diagnostics.calls import CUT, JOINED, Call
from rankmesh.engines.composite import Steps
from rankmesh.engines.contract import Arrival
from rankmesh.engines.generic.route import Route, cut_at, pieces_of


def move(route: Route, call: Call, agreed: Arrival) -> Steps[Arrival]:
    x, out = call.x, call.out
    if out is None and agreed.spec:
        out = allocate(agreed.spec)
        agreed = agreed._replace(array=out.array)
    elif x:
        x = x.apart_from(out)

    if call.kind is Kind.broadcast:
        assert out
        if x:
            out.array[...] = x.array
        yield from route.spread(out, call.root)
        return agreed

    sends: dict[int, Buffer] = {}
    if x and call.kind in CUT:
        sends = dict(enumerate(map(x.over, pieces_of(x.array, call, route.size))))
    elif x:
        sends = dict.fromkeys([call.root] if call.kind is Kind.gather else range(route.size), x)
    receives: dict[int, Buffer] = {}
    if out and call.kind in JOINED:
        places = cut_at(out.array, call.join_axis, [0, *accumulate(agreed.counts)])
        receives = dict(enumerate(map(out.over, places)))
    elif out:
        receives = {call.root: out}

    if route.rank in sends and route.rank in receives:
        receives[route.rank].array[...] = sends[route.rank].array
    yield from route.exchange(
        [(peer, sends[peer]) for peer in route.others if peer in sends],
        [(peer, receives[peer]) for peer in route.others if peer in receives],
    )
    return agreed
