"""Matching messages with receives, and pulling those that were offered."""

from __future__ import annotations

import heapq
import math
import time
from collections import Counter, OrderedDict, defaultdict
from functools import lru_cache, partial
from typing import TYPE_CHECKING

import numpy as np

from rankmesh._native import Dtype
from rankmesh.buffers.buffer import Form, fill_start
from rankmesh.buffers.dtypes import Array
from rankmesh.diagnostics import failures
from rankmesh.engines.contract import Arrival, Lane
from rankmesh.engines.network import frames
from rankmesh.engines.network.link import PART_BYTES
from rankmesh.engines.network.mailbox import Mailbox
from rankmesh.engines.network.outbox import cost_of
from rankmesh.engines.network.transfers import Receive

if TYPE_CHECKING:
    from rankmesh.engines.network.network import Network

# A receive that is posted within this time spares the copy that taking its message in would cost.
_PATIENCE = 0.0005
# Of the parts from one peer. Each costs a thread, or a test in each poll.
_MOST_PULLING = 64


@lru_cache(maxsize=256)
def _read_form(code: int, text: bytes, flavor: int, shape: tuple[int, ...]) -> tuple[Form, int]:
    form = Form(Dtype(code), text, flavor, shape)
    return form, math.prod(shape) * form.dtype.itemsize


class Message:
    ticket = 0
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
        self, mailbox: Mailbox, peer: int, lane: int, tag: int, form: Form, nbytes: int
    ) -> None:
        self.mailbox = mailbox
        self.peer = peer
        self.lane = lane
        self.tag = tag
        self.address = lane, peer, tag
        self.form = form
        self.nbytes = nbytes


