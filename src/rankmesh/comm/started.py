"""The request of a call that a shortcut has started, which costs little if all goes well."""

import threading
from typing import Any

from rankmesh._native import Operation
from rankmesh.comm.preparation import deliver
from rankmesh.comm.request import Request, status_of
from rankmesh.engines.background import background
from rankmesh.engines.contract import Engine

_growing = threading.RLock()


class StartedRequest(Request[Any]):
    """A plain `wait` that succeeds soon needs only the native operation.

    Anything else finds `Request`'s own fields missing, and has them made.
    """

    _background = background  # The module's own name is gone when the interpreter ends.

    def __init__(
        self, engine: Engine, operation: Operation, x: object, out: object, patience: float
    ) -> None:
        self._operation: Operation | None = operation
        self._start = engine, x, out, patience
        background.started[operation] = engine
        operation.run_in_background()

    def wait(self, timeout: float | None = None) -> Any:
        operation = self._operation
        if operation and timeout is None and operation.finish_soon() and not operation.has_block:
            background.started.pop(operation, None)
            return self._start[2]
        return super().wait(timeout)

    def __getattr__(self, name: str) -> Any:
        with _growing:
            if operation := vars(self).get("_operation"):
                engine, x, out, patience = self._start
                self._operation = None
                transfer = engine.resume(operation, out is None)
                transfer.patience = patience
                read_status = status_of if operation.is_receive else None
                super().__init__(transfer, lambda arrival: deliver(arrival, x, out), read_status)
                background.started.pop(operation, None)
        return object.__getattribute__(self, name)

    def __del__(self) -> None:
        if (operation := self._operation) and operation.has_succeeded:
            self._background.started.pop(operation, None)
        else:
            super().__del__()
