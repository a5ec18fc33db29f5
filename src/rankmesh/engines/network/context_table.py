"""This process's communicator contexts, and what the other members say of them."""

import time
from collections.abc import Sequence
from functools import partial

from rankmesh._native import Span
from rankmesh.diagnostics.failures import Breakage
from rankmesh.diagnostics.wording import name_error
from rankmesh.engines.network import frames
from rankmesh.engines.network.context import Ballots, Context
from rankmesh.engines.network.endpoint import Endpoint
from rankmesh.engines.network.frames import Departure
from rankmesh.engines.shm import notes

_LOST = "has left the communicator"
# News of a rank that has missed a collective should not fail the one before on a slower host.
_TIME_FOR_EARLIER_ROWS = 0.5


class ContextTable:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._by_identity: dict[bytes, Context] = {}
        self._by_key: dict[int, Context] = {}  # Those that have a span.
        self._broken: dict[Context, float] = {}  # When to tell the other hosts.
        self.endings: dict[int, Departure] = {}  # Of the ranks that have left the whole job.
        self.open_count = 0
        self.has_closed_all = False  # A context that a late frame names is then closed too.
        endpoint.handlers |= {
            frames.LEFT: self._on_left,
            frames.BROKEN: self._on_broken,
            frames.REVOKED: self._on_revoked,
            frames.VOTE: partial(self._on_ballot, "votes"),
            frames.ESTIMATE: partial(self._on_ballot, "estimates"),
        }

    def all(self) -> list[Context]:
        return list(self._by_identity.values())

    def clear(self) -> None:
        self._by_identity.clear()
        self._by_key.clear()

    def revoke_all(self, error: BaseException) -> None:
        """After Ctrl-C, say, has cut bookkeeping short, a message may be lost unnoticed."""
        cause = f"was stopped by {name_error(error)} in the middle of its traffic"
        for context in self.all():
            self.revoke(context, Breakage(text=cause, rank=self._endpoint.rank, cause=cause))

    def find(self, identity: bytes) -> Context:
        context = self._by_identity.get(identity)
        if context is None:
            context = self._by_identity[identity] = Context(identity, self.endings)
            if self.has_closed_all:
                self._shut(context)
        return context

    def open(self, identity: bytes, members: Sequence[int]) -> Context:
        with self._endpoint.lock:
            context = self.find(identity)
            context.others = [member for member in members if member != self._endpoint.rank]
            self.open_count += 1
            return context

    def attach(self, context: Context, span: Span, members: Sequence[int]) -> None:
        """Tells native code what has become of the communicator so far, and from now on."""
        segment = self._endpoint.job.segment

        def pass_on(note: Breakage) -> None:
            span.break_with(notes.write_note(segment, note))

        with self._endpoint.lock:
            self._by_key[context.key] = context
            context.span = span
            context.rank_of = {member: rank for rank, member in enumerate(members)}
            context.on_breakage.append(pass_on)
            if context.breakage:
                pass_on(context.breakage)
            for peer in {*context.departures, *self.endings}:
                context.note_departure(peer)

    def on_span_change(self, key: int) -> None:
        """Native code has broken or closed it."""
        context = self._by_key.get(key)
        if context and (note := self._native_breakage(context)):
            delay = _TIME_FOR_EARLIER_ROWS if note.get("cause") == _LOST else 0
            self._broken[context] = time.monotonic() + delay

    def pass_on_breakages(self) -> None:
        for context, due in list(self._broken.items()):
            if due <= time.monotonic():
                del self._broken[context]
                if note := self._native_breakage(context):
                    self.revoke(context, self._explained(context, note))

    def _native_breakage(self, context: Context) -> Breakage | None:
        reason = context.span.broken if context.span and not context.breakage else 0
        if reason >= 0:
            return notes.read_note(self._endpoint.job.segment, reason) or None
        member = list(context.rank_of)[-1 - reason]
        cause = "gave up a collective" if member == self._endpoint.rank else _LOST
        return Breakage(text=cause, rank=member, cause=cause)

    def _explained(self, context: Context, note: Breakage) -> Breakage:
        if note.get("cause") != _LOST:
            return note
        departure = context.departure_of(note["rank"])
        cause = departure.cause if departure else self._endpoint.job.fate_of(note["rank"]) or _LOST
        return Breakage(text=cause, rank=note["rank"], cause=cause)

    def revoke(self, context: Context, note: Breakage) -> None:
        with self._endpoint.lock:
            if not context.breakage:
                for peer in context.others or ():
                    self._endpoint.post(
                        peer, frames.BROKEN, context.identity, frames.abridged(note)
                    )
                context.break_with(note)

    def revoke_with_derived(self, context: Context, note: Breakage) -> None:
        """It tells all even if it has been told, since that rank may have died halfway through."""
        with self._endpoint.lock:
            if not context.has_sent_revocation:
                note = frames.abridged(context.descendants.revocation or note)
                for peer in [*(context.others or ()), self._endpoint.rank]:
                    self._endpoint.post(peer, frames.REVOKED, context.identity, note)
                context.has_sent_revocation = True

    def close(self, context: Context) -> None:
        native = self._native_breakage(context)
        note = context.breakage or (native and self._explained(context, native))
        issued = max(context.issued, context.span.issued if context.span else 0)
        self._shut(context)
        for peer in context.others or ():
            if note:  # The peer may not have heard yet, and would blame this rank for leaving.
                self._endpoint.post(peer, frames.BROKEN, context.identity, frames.abridged(note))
            self._endpoint.post(
                peer, frames.LEFT, context.identity, issued, self._endpoint.cause_of_leaving
            )
        self._forget_if_deserted(context)

    def _shut(self, context: Context) -> None:
        context.is_closed = True
        context.breakage = Breakage(rank=self._endpoint.rank, cause=self._endpoint.cause_of_leaving)

    def _forget_if_deserted(self, context: Context) -> None:
        others = context.others
        if context.is_closed and others is not None and self._have_left(context, others):
            del self._by_identity[context.identity]
            self._by_key.pop(context.key, None)
            self._endpoint.link.forget(self._endpoint.job.process, context.key)
            context.descendants.is_closed = True
            context.on_desertion()
            if context.library:
                context.library.close()

    def _have_left(self, context: Context, others: Sequence[int]) -> bool:
        lost = self._endpoint.transport.lost
        if len(context.departures) + len(lost) < len(others):
            return False
        return all(peer in context.departures or peer in lost for peer in others)

    def _on_left(self, peer: int, identity: bytes, issued: int, cause: str) -> None:
        context = self.find(identity)
        context.departures[peer] = Departure(cause, True, issued)
        context.note_departure(peer)
        self._forget_if_deserted(context)

    def _on_broken(self, peer: int, identity: bytes, note: Breakage) -> None:
        self.find(identity).break_with(note)

    def _on_revoked(self, peer: int, identity: bytes, note: Breakage) -> None:
        context = self.find(identity)
        context.break_with(note)
        context.descendants.revoke(note)

    def _on_ballot(self, kind: str, peer: int, identity: bytes, number: int, value: object) -> None:
        context = self.find(identity)
        getattr(context.ballots.setdefault(number, Ballots({}, {})), kind)[peer] = value
        context.review()
