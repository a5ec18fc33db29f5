"""Sending messages. A small one travels in its frame; a large one is offered, and then pulled."""

import itertools
from collections import Counter
from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from rankmesh.buffers.buffer import Buffer
from rankmesh.engines.contract import Lane
from rankmesh.engines.network import frames
from rankmesh.engines.network.link import PART_BYTES
from rankmesh.engines.network.transfers import Send

if TYPE_CHECKING:
    from rankmesh.engines.network.network import Network

_MOST_CREDIT = 2**22
# Following a send costs a thread or a test in each poll, so further ones wait to be accepted.
_MOST_FOLLOWED_UNASKED = 8
# The library searches all the payloads that it holds for each frame, so further ones are held back.
_MOST_PUSHED_UNASKED = 64
_LONG_BYTES = 2**21  # A shorter message is through before its sender's polling has slackened.


class Outbox:
    def __init__(self, network: "Network") -> None:
        self._network = network
        self._link = network.link
        self._tickets: Counter[int] = Counter()
        self._offers: dict[tuple[int, int], Send] = {}
        self._receipts = itertools.count(1)
        self._unmatched: WeakValueDictionary[int, Send] = WeakValueDictionary()
        self._debts: Counter[int] = Counter()  # What each peer may still hold of whole messages.
        # Half of what a rank may hold is promised to its peers, so that they need not ask.
        self.credit = min(network.settings.unexpected_bytes // 2 // self._link.size, _MOST_CREDIT)
        # After a timeout the sender may change its array, while the receiver still pulls from it.
        self._seals = network.settings.timeout is not None

    def send(self, send: Send, x: Buffer, tag: int, lane: int) -> None:
        network, peer, array = self._network, send.peer, x.array
        nbytes = array.nbytes
        if lane >= Lane.SYNCHRONOUS:
            lane, send.receipt = lane & Lane.LOOSE_COLLECTIVE, next(self._receipts)
            self._unmatched[send.receipt] = send
        address = send.engine.mailbox.identity, int(lane), tag, send.receipt
        head = *address, x.code._value_, x.text, int(x.flavor)
        if peer == self._link.rank:
            network.inbox.on_message(peer, *head, array.shape, array.tobytes())
            send.leave()
        elif nbytes <= frames.WHOLE_BYTES and (lane & Lane.COLLECTIVE or self._borrow(peer, x)):
            network.post(peer, frames.MESSAGE, *head, array.shape, array.tobytes())
            send.leave()
        else:
            data = frames.bytes_of(array)
            ticket = send.ticket = self._tickets[peer] = self._tickets[peer] + 1
            self._offers[peer, ticket] = send
            is_put_by = len(self._offers) > _MOST_FOLLOWED_UNASKED
            wishes = self._seals, is_put_by or (self._link.is_polled and nbytes >= _LONG_BYTES)
            network.post(peer, frames.MESSAGE, *head, array.shape, None, ticket, *wishes)
            send.unpushed = [data[at : at + PART_BYTES] for at in range(0, nbytes or 1, PART_BYTES)]
            send.parts_left = len(send.unpushed)
            if not is_put_by:
                self._follow(send)
            elif len(self._offers) <= _MOST_PUSHED_UNASKED:
                self._push(send)

    def _push(self, send: Send) -> None:
        while send.unpushed:
            send.unfollowed.append(self._link.push(send.peer, send.ticket, send.unpushed.pop(0)))

    def _follow(self, send: Send) -> None:
        self._push(send)
        then = partial(self._on_pushed, send)
        while send.unfollowed:
            self._link.follow(send.unfollowed.pop(0), then)

    def _borrow(self, peer: int, x: Buffer) -> bool:
        debt = self._debts[peer] + cost_of(x.array.nbytes)
        if debt > self.credit:
            return False
        self._debts[peer] = debt
        return True

    def _on_pushed(self, send: Send, error: Exception | None) -> None:
        send.parts_done += 1
        send.parts_left -= 1
        if error:
            send.fail_by_library(error)
        elif not send.parts_left and (send.peer, send.ticket) in self._offers:
            del self._offers[send.peer, send.ticket]
            if self._seals:
                self._network.post(send.peer, frames.SEALED, send.ticket)
            send.leave()

    def withdraw(self, peer: int, ticket: int) -> None:
        if send := self._offers.pop((peer, ticket), None):
            self._follow(send)
            self._network.post(peer, frames.WITHDRAWN, ticket)

    def withdraw_all(self) -> None:
        for peer, ticket in list(self._offers):
            self.withdraw(peer, ticket)

    def on_accepted(self, peer: int, ticket: int) -> None:
        if send := self._offers.get((peer, ticket)):
            send.parts_done += 1
            self._network.flowing.add(send)
            self._follow(send)
            self._network.courier.wake()

    def on_matched(self, _: int, receipt: int) -> None:
        if send := self._unmatched.pop(receipt, None):
            send.receipt = 0
            if send.has_left:
                send.leave()

    def on_declined(self, peer: int, ticket: int, cause: str) -> None:
        if send := self._offers.get((peer, ticket)):
            send.fail_by_loss(peer, frames.Departure(cause, is_orderly=True))

    def on_credit(self, peer: int, nbytes: int) -> None:
        self._debts[peer] -= nbytes


def cost_of(nbytes: int) -> int:
    """What it takes to hold a message, its description included."""
    return nbytes + 512
