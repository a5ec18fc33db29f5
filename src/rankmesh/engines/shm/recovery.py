"""What the survivors of a lost rank decide together: a flag, or the members of a new communicator.

All three calls are rounds of one sequence, so ranks that make different ones still meet. To the
ranks in `agree`, one in `shrink` or `repair` says no, and then votes again in the next round.
"""

import functools
import threading
from collections.abc import Callable
from enum import IntEnum

from rankmesh import errors
from rankmesh._native import Consensus, Segment, SlotState
from rankmesh.diagnostics import failures
from rankmesh.diagnostics.calls import table_of_calls
from rankmesh.engines.shm import notes
from rankmesh.engines.shm.consensus import Round, site_of
from rankmesh.engines.shm.team_engine import TeamEngine
from rankmesh.engines.waiting import complete

# A vote is a call and 32 flags. A decision is the flags, or the marked offset of a `Regrouping`.
_FLAG_BITS = 32
_FLAGS = 2**_FLAG_BITS - 1
_IS_NOTE = 2**47


class _Call(IntEnum):
    agree = 0
    shrink = 1
    repair = 2


class Regrouping(notes.World, total=False):
    """Either a new communicator, or why there is none."""

    calls: list[tuple[int, str, str]]  # Ranks, calls and lines, if the calls differ.
    lost: int  # The slot of a process that nobody will replace.


class Recovery:
    def __init__(self, engine: TeamEngine) -> None:
        self._votes = Consensus(engine.message_team)
        self._lock = threading.Lock()
        self._unanswered: tuple[int, int] | None = None  # A round that was cut short, and its vote.

    def agree(self, engine: TeamEngine, flags: int) -> int:
        with self._lock:
            return self._decide(engine, _Call.agree, flags)[0]

    def regroup(self, engine: TeamEngine, replaces: bool) -> notes.World:
        call, segment = _Call.repair if replaces else _Call.shrink, engine.job.segment
        with self._lock:
            decision = 0
            while not decision & _IS_NOTE:
                decision, failed = self._decide(engine, call, 0)
        engine.job.process.release_dead()
        outcome: Regrouping = notes.read_note(segment, offset := decision - _IS_NOTE)
        if calls := outcome.get("calls"):
            listing = table_of_calls({rank: (a, b) for rank, a, b in calls}, engine.members)
            raise errors.MismatchError(f"ranks disagree on a call of {engine.label!r}\n{listing}")
        if "lost" in outcome:
            raise _unreplaced(engine, failed(), outcome["lost"])
        if taken := notes.offer_world(segment, offset):
            raise errors.UnsupportedError(
                f"{failed()}: the replacement of rank {segment.slot(taken[0]).rank} has joined "
                "another communicator; repair the world, and derive the others from the result"
            )
        for slot in set(engine.slots) - set(outcome["slots"]):
            if segment.slot(slot).state is not SlotState.running:  # It may only have freed it.
                segment.slot(slot).is_outlived = True
        return outcome

    def _decide(self, engine: TeamEngine, call: _Call, flags: int) -> tuple[int, Callable[[], str]]:
        """After a timeout or Ctrl-C, the same call resumes its round. Another first sits it out."""
        engine.job.check_process()
        votes, vote = self._votes, call << _FLAG_BITS | flags
        turn = Round(engine, votes, f"{call.name}()", functools.partial(_propose, engine))
        if votes.has_left(engine.rank):
            raise errors.Error(f"{turn.name_failure()}: this rank has left the job")
        if self._unanswered != (votes.round, vote):
            if self._unanswered and self._unanswered[0] == votes.round:
                complete(turn)
            self._unanswered = (votes.round + 1) % 2**16, vote
            turn.vote(vote)
        decision = complete(turn)
        self._unanswered = None
        return decision, turn.name_failure


def _propose(engine: TeamEngine, votes: Consensus) -> int | list[int]:
    """If another rank has decided meanwhile, this sees votes of the next round, and is ignored."""
    cast = {
        rank: vote
        for rank in range(engine.size)
        if (vote := votes.vote_of(rank)) is not None and not votes.has_left(rank)
    }
    calls = {vote >> _FLAG_BITS for vote in cast.values()}
    if _Call.agree in calls or not calls:
        flags: int = functools.reduce(int.__and__, cast.values(), _FLAGS)
        return flags
    segment, outcome = engine.job.segment, Regrouping()
    if len(calls) > 1:
        outcome["calls"] = [
            (rank, f"{_Call(vote >> _FLAG_BITS).name}()", site_of(votes, rank))
            for rank, vote in cast.items()
        ]
    elif _Call.shrink in calls:
        outcome["slots"] = [engine.slots[rank] for rank in cast]
    else:
        lost = [rank for rank in range(engine.size) if rank not in cast]
        found = {rank: _find_replacement(segment, engine.slots[rank]) for rank in lost}
        if hopeless := [slot for slot, is_ready in found.values() if is_ready is None]:
            outcome["lost"] = hopeless[0]
        elif starting := [rank for rank, (_, is_ready) in found.items() if not is_ready]:
            return [engine.members[rank] for rank in starting]
        else:
            slots = dict(enumerate(engine.slots)) | {rank: found[rank][0] for rank in lost}
            outcome = Regrouping(slots=list(slots.values()), replaced=lost, name=engine.label)
    return _IS_NOTE + notes.write_note(segment, notes.with_identity(outcome))


def _find_replacement(segment: Segment, lost: int) -> tuple[int, bool | None]:
    """The rank's newest slot, and whether a replacement has joined there. None if none will."""
    rank = segment.slot(lost).rank
    may_come = rank < segment.replaceable  # Read first: it falls after the last one is added.
    newest = segment.slot(rank).newest
    state = segment.slot(newest).state
    if state in (SlotState.failed, SlotState.vanished):
        return newest, False if may_come else None
    if newest == lost or state is SlotState.finished:
        return newest, None
    return newest, state is SlotState.running


def _unreplaced(engine: TeamEngine, failed: str, slot: int) -> errors.Error:
    job = engine.job
    rank, cause = job.segment.slot(slot).rank, job.fate_of(slot) or failures.FREED
    if not job.segment.replaceable:
        return errors.UnsupportedError(
            f"{failed}: rank {rank} {cause}, and nothing in this job replaces a rank. Start it "
            "with `rankmesh run --on-failure replace` or `launch(..., on_failure='replace')`, or "
            "go on with shrink()"
        )
    if not job.has_failed(slot):
        return failures.lost(failed, rank, cause, True, "only a rank that fails is replaced")
    is_spawned = 0 < job.segment.replaceable <= rank
    hint = "a spawned rank is not replaced" if is_spawned else "no restart is left"
    return failures.lost(failed, rank, cause, False, hint)
