"""This process's communicator contexts, and what the other members say of them."""

from collections.abc import Sequence

from rankmesh.diagnostics.failures import Breakage
from rankmesh.diagnostics.wording import name_error
from rankmesh.engines.network import frames
from rankmesh.engines.network.context import Context
from rankmesh.engines.network.endpoint import Endpoint
from rankmesh.engines.network.frames import Departure


class ContextTable:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._by_identity: dict[bytes, Context] = {}
        self.endings: dict[int, Departure] = {}  # Of the ranks that have left the whole job.
        self.open_count = 0
        self.has_closed_all = False  # A context that a late frame names is then closed too.
        endpoint.handlers |= {frames.LEFT: self._on_left, frames.BROKEN: self._on_broken}

    def all(self) -> list[Context]:
        return list(self._by_identity.values())

    def clear(self) -> None:
        self._by_identity.clear()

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

    def revoke(self, context: Context, note: Breakage) -> None:
        with self._endpoint.lock:
            if not context.breakage:
                for peer in context.others or ():
                    self._endpoint.post(
                        peer, frames.BROKEN, context.identity, frames.abridged(note)
                    )
                context.break_with(note)

    def close(self, context: Context) -> None:
        note = context.breakage
        self._shut(context)
        for peer in context.others or ():
            if note:  # The peer may not have heard yet, and would blame this rank for leaving.
                self._endpoint.post(peer, frames.BROKEN, context.identity, frames.abridged(note))
            self._endpoint.post(
                peer, frames.LEFT, context.identity, context.issued, self._endpoint.cause_of_leaving
            )
        self._forget_if_deserted(context)

    def _shut(self, context: Context) -> None:
        context.is_closed = True
        context.breakage = Breakage(rank=self._endpoint.rank, cause=self._endpoint.cause_of_leaving)

    def _forget_if_deserted(self, context: Context) -> None:
        others = context.others
        if context.is_closed and others is not None and len(context.departures) >= len(others):
            del self._by_identity[context.identity]
            context.on_desertion()
            if context.library:
                context.library.close()

    def _on_left(self, peer: int, identity: bytes, issued: int, cause: str) -> None:
        context = self.find(identity)
        context.departures[peer] = Departure(cause, True, issued)
        if not context.is_closed:
            context.review()
        self._forget_if_deserted(context)

    def _on_broken(self, peer: int, identity: bytes, note: Breakage) -> None:
        self.find(identity).break_with(note)
