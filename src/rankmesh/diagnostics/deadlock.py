"""Finding a deadlock from what each rank says about itself.

A waiting rank posts its wait state several times a second. If it is blocked for good, that has the
time since which nothing has happened to it, and the time after which it last looked at all of its
traffic and found nothing to do. Take a set of ranks that wait only for each other, and a moment
before which all fell quiet and after which all have looked: whatever one of them did for another
was seen in that look, so none can ever move again. A slow or suspended rank posts no such look.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import NotRequired, TypedDict

from rankmesh.diagnostics.wording import name_ranks, table

# How long ago that moment is taken to be. It only has to span a few postings.
_SETTLING_SECONDS = 1.0


class Waiting(TypedDict):
    call: str
    communicator: str
    site: str
    since: float
    awaited: list[int]
    hint: NotRequired[str]


class WaitState(TypedDict, total=False):
    waits: list[Waiting]
    quiet_since: float  # These three are present only while the rank is blocked for good.
    looked_after: float
    awaited: list[int]
    sampled_at: float  # When the rank answered `rankmesh status`, and where it then was.
    running_at: str
    pid: int  # These three are those of a rank on another host, for `rankmesh status`.
    last_call: float
    ended: str


def find_deadlock(
    rank: int, ranks: Iterable[int], read: Callable[[int], WaitState], now: float
) -> dict[int, WaitState]:
    """The wait states of all deadlocked ranks if `rank` is one of them, and otherwise nothing."""
    moment = now - _SETTLING_SECONDS

    def read_if_still(each: int) -> WaitState | None:
        state = read(each)
        return (
            state if state.get("quiet_since", now) < moment < state.get("looked_after", 0) else None
        )

    return find_stuck(rank, ranks, read_if_still)


def find_stuck(
    rank: int, ranks: Iterable[int], read_if_still: Callable[[int], WaitState | None]
) -> dict[int, WaitState]:
    """The same, given those that were quiet at one moment, and have looked since."""
    stuck: dict[int, WaitState] = {}

    def add_if_stuck(start: int) -> bool:
        found: dict[int, WaitState] = {}
        frontier = {start}
        while frontier:
            each = frontier.pop()
            if not (wait_state := read_if_still(each)):
                return False
            found[each] = wait_state
            frontier |= set(wait_state["awaited"]) - found.keys() - stuck.keys()
        stuck.update(found)
        return True

    if add_if_stuck(rank):
        for other in ranks:
            if other not in stuck:
                add_if_stuck(other)
    return stuck


def report_deadlock(wait_states: Mapping[int, WaitState]) -> str:
    groups: dict[tuple[str, str, str], list[int]] = {}
    for rank, wait_state in sorted(wait_states.items()):
        for wait in wait_state["waits"]:
            call = f"{wait['call']} on {wait['communicator']!r}"
            awaited = "; ".join(filter(None, [name_ranks(wait["awaited"]), wait.get("hint")]))
            groups.setdefault((call, wait["site"], awaited), []).append(rank)
    rows = [
        (name_ranks(ranks), call, site, f"waiting for {awaited}")
        for (call, site, awaited), ranks in groups.items()
    ]
    return f"{name_ranks(wait_states)} would wait forever\n{table(rows)}"
