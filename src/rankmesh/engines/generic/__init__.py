"""Every collective, written once over the engine contract's sends and receives."""

import itertools
from collections.abc import Sequence

from rankmesh import _native
from rankmesh._native import Kind, Op
from rankmesh.diagnostics.calls import Call, describe_call
from rankmesh.engines.composite import Steps, Task
from rankmesh.engines.contract import Arrival, Engine, Transfer
from rankmesh.engines.generic.agreement import check_reports, gather_reports, report_call
from rankmesh.engines.generic.moves import move
from rankmesh.engines.generic.reductions import (
    fold_in_chain,
    fold_one_shot,
    fold_two_shot,
    suits_one_shot,
)
from rankmesh.engines.generic.route import Route
from rankmesh.settings import Settings


class GenericCollectives(Engine):
    """The base of an engine. It overrides `collective` where it can do better."""

    def __init__(self, rank: int, members: Sequence[int], settings: Settings) -> None:
        super().__init__(rank, members, settings)
        self._sequences = itertools.count()

    def collective(self, call: Call) -> Transfer[Arrival]:
        route = Route(self, next(self._sequences))

        def steps() -> Steps[Arrival]:
            agreed = check_reports(route, (yield from gather_reports(route, report_call(call))))
            return (yield from carry_out(self, call, agreed))

        return self._task_for(call, steps())

    def _task_for(self, call: Call, steps: Steps[Arrival]) -> Task[Arrival]:
        size = self.size
        return Task(self, steps, lambda: describe_call(_native.write_record(call), size, call.note))


def carry_out(engine: Engine, call: Call, agreed: Arrival) -> Steps[Arrival]:
    """A collective on which the ranks agree, by messages."""
    route = Route(engine, agreed.tag)
    if call.op is Op.custom:
        yield from fold_in_chain(route, call)
    elif call.op is not Op.none:
        fold = fold_one_shot if suits_one_shot(call, engine.size) else fold_two_shot
        yield from fold(route, call)
    elif call.kind is not Kind.barrier:
        return (yield from move(route, call, agreed))
    return agreed
