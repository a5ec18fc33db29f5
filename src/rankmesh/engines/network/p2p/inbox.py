"""Matching messages with receives, and pulling those that were offered."""

from __future__ import annotations

import heapq
import math
import time
from collections import Counter, OrderedDict, defaultdict
from functools import lru_cache, partial

import numpy as np

from rankmesh._native import Dtype
from rankmesh.buffers.buffer import ArraySpec, fill_start
from rankmesh.buffers.dtypes import Array
from rankmesh.diagnostics import failures
from rankmesh.engines.contract import Arrival, Subcontext
from rankmesh.engines.network import frames
from rankmesh.engines.network.context import Context
from rankmesh.engines.network.context_table import ContextTable
from rankmesh.engines.network.endpoint import Endpoint
from rankmesh.engines.network.p2p.credit import cost_of, credit_of
from rankmesh.engines.network.p2p.messages import Message, Receive
from rankmesh.engines.network.transports.base import PART_BYTES

# A receive that is posted within this time spares the copy that taking its message in would cost.
_PULL_DELAY = 0.0005
# Of the parts from one peer. Each costs a thread, or a test in each poll.
_MOST_PULLING = 64


@lru_cache(maxsize=256)
def _read_spec(
    code: int, text: bytes, array_kind: int, shape: tuple[int, ...]
) -> tuple[ArraySpec, int]:
    spec = ArraySpec(Dtype(code), text, array_kind, shape)
    return spec, math.prod(shape) * spec.dtype.itemsize


