"""The transfers of a network engine. Whichever thread holds the link's lock may finish one."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from rankmesh import _native, errors
from rankmesh._native import Dtype
from rankmesh.buffers.buffer import Buffer, Form
from rankmesh.buffers.dtypes import Array
from rankmesh.diagnostics import failures
from rankmesh.diagnostics.calls import describe_message_call
from rankmesh.diagnostics.wording import name_error, name_site
from rankmesh.engines.contract import WILDCARD, Arrival, Lane, Transfer, to_raise
from rankmesh.engines.network.frames import Departure
from rankmesh.engines.network.link import Handle
from rankmesh.engines.network.matching import covers

if TYPE_CHECKING:
    from rankmesh.engines.network.inbox import Message
    from rankmesh.engines.network.messaging import MessageEngine

Loss = tuple[int, Departure]
_SENT = Arrival()


class NetworkTransfer(Transfer[Arrival]):
    engine: "MessageEngine"
    outcome: Arrival | BaseException | None = None
    parts_done = 0

    def __init__(self, engine: "MessageEngine") -> None:
        self.engine = engine
        self._site = _native.find_site()

    def done(self) -> bool:
        return self.outcome is not None

    def finish_soon(self) -> bool:
        if self.outcome is None:
            self.engine.network.wait([self], _native.FIRST_WAIT, True)
        return self.outcome is not None

    def error(self) -> BaseException | None:
        return None if isinstance(self.outcome, Arrival) else to_raise(self.outcome)

    def result_value(self) -> Arrival:
        assert isinstance(self.outcome, Arrival)
        return self.outcome

    def finish(self, outcome: Arrival | BaseException) -> None:
        if self.outcome is None:
            self.outcome = outcome
            self.engine.mailbox.pending.discard(self)
            self.engine.network.flowing.discard(self)
            self.engine.network.ring()

    def fail_by_library(self, error: Exception) -> None:
        name = self.engine.network.link.name
        self.abandon(errors.Error(f"{self.name_failure()}: {name} raised {name_error(error)}"))

    def abandon(self, reason: BaseException) -> None:
        with self.engine.network.lock:
            if self.outcome is None:
                self.finish(reason)
                self._give_up(reason)

    def review(self) -> None:
        """Fails it if what it waits for can no longer happen."""
        if self.outcome is not None:
            return
        if note := self.engine.mailbox.breakage:
            self.abandon(failures.broken(self.name_failure(), note))
        elif loss := self._find_loss():
            self.fail_by_loss(*loss)

    def fail_by_loss(self, peer: int, departure: Departure) -> None:
        cause, is_orderly, _ = departure
        self.abandon(failures.lost(self.name_failure(), peer, cause, is_orderly, self.hint()))

    def detach(self) -> None:
        self.engine.network.courier.wake()

    def progress(self) -> object:
        return self.parts_done, self.done()

    def describe(self) -> tuple[str, str]:
        return self._describe(), name_site(*self._site)

    def _departures(self, peers: Sequence[int]) -> list[Loss]:
        """Those of ranks that failed come first."""
        found = [(peer, self.engine.mailbox.departure_of(peer)) for peer in peers]
        return sorted(((p, d) for p, d in found if d), key=lambda loss: loss[1].is_orderly)

    @abstractmethod
    def _describe(self) -> str: ...

    @abstractmethod
    def _find_loss(self) -> Loss | None: ...

    def _give_up(self, reason: BaseException) -> None:
        pass


class Send(NetworkTransfer):
    ticket = 0  # None is needed by a message that fits in its frame.
    parts_left = 0
    receipt = 0  # Of a synchronous one, until a receive has matched it.
    has_left = False

    def __init__(self, engine: "MessageEngine", x: Buffer, dest: int, tag: int) -> None:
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
        elif self.engine.mailbox.is_troubled:
            self.review()

    def awaited(self) -> list[int]:
        return [self.peer]

    def _describe(self) -> str:
        dest, tag, x = self._address
        return describe_message_call("send", self.engine.peer_as_shown(dest), tag, x.form)

    def _find_loss(self) -> Loss | None:
        # A peer may have pulled all and left before the link says so. If it has not, it declines.
        losses = self._departures([self.peer])
        is_offered = self.ticket and not self.has_left
        return losses[0] if losses and not (is_offered and losses[0][1].is_orderly) else None

    def _give_up(self, reason: BaseException) -> None:
        if self.ticket:
            self.engine.network.outbox.withdraw(self.peer, self.ticket)


class Receive(NetworkTransfer):
    message: "Message | None" = None  # The one that it has matched, while that is on its way.
    refusal: errors.MismatchError | None = None  # Of a message that it takes only to drop it.
    # Asked just before it matches. False if a receive elsewhere has got a message in its place.
    claim: Callable[[], bool] | None = None

    def __init__(
        self,
        engine: "MessageEngine",
        out: Buffer | None,
        source: int,
        tag: int,
        lane: int,
        pickle: bool,
        peek: bool,
    ) -> None:
        super().__init__(engine)
        self.out = out
        self.tag = tag
        self.lane = lane
        self.peek = peek
        self.peer = WILDCARD if source == WILDCARD else engine.members[source]
        self.address = lane, self.peer, tag
        self._source = source
        self._pickle = pickle

    def hint(self) -> str:
        if self.message or self.lane & Lane.COLLECTIVE:
            return ""
        engine = self.engine
        with engine.network.lock:
            message = engine.mailbox.queue.find((self.lane, self.peer, WILDCARD))
        if message is None or covers(self.address, message.address):
            return ""
        return failures.other_tag(message.peer, message.tag)

    def fits(self, form: Form, nbytes: int) -> bool:
        if not (out := self.out):
            return self._pickle == (form.code is Dtype.pickle)
        is_same_type = (out.code, out.text) == (form.code, form.text)
        if not self.lane & Lane.LOOSE:
            return is_same_type and out.array.shape == form.shape
        is_untyped = Dtype.uint8 in (out.code, form.code)
        return nbytes <= out.array.nbytes and (is_same_type or is_untyped or not nbytes)

    def misfit(self, message: "Message") -> errors.MismatchError:
        engine, wanted = self.engine, self.out.form if self.out else None
        sender = engine.peer_as_shown(engine.rank_of[message.peer]), message.peer
        is_lost = bool(self.lane & Lane.LOOSE)
        return failures.misfit(
            self.name_failure(), sender, message.tag, message.form, wanted, is_lost
        )

    def cancel(self) -> bool:
        with self.engine.network.lock:
            if self.outcome is not None or self.message:
                return False
            self.engine.mailbox.receives.discard(self)
            self.finish(Arrival())
            return True

    def awaited(self) -> list[int]:
        departure_of = self.engine.mailbox.departure_of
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
            self.engine.poison(reason)
        else:
            self.engine.mailbox.receives.discard(self)


class Flight(NetworkTransfer):
    """Something that all members do in the library, as a step of the collective of one turn."""

    value: Any = None

    def __init__(self, engine: "MessageEngine", turn: int) -> None:
        super().__init__(engine)
        self._turn = turn

    def land(self, error: Exception | None) -> None:
        if error:
            self.fail_by_library(error)
        else:
            self.finish(Arrival())

    def awaited(self) -> list[int]:
        return self.engine.others

    def _describe(self) -> str:
        return f"collective {self._turn + 1}"

    def _find_loss(self) -> Loss | None:
        for peer, departure in self._departures(self.engine.others):
            if not departure.is_orderly or departure.turns <= self._turn:
                return peer, departure
        return None
