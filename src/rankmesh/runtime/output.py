"""Merging the ranks' output without mixing their lines."""

import codecs
import contextlib
import errno
import os
import sys
import time
from typing import IO, TextIO

# On a terminal, a prompt or a progress bar is shown once its rank has paused this long.
PAUSE = 0.1


class Screen:
    """One of the launcher's own streams."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.is_terminal = self._stream is not None and self._stream.isatty()
        self.is_closed = False
        self._unfinished_by: object = None
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    @property
    def _stream(self) -> TextIO | None:
        stream: TextIO | None = getattr(sys, self._name)  # Test runners swap it as they go.
        return stream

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
            if hasattr(stream, "buffer"):
                stream.buffer.write(data)
            else:  # A notebook's.
                stream.write(self._decoder.decode(data))
            stream.flush()
        except OSError as error:
            # Its reader has left, or its terminal has hung up.
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            self.is_closed = True


class Relay:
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

    def show_paused(self) -> None:
        if self._screen.is_terminal and time.monotonic() - self._held_since > PAUSE:
            self.flush()

    def flush(self) -> None:
        if self._held:
            self._write(b"")

    def _write(self, end: bytes) -> None:
        lines = bytes(self._held).replace(b"\n", b"\n" + self._label)
        self._held.clear()
        self._screen.write(self, lines + end, self._label)
