"""Transfers made of other transfers: side by side, or one after another."""

import threading
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeAlias, TypeVar

from rankmesh import _native
from rankmesh.diagnostics.failures import reworded
from rankmesh.diagnostics.wording import name_error, name_site
from rankmesh.engines.contract import Engine, Transfer, to_raise
from rankmesh.errors import Error, MismatchError

T = TypeVar("T")
# Yields each transfer that it needs, and is sent that transfer's result.
Steps: TypeAlias = Generator[Transfer[Any], Any, T]
Site: TypeAlias = tuple[bytes, int]


class _Composite(Transfer[T]):
    def __init__(
        self, engine: Engine, describe: Callable[[], str], site: Site | None = None
    ) -> None:
        self.engine = engine
        self._describe = describe
        self._site = site or _native.find_site()

    def describe(self) -> tuple[str, str]:
        return self._describe(), name_site(*self._site)

    def awaited(self) -> list[int]:
        return sorted({rank for leaf in self.leaves() for rank in leaf.awaited()})


class Together(_Composite[list[Any]]):
    """Done when all of its parts are. If one fails for lack of a peer, the rest are given up."""

    def __init__(
        self,
        engine: Engine,
        parts: Sequence[Transfer[Any]],
        describe: Callable[[], str] = str,
        site: Site | None = None,
    ) -> None:
        super().__init__(engine, describe, site)
        self._parts = parts
        self._pending = list(parts)
        self._error: BaseException | None = None

    def done(self) -> bool:
        pending = []
        for part in self._pending:
            if not part.done():
                pending.append(part)
                continue
            error = part.error()
            # After a mismatch, the peers may still need the other parts.
            if error is not None and not isinstance(error, MismatchError):
                self.abandon(error)
                return True
        self._pending = pending
        return not pending

    def error(self) -> BaseException | None:
        if self._error is not None:
            return to_raise(self._error)
        return next((error for part in self._parts if (error := part.error()) is not None), None)

    def result_value(self) -> list[Any]:
        return [part.result_value() for part in self._parts]

    def abandon(self, reason: BaseException) -> None:
        self._error = self._error or reason
        for part in self._pending:
            part.abandon(reason)
        self._pending = []

    def detach(self) -> None:
        for part in self._pending:
            part.detach()

    def finish_soon(self) -> bool:
        all(part.finish_soon() and part.error() is None for part in self._pending)
        return self.done()

    def progress(self) -> object:
        return [part.progress() for part in self._pending]

    def leaves(self) -> list[Transfer[Any]]:
        return [leaf for part in self._pending for leaf in part.leaves()]


class Task(_Composite[T]):
    """A collective written as a generator. Whichever thread asks whether it is done runs it.

    Its first step starts at once, which gives it its turn. A mismatch in that step is known to all
    ranks. Any other error leaves peers waiting, and so breaks the engine.
    """

    def __init__(self, engine: Engine, steps: Steps[T], describe: Callable[[], str]) -> None:
        super().__init__(engine, describe)
        self._steps = steps
        self._lock = threading.RLock()  # A step may abandon its own task.
        self.running = False
        self._steps_taken = 0
        self._detached = False
        self._error: BaseException | None = None
        self._current: Transfer[Any] | None = next(steps)
        engine.tasks.add(self)

    def done(self) -> bool:
        if self._current and not self.running:
            is_held: list[bool] = []
            try:
                # One native step: a signal between acquiring and noting it would keep the lock.
                is_held.extend(map(self._lock.acquire, (False,)))
                if is_held[0]:
                    self.running = True
                    self._run()
            finally:
                if is_held == [True]:
                    self.running = False
                    self._lock.release()
        if self._current is None:
            self.engine.retire(self)
        return self._current is None

    def _run(self) -> None:
        try:
            while self._current and self._current.done():
                result = self._current.result()
                self._steps_taken += 1
                self._current = self._steps.send(result)
                if self._detached:
                    self._current.detach()
        except StopIteration as stop:
            self._value: T = stop.value
            self._current = None
        except Verdict as verdict:
            self._error = verdict.error
            self._current = None
        except BaseException as error:
            revoke = self._steps_taken > 0 or not isinstance(error, MismatchError)
            is_main = threading.current_thread() is threading.main_thread()
            if is_main and not isinstance(error, Exception):  # Ctrl-C is raised now, and only once.
                self.engine.revoke(error)
                self._stop(
                    Error(f"{self.name_failure()}: it was cut short by {name_error(error)}"), revoke
                )
                raise
            self._stop(reworded(error, self.name_failure()), revoke)

    def _stop(self, reason: BaseException, revoke: bool) -> None:
        if self._current:
            if revoke:
                self.engine.revoke(reason)
            self._current.abandon(reason)
            self._steps.close()
            self._error = reason
            self._current = None

    def error(self) -> BaseException | None:
        return to_raise(self._error)

    def result_value(self) -> T:
        return self._value

    def abandon(self, reason: BaseException) -> None:
        with self._lock:
            self._stop(reason, revoke=True)

    def detach(self) -> None:
        with self._lock:
            self._detached = True
            if self._current:
                self._current.detach()

    def finish_soon(self) -> bool:
        while not self.done():
            current = self._current
            if self.running or (current and not current.finish_soon()):
                return False
        return True

    def progress(self) -> object:
        current = self._current
        return self._steps_taken, current and current.progress()

    def leaves(self) -> list[Transfer[Any]]:
        current = self._current
        return current.leaves() if current else []


class Verdict(Exception):
    """Ends a task with an error that every rank reaches by itself, so the engine stays usable."""

    def __init__(self, error: Exception) -> None:
        self.error = error
