"""A send, a receive, and a message that has arrived or been offered."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rankmesh import errors
from rankmesh._native import Dtype
from rankmesh.buffers.buffer import ArraySpec, Buffer
from rankmesh.buffers.dtypes import Array
from rankmesh.diagnostics import failures
from rankmesh.diagnostics.calls import describe_message_call
from rankmesh.engines.contract import WILDCARD, Arrival, Subcontext
from rankmesh.engines.network.context import Context
from rankmesh.engines.network.matching import covers
from rankmesh.engines.network.transfer import Loss, NetworkTransfer, TransportEngine
from rankmesh.engines.network.transports.base import Handle

_SENT = Arrival()


class Message:
    message_id = 0
    receipt = 0  # What a synchronous sender waits to hear once it has matched.
    array: Array | None = None  # Where it is, or is being pulled to.
    missing = 0  # Of its parts.
    awaits_seal = False
    wants_acceptance = False
    is_withdrawn = False
    is_in_out = False  # It is pulled straight into its receive's array.
    place = 0  # Among the messages that its communicator's receives have taken.
    receive: Receive | None = None
    held = 0  # What it counts against `unexpected_bytes`.
    since = 0.0

    def __init__(
        self, context: Context, peer: int, subcontext: int, tag: int, spec: ArraySpec, nbytes: int
    ) -> None:
        self.context = context
        self.peer = peer
        self.subcontext = subcontext
        self.tag = tag
        self.address = subcontext, peer, tag
        self.spec = spec
        self.nbytes = nbytes


class Send(NetworkTransfer):
    message_id = 0  # None is needed by a message that fits in its frame.
    withdraw_offer: Callable[[], None] | None = None
    parts_left = 0
    receipt = 0  # Of a synchronous one, until a receive has matched it.
    has_left = False

    def __init__(self, engine: TransportEngine, x: Buffer, dest: int, tag: int) -> None:
        super().__init__(engine)
        self.peer = engine.members[dest]
        self.unpushed: list[Array] = []
        self.unfollowed: list[Handle] = []
        self._address = dest, tag, x

    def leave(self) -> None:
        """The sender no longer needs the array."""
        self.has_left = True
        if not self.receipt:
            self.finish(_SENT)
        elif self.engine.context.is_troubled:
            self.review()

    def awaited(self) -> list[int]:
        return [self.peer]

    def _describe(self) -> str:
        dest, tag, x = self._address
        return describe_message_call("send", self.engine.peer_as_shown(dest), tag, x.spec)

    def _find_loss(self) -> Loss | None:
        # A peer may have pulled all and left before the transport says so. If not, it declines.
        losses = self._departures([self.peer])
        is_offered = self.message_id and not self.has_left
        return losses[0] if losses and not (is_offered and losses[0][1].is_orderly) else None

    def _give_up(self, reason: BaseException) -> None:
        if self.withdraw_offer:
            self.withdraw_offer()


class Receive(NetworkTransfer):
    message: Message | None = None  # The one that it has matched, while that is on its way.
    refusal: errors.MismatchError | None = None  # Of a message that it takes only to drop it.
    # Asked just before it matches. False if a receive elsewhere has got a message in its place.
    claim: Callable[[], bool] | None = None

    def __init__(
        self,
        engine: TransportEngine,
        out: Buffer | None,
        source: int,
        tag: int,
        subcontext: int,
        pickle: bool,
        peek: bool,
    ) -> None:
        super().__init__(engine)
        self.out = out
        self.tag = tag
        self.subcontext = subcontext
        self.peek = peek
        self.peer = WILDCARD if source == WILDCARD else engine.members[source]
        self.address = subcontext, self.peer, tag
        self._source = source
        self._pickle = pickle

    def hint(self) -> str:
        if self.message or self.subcontext & Subcontext.COLLECTIVE:
            return ""
        engine = self.engine
        with engine.endpoint.lock:
            message = engine.context.queue.find((self.subcontext, self.peer, WILDCARD))
        if message is None or covers(self.address, message.address):
            return ""
        return failures.other_tag(message.peer, message.tag)

    def fits(self, spec: ArraySpec, nbytes: int) -> bool:
        if not (out := self.out):
            return self._pickle == (spec.code is Dtype.pickle)
        is_same_type = (out.code, out.text) == (spec.code, spec.text)
        if not self.subcontext & Subcontext.LOOSE:
            return is_same_type and out.array.shape == spec.shape
        is_untyped = Dtype.uint8 in (out.code, spec.code)
        return nbytes <= out.array.nbytes and (is_same_type or is_untyped or not nbytes)

    def message_mismatch(self, message: Message) -> errors.MismatchError:
        engine, wanted = self.engine, self.out.spec if self.out else None
        sender = engine.peer_as_shown(engine.rank_of[message.peer]), message.peer
        is_lost = bool(self.subcontext & Subcontext.LOOSE)
        return failures.message_mismatch(
            self.name_failure(), sender, message.tag, message.spec, wanted, is_lost
        )

    def cancel(self) -> bool:
        with self.engine.endpoint.lock:
            if self.outcome is not None or self.message:
                return False
            self.engine.context.receives.discard(self)
            self.finish(Arrival())
            return True

    def awaited(self) -> list[int]:
        departure_of = self.engine.context.departure_of
        return [peer for peer in self._senders() if not departure_of(peer)]

    def _senders(self) -> Sequence[int]:
        if message := self.message:
            return [message.peer]
        return self.engine.wildcard_senders if self.peer == WILDCARD else [self.peer]

    def _describe(self) -> str:
        name = "probe" if self.peek else "recv_object" if self._pickle else "recv"
        return describe_message_call(name, self.engine.peer_as_shown(self._source), self.tag, None)

    def _find_loss(self) -> Loss | None:
        # A wildcard outlives ranks that finish, but not one that fails: the message may be its.
        senders = self._senders()
        losses = self._departures(senders)
        if losses and not losses[0][1].is_orderly:
            return losses[0]
        return losses[-1] if losses and len(losses) == len(senders) and not self.message else None

    def _give_up(self, reason: BaseException) -> None:
        if self.message:  # It is lost, and the sender's later messages must not take its place.
            self.engine.revoke(reason)
        else:
            self.engine.context.receives.discard(self)
