"""Writing to a pipe, socket or terminal on a thread, since its reader may stop reading."""

import os
import select
import threading
import time
from collections import deque

_MOST_BACKLOG = 2**20
_PIECE = 2**14  # Small enough that a slow reader shows progress.


class Outlet:
    def __init__(self, fd: int) -> None:
        self.error: OSError | None = None
        self.backlog = 0
        self._fd = fd
        self._queue: deque[bytes] = deque()
        self._changed = threading.Condition()
        self._progress_at = 0.0
        self._is_closed = False
        threading.Thread(target=self._run, name="rankmesh-output", daemon=True).start()

    def put(self, data: bytes) -> None:
        with self._changed:
            if not self.backlog:
                self._progress_at = time.monotonic()
            if not self.error:
                self._queue.extend(data[at : at + _PIECE] for at in range(0, len(data), _PIECE))
                self.backlog += len(data)
                self._changed.notify_all()

    def wait_for_room(self, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self.backlog < _MOST_BACKLOG, timeout)

    def wait_until_written(self, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self.backlog, timeout)

    @property
    def stalled_for(self) -> float:
        return time.monotonic() - self._progress_at

    def close(self) -> None:
        """Drops the backlog."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._is_closed)
                if self._is_closed:
                    return
                data = self._queue.popleft()
                while self._queue and len(data) < _PIECE:
                    data += self._queue.popleft()
            try:
                self._write(data)
            except OSError as error:
                self.error = error
            with self._changed:
                self.backlog = 0 if self.error else self.backlog - len(data)
                self._progress_at = time.monotonic()
                self._changed.notify_all()
            if self.error:
                return

    def _write(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._fd, data) :]
            except BlockingIOError:  # Another process that shares the file has set O_NONBLOCK.
                select.select([], [self._fd], [])
