"""The thread that keeps a transport moving while the program computes, and sees it to its end.

A rank that is done says goodbye, and stays until all have: the libraries close together, and what
it has sent may still be on its way. After a failure it stays only for a grace period.
"""

import contextlib
import math
import os
import signal
import sys
import time
from collections import deque
from collections.abc import Iterator
from typing import NoReturn

from rankmesh import errors
from rankmesh._native import Link
from rankmesh.diagnostics.threads import ServiceThread
from rankmesh.diagnostics.wording import name_ranks
from rankmesh.engines.network import frames, progress_threads
from rankmesh.engines.network.context import Context
from rankmesh.engines.network.context_table import ContextTable
from rankmesh.engines.network.endpoint import Endpoint
from rankmesh.engines.network.frames import Departure
from rankmesh.engines.shm import notes
from rankmesh.engines.shm.job import flush_output
from rankmesh.settings import GRACE_SECONDS

_IDLE_NAP = 0.02
_BUSY_NAP = 0.0005
_TIME_FOR_LAST_FRAMES = 0.2
_LEAST_TIME_TO_ANSWER = 300.0  # A healthy peer cannot answer while its program holds the GIL.


class ProgressThread:
    def __init__(self, endpoint: Endpoint, contexts: ContextTable, ends_job: bool) -> None:
        self._thread = ServiceThread(target=self._run, name="rankmesh-progress", daemon=True)
        self._endpoint, self._contexts = endpoint, contexts
        self.transport = endpoint.transport
        self.job = endpoint.job
        self._ends_job = ends_job
        self._link = endpoint.link
        # Unlike a set under a lock, a finalizer that interrupts its own thread may add to this.
        self._released: deque[Context] = deque()
        self._losses: deque[int] = deque()
        self._closing: set[Context] = set()
        self._unanswered: set[int] = set()
        self._answers_due = self._give_up_at = self._stop_at = math.inf
        self._culprit = ""
        self._code = 0
        self._is_closed = False
        endpoint.handlers |= {
            frames.GOODBYE: self._on_goodbye,
            frames.NOTED: self._on_noted,
            frames.ABORT: self._on_abort,
        }

    def let_go(self, context: Context) -> None:
        """Closes it once nothing is pending."""
        self._released.append(context)
        self._link.wake()

    def start(self) -> None:
        """Called once the first communicator exists. The thread ends when the last has gone."""
        self.transport.listen(self.job.process, self._note_loss)
        self.job.abort_elsewhere = self.abort
        progress_threads.append(self)
        self._thread.start()

    def _note_loss(self, peer: int) -> None:
        self._losses.append(peer)
        self._link.wake()

    def _run(self) -> None:
        # A signal that came to this thread would not wake the main one.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        endpoint, contexts = self._endpoint, self._contexts
        nap = 0.0
        while not (contexts.has_closed_all and len(contexts.endings) == len(self.transport.peers)):
            losses = [self._losses.popleft() for _ in range(len(self._losses))]
            news = self._link.serve(self.job.process, 0 if losses else nap)
            with endpoint.lock:
                for sender, text in news:
                    with self._guarded():
                        self._hear(sender, text)
                for peer in losses:  # After what they sent before.
                    self._on_loss(peer)
                with self._guarded():
                    nap = _BUSY_NAP if self._do_chores() and not endpoint.waiters else _IDLE_NAP
            if time.monotonic() >= self._stop_at:
                self._stop()
        with endpoint.lock:
            self._is_closed = True
            self._expect_answers()
        self.job.watch.disconnect()
        self.transport.close(self.job.process)
        self.transport.helpers.dismiss()
        contexts.clear()
        progress_threads.remove(self)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._contexts.revoke_all(error)

    def _hear(self, sender: int, text: bytes) -> None:
        if sender == Link.OWN_SPAN:
            self._contexts.on_span_change(int(text))
        elif sender == Link.LIBRARY:
            raise errors.Error(text.decode(errors="replace"))
        else:
            self._endpoint.on_frame(sender, text)

    def _do_chores(self) -> bool:
        is_busy = self.transport.poll()
        self._contexts.pass_on_breakages()
        while self._released:
            self._closing.add(self._released.popleft())
        for context in list(self._closing):
            if context.pending or (context.span and not context.span.is_closed):
                continue
            self._closing.remove(context)
            if not context.is_closed:
                self._contexts.close(context)
                self._contexts.open_count -= 1
        if not self._contexts.open_count and not self._ends_job:
            self.say_goodbye("has left the job", 0)
        return is_busy

    def say_goodbye(self, cause: str, code: int) -> None:
        """A `code` other than 0 is a failure."""
        endpoint, now = self._endpoint, time.monotonic()
        with endpoint.lock:
            if self._contexts.has_closed_all:
                return
            endpoint.cause_of_leaving = cause = cause[: frames.MOST_TEXT]
            for peer in self.transport.peers if code else ():
                endpoint.post(peer, frames.GOODBYE, cause, False)
            for context in self._contexts.all():
                if not context.is_closed:
                    self._contexts.close(context)
            for peer in () if code else self.transport.peers:
                endpoint.post(peer, frames.GOODBYE, cause, True)
            self._contexts.has_closed_all = True
            self._expect_answers()
            self._unanswered -= self._contexts.endings.keys()
            if code:
                self._code = code
                # The peers stop first, so that nothing arrives while this process comes apart.
                self._give_up_at = min(self._give_up_at, now + GRACE_SECONDS + 0.5)
        self._link.wake()

    def _expect_answers(self) -> None:
        self._unanswered = set(self.transport.peers)
        self._answers_due = time.monotonic() + max(
            self._endpoint.settings.timeout or math.inf, _LEAST_TIME_TO_ANSWER
        )

    def see_out(self) -> None:
        """The process is exiting, and has said goodbye."""
        try:
            while self._thread.is_alive() and time.monotonic() < self._deadline():
                self._thread.join(_IDLE_NAP)
            if self._thread.is_alive():
                self._desert()
        except KeyboardInterrupt:
            self.transport.abort(128 + signal.SIGINT)

    def _on_noted(self, peer: int) -> None:
        self._unanswered.discard(peer)

    def _on_goodbye(self, peer: int, cause: str, is_orderly: bool) -> None:
        self._endpoint.post(peer, frames.NOTED)
        self._record_ending(peer, Departure(cause, is_orderly))

    def _on_loss(self, peer: int) -> None:
        self._unanswered.discard(peer)
        cause = self.job.fate_of(peer) or notes.VANISHED
        self._record_ending(peer, Departure(cause, is_orderly=False))

    def _record_ending(self, peer: int, ending: Departure) -> None:
        if peer in self._contexts.endings:
            return
        self._contexts.endings[peer] = ending
        self._unanswered.discard(peer)
        if not (ending.is_orderly or self._culprit or self.transport.tolerates_losses):
            self._culprit = f"rank {peer} {ending.cause}"
            self._give_up_at = min(self._give_up_at, time.monotonic() + GRACE_SECONDS + 0.5)
            if self._ends_job:
                self._stop_at = time.monotonic() + GRACE_SECONDS
        self._link.wake()
        for context in self._contexts.all():
            context.note_departure(peer)

    def _deadline(self) -> float:
        """A failed rank makes way for those that go on. The last one stays, to give its code."""
        is_outlived = len(self._contexts.endings) < len(self.transport.peers)
        if self._code and self.transport.tolerates_losses and is_outlived and not self._unanswered:
            return 0
        return min(self._give_up_at, self._answers_due if self._unanswered else math.inf)

    def _stop(self) -> None:
        if not self._contexts.has_closed_all:
            self._complain(f"stopped rank {self.transport.rank}, because {self._culprit}")
            self.transport.abort(1)
        self._stop_at = math.inf

    def _desert(self) -> None:
        if not (self._code or self._culprit):
            silent = name_ranks(self._unanswered)
            self._complain(
                f"rank {self.transport.rank} has finished, and has no answer from {silent}"
            )
        self.transport.desert(self._code or 1)

    def _complain(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):
            print(f"rankmesh: {text}\n", end="", file=sys.stderr)
        flush_output()

    def abort(self, code: int) -> None:
        if self._is_closed:
            return
        if not self.transport.aborts_all:
            with self.transport.lock:
                for peer in self.transport.peers:
                    self._endpoint.post(peer, frames.ABORT, code)
            time.sleep(_TIME_FOR_LAST_FRAMES)
        self.transport.abort(code)

    def _on_abort(self, peer: int, code: int) -> NoReturn:
        flush_output()
        os._exit(code)
