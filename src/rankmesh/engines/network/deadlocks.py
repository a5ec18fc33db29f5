"""Finding a deadlock among ranks that share no memory and no clock.

The rule is that of diagnostics/deadlock.py, which needs a moment before which all fell quiet and
after which all have looked. A rank that has long been blocked gets one by asking everyone three
times. The moment lies between the first two rounds. The second tells a later time on each rank's
own clock, and the third shows a look after that, with nothing having happened since the first.

Frames may also be on their way for any time. So a rank counts as stuck only if it has received as
many from each quiet rank as that one has sent it.
"""

import itertools
import pickle
import time
from collections.abc import Generator, Iterable, Iterator
from typing import NamedTuple

from rankmesh._native import Link
from rankmesh.diagnostics.deadlock import WaitState, find_stuck, report_deadlock
from rankmesh.engines.network import frames
from rankmesh.engines.network.endpoint import Endpoint

_QUIET_SECONDS = 0.5  # Before anyone is asked.
_SECONDS_TO_LOOK = 0.6  # Between the last two rounds: a few postings.
_LEAST_PATIENCE, _MOST_PATIENCE = 1.0, 30.0  # With a rank that does not answer.
_LONGEST_PAUSE = 2.0
_MOST_ANSWER_BYTES = Link.MOST_PACKET_BYTES - 1000
_MOST_REPORT = 50_000


class _Answer(NamedTuple):
    state: WaitState
    counts: dict[int, tuple[int, int]]  # By peer: the frames sent and received.
    time: float


_Answers = dict[int, _Answer]


def _pause(seconds: float) -> Iterator[None]:
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        yield


class DeadlockSearch:
    """A blocked thread advances it with each posting of its wait state."""

    def __init__(self, endpoint: Endpoint, hosts: tuple[int, ...]) -> None:
        self._endpoint, self._hosts = endpoint, hosts
        self._watch = endpoint.job.watch
        self._rounds = itertools.count()
        self._round = -1
        self._answers: _Answers = {}
        self._search: tuple[float, Iterator[None]] | None = None  # With its `quiet_since`.
        endpoint.handlers |= {
            frames.ASK_WAIT_STATE: self._on_question,
            frames.WAIT_STATE: self._on_answer,
            frames.DEADLOCK: self._on_deadlock,
        }

    def advance(self, own: WaitState) -> None:
        # A set of ranks that wait only for each other has a first one, and that is enough.
        if any(rank < self._endpoint.rank for rank in own["awaited"]):
            return
        if not self._search or self._search[0] != own["quiet_since"]:
            self._search = own["quiet_since"], self._run(own["awaited"])
        next(self._search[1], None)

    def _run(self, awaited: list[int]) -> Iterator[None]:
        """While one rank that it depends on is seen not to be blocked, it asks only that one."""
        own, everyone = self._endpoint.rank, range(self._endpoint.transport.size)
        witness = max(awaited, default=own)
        yield from _pause(_QUIET_SECONDS)
        for attempt in itertools.count():
            yield from _pause(min(attempt / 4, _LONGEST_PAUSE))
            patience = min(_LEAST_PATIENCE + attempt, _MOST_PATIENCE)
            if not (yield from self._ask([witness], patience)):
                continue
            first = yield from self._ask(everyone, _LEAST_PATIENCE + attempt / 8)
            if (unblocked := _find_unblocked(own, first)) is not None:
                witness = unblocked
                continue
            second = yield from self._ask(first, patience)
            yield from _pause(_SECONDS_TO_LOOK)
            third = yield from self._ask(second, patience)
            if stuck := find_stuck(own, everyone, _still_and_sure(first, second, third).get):
                self._announce(stuck)

    def _ask(self, ranks: Iterable[int], patience: float) -> Generator[None, None, _Answers]:
        """The answers of those that are blocked."""
        asked, deadline = list(ranks), time.monotonic() + patience
        answers: _Answers = {}
        self._round, self._answers = next(self._rounds), answers
        for rank in asked:
            self._endpoint.post(rank, frames.ASK_WAIT_STATE, self._round)
        while len(answers) < len(asked) and time.monotonic() < deadline:
            yield
        return {rank: each for rank, each in dict(answers).items() if "awaited" in each.state}

    def _on_question(self, peer: int, number: int) -> None:
        answer = *self._watch.posted, time.monotonic()
        is_short = len(pickle.dumps(answer)) <= _MOST_ANSWER_BYTES
        self._endpoint.post(peer, frames.WAIT_STATE, number, *(answer if is_short else ({}, {}, 0)))

    def _on_answer(
        self,
        peer: int,
        number: int,
        state: WaitState,
        counts: dict[int, tuple[int, int]],
        at: float,
    ) -> None:
        answers = self._answers  # First: the blocked thread changes it after the round's number.
        if number == self._round:
            answers[peer] = _Answer(state, counts, at)

    def _announce(self, stuck: dict[int, WaitState]) -> None:
        """This rank last, since it may then end, and the others should first know why."""
        report, own = report_deadlock(stuck)[:_MOST_REPORT], self._endpoint.rank
        for rank in sorted(stuck, key=own.__eq__):
            near = [other for other in stuck if self._hosts[other] == self._hosts[rank]]
            self._endpoint.post(rank, frames.DEADLOCK, stuck[rank]["quiet_since"], near, report)

    def _on_deadlock(self, _: int, quiet_since: float, near: list[int], report: str) -> None:
        if self._watch.posted[0].get("quiet_since") == quiet_since:
            self._watch.give_verdict(near, report)


def _find_unblocked(rank: int, blocked: _Answers) -> int | None:
    """One that the rank waits for, directly or not."""
    seen, frontier = {rank}, [rank]
    for each in frontier:
        if each not in blocked:
            return each
        frontier += set(blocked[each].state["awaited"]) - seen
        seen.update(blocked[each].state["awaited"])
    return None


def _still_and_sure(first: _Answers, second: _Answers, third: _Answers) -> dict[int, WaitState]:
    """Of the ranks to which nothing has happened or is on its way, and that have looked."""
    still = {
        rank: each
        for rank, each in third.items()
        if each.state["quiet_since"] == first[rank].state["quiet_since"]
        and each.state.get("looked_after", 0) > second[rank].time
    }
    expecting = {
        receiver
        for sender, each in still.items()
        for receiver, (sent, _) in each.counts.items()
        if receiver in still and still[receiver].counts.get(sender, (0, 0))[1] != sent
    }
    return {rank: each.state for rank, each in still.items() if rank not in expecting}
