"""Waiting for the library's part of a collective."""

from typing import Any

from rankmesh.engines.contract import Arrival
from rankmesh.engines.network.transfer import Loss, NetworkTransfer, TransportEngine


class BackendOperation(NetworkTransfer):
    """Something that all members do in the library, as a step of one collective."""

    value: Any = None

    def __init__(self, engine: TransportEngine, sequence: int) -> None:
        super().__init__(engine)
        self._sequence = sequence

    def complete(self, error: Exception | None) -> None:
        if error:
            self.fail_by_library(error)
        else:
            self.finish(Arrival())

    def awaited(self) -> list[int]:
        return self.engine.others

    def _describe(self) -> str:
        return f"collective {self._sequence + 1}"

    def _find_loss(self) -> Loss | None:
        for peer, departure in self._departures(self.engine.others):
            if not departure.is_orderly or departure.issued <= self._sequence:
                return peer, departure
        return None