class Inbox:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._link = network.link
        self._offers: dict[tuple[int, int], Message] = {}  # Until they are here or withdrawn.
        self.unasked: dict[Message, None] = {}  # Offers that no receive has matched.
        self._fresh: OrderedDict[Message, None] = OrderedDict()  # Those of them within _PATIENCE.
        # A heap of the others' sizes, tickets and senders, where some may be no longer unasked.
        self._due: list[tuple[int, int, int]] = []
        self.pulling = 0
        self._pulling_from: Counter[int] = Counter()
        # By peer, the messages that wait their turn to be pulled, with their parts.
        self._postponed: defaultdict[int, OrderedDict[Message, list[Array]]]
        self._postponed = defaultdict(OrderedDict)
        self._held = 0
        self._repaid: Counter[int] = Counter()

    def post(self, receive: Receive) -> None:
        mailbox = receive.engine.mailbox
        message = mailbox.queue.find(receive.address)
        if message is None:
            mailbox.receives.append(receive)
        elif self._match(receive, message):
            mailbox.queue.discard(message)

    def on_message(
        self,
        peer: int,
        identity: bytes,
        lane: int,
        tag: int,
        receipt: int,
        code: int,
        text: bytes,
        flavor: int,
        shape: tuple[int, ...],
        data: bytes | None,
        ticket: int = 0,
        has_seal: bool = False,
        wants_acceptance: bool = False,
    ) -> None:
        mailbox = self._network.mailbox_of(identity)
        form, nbytes = _read_form(code, text, flavor, shape)
        message = Message(mailbox, peer, lane, tag, form, nbytes)
        message.receipt = receipt
        if data is None:
            message.ticket = ticket
            message.missing = len(range(0, message.nbytes or 1, PART_BYTES))
            message.awaits_seal, message.wants_acceptance = has_seal, wants_acceptance
            self._offers[peer, ticket] = message
        else:
            message.array = np.ndarray(shape, form.dtype, data)
        if mailbox.is_closed:
            self.drop(message)
            return
        while receive := mailbox.receives.find(message.address):
            mailbox.receives.discard(receive)
            if self._match(receive, message):
                return
        mailbox.queue.append(message)
        if not lane & Lane.COLLECTIVE and data is None:
            message.since = time.monotonic()
            self.unasked[message] = self._fresh[message] = None
            self._network.ring()
        elif not lane & Lane.COLLECTIVE:
            self._hold(message)

    def _match(self, receive: Receive, message: Message) -> bool:
        """Whether the receive takes the message. Either way, it waits for no other."""
        if receive.claim and not receive.claim():
            receive.finish(Arrival())
        elif receive.peek:
            source = receive.engine.rank_of[message.peer]
            receive.finish(Arrival(None, message.form, source, message.tag))
        elif not (
            (fits := receive.fits(message.form, message.nbytes)) or receive.lane & Lane.LOOSE
        ):
            receive.finish(receive.misfit(message))
        else:
            receive.refusal = None if fits else receive.misfit(message)
            try:
                self._take(receive, message)
            except MemoryError:
                receive.finish(failures.no_memory(receive.name_failure()))
            else:
                return True
        return False

    def _take(self, receive: Receive, message: Message) -> None:
        if message.array is None:
            out = None if receive.refusal else receive.out
            is_direct = out is not None and out.array.flags.c_contiguous
            # After a timeout `out` is the program's again, but the library would go on writing it.
            is_direct = is_direct and self._network.settings.timeout is None
            self._pull(message, out.array if out and is_direct else None)
            message.is_in_out = is_direct
        if message.receipt and message.peer == self._link.rank:
            self._network.outbox.on_matched(message.peer, message.receipt)
        elif message.receipt:
            self._network.post(message.peer, frames.MATCHED, message.receipt)
        self._release(message)
        message.place = message.mailbox.messages_taken = message.mailbox.messages_taken + 1
        if message.missing or message.awaits_seal:
            message.receive, receive.message = receive, message
            receive.parts_done += 1
        else:
            self._deliver(receive, message)

    def _deliver(self, receive: Receive, message: Message) -> None:
        array = message.array
        assert array is not None
        if receive.refusal:
            receive.finish(receive.refusal)
            return
        if receive.out:
            if not message.is_in_out:
                fill_start(receive.out.array, array)
            array = None
        elif not message.ticket:
            array = array.copy()  # The frame's bytes are read-only.
        source = receive.engine.rank_of[message.peer]
        receive.finish(Arrival(array, message.form, source, message.tag))

    def _pull(self, message: Message, array: Array | None) -> None:
        form = message.form
        message.array = np.empty(form.shape, form.dtype) if array is None else array
        data = frames.bytes_of(message.array)[: message.nbytes]
        parts = [data[at : at + PART_BYTES] for at in range(0, data.size or 1, PART_BYTES)]
        self._unlist(message)
        if self._pulling_from[message.peer] < _MOST_PULLING:
            self._accept(message, parts)
        else:
            self._postponed[message.peer][message] = parts

    def _accept(self, message: Message, parts: list[Array]) -> None:
        self._pull_parts(message, parts)
        if message.wants_acceptance:
            self._network.post(message.peer, frames.ACCEPTED, message.ticket)

    def _pull_parts(self, message: Message, parts: list[Array]) -> None:
        self.pulling += len(parts)
        self._pulling_from[message.peer] += len(parts)
        then = partial(self._on_pulled, message)
        for part in parts:
            self._link.follow(self._link.pull(message.peer, message.ticket, part), then)

    def _on_pulled(self, message: Message, error: Exception | None) -> None:
        peer = message.peer
        self.pulling -= 1
        self._pulling_from[peer] -= 1
        postponed = self._postponed[peer]
        while postponed and self._pulling_from[peer] < _MOST_PULLING:
            self._accept(*postponed.popitem(last=False))
        if not error:
            message.missing -= 1
            self._settle(message)
        elif message.receive:
            message.receive.fail_by_library(error)

    def on_sealed(self, peer: int, ticket: int) -> None:
        if message := self._offers.get((peer, ticket)):
            message.awaits_seal = False
            self._settle(message)

    def _settle(self, message: Message) -> None:
        receive, mailbox = message.receive, message.mailbox
        if receive:
            receive.parts_done += 1
        if message.missing or message.awaits_seal:
            return
        self._offers.pop((message.peer, message.ticket), None)
        message.receive = None
        if not receive or receive.done():
            return
        if not message.is_withdrawn:
            self._deliver(receive, message)
        elif not (receive.claim or mailbox.receives) and message.place == mailbox.messages_taken:
            receive.message = None
            self.post(receive)
            receive.review()
        else:  # A later receive has, or would get, the message that is now due to this one.
            cause = "gave up a send in the middle of its message"
            receive.fail_by_loss(message.peer, frames.Departure(cause, is_orderly=False))

    def on_withdrawn(self, peer: int, ticket: int) -> None:
        message = self._offers.pop((peer, ticket), None)
        if message is None:
            return
        message.mailbox.queue.discard(message)
        self._release(message)
        message.is_withdrawn, message.awaits_seal = True, False
        if message.array is None:  # The library cannot take a send back, so it goes to waste.
            waste = np.empty(min(message.nbytes, PART_BYTES), np.uint8)
            starts = range(0, message.nbytes or 1, PART_BYTES)
            parts = [waste[: message.nbytes - start] for start in starts]
            self._pull_parts(message, parts)
        else:
            self._pull_parts(message, self._postponed[peer].pop(message, []))
            self._settle(message)

    def take_in(self) -> None:
        """Pulls what nobody has asked for, smallest first, so that its senders can go on."""
        limit, now, due = self._network.settings.unexpected_bytes, time.monotonic(), self._due
        while self._fresh and now - next(iter(self._fresh)).since >= _PATIENCE:
            aged = self._fresh.popitem(last=False)[0]
            heapq.heappush(due, (aged.nbytes, aged.ticket, aged.peer))
        while due and self._held + cost_of(due[0][0]) <= limit:
            _, ticket, peer = due[0]
            if (message := self._offers.get((peer, ticket))) and message in self.unasked:
                try:
                    self._pull(message, None)
                except MemoryError:
                    return
                self._hold(message)
            heapq.heappop(due)
        if len(due) > 2 * len(self.unasked):
            aged_ones = (each for each in self.unasked if each not in self._fresh)
            due[:] = sorted((each.nbytes, each.ticket, each.peer) for each in aged_ones)

    def _unlist(self, message: Message) -> None:
        self.unasked.pop(message, None)
        self._fresh.pop(message, None)

    def drop(self, message: Message) -> None:
        """Its communicator has been let go."""
        self._release(message)
        if message.array is None:
            cause = self._network.cause_of_leaving
            self._network.post(message.peer, frames.DECLINED, message.ticket, cause)

    def _hold(self, message: Message) -> None:
        message.held = cost_of(message.nbytes)
        self._held += message.held

    def _release(self, message: Message) -> None:
        self._held -= message.held
        message.held = 0
        if message.ticket:
            self._unlist(message)
        peer = message.peer
        if not message.ticket and not message.lane & Lane.COLLECTIVE and peer != self._link.rank:
            self._repaid[peer] += cost_of(message.nbytes)
            if 2 * self._repaid[peer] >= self._network.outbox.credit:
                self._network.post(peer, frames.CREDIT, self._repaid.pop(peer))
