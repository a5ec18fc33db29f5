"""Transfers that no thread is waiting for: they stay alive, and tasks get a thread to run them."""

import contextlib
import os
import threading
from typing import Any

from rankmesh import errors
from rankmesh.diagnostics.threads import ServiceThread
from rankmesh.engines.composite import Task
from rankmesh.engines.contract import Transfer
from rankmesh.engines.waiting import complete

# Bounds how long a new task waits for the driver to notice it.
_DRIVER_SLICE = 0.01


class _Background:
    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self._kept: dict[Transfer[Any], None] = {}
        self._sweep_at = 16
        self._lock = threading.Lock()
        self.tasks: list[Task[Any]] = []  # Replaced, never changed, so readers need no lock.

    def keep(self, transfer: Transfer[Any]) -> None:
        """Sees it through even if the program drops its request."""
        transfer.detach()
        self._kept[transfer] = None
        if len(self._kept) >= self._sweep_at:
            for each in list(self._kept):
                if not isinstance(each, Task) and each.done():
                    self.forget(each)
            self._sweep_at = 16 + 2 * len(self._kept)
        if isinstance(transfer, Task):
            with self._lock:
                if not self.tasks:
                    ServiceThread(target=self._drive, name="rankmesh-tasks", daemon=True).start()
                self.tasks = [*self.tasks, transfer]

    def forget(self, transfer: Transfer[Any]) -> None:
        self._kept.pop(transfer, None)

    def _drive(self) -> None:
        with self._lock:
            tasks = self.tasks
        leaves: list[Transfer[Any]] = []
        while tasks:
            finished = {task for task in tasks if task.done()}
            for task in finished:
                self.forget(task)
            with self._lock:
                tasks = self.tasks = [task for task in self.tasks if task not in finished]
            if tasks:
                previous, leaves = leaves, [leaf for task in tasks for leaf in task.leaves()]
                tasks[0].engine.wait(leaves, _DRIVER_SLICE, leaves != previous)

    def flush(self) -> None:
        """Finishes what peers may be counting on, before the process ends."""
        pending = [each for each in list(self._kept) if not each.cancel()]
        self._kept.clear()
        for transfer in pending:
            with contextlib.suppress(errors.Error, ValueError):
                complete(transfer)


background = _Background()
