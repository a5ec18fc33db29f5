"""Comparing the ranks' calls by exchanging their records."""

from collections.abc import Sequence
from typing import Any

from rankmesh import _native
from rankmesh._native import Outcome
from rankmesh.buffers.buffer import ArraySpec, pickled, unpickled
from rankmesh.diagnostics.calls import Call, CallReport, disagreement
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


def report_call(call: Call) -> CallReport:
    """Must be called while the user's line is on the stack."""
    return CallReport(_native.write_record(call), *_native.find_site(), call.note)


def gather_reports(route: Route, own: CallReport) -> Steps[list[CallReport]]:
    return [CallReport(*each) for each in (yield from share(route, tuple(own)))]


def check_reports(route: Route, reports: Sequence[CallReport]) -> Arrival:
    """Gives the spec and the counts of this rank's result, or raises the ranks' common error."""
    rank = route.rank
    outcome, _, spec, counts = _native.compare_records([each.record for each in reports], rank)
    if outcome is not Outcome.success:
        engine = route.engine
        raise Verdict(disagreement(reports, route.sequence, engine.label, engine.members, rank))
    return Arrival(spec=ArraySpec(*spec) if spec else None, tag=route.sequence, counts=counts)
