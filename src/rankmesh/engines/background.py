"""Transfers that no thread is waiting for: they stay alive, and tasks get a thread to run them."""

import contextlib
import os
import threading
import warnings
from typing import Any

from rankmesh import errors
from rankmesh._native import requests_with_no_transfer
from rankmesh.diagnostics.threads import ServiceThread
from rankmesh.diagnostics.wording import name_error
from rankmesh.engines.composite import Task
from rankmesh.engines.contract import Transfer, engine_to_wait_on
from rankmesh.engines.waiting import wait_for_any

# Bounds how long a new task waits for the driver to notice it.
_DRIVER_SLICE = 0.01


def _warn_if_failed(transfer: Transfer[Any]) -> None:
    error = transfer.error()
    # Later calls meet the same cause as these two, or it was a message that nobody wanted.
    if isinstance(error, Exception) and not isinstance(
        error, errors.PeerError | errors.DeadlockError
    ):
        message = f"a request failed and was never waited for: {name_error(error)}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


class _Background:
    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self._kept: dict[Transfer[Any], bool] = {}  # Whether its request has been dropped.
        self._sweep_at = 16
        self._lock = threading.Lock()
        self.tasks: list[Task[Any]] = []  # Replaced, never changed, so readers need no lock.

    def keep(self, transfer: Transfer[Any]) -> None:
        """Sees it through even if the program drops its request."""
        transfer.detach()
        self._kept[transfer] = False
        if len(self._kept) >= self._sweep_at:
            self.sweep()
        if isinstance(transfer, Task):
            with self._lock:
                if not self.tasks:
                    ServiceThread(target=self._drive, name="rankmesh-tasks", daemon=True).start()
                self.tasks = [*self.tasks, transfer]

    def sweep(self) -> None:
        """Lets go of those that have ended, and so of their arrays and communicators."""
        for each in list(self._kept):
            if not isinstance(each, Task) and each.done():
                self.forget(each)
        self._sweep_at = 16 + 2 * len(self._kept)

    def forget(self, transfer: Transfer[Any]) -> None:
        if self._kept.pop(transfer, False):
            _warn_if_failed(transfer)

    def orphan(self, transfer: Transfer[Any]) -> None:
        """The program has dropped its request, so only a warning can tell it of an error."""
        if transfer in self._kept and (isinstance(transfer, Task) or not transfer.done()):
            self._kept[transfer] = True
        elif transfer.done():  # In a forked child, nothing is kept and nothing advances.
            self._kept.pop(transfer, None)
            _warn_if_failed(transfer)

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
                engine_to_wait_on(tasks).wait(leaves, _DRIVER_SLICE, leaves != previous)

    def flush(self) -> None:
        """Finishes what peers may be counting on, before the process ends."""
        for request in requests_with_no_transfer():
            _ = request._transfer  # Making it brings it here.
        for _ in range(2):  # A collective that ends here may leave its kernels behind.
            for transfer in [each for each in list(self._kept) if not each.cancel()]:
                with contextlib.suppress(errors.Error):  # Of the wait, and not the call's own.
                    wait_for_any([transfer])
                self.forget(transfer)


background = _Background()
