"""The serializer of the lower-case methods, which a program may replace or tune."""

from __future__ import annotations

import os
import pickle as standard
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rankmesh.MPI.buffers.byte_buffer import buffer

__all__ = ["Pickle", "pickle"]

_PROTOCOL = int(os.environ.get("MPI4PY_PICKLE_PROTOCOL", standard.HIGHEST_PROTOCOL))
_THRESHOLD = int(os.environ.get("MPI4PY_PICKLE_THRESHOLD", 256 * 1024))
_STANDARD = standard.dumps, standard.loads, 5


class Pickle:
    def __init__(
        self,
        dumps: Callable[..., bytes] | None = None,
        loads: Callable[..., Any] | None = None,
        protocol: int | None = None,
        threshold: int | None = None,
    ) -> None:
        self._dumps: Callable[..., bytes] = dumps or standard.dumps
        self._loads: Callable[..., Any] = loads or standard.loads
        self.PROTOCOL = protocol
        self.THRESHOLD = threshold

    @property
    def PROTOCOL(self) -> int | None:
        """None if the program's own `dumps` is called without one."""
        return self._protocol

    @PROTOCOL.setter
    def PROTOCOL(self, protocol: int | None) -> None:
        is_default = protocol is None and self._dumps is standard.dumps
        self._protocol = _PROTOCOL if is_default else protocol
        # Native code then writes and reads the pickles of plain data itself.
        self._is_standard = (self._dumps, self._loads, self._protocol) == _STANDARD

    @property
    def THRESHOLD(self) -> int:
        """The size in bytes from which `dumps_oob` leaves a buffer out of the pickle."""
        return self._threshold

    @THRESHOLD.setter
    def THRESHOLD(self, threshold: int | None) -> None:
        self._threshold = _THRESHOLD if threshold is None else threshold

    def dumps(self, obj: Any) -> bytes:
        return self._dumps(obj) if self._protocol is None else self._dumps(obj, self._protocol)

    def loads(self, data: Any) -> Any:
        if self._loads is not standard.loads and not isinstance(data, bytes):
            data = memoryview(data).tobytes()  # other decoders, such as JSON's, insist on bytes
        return self._loads(data)

    def dumps_oob(self, obj: Any) -> tuple[bytes, list[buffer]]:
        from rankmesh.MPI.buffers.byte_buffer import buffer

        protocol = -1 if self._protocol is None else self._protocol
        large: list[buffer] = []

        def stays_inside(candidate: standard.PickleBuffer) -> bool:
            view = buffer(candidate)
            if len(view) >= self._threshold:
                large.append(view)
            return len(view) < self._threshold

        protocol = 5 if 0 <= protocol < 5 else protocol  # The first that has such buffers.
        return self._dumps(obj, protocol, buffer_callback=stays_inside), large

    def loads_oob(self, data: Any, buffers: Iterable[Any]) -> Any:
        return self._loads(data, buffers=buffers)


pickle = Pickle()
