"""Noticing Ctrl-C while the main thread is inside XLA, where no signal's handler runs.

Without asynchronous dispatch, or for a function with a callback, XLA keeps the main thread until
its own threads have finished. One of those may be waiting for a peer.
"""

import os
import signal
from contextlib import suppress


class SignalLog:
    """While it is entered, on the main thread, any thread can see which signals have come."""

    def __enter__(self) -> "SignalLog":
        self._reader, self._writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._numbers = b""
        self._outer = signal.set_wakeup_fd(self._writer)
        return self

    def __exit__(self, *_: object) -> None:
        signal.set_wakeup_fd(self._outer)
        if self._read() and self._outer >= 0:  # An event loop's, which must not miss any.
            with suppress(OSError):
                os.write(self._outer, self._numbers)
        os.close(self._reader)
        os.close(self._writer)

    def _read(self) -> bytes:
        with suppress(BlockingIOError):
            self._numbers += os.read(self._reader, 4096)
        return self._numbers

    def raise_if_interrupted(self) -> None:
        """A handler of the program's own may not mean to end the call."""
        is_default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if signal.SIGINT in self._read() and is_default:
            raise KeyboardInterrupt
