"""The job's input, which rank 0 and every rank's debugger read."""

import contextlib
import os
import select
import signal
import time


class Input:
    """No rank is in a terminal's foreground group, so what is typed reaches them by a pipe."""

    def __init__(self) -> None:
        self.is_terminal = os.isatty(0)
        self._writer: int | None
        self.fd, self._writer = os.pipe() if self.is_terminal else (os.dup(0), None)

    def forward_always(self) -> None:
        """For a launcher that has no other use for its terminal."""
        if self._writer is not None:
            import threading

            threading.Thread(target=_forward, args=(self._writer,), daemon=True).start()
            self._writer = None

    def forward_typed(self) -> None:
        if self._writer is not None and select.select([0], [], [], 0)[0]:
            with contextlib.suppress(OSError):  # The terminal has hung up.
                if data := os.read(0, 4096):
                    os.write(self._writer, data)
                    return
            os.close(self._writer)
            self._writer = None

    def close(self) -> None:
        os.close(self.fd)
        if self._writer is not None:
            os.close(self._writer)


def _forward(writer: int) -> None:
    # Blocked, the signal does not stop a launcher that runs in the background; the read fails.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])
    with contextlib.suppress(BrokenPipeError), open(writer, "wb") as pipe:
        while True:
            try:
                data = os.read(0, 4096)
            except OSError:
                time.sleep(0.2)
                continue
            if not data:
                return
            pipe.write(data)
            pipe.flush()
