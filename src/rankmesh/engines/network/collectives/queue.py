"""A communicator's collectives run one after another, as MPI, Gloo and shared memory need."""

import contextlib
from abc import abstractmethod
from collections import deque
from typing import Any

from rankmesh.engines.contract import Engine, Transfer
from rankmesh.engines.network.context import Context


class Turn(Transfer[None]):
    """Done when the collectives before it are, which it advances meanwhile."""

    def __init__(self, engine: Engine, context: Context) -> None:
        self.engine = engine
        self._context = context

    @abstractmethod
    def _task_ahead(self) -> Transfer[Any] | None: ...

    def leaves(self) -> list[Transfer[Any]]:
        task = self._task_ahead()
        return task.leaves() if task else [self]

    def awaited(self) -> list[int]:
        return []

    def progress(self) -> object:
        task = self._task_ahead()
        return id(task), task and task.progress()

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


class QueuePosition(Turn):
    """For collectives that are issued in Python."""

    def __init__(self, engine: Engine, context: Context, queue: deque["QueuePosition"]) -> None:
        super().__init__(engine, context)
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

    def _task_ahead(self) -> Transfer[Any] | None:
        ahead = self._ahead()
        return ahead.task if ahead else None
