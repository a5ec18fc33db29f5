"""Sending messages. A small one travels in its frame; a large one is offered, and then pulled."""

import itertools
from collections import Counter
from functools import partial
from weakref import WeakValueDictionary

from rankmesh.buffers.buffer import Buffer
from rankmesh.engines.contract import Subcontext
from rankmesh.engines.network import frames
from rankmesh.engines.network.endpoint import Endpoint
from rankmesh.engines.network.p2p.credit import cost_of, credit_of
from rankmesh.engines.network.p2p.messages import Send
from rankmesh.engines.network.transports.base import PART_BYTES

# Following a send costs a thread or a test in each poll, so further ones wait to be accepted.
_MOST_FOLLOWED_UNASKED = 8
# The library searches all the payloads that it holds for each frame, so further ones are held back.
_MOST_PUSHED_UNASKED = 64
_LONG_BYTES = 2**21  # A shorter message is through before its sender's polling has slackened.


class Outbox:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._transport = endpoint.transport
        self._message_ids: Counter[int] = Counter()
        self._offers: dict[tuple[int, int], Send] = {}
        self._receipts = itertools.count(1)
        self._unmatched: WeakValueDictionary[int, Send] = WeakValueDictionary()
        self._debts: Counter[int] = Counter()  # What each peer may still hold of short messages.
        self._credit = credit_of(endpoint)
        # After a timeout the sender may change its array, while the receiver still pulls from it.
        self._seals = endpoint.settings.timeout is not None
        endpoint.handlers |= {
            frames.ACCEPTED: self._on_accepted,
            frames.MATCHED: self._on_matched,
            frames.DECLINED: self._on_declined,
            frames.CREDIT: self._on_credit,
        }

    def send(self, send: Send, x: Buffer, tag: int, subcontext: int) -> None:
        endpoint, peer, array = self._endpoint, send.peer, x.array
        nbytes = array.nbytes
        if subcontext >= Subcontext.SYNCHRONOUS:
            subcontext, send.receipt = (
                subcontext & Subcontext.LOOSE_COLLECTIVE,
                next(self._receipts),
            )
            self._unmatched[send.receipt] = send
        address = send.engine.context.identity, int(subcontext), tag, send.receipt
        head = *address, x.code._value_, x.text, int(x.array_kind)
        is_short = nbytes <= frames.SHORT_BYTES
        if peer == endpoint.rank or (
            is_short and (subcontext & Subcontext.COLLECTIVE or self._borrow(peer, x))
        ):
            endpoint.post(peer, frames.MESSAGE, *head, array.shape, array.tobytes())
            send.leave()
        else:
            data = frames.bytes_of(array)
            message_id = send.message_id = self._message_ids[peer] = self._message_ids[peer] + 1
            self._offers[peer, message_id] = send
            send.withdraw_offer = partial(self._withdraw, peer, message_id)
            is_put_by = len(self._offers) > _MOST_FOLLOWED_UNASKED
            wishes = self._seals, is_put_by or (self._transport.is_polled and nbytes >= _LONG_BYTES)
            endpoint.post(peer, frames.MESSAGE, *head, array.shape, None, message_id, *wishes)
            send.unpushed = [data[at : at + PART_BYTES] for at in range(0, nbytes or 1, PART_BYTES)]
            send.parts_left = len(send.unpushed)
            if not is_put_by:
                self._follow(send)
            elif len(self._offers) <= _MOST_PUSHED_UNASKED:
                self._push(send)

    def _push(self, send: Send) -> None:
        while send.unpushed:
            send.unfollowed.append(
                self._transport.push(send.peer, send.message_id, send.unpushed.pop(0))
            )

    def _follow(self, send: Send) -> None:
        self._push(send)
        then = partial(self._on_pushed, send)
        while send.unfollowed:
            self._transport.follow(send.unfollowed.pop(0), then)

    def _borrow(self, peer: int, x: Buffer) -> bool:
        debt = self._debts[peer] + cost_of(x.array.nbytes)
        if debt > self._credit:
            return False
        self._debts[peer] = debt
        return True

    def _on_pushed(self, send: Send, error: Exception | None) -> None:
        send.parts_done += 1
        send.parts_left -= 1
        if error:
            send.fail_by_library(error)
        elif not send.parts_left and (send.peer, send.message_id) in self._offers:
            del self._offers[send.peer, send.message_id]
            if self._seals:
                self._endpoint.post(send.peer, frames.SEALED, send.message_id)
            send.leave()

    def _withdraw(self, peer: int, message_id: int) -> None:
        if send := self._offers.pop((peer, message_id), None):
            self._follow(send)
            self._endpoint.post(peer, frames.WITHDRAWN, message_id)

    def withdraw_all(self) -> None:
        for peer, message_id in list(self._offers):
            self._withdraw(peer, message_id)

    def _on_accepted(self, peer: int, message_id: int) -> None:
        if send := self._offers.get((peer, message_id)):
            send.parts_done += 1
            self._endpoint.flowing.add(send)
            self._follow(send)
            self._endpoint.wake_progress_thread()

    def _on_matched(self, _: int, receipt: int) -> None:
        if send := self._unmatched.pop(receipt, None):
            send.receipt = 0
            if send.has_left:
                send.leave()

    def _on_declined(self, peer: int, message_id: int, cause: str) -> None:
        if send := self._offers.get((peer, message_id)):
            send.fail_by_loss(peer, frames.Departure(cause, is_orderly=True))

    def _on_credit(self, peer: int, nbytes: int) -> None:
        self._debts[peer] -= nbytes
