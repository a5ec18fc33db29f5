"""A round in which the survivors come to one decision, as native/job/consensus.hpp describes."""

from collections.abc import Callable
from typing import Any

from rankmesh._native import FIRST_WAIT, Consensus, find_site
from rankmesh.diagnostics.wording import name_site
from rankmesh.engines.contract import Transfer, to_raise
from rankmesh.engines.shm.team_engine import TeamEngine

_NAP = 0.002  # Nothing wakes a rank when the launcher has started a process.

# Once all survivors have voted: the decision, or the ranks of the world that it must wait for.
Decide = Callable[[Consensus], int | list[int]]


class Round(Transfer[int]):
    def __init__(self, engine: TeamEngine, votes: Consensus, call: str, decide: Decide) -> None:
        self.engine: TeamEngine = engine
        self._votes = votes
        self._call, self._site = call, find_site()
        self._decide = decide
        self._starting: list[int] = []
        self._error: BaseException | None = None

    def vote(self, value: int) -> None:
        file, line = self._site
        self._votes.vote(value, b"%s:%d" % (file, line))

    def done(self) -> bool:
        votes = self._votes
        if self._error is None and votes.decision is None and not votes.awaited():
            proposal = self._decide(votes)
            if isinstance(proposal, int):
                votes.propose(proposal)
            else:
                self._starting = proposal
        return self._error is not None or votes.decision is not None

    def wait(self, seconds: float, eager: bool) -> None:
        if self._starting:
            self.engine.job.process.wait_any([], min(seconds, _NAP), False)
        else:
            self._votes.wait(seconds, eager)

    def finish_soon(self) -> bool:
        self.wait(FIRST_WAIT, True)
        return self.done()

    def error(self) -> BaseException | None:
        return to_raise(self._error)

    def result_value(self) -> int:
        assert self._votes.decision is not None
        return self._votes.decision

    def abandon(self, reason: BaseException) -> None:
        """The vote stands, so the others may yet take this rank to have had their result."""
        self._error = self._error or reason
        self.engine.revoke(reason)

    def detach(self) -> None:
        """Nobody but its own caller waits for it."""

    def describe(self) -> tuple[str, str]:
        return self._call, name_site(*self._site)

    def awaited(self) -> list[int]:
        return [self.engine.members[rank] for rank in self._votes.awaited()] or self._starting

    def progress(self) -> Any:
        return self._votes.awaited(), self._starting

    def hint(self) -> str:
        return "a replacement joins when it calls rankmesh.world()" if self._starting else ""


def site_of(votes: Consensus, rank: int) -> str:
    file, _, line = votes.site_of(rank).rpartition(b":")
    return name_site(file, int(line or 0))
