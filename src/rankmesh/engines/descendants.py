"""The engines that a revocation must reach, where no shared file links them to their ancestors."""

import threading
from typing import Protocol
from weakref import WeakSet

from rankmesh.diagnostics.failures import Breakage


class Breakable(Protocol):
    def break_with(self, note: Breakage) -> None: ...


class Descendants:
    """Those that this process has of one communicator, that one included."""

    def __init__(self) -> None:
        self.revocation: Breakage | None = None
        self.is_closed = False  # No member is left to revoke it.
        self._engines: WeakSet[Breakable] = WeakSet()
        self._lock = threading.RLock()

    def add(self, engine: Breakable) -> None:
        with self._lock:
            self._engines.add(engine)
        if self.revocation:
            engine.break_with(self.revocation)

    def revoke(self, note: Breakage) -> None:
        with self._lock:
            self.revocation = self.revocation or note
            engines = list(self._engines)
        for engine in engines:
            engine.break_with(note)
