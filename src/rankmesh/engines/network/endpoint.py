"""This process's end of a transport: frames in and out, and waking the threads that wait on it."""

import pickle
import queue
from collections.abc import Callable
from typing import Any

from rankmesh.diagnostics.failures import FREED
from rankmesh.engines.contract import Transfer
from rankmesh.engines.network.transports.base import Transport
from rankmesh.engines.shm.job import Job


class Endpoint:
    """Shared by the network engine's parts, each of which registers handlers for its frames."""

    def __init__(self, transport: Transport, job: Job) -> None:
        self.transport = transport
        self.rank = transport.rank
        self.lock = transport.lock
        self.job = job
        self.settings = job.settings
        # By the kind of frame. Each takes the sender's rank and the frame's arguments.
        self.handlers: dict[int, Callable[..., None]] = {}
        self.cause_of_leaving = FREED
        # Transfers whose data is moving. While there are any, a polled transport is polled hard.
        self.flowing: set[Transfer[Any]] = set()
        self.waiters = 0
        self.wake_waiters = job.process.nudge
        # Wakes the progress thread, maybe with a context to close. Unlike a lock or an event, it
        # may be used by a finalizer that interrupts its own thread.
        self.progress_queue: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def post(self, peer: int, kind: int, *arguments: object) -> None:
        """A frame to this rank itself is handled at once."""
        if peer == self.rank:
            self.handlers[kind](peer, *arguments)
        else:
            self.transport.post(peer, pickle.dumps((kind, self.rank, arguments)))

    def on_frame(self, data: Any) -> None:
        kind, peer, arguments = pickle.loads(data)
        self.handlers[kind](peer, *arguments)

    def wake_progress_thread(self) -> None:
        if self.transport.is_polled and self.progress_queue.empty():
            self.progress_queue.put(None)
