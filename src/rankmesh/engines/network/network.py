"""This process's membership of a world that a link joins, and its waiting for that link."""

import os
import pickle
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from rankmesh._native import Operation
from rankmesh.diagnostics.failures import FREED, Breakage
from rankmesh.diagnostics.wording import name_error
from rankmesh.engines.contract import Transfer
from rankmesh.engines.network import frames
from rankmesh.engines.network.courier import Courier
from rankmesh.engines.network.frames import Departure
from rankmesh.engines.network.inbox import Inbox
from rankmesh.engines.network.link import Link
from rankmesh.engines.network.mailbox import Mailbox
from rankmesh.engines.network.outbox import Outbox
from rankmesh.engines.network.transfers import NetworkTransfer
from rankmesh.engines.shm import notes
from rankmesh.engines.shm.job import Job
from rankmesh.engines.shm.transfer import native_operations
from rankmesh.settings import Settings

_LONGEST_NAP = 0.002  # Between two polls of a long wait.
_SHORTEST_NAP = 20e-6


class Network:
    def __init__(
        self,
        link: Link,
        job: Job,
        hosts: Sequence[int],
        settings: Settings,
        *,
        any_timeout: bool,
        ends_job: bool,
    ) -> None:
        """`hosts` has a number for each rank's host. With `ends_job`, one failure ends all."""
        self.link = link
        self.lock = link.lock
        process = job.process
        link.yield_seconds = lambda: process.yield_seconds
        self.job = job
        self.hosts = hosts
        self.settings = settings
        self.any_timeout = any_timeout
        self.is_two_level = settings.engine is None
        self.name = f"shm+{link.name}" if self.is_two_level else link.name
        self.mailboxes: dict[bytes, Mailbox] = {}
        self.endings: dict[int, Departure] = {}
        self.cause_of_leaving = FREED
        self.makers = threading.Semaphore(settings.streams)
        if not self.is_two_level:  # What is in flight between two ranks of a host cannot be seen.
            job.watch.detects_deadlock = False
        self.outbox = Outbox(self)
        self.inbox = Inbox(self)
        self.courier = Courier(self, ends_job)
        self.waiters = 0
        # What both ends are at work on, so that a polled link should be polled hard.
        self.flowing: set[NetworkTransfer] = set()
        self.ring = job.process.nudge  # Wakes the threads in `wait`.
        self._handlers: dict[int, Callable[..., None]] = {
            frames.MESSAGE: self.inbox.on_message,
            frames.ACCEPTED: self.outbox.on_accepted,
            frames.MATCHED: self.outbox.on_matched,
            frames.DECLINED: self.outbox.on_declined,
            frames.WITHDRAWN: self.inbox.on_withdrawn,
            frames.SEALED: self.inbox.on_sealed,
            frames.CREDIT: self.outbox.on_credit,
            frames.LEFT: self._on_left,
            frames.BROKEN: self._on_broken,
            frames.GOODBYE: self._on_goodbye,
            frames.NOTED: self.courier.on_noted,
            frames.ABORT: self.courier.on_abort,
        }

    def start(self) -> None:
        """Once the first communicator is there; the courier leaves when the last has gone."""
        self.link.listen(self._on_frame, self._on_loss, self.break_all)
        self.job.abort_elsewhere = self.courier.abort
        self.courier.start()

    def post(self, peer: int, kind: int, *arguments: object) -> None:
        self.link.post(peer, pickle.dumps((kind, self.link.rank, arguments)))

    def _on_frame(self, data: Any) -> None:
        kind, peer, arguments = pickle.loads(data)
        self._handlers[kind](peer, *arguments)

    def break_all(self, error: BaseException) -> None:
        """After Ctrl-C, say, has cut bookkeeping short, a message may be lost unnoticed."""
        cause = f"was stopped by {name_error(error)} in the middle of its traffic"
        for mailbox in list(self.mailboxes.values()):
            self.poison(mailbox, Breakage(text=cause, rank=self.link.rank, cause=cause))

    def mailbox_of(self, identity: bytes) -> Mailbox:
        mailbox = self.mailboxes.get(identity)
        if mailbox is None:
            mailbox = self.mailboxes[identity] = Mailbox(identity, self.endings)
            if self.courier.has_said_goodbye:
                self._shut(mailbox)
        return mailbox

    def open(self, identity: bytes, members: Sequence[int]) -> Mailbox:
        with self.lock:
            mailbox = self.mailbox_of(identity)
            mailbox.others = [member for member in members if member != self.link.rank]
            self.courier.open_mailboxes += 1
            return mailbox

    def poison(self, mailbox: Mailbox, note: Breakage) -> None:
        with self.lock:
            if not mailbox.breakage:
                for peer in mailbox.others or ():
                    self.post(peer, frames.BROKEN, mailbox.identity, frames.abridged(note))
                mailbox.break_with(note)

    def close(self, mailbox: Mailbox) -> None:
        if mailbox.is_closed:
            return
        note = mailbox.breakage
        self._shut(mailbox)
        for peer in mailbox.others or ():
            if note:  # The peer may not have heard yet, and would blame this rank for leaving.
                self.post(peer, frames.BROKEN, mailbox.identity, frames.abridged(note))
            self.post(peer, frames.LEFT, mailbox.identity, mailbox.turns, self.cause_of_leaving)
        for message in mailbox.queue.items():
            mailbox.queue.discard(message)
            self.inbox.drop(message)
        self._forget_if_deserted(mailbox)

    def _shut(self, mailbox: Mailbox) -> None:
        mailbox.is_closed = True
        mailbox.breakage = Breakage(rank=self.link.rank, cause=self.cause_of_leaving)

    def _forget_if_deserted(self, mailbox: Mailbox) -> None:
        others = mailbox.others
        if mailbox.is_closed and others is not None and len(mailbox.departures) >= len(others):
            del self.mailboxes[mailbox.identity]
            mailbox.on_desertion()
            if mailbox.library:
                mailbox.library.close()

    def _on_left(self, peer: int, identity: bytes, turns: int, cause: str) -> None:
        mailbox = self.mailbox_of(identity)
        mailbox.departures[peer] = Departure(cause, True, turns)
        if not mailbox.is_closed:
            mailbox.review()
        self._forget_if_deserted(mailbox)

    def _on_broken(self, peer: int, identity: bytes, note: Breakage) -> None:
        self.mailbox_of(identity).break_with(note)

    def _on_goodbye(self, peer: int, cause: str, is_orderly: bool) -> None:
        self.post(peer, frames.NOTED)
        self._record_ending(peer, Departure(cause, is_orderly))

    def _on_loss(self, peer: int) -> None:
        self.courier.on_noted(peer)
        cause = self.job.fate_of(peer) or notes.VANISHED
        self._record_ending(peer, Departure(cause, is_orderly=False))

    def _record_ending(self, peer: int, ending: Departure) -> None:
        if peer not in self.endings:
            self.endings[peer] = ending
            self.courier.on_ending(peer, ending)
            for mailbox in list(self.mailboxes.values()):
                if not mailbox.is_closed:
                    mailbox.review()

    def wait(self, leaves: Sequence[Transfer[Any]], seconds: float, eager: bool) -> None:
        operations = native_operations(leaves)
        if operations is not None:
            self.waiters += 1
            try:
                self._wait(leaves, operations, seconds, eager)
            finally:
                self.waiters -= 1

    def _wait(
        self, leaves: Sequence[Transfer[Any]], native: list[Operation], seconds: float, eager: bool
    ) -> None:
        """It sleeps in the native wait, which keeps shared memory moving too."""
        link, inbox, process = self.link, self.inbox, self.job.process
        began, is_idle = time.monotonic(), eager
        while True:
            rings = process.nudges
            with self.lock:
                link.poll()
                if inbox.unasked:
                    inbox.take_in()
            waited = time.monotonic() - began
            for leaf in leaves:
                if leaf.done():
                    if is_idle and link.is_polled:
                        process.note_wait(waited)
                    return
            left, is_fresh = max(seconds - waited, 0), eager and waited < process.yield_seconds
            is_flowing = bool(self.flowing or inbox.pulling)
            is_idle = is_idle and not is_flowing
            is_urgent = link.is_polled and (is_fresh or is_flowing)
            if is_urgent and not native and left:
                os.sched_yield()
                if not is_fresh:
                    process.wait_any([], 0, False)
                continue
            nap = _LONGEST_NAP if link.is_polled or inbox.unasked else left
            if link.is_polled and eager:  # A short wait should not be made much longer.
                nap = min(nap, 2 * waited)
            nap = min(_SHORTEST_NAP if is_urgent else nap, left)
            process.wait_any(native, nap, is_fresh and bool(native), rings)
            if not left:
                if is_idle and link.is_polled and waited >= _LONGEST_NAP:
                    process.note_wait(waited)
                return
