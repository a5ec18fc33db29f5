"""A receive from any rank, of this host or of another."""

from typing import Any

from rankmesh.engines.contract import Arrival, Transfer
from rankmesh.engines.network.p2p.messages import Receive
from rankmesh.errors import PeerError


def _is_dead_end(half: Transfer[Arrival]) -> bool:
    """Whether it is done only because all of its senders have finished."""
    error = half.error() if half.done() else None
    return isinstance(error, PeerError) and error._is_orderly


class EitherReceive(Transfer[Arrival]):
    """Both levels hold it in its place among their receives, and just one of them may match it.

    The far half asks the near one, whose withdrawal is atomic, before it takes a message.
    """

    def __init__(self, near: Transfer[Arrival], far: Receive) -> None:
        self.engine = far.engine
        self._near = near
        self._far = far
        self._is_near_withdrawn = False
        self._winner: Transfer[Arrival] | None = None
        far.claim = self._withdraw_near

    def _withdraw_near(self) -> bool:
        if not self._is_near_withdrawn:
            self._is_near_withdrawn = self._near.cancel() or _is_dead_end(self._near)
        return self._is_near_withdrawn

    def done(self) -> bool:
        near, far = self._near, self._far
        if self._winner is None and (near.done() or far.done()):
            with far.engine.endpoint.lock:
                self._winner = self._winner or self._find_winner()
                if self._winner:
                    far.claim = None
                    far.cancel()
        return self._winner is not None

    def _find_winner(self) -> Transfer[Arrival] | None:
        near, far = self._near, self._far
        if far.done() and not _is_dead_end(far):
            self._withdraw_near()  # The far half may have failed without asking.
        if self._is_near_withdrawn or _is_dead_end(near):
            if far.done():
                # Of two dead ends, the one whose error has more to say.
                return near if _is_dead_end(far) and _is_dead_end(near) and near.hint() else far
            if self._is_near_withdrawn or far.engine.wildcard_senders:
                return None
        return near if near.done() else None

    def error(self) -> BaseException | None:
        assert self._winner
        return self._winner.error()

    def result_value(self) -> Arrival:
        assert self._winner
        return self._winner.result_value()

    def abandon(self, reason: BaseException) -> None:
        with self._far.engine.endpoint.lock:
            if not self.done():
                self._near.abandon(reason)
                self._far.abandon(reason)
                self.done()

    def cancel(self) -> bool:
        far = self._far
        with far.engine.endpoint.lock:
            if self.done() or far.message or not self._withdraw_near():
                return False
            far.cancel()
            far.outcome = Arrival()
            return self.done()

    def detach(self) -> None:
        self._near.detach()
        self._far.detach()

    def describe(self) -> tuple[str, str]:
        return self._far.describe()

    def awaited(self) -> list[int]:
        return sorted({rank for leaf in self.leaves() for rank in leaf.awaited()})

    def progress(self) -> object:
        return self._near.progress(), self._far.progress()

    def leaves(self) -> list[Transfer[Any]]:
        pending: list[Transfer[Any]] = [half for half in (self._near, self._far) if not half.done()]
        # A half that has ended since `done` last looked must not be waited for in vain.
        return [self._far if self._far.done() else self._near] if self.done() else pending
