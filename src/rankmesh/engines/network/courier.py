"""The thread that keeps a link moving while the program computes, and sees it to its end.

A rank that is done says goodbye, and stays until all have: the libraries close together, and what
it has sent may still be on its way. After a failure it stays only for a grace period.
"""

import contextlib
import math
import os
import queue
import signal
import sys
import time
from typing import TYPE_CHECKING, NoReturn

from rankmesh.diagnostics.threads import ServiceThread
from rankmesh.diagnostics.wording import name_ranks
from rankmesh.engines.network import couriers, frames
from rankmesh.engines.network.frames import Departure
from rankmesh.engines.network.mailbox import Mailbox
from rankmesh.engines.shm.job import flush_output
from rankmesh.settings import GRACE_SECONDS

if TYPE_CHECKING:
    from rankmesh.engines.network.network import Network

_IDLE_NAP = 0.02
_BUSY_NAP = 0.0005
_TIME_FOR_LAST_FRAMES = 0.2
_LEAST_TIME_TO_ANSWER = 300.0  # A healthy peer cannot answer while its program holds the GIL.


class Courier:
    def __init__(self, network: "Network", ends_job: bool) -> None:
        self._thread = ServiceThread(target=self._run, name="rankmesh-courier", daemon=True)
        self._network = network
        self.link = network.link
        self.job = network.job
        self._ends_job = ends_job
        # Unlike a lock or an event, this may be used by a finalizer that interrupts its own thread.
        self._calls: queue.SimpleQueue[Mailbox | None] = queue.SimpleQueue()
        self._closing: set[Mailbox] = set()
        self.open_mailboxes = 0
        self.has_said_goodbye = False
        self._unanswered: set[int] = set()
        self._answers_due = self._give_up_at = self._stop_at = math.inf
        self._culprit = ""
        self._code = 0
        self._is_closed = False

    def wake(self) -> None:
        if self.link.is_polled and self._calls.empty():
            self._calls.put(None)

    def let_go(self, mailbox: Mailbox) -> None:
        """Closes it once nothing is pending."""
        self._calls.put(mailbox)

    def start(self) -> None:
        couriers.append(self)
        self._thread.start()

    def _run(self) -> None:
        # A signal that came to this thread would not wake the main one.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        network = self._network
        while not (self.has_said_goodbye and len(network.endings) == len(self.link.peers)):
            is_busy = False
            with network.lock:
                try:
                    is_busy = self._do_chores()
                except Exception as error:
                    network.break_all(error)
            if time.monotonic() >= self._stop_at:
                self._stop()
            self._sleep(_BUSY_NAP if is_busy and not network.waiters else _IDLE_NAP)
        with network.lock:
            self._is_closed = True
            self._expect_answers()
        self.link.close()
        self.link.helpers.dismiss()
        network.mailboxes.clear()
        couriers.remove(self)

    def _sleep(self, seconds: float) -> None:
        with contextlib.suppress(queue.Empty):
            mailbox = self._calls.get(timeout=seconds)
            while True:
                if mailbox:
                    self._closing.add(mailbox)
                mailbox = self._calls.get_nowait()

    def _do_chores(self) -> bool:
        network = self._network
        is_busy = self.link.poll()
        if network.inbox.unasked and network.job.watch.is_waiting:
            network.inbox.take_in()
        for mailbox in [each for each in self._closing if not each.pending]:
            self._closing.remove(mailbox)
            if not mailbox.is_closed:
                network.close(mailbox)
                self.open_mailboxes -= 1
        if not self.open_mailboxes and not self._ends_job:
            self.say_goodbye("has left the job", 0)
        return is_busy

    def say_goodbye(self, cause: str, code: int) -> None:
        """A `code` other than 0 is a failure."""
        network, now = self._network, time.monotonic()
        with network.lock:
            if self.has_said_goodbye:
                return
            network.cause_of_leaving = cause = cause[: frames.MOST_TEXT]
            for peer in self.link.peers if code else ():
                network.post(peer, frames.GOODBYE, cause, False)
            network.outbox.withdraw_all()
            for mailbox in list(network.mailboxes.values()):
                network.close(mailbox)
            for peer in () if code else self.link.peers:
                network.post(peer, frames.GOODBYE, cause, True)
            self.has_said_goodbye = True
            self._expect_answers()
            self._unanswered -= network.endings.keys()
            if code:
                self._code = code
                # The peers stop first, so that nothing arrives while this process comes apart.
                self._give_up_at = min(self._give_up_at, now + GRACE_SECONDS + 0.5)
        self._calls.put(None)

    def _expect_answers(self) -> None:
        self._unanswered = set(self.link.peers)
        self._answers_due = time.monotonic() + max(
            self._network.settings.timeout or math.inf, _LEAST_TIME_TO_ANSWER
        )

    def see_out(self) -> None:
        """The process is exiting, and has said goodbye."""
        try:
            while self._thread.is_alive() and time.monotonic() < self._deadline():
                self._thread.join(_IDLE_NAP)
            if self._thread.is_alive():
                self._desert()
        except KeyboardInterrupt:
            self.link.abort(128 + signal.SIGINT)

    def on_noted(self, peer: int) -> None:
        self._unanswered.discard(peer)

    def on_ending(self, peer: int, ending: Departure) -> None:
        self._unanswered.discard(peer)
        if not ending.is_orderly and not self._culprit:
            self._culprit = f"rank {peer} {ending.cause}"
            self._give_up_at = min(self._give_up_at, time.monotonic() + GRACE_SECONDS + 0.5)
            if self._ends_job:
                self._stop_at = time.monotonic() + GRACE_SECONDS
        self._calls.put(None)

    def _deadline(self) -> float:
        return min(self._give_up_at, self._answers_due if self._unanswered else math.inf)

    def _stop(self) -> None:
        if not self.has_said_goodbye:
            self._complain(f"stopped rank {self.link.rank}, because {self._culprit}")
            self.link.abort(1)
        self._stop_at = math.inf

    def _desert(self) -> None:
        if not (self._code or self._culprit):
            silent = name_ranks(self._unanswered)
            self._complain(f"rank {self.link.rank} has finished, and has no answer from {silent}")
        self.link.desert(self._code or 1)

    def _complain(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):
            print(f"rankmesh: {text}\n", end="", file=sys.stderr)
        flush_output()

    def abort(self, code: int) -> None:
        if self._is_closed:
            return
        if not self.link.aborts_all:
            with self.link.lock:
                for peer in self.link.peers:
                    self._network.post(peer, frames.ABORT, code)
            time.sleep(_TIME_FOR_LAST_FRAMES)
        self.link.abort(code)

    def on_abort(self, peer: int, code: int) -> NoReturn:
        flush_output()
        os._exit(code)
