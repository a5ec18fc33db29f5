"""A communicator's collectives run one after another, as MPI, Gloo and shared memory need."""

import contextlib
from collections import deque
from typing import Any

from rankmesh.engines.contract import Engine, Transfer
from rankmesh.engines.network.context import Context


class QueuePosition(Transfer[None]):
    """Done when the collectives before it are, which it advances meanwhile."""

    def __init__(self, engine: Engine, context: Context, queue: deque["QueuePosition"]) -> None:
        self._context = context
        self.engine = engine
        self.task: Transfer[Any] | None = None
        self._queue = queue
        self._has_left = False

    def leave(self) -> None:
        self._has_left, self.task = True, None
        with contextlib.suppress(ValueError):
            self._queue.remove(self)

    def _ahead(self) -> "QueuePosition | None":
        try:
            first = self._queue[0]
        except IndexError:
            return None
        return None if first is self or self._has_left else first

    def done(self) -> bool:
        while ahead := self._ahead():
            task = ahead.task
            if not ahead._has_left and not (task and task.done()):
                return bool(self._context.breakage)  # Then it is to fail, whatever is ahead.
            ahead.leave()
        return True

    def leaves(self) -> list[Transfer[Any]]:
        ahead = self._ahead()
        task = ahead and ahead.task
        return task.leaves() if task else [self]

    def awaited(self) -> list[int]:
        return []

    def progress(self) -> object:
        ahead = self._ahead()
        task = ahead and ahead.task
        return id(ahead), task and task.progress()

    def describe(self) -> tuple[str, str]:
        return "an earlier collective", ""

    def error(self) -> None:
        pass

    def result_value(self) -> None:
        pass

    def abandon(self, reason: BaseException) -> None:
        pass

    def detach(self) -> None:
        pass
