"""Puts together the parts that serve one world on a transport, and waits on them."""

import os
import threading
import time
from collections.abc import Sequence
from typing import Any

from rankmesh._native import Operation
from rankmesh.engines.contract import Transfer
from rankmesh.engines.network.context_table import ContextTable
from rankmesh.engines.network.endpoint import Endpoint
from rankmesh.engines.network.p2p.inbox import Inbox
from rankmesh.engines.network.p2p.outbox import Outbox
from rankmesh.engines.network.progress import ProgressThread
from rankmesh.engines.network.transports.base import Transport
from rankmesh.engines.shm.job import Job
from rankmesh.engines.shm.transfer import native_operations

_LONGEST_NAP = 0.002  # Between two polls of a long wait.
_SHORTEST_NAP = 20e-6


class Network:
    def __init__(
        self,
        transport: Transport,
        job: Job,
        hosts: Sequence[int],
        *,
        any_timeout: bool,
        ends_job: bool,
    ) -> None:
        """`hosts` has a number for each rank's host. With `ends_job`, one failure ends all."""
        self.transport = transport
        self.lock = transport.lock
        process = job.process
        transport.poll_seconds = lambda: process.poll_seconds
        self.job = job
        self.hosts = hosts
        self.settings = settings = job.settings
        self.any_timeout = any_timeout
        self.is_hierarchical = settings.engine is None
        self.name = f"shm+{transport.name}" if self.is_hierarchical else transport.name
        self.makers = threading.Semaphore(settings.streams)
        if not self.is_hierarchical:  # The deadlock watch then cannot see a host's messages.
            job.watch.detects_deadlock = False
        self.endpoint = Endpoint(transport, job)
        self.contexts = ContextTable(self.endpoint)
        self.outbox = Outbox(self.endpoint)
        self.inbox = Inbox(self.endpoint, self.contexts)
        self.progress_thread = ProgressThread(
            self.endpoint, self.contexts, self.inbox, self.outbox, ends_job
        )

    def wait(self, leaves: Sequence[Transfer[Any]], seconds: float, eager: bool) -> None:
        operations = native_operations(leaves)
        if operations is not None:
            self.endpoint.waiters += 1
            try:
                self._wait(leaves, operations, seconds, eager)
            finally:
                self.endpoint.waiters -= 1

    def _wait(
        self, leaves: Sequence[Transfer[Any]], native: list[Operation], seconds: float, eager: bool
    ) -> None:
        """It sleeps in the native wait, which keeps shared memory moving too."""
        transport, inbox, process = self.transport, self.inbox, self.job.process
        began, is_idle = time.monotonic(), eager
        while True:
            nudges = process.nudges
            with self.lock:
                transport.poll()
                if inbox.unasked:
                    inbox.take_in()
            waited = time.monotonic() - began
            for leaf in leaves:
                if leaf.done():
                    if is_idle and transport.is_polled:
                        process.note_wait(waited)
                    return
            left, is_fresh = max(seconds - waited, 0), eager and waited < process.poll_seconds
            is_flowing = bool(self.endpoint.flowing or inbox.pulling)
            is_idle = is_idle and not is_flowing
            is_urgent = transport.is_polled and (is_fresh or is_flowing)
            if is_urgent and not native and left:
                os.sched_yield()
                if not is_fresh:
                    process.wait_any([], 0, False)
                continue
            nap = _LONGEST_NAP if transport.is_polled or inbox.unasked else left
            if transport.is_polled and eager:  # A short wait should not be made much longer.
                nap = min(nap, 2 * waited)
            nap = min(_SHORTEST_NAP if is_urgent else nap, left)
            process.wait_any(native, nap, is_fresh and bool(native), nudges)
            if not left:
                if is_idle and transport.is_polled and waited >= _LONGEST_NAP:
                    process.note_wait(waited)
                return
