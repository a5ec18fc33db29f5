"""Comparing the ranks' calls by exchanging their records."""

from collections.abc import Sequence
from typing import Any

from rankmesh import _native
from rankmesh._native import Outcome
from rankmesh.buffers.buffer import Form, pickled, unpickled
from rankmesh.diagnostics.calls import Call, Testimony, disagreement
from rankmesh.engines.composite import Steps, Verdict
from rankmesh.engines.contract import Arrival
from rankmesh.engines.generic.route import Route

# Up to this many ranks hear from each other directly, so that a timeout knows just who is late.
FAN = 8


def share(route: Route, own: object) -> Steps[list[Any]]:
    """Every rank's small object. Each round multiplies how many a rank has, from its own on."""
    rank, size, known = route.rank, route.size, [own]
    while True:
        reaches = range(len(known), min(FAN * len(known), size), len(known))
        heard = yield from route.exchange(
            [((rank - reach) % size, pickled(known[: size - reach])) for reach in reaches],
            [((rank + reach) % size, None) for reach in reaches],
        )
        for each in heard:
            known += unpickled(each)
        if len(known) == size:
            return known[size - rank :] + known[: size - rank]


def testify(call: Call) -> Testimony:
    """Must be called while the user's line is on the stack."""
    return Testimony(_native.write_record(call), *_native.find_site(), call.note)


def hear_all(route: Route, own: Testimony) -> Steps[list[Testimony]]:
    return [Testimony(*each) for each in (yield from share(route, tuple(own)))]


def judge(route: Route, testimonies: Sequence[Testimony]) -> Arrival:
    """Gives the form and the counts of this rank's result, or raises the ranks' common error."""
    rank = route.rank
    outcome, _, form, counts = _native.compare_records([each.record for each in testimonies], rank)
    if outcome is not Outcome.success:
        engine = route.engine
        raise Verdict(disagreement(testimonies, route.turn, engine.label, engine.members, rank))
    return Arrival(form=Form(*form) if form else None, tag=route.turn, counts=counts)
