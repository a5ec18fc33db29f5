"""A wait on a window as a transfer, which gives it timeouts, signals and deadlock reports."""

from abc import abstractmethod

from rankmesh import _native
from rankmesh.diagnostics.wording import name_site
from rankmesh.engines.contract import Engine, Transfer, to_raise


class WindowTransfer(Transfer[None]):
    def __init__(self, engine: Engine, call: str, target: int | None) -> None:
        self.engine = engine
        self._call = f"{call}()" if target is None else f"{call}(rank={target})"
        self._site = _native.find_site()
        self._is_done = False
        self._error: BaseException | None = None

    @abstractmethod
    def _is_ready(self) -> bool: ...

    @abstractmethod
    def _find_failure(self) -> BaseException | None:
        """Why it will never be ready."""

    def done(self) -> bool:
        if not self._is_done:
            if self._is_ready():
                self._is_done = True
            elif error := self._find_failure():
                self.abandon(self.engine.adapt_error(error))
        return self._is_done

    def error(self) -> BaseException | None:
        return to_raise(self._error)

    def result_value(self) -> None:
        pass

    def abandon(self, reason: BaseException) -> None:
        if not self._is_done:
            self._error, self._is_done = reason, True

    def detach(self) -> None:
        """Nobody but its own caller waits for it."""

    def describe(self) -> tuple[str, str]:
        return self._call, name_site(*self._site)

    def progress(self) -> object:
        return self._is_done

    def hint(self) -> str:
        return ""
