"""Puts together the parts that serve one world on a transport, and waits on them."""

import os
import threading
import time
from collections.abc import Sequence
from typing import Any

from rankmesh._native import Operation
from rankmesh.engines.contract import Transfer
from rankmesh.engines.network.context_table import ContextTable
from rankmesh.engines.network.deadlocks import DeadlockSearch
from rankmesh.engines.network.endpoint import Endpoint
from rankmesh.engines.network.progress import ProgressThread
from rankmesh.engines.network.status import RemoteStatus
from rankmesh.engines.network.transports.base import Transport
from rankmesh.engines.shm.job import Job
from rankmesh.engines.shm.transfer import native_operations

_NAP = 0.002  # Between two polls of a long wait.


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
        self.job = job
        self.hosts = hosts = tuple(hosts)
        self.settings = settings = job.settings
        self.any_timeout = any_timeout
        self.is_hierarchical = settings.engine is None
        self.name = f"shm+{transport.name}" if self.is_hierarchical else transport.name
        self.makers = threading.Semaphore(settings.streams)
        self.endpoint = endpoint = Endpoint(transport, job)
        self.contexts = ContextTable(endpoint)
        self.progress_thread = ProgressThread(endpoint, self.contexts, ends_job)
        job.watch.count_frames = endpoint.link.count_frames
        job.watch.search_all_hosts = DeadlockSearch(endpoint, hosts).advance
        job.watch.ask_elsewhere = RemoteStatus(endpoint, self.contexts, hosts).ask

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
        """The native wait keeps all else moving, but only Python can test the library's calls."""
        transport, process = self.transport, self.job.process
        began = time.monotonic()
        while True:
            nudges = process.nudges
            with self.lock:
                is_testing = transport.poll()
            if any(leaf.done() for leaf in leaves):
                return
            waited = time.monotonic() - began
            left = max(seconds - waited, 0)
            if not is_testing or not left:
                process.wait_any(native, left, eager, nudges)
                return
            is_urgent = self.endpoint.flowing or (eager and waited < process.poll_seconds)
            if is_urgent:
                os.sched_yield()
            process.wait_any(native, 0 if is_urgent else min(_NAP, left), False, nudges)
