"""Every collective, written once over the engine contract's sends and receives."""

import itertools
from collections.abc import Sequence

from rankmesh import _native
from rankmesh._native import Kind, Op
from rankmesh.diagnostics.calls import Call, describe_call
from rankmesh.engines.composite import Steps, Task
from rankmesh.engines.contract import Arrival, Engine, Transfer
from rankmesh.engines.generic.agreement import agree
from rankmesh.engines.generic.moves import move
from rankmesh.engines.generic.reductions import fold_in_chain, fold_in_slices
from rankmesh.engines.generic.route import Route
from rankmesh.settings import Settings


class GenericCollectives(Engine):
    """The base of an engine. It overrides `collective` where it can do better."""

    def __init__(self, rank: int, members: Sequence[int], settings: Settings) -> None:
        super().__init__(rank, members, settings)
        self._turns = itertools.count()

    def collective(self, call: Call) -> Transfer[Arrival]:
        return self._run_generically(call, agree(Route(self, next(self._turns)), call))

    def _run_generically(self, call: Call, agreement: Steps[Arrival]) -> Task[Arrival]:
        size = self.size
        return Task(
            self,
            self._steps(call, agreement),
            lambda: describe_call(_native.write_record(call), size, call.note),
        )

    def _steps(self, call: Call, agreement: Steps[Arrival]) -> Steps[Arrival]:
        agreed = yield from agreement
        route = Route(self, agreed.tag)
        if call.op is Op.custom:
            yield from fold_in_chain(route, call)
        elif call.op is not Op.none:
            yield from fold_in_slices(route, call)
        elif call.kind is not Kind.barrier:
            return (yield from move(route, call, agreed))
        return agreed
