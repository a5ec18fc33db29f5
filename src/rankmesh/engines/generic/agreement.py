"""Comparing the ranks' calls by exchanging their records."""

from typing import Any

from rankmesh import _native
from rankmesh._native import Outcome
from rankmesh.buffers.buffer import Form, pickled, unpickled
from rankmesh.diagnostics.calls import Call, Testimony, disagreement
from rankmesh.engines.composite import Steps, Verdict
from rankmesh.engines.contract import Arrival
from rankmesh.engines.generic.route import Route


def share(route: Route, own: object) -> Steps[list[Any]]:
    """Every rank's small object. Each round doubles how many a rank has, from its own onwards."""
    rank, size, known = route.rank, route.size, [own]
    while True:
        reach = len(known)
        news = pickled(known[: size - reach], 2**62)
        [heard] = yield from route.exchange(
            [((rank - reach) % size, news)], [((rank + reach) % size, None)]
        )
        known += unpickled(heard)
        if len(known) == size:
            return known[size - rank :] + known[: size - rank]


def agree(route: Route, call: Call) -> Steps[Arrival]:
    """Gives the form and the counts of this rank's result, or ends in the ranks' common error."""
    rank = route.rank
    shared = yield from share(route, (_native.write_record(call), *_native.find_site(), call.note))
    testimonies = [Testimony(*each) for each in shared]
    outcome, _, form, counts = _native.compare_records([each.record for each in testimonies], rank)
    if outcome is not Outcome.success:
        engine = route.engine
        raise Verdict(disagreement(testimonies, route.turn, engine.label, engine.members, rank))
    return Arrival(form=Form(*form) if form else None, tag=route.turn, counts=counts)
