"""Deferred collectives move their data one after another, as MPI, Gloo and shared memory need.

Native code numbers them alike on all ranks. They may reach Python in another order, from several
threads, so each waits for its number.
"""

from typing import Any

from rankmesh.engines.contract import Engine, Transfer
from rankmesh.engines.network.collectives.queue import Turn
from rankmesh.engines.network.context import Context


class Tickets:
    def __init__(self) -> None:
        self.served = 0
        self.holders: dict[int, Transfer[Any]] = {}


class TicketTurn(Turn):
    def __init__(self, engine: Engine, context: Context, tickets: Tickets, ticket: int) -> None:
        super().__init__(engine, context)
        self._tickets, self._ticket = tickets, ticket

    def _task_ahead(self) -> Transfer[Any] | None:
        served = self._tickets.served
        return self._tickets.holders.get(served) if served < self._ticket else None

    def done(self) -> bool:
        while (ahead := self._task_ahead()) and ahead.done() and ahead is not self._task_ahead():
            pass
        return self._tickets.served >= self._ticket or bool(self._context.breakage)
