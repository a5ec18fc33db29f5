"""What a rank knows of one communicator's traffic across the transport."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from rankmesh._native import Span
from rankmesh.diagnostics.failures import Breakage
from rankmesh.engines.descendants import Descendants
from rankmesh.engines.network.frames import Departure
from rankmesh.engines.network.transports.base import Library


class Ballots(NamedTuple):
    """What has come of one round of recovery.py, by the senders' ranks in the world."""

    votes: dict[int, Any]
    estimates: dict[int, Any]


class Context:
    """It may be there before its communicator is, and stays until all members have let go."""

    def __init__(self, identity: bytes, endings: Mapping[int, Departure]) -> None:
        self.identity = identity
        self.others: Sequence[int] | None = None  # Known once this rank has made the communicator.
        self.key = int.from_bytes(identity[:8]) | 2**63  # Its name in native code.
        self.span: Span | None = None
        self.rank_of: dict[int, int] = {}  # By the members' ranks in the world.
        self.pending: set[Any] = set()  # Its unfinished `NetworkTransfer`s.
        self.issued = 0  # How many collectives, where native code does not count them.
        self.library: Library | None = None
        self.has_sought_library = False
        self.departures: dict[int, Departure] = {}
        self.breakage: Breakage | None = None
        self.on_breakage: list[Callable[[Breakage], None]] = []
        self.on_desertion: Callable[[], None] = lambda: None  # Once all members have let go.
        self.is_closed = False
        self.descendants = Descendants()
        self.has_sent_revocation = False
        self.ballots: dict[int, Ballots] = {}  # By round.
        self.rounds = 0
        self.deciding = threading.Lock()
        self.unanswered: Any = None  # A round whose caller gave up.
        self._endings = endings

    @property
    def is_troubled(self) -> bool:
        return bool(self.breakage or self.departures or self._endings)

    def departure_of(self, peer: int) -> Departure | None:
        ending = self._endings.get(peer)
        if ending and not ending.is_orderly:
            return ending
        return self.departures.get(peer, ending)

    def note_departure(self, peer: int) -> None:
        """After `departure_of` has changed for it."""
        if self.span and peer in self.rank_of and (departure := self.departure_of(peer)):
            issued = departure.issued if departure.is_orderly else None
            self.span.note_departure(self.rank_of[peer], issued)
            self.review()

    def review(self) -> None:
        for transfer in list(self.pending):
            transfer.review()

    def break_with(self, note: Breakage) -> None:
        if not self.breakage:
            self.breakage = note
            for hook in self.on_breakage:
                hook(note)
            self.review()
