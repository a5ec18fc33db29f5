"""Merging the ranks' output without mixing their lines."""

from __future__ import annotations

import codecs
import contextlib
import errno
import os
import stat
import sys
import time
from collections.abc import Callable

TYPE_CHECKING = False  # Importing it from typing would delay every job.
if TYPE_CHECKING:
    from typing import IO, TextIO

    from rankmesh.launcher.outlet import Outlet

# On a terminal, a prompt or a progress bar is shown once its rank has paused this long.
PAUSE = 0.1


class Screen:
    """One of the launcher's own streams."""

    def __init__(self, name: str, outlets: dict[tuple[int, int], Outlet]) -> None:
        """Screens on one file share its outlet, which keeps their lines in order."""
        self._name = name
        self.is_terminal = self._stream is not None and self._stream.isatty()
        self._outlets = outlets
        self._outlet: Outlet | None = None
        self._error: OSError | None = None
        self._unfinished_by: object = None
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    @property
    def _stream(self) -> TextIO | None:
        stream: TextIO | None = getattr(sys, self._name)  # Test runners swap it as they go.
        return stream

    @property
    def is_closed(self) -> bool:
        return bool(self._error or (self._outlet and self._outlet.error))

    @property
    def failure(self) -> OSError | None:
        """Why output was lost, unless its reader has left or its terminal has hung up."""
        error = self._error or (self._outlet.error if self._outlet else None)
        return error if error and error.errno not in (errno.EPIPE, errno.EIO) else None

    def write(self, writer: object, data: bytes, label: bytes = b"") -> None:
        if self._unfinished_by is not writer:
            data = (b"" if self._unfinished_by is None else b"\n") + label + data
        elif not data:
            return
        self._unfinished_by = None if data.endswith(b"\n") else writer
        if (stream := self._stream) is None:
            return
        try:
            stream.flush()
            if not hasattr(stream, "buffer"):  # A notebook's.
                stream.write(self._decoder.decode(data))
            elif outlet := self._find_outlet(stream):
                outlet.put(data)
            else:
                stream.buffer.write(data)
            stream.flush()
        except OSError as error:
            self._error = error

    def _find_outlet(self, stream: TextIO) -> Outlet | None:
        """None for a file that has no reader to wait for, or if no thread is to be had."""
        self._outlet = None
        with contextlib.suppress(OSError, RuntimeError):
            status = os.fstat(fd := stream.buffer.fileno())
            if not stat.S_ISREG(status.st_mode):
                if (key := (status.st_dev, status.st_ino)) not in self._outlets:
                    from rankmesh.launcher.outlet import Outlet

                    self._outlets[key] = Outlet(fd)
                self._outlet = self._outlets[key]
        return self._outlet

    def wait_for_room(self, timeout: float) -> bool:
        return not self._outlet or self._outlet.wait_for_room(timeout)

    def drain(self, output_timeout: Callable[[], float]) -> bool:
        """False if the reader has taken nothing for `output_timeout()` seconds."""
        while self._outlet and not self._outlet.wait_until_written(PAUSE):
            if self._outlet.stalled_for >= output_timeout():
                return False
        return True


class OutputForwarder:
    """Carries one stream of one rank to a screen."""

    def __init__(self, pipe: IO[bytes], screen: Screen, label: str) -> None:
        os.set_blocking(pipe.fileno(), False)
        self.pipe = pipe
        self._screen = screen
        self._label = label.encode()
        self._held = bytearray()
        self._held_since = 0.0

    def pump(self) -> bool:
        """Passes on the whole lines that have come. False once the stream has ended."""
        with contextlib.suppress(BlockingIOError):
            if not (data := os.read(self.pipe.fileno(), 2**20)):
                self.flush()
                return False
            whole, newline, rest = data.rpartition(b"\n")
            if newline:
                self._held += whole
                self._write(newline)
            if not self._held:
                self._held_since = time.monotonic()
            self._held += rest
        return not self._screen.is_closed

    def show_paused(self, is_prompting: bool) -> None:
        is_watched = self._screen.is_terminal or is_prompting
        if is_watched and time.monotonic() - self._held_since > PAUSE:
            self.flush()

    def flush(self) -> None:
        if self._held:
            self._write(b"")

    def _write(self, end: bytes) -> None:
        lines = bytes(self._held).replace(b"\n", b"\n" + self._label)
        self._held.clear()
        self._screen.write(self, lines + end, self._label)