class Inbox:
    def __init__(self, endpoint: Endpoint, contexts: ContextTable) -> None:
        self._endpoint = endpoint
        self._transport = endpoint.transport
        self._contexts = contexts
        self._offers: dict[tuple[int, int], Message] = {}  # Until they are here or withdrawn.
        self.unasked: dict[Message, None] = {}  # Offers that no receive has matched.
        self._fresh: OrderedDict[Message, None] = OrderedDict()  # Those younger than _PULL_DELAY.
        # The older ones, as a heap of size, message id and sender. Some may have matched since.
        self._due: list[tuple[int, int, int]] = []
        self.pulling = 0
        self._pulling_from: Counter[int] = Counter()
        # By peer, the messages that wait their turn to be pulled, with their parts.
        self._postponed: defaultdict[int, OrderedDict[Message, list[Array]]]
        self._postponed = defaultdict(OrderedDict)
        self._held = 0
        self._repaid: Counter[int] = Counter()
        self._credit = credit_of(endpoint)
        endpoint.handlers |= {
            frames.MESSAGE: self._on_message,
            frames.WITHDRAWN: self._on_withdrawn,
            frames.SEALED: self._on_sealed,
        }

    def post(self, receive: Receive) -> None:
        context = receive.engine.context
        message = context.queue.find(receive.address)
        if message is None:
            context.receives.append(receive)
        elif self._match(receive, message):
            context.queue.discard(message)

    def _on_message(
        self,
        peer: int,
        identity: bytes,
        subcontext: int,
        tag: int,
        receipt: int,
        code: int,
        text: bytes,
        array_kind: int,
        shape: tuple[int, ...],
        data: bytes | None,
        message_id: int = 0,
        has_seal: bool = False,
        wants_acceptance: bool = False,
    ) -> None:
        context = self._contexts.find(identity)
        spec, nbytes = _read_spec(code, text, array_kind, shape)
        message = Message(context, peer, subcontext, tag, spec, nbytes)
        message.receipt = receipt
        if data is None:
            message.message_id = message_id
            message.missing = len(range(0, message.nbytes or 1, PART_BYTES))
            message.awaits_seal, message.wants_acceptance = has_seal, wants_acceptance
            self._offers[peer, message_id] = message
        else:
            message.array = np.ndarray(shape, spec.dtype, data)
        if context.is_closed:
            self._drop(message)
            return
        while receive := context.receives.find(message.address):
            context.receives.discard(receive)
            if self._match(receive, message):
                return
        context.queue.append(message)
        if not subcontext & Subcontext.COLLECTIVE and data is None:
            message.since = time.monotonic()
            self.unasked[message] = self._fresh[message] = None
            self._endpoint.wake_waiters()
        elif not subcontext & Subcontext.COLLECTIVE:
            self._hold(message)

    def _match(self, receive: Receive, message: Message) -> bool:
        """Whether the receive takes the message. Either way, it waits for no other."""
        if receive.claim and not receive.claim():
            receive.finish(Arrival())
        elif receive.peek:
            source = receive.engine.rank_of[message.peer]
            receive.finish(Arrival(None, message.spec, source, message.tag))
        elif not (
            (fits := receive.fits(message.spec, message.nbytes))
            or receive.subcontext & Subcontext.LOOSE
        ):
            receive.finish(receive.message_mismatch(message))
        else:
            receive.refusal = None if fits else receive.message_mismatch(message)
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
            is_direct = is_direct and self._endpoint.settings.timeout is None
            self._pull(message, out.array if out and is_direct else None)
            message.is_in_out = is_direct
        if message.receipt:
            self._endpoint.post(message.peer, frames.MATCHED, message.receipt)
        self._release(message)
        message.place = message.context.messages_taken = message.context.messages_taken + 1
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
        elif not message.message_id:
            array = array.copy()  # The frame's bytes are read-only.
        source = receive.engine.rank_of[message.peer]
        receive.finish(Arrival(array, message.spec, source, message.tag))

    def _pull(self, message: Message, array: Array | None) -> None:
        spec = message.spec
        message.array = np.empty(spec.shape, spec.dtype) if array is None else array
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
            self._endpoint.post(message.peer, frames.ACCEPTED, message.message_id)

    def _pull_parts(self, message: Message, parts: list[Array]) -> None:
        self.pulling += len(parts)
        self._pulling_from[message.peer] += len(parts)
        then = partial(self._on_pulled, message)
        for part in parts:
            self._transport.follow(
                self._transport.pull(message.peer, message.message_id, part), then
            )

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

    def _on_sealed(self, peer: int, message_id: int) -> None:
        if message := self._offers.get((peer, message_id)):
            message.awaits_seal = False
            self._settle(message)

    def _settle(self, message: Message) -> None:
        receive, context = message.receive, message.context
        if receive:
            receive.parts_done += 1
        if message.missing or message.awaits_seal:
            return
        self._offers.pop((message.peer, message.message_id), None)
        message.receive = None
        if not receive or receive.done():
            return
        if not message.is_withdrawn:
            self._deliver(receive, message)
        elif not (receive.claim or context.receives) and message.place == context.messages_taken:
            receive.message = None
            self.post(receive)
            receive.review()
        else:  # A later receive has, or would get, the message that is now due to this one.
            cause = "gave up a send in the middle of its message"
            receive.fail_by_loss(message.peer, frames.Departure(cause, is_orderly=False))

    def _on_withdrawn(self, peer: int, message_id: int) -> None:
        message = self._offers.pop((peer, message_id), None)
        if message is None:
            return
        message.context.queue.discard(message)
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
        limit, now, due = self._endpoint.settings.unexpected_bytes, time.monotonic(), self._due
        while self._fresh and now - next(iter(self._fresh)).since >= _PULL_DELAY:
            aged = self._fresh.popitem(last=False)[0]
            heapq.heappush(due, (aged.nbytes, aged.message_id, aged.peer))
        while due and self._held + cost_of(due[0][0]) <= limit:
            _, message_id, peer = due[0]
            if (message := self._offers.get((peer, message_id))) and message in self.unasked:
                try:
                    self._pull(message, None)
                except MemoryError:
                    return
                self._hold(message)
            heapq.heappop(due)
        if len(due) > 2 * len(self.unasked):
            aged_ones = (each for each in self.unasked if each not in self._fresh)
            due[:] = sorted((each.nbytes, each.message_id, each.peer) for each in aged_ones)

    def _unlist(self, message: Message) -> None:
        self.unasked.pop(message, None)
        self._fresh.pop(message, None)

    def drop_all(self, context: Context) -> None:
        """The messages of a communicator that has been let go."""
        for message in context.queue.items():
            context.queue.discard(message)
            self._drop(message)

    def _drop(self, message: Message) -> None:
        self._release(message)
        if message.array is None:
            cause = self._endpoint.cause_of_leaving
            self._endpoint.post(message.peer, frames.DECLINED, message.message_id, cause)

    def _hold(self, message: Message) -> None:
        message.held = cost_of(message.nbytes)
        self._held += message.held

    def _release(self, message: Message) -> None:
        self._held -= message.held
        message.held = 0
        if message.message_id:
            self._unlist(message)
        peer = message.peer
        if (
            not message.message_id
            and not message.subcontext & Subcontext.COLLECTIVE
            and peer != self._transport.rank
        ):
            self._repaid[peer] += cost_of(message.nbytes)
            if 2 * self._repaid[peer] >= self._credit:
                self._endpoint.post(peer, frames.CREDIT, self._repaid.pop(peer))
