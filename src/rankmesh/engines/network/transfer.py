"""A transfer on a transport. Whichever thread holds the transport's lock may finish one."""

from abc import abstractmethod
from collections.abc import Sequence

from rankmesh import _native, errors
from rankmesh.diagnostics import failures
from rankmesh.diagnostics.wording import name_error, name_site
from rankmesh.engines.contract import Arrival, Transfer, to_raise
from rankmesh.engines.network.context import Context
from rankmesh.engines.network.endpoint import Endpoint
from rankmesh.engines.network.frames import Departure
from rankmesh.engines.shm.team_engine import TeamEngine

Loss = tuple[int, Departure]


class TransportEngine(TeamEngine):
    """As much of a network engine as its transfers need."""

    def __init__(self, endpoint: Endpoint, members: Sequence[int], context: Context) -> None:
        super().__init__(endpoint.job, tuple(members))
        self.endpoint = endpoint
        self.context = context
        self.others = [member for member in members if member != endpoint.rank]


class NetworkTransfer(Transfer[Arrival]):
    engine: TransportEngine
    outcome: Arrival | BaseException | None = None
    moves_unseen = True

    def __init__(self, engine: TransportEngine) -> None:
        self.engine = engine
        self._site = _native.find_site()

    def done(self) -> bool:
        return self.outcome is not None

    def finish_soon(self) -> bool:
        if self.outcome is None:
            self.engine.wait([self], _native.FIRST_WAIT, True)
        return self.outcome is not None

    def error(self) -> BaseException | None:
        return None if isinstance(self.outcome, Arrival) else to_raise(self.outcome)

    def result_value(self) -> Arrival:
        assert isinstance(self.outcome, Arrival)
        return self.outcome

    def finish(self, outcome: Arrival | BaseException) -> None:
        if self.outcome is None:
            self.outcome = (
                outcome if isinstance(outcome, Arrival) else self.engine.adapt_error(outcome)
            )
            self.engine.context.pending.discard(self)
            self.engine.endpoint.flowing.discard(self)
            self.engine.endpoint.wake_waiters()

    def fail_by_library(self, error: Exception) -> None:
        name = self.engine.endpoint.transport.name
        self.abandon(errors.Error(f"{self.name_failure()}: {name} raised {name_error(error)}"))

    def abandon(self, reason: BaseException) -> None:
        with self.engine.endpoint.lock:
            self.finish(reason)

    def review(self) -> None:
        """Fails it if what it waits for can no longer happen."""
        if self.outcome is not None:
            return
        if note := self.engine.context.breakage:
            self.abandon(failures.broken(self.name_failure(), note))
        elif loss := self._find_loss():
            self.fail_by_loss(*loss)

    def fail_by_loss(self, peer: int, departure: Departure) -> None:
        cause, is_orderly, _ = departure
        self.abandon(failures.lost(self.name_failure(), peer, cause, is_orderly, self.hint()))

    def detach(self) -> None:
        self.engine.endpoint.link.wake()

    def progress(self) -> object:
        return self.done()

    def describe(self) -> tuple[str, str]:
        return self._describe(), name_site(*self._site)

    def _departures(self, peers: Sequence[int]) -> list[Loss]:
        """Those of ranks that failed come first."""
        found = [(peer, self.engine.context.departure_of(peer)) for peer in peers]
        return sorted(((p, d) for p, d in found if d), key=lambda loss: loss[1].is_orderly)

    @abstractmethod
    def _describe(self) -> str: ...

    @abstractmethod
    def _find_loss(self) -> Loss | None: ...
