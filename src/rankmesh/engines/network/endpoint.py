"""This process's end of a transport: control frames in and out, and waking those who wait on it."""

import pickle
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
        self.link = transport.link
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
        job.process.connect(self.link)

    def post(self, peer: int, kind: int, *arguments: object) -> None:
        """It follows all that was sent to the peer before. One to this rank is handled at once."""
        if peer == self.rank:
            self.handlers[kind](peer, *arguments)
        else:
            self.link.post(peer, pickle.dumps((kind, arguments)))

    def on_frame(self, peer: int, data: bytes) -> None:
        kind, arguments = pickle.loads(data)
        self.handlers[kind](peer, *arguments)
