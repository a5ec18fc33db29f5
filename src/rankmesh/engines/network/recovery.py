"""How the survivors agree across hosts, given a library that reports each lost rank and no other.

In a round, every member sends its vote to all. It then waits for the *estimates* of those before
it, takes the last that has come, or else makes one from the votes, and sends it to those after it.
That is its decision. The first survivor's estimate reaches all later ones, so they decide alike.
"""

import functools
from collections.abc import Sequence
from typing import TypeAlias

from rankmesh.engines.contract import Arrival
from rankmesh.engines.network import frames
from rankmesh.engines.network.context import Ballots
from rankmesh.engines.network.transfer import NetworkTransfer, TransportEngine
from rankmesh.engines.waiting import complete

Vote: TypeAlias = int | None  # Flags, or None from a rank that shrinks.
Decision: TypeAlias = int | list[int]  # Flags, or the ranks that survive.


class Round(NetworkTransfer):
    """If its caller gives up, it goes on in the background, since the later ranks wait for it."""

    moves_unseen = False
    decision: Decision | None = None

    def __init__(self, engine: TransportEngine, number: int, vote: Vote) -> None:
        super().__init__(engine)
        self.number, self.vote = number, vote
        with engine.endpoint.lock:
            self._ballots = engine.context.ballots.setdefault(number, Ballots({}, {}))
            engine.context.pending.add(self)
            self._post(engine.members, frames.VOTE, vote)

    def review(self) -> None:
        if self.decision is not None or self.awaited():
            return
        engine, estimates = self.engine, self._ballots.estimates
        heard = [estimates[each] for each in engine.members[: engine.rank] if each in estimates]
        self.decision = heard[-1] if heard else self._estimate()
        self._post(engine.members[engine.rank + 1 :], frames.ESTIMATE, self.decision)
        engine.context.ballots.pop(self.number - 1, None)
        engine.context.pending.discard(self)
        self.finish(Arrival())

    def abandon(self, reason: BaseException) -> None:
        with self.engine.endpoint.lock:
            self.outcome = self.outcome or reason
        self.engine.revoke(reason)

    def resume(self) -> None:
        with self.engine.endpoint.lock:
            self.outcome = None if self.decision is None else Arrival()

    def awaited(self) -> list[int]:
        engine, (votes, estimates) = self.engine, self._ballots
        living = [each for each in engine.members if not engine.context.departure_of(each)]
        earlier = set(engine.members[: engine.rank]) - estimates.keys()
        return [each for each in living if each not in votes or each in earlier]

    def progress(self) -> object:
        return self.awaited()

    def _estimate(self) -> Decision:
        engine, votes = self.engine, self._ballots.votes
        living = {
            rank: votes[member]
            for rank, member in enumerate(engine.members)
            if not engine.context.departure_of(member)
        }
        if all(vote is None for vote in living.values()):
            return list(living)
        return functools.reduce(int.__and__, [vote or 0 for vote in living.values()])

    def _post(self, peers: Sequence[int], kind: int, value: object) -> None:
        for peer in peers:
            self.engine.endpoint.post(peer, kind, self.engine.context.identity, self.number, value)

    def _describe(self) -> str:
        return "shrink()" if self.vote is None else "agree()"

    def _find_loss(self) -> None:
        return None


def decide(engine: TransportEngine, vote: Vote) -> Decision:
    """After a timeout or Ctrl-C, the same call resumes its round. Another first sits it out."""
    context = engine.context
    with context.deciding:
        turn: Round | None = context.unanswered
        if turn:
            turn.resume()
            complete(turn)
        if not turn or turn.vote != vote:
            context.rounds += 1
            turn = context.unanswered = Round(engine, context.rounds, vote)
            complete(turn)
        context.unanswered = None
    assert turn.decision is not None
    return turn.decision
