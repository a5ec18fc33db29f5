"""Threads for the libraries' calls that can only block."""

import queue
from collections.abc import Callable

from rankmesh.diagnostics.threads import ServiceThread

_MOST_IDLE = 8


class Helpers:
    """Each job gets a thread at once, since one that waited for another might wait for good."""

    def __init__(self) -> None:
        self._idle: list[queue.SimpleQueue[Callable[[], object] | None]] = []
        self._dismissed = False

    def run(self, job: Callable[[], object]) -> None:
        try:
            inbox = self._idle.pop()
        except IndexError:
            inbox = queue.SimpleQueue()
            ServiceThread(
                target=self._serve, args=(inbox,), name="rankmesh-helper", daemon=True
            ).start()
        inbox.put(job)

    def _serve(self, inbox: "queue.SimpleQueue[Callable[[], object] | None]") -> None:
        while job := inbox.get():
            job()
            del job  # It holds arrays.
            if self._dismissed or len(self._idle) >= _MOST_IDLE:
                return
            self._idle.append(inbox)

    def dismiss(self) -> None:
        self._dismissed = True
        for inbox in self._idle:
            inbox.put(None)
