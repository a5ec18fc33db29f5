"""A program that has been started on the hosts, and what it has printed."""

import os
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Outcome(NamedTuple):
    codes: tuple[int | None, ...]
    """Of the one mpiexec, or of each host's torchrun. None for one that still runs."""
    stdout: str
    stderr: str

    def __str__(self) -> str:
        return f"exit codes {self.codes}\n--- stdout\n{self.stdout}\n--- stderr\n{self.stderr}"


class Job:
    """The launchers of one program. `Hosts.start` makes it."""

    def __init__(
        self, commands: Sequence[Sequence[str]], env: Mapping[str, str], capture: bool
    ) -> None:
        self._logs = [tempfile.TemporaryFile("a+b") for _ in range(2)]  # noqa: SIM115
        stdout, stderr = self._logs if capture else (None, None)
        self._launchers = [
            subprocess.Popen(
                command, env=env, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr
            )
            for command in commands
        ]

    def so_far(self) -> Outcome:
        codes = tuple(launcher.poll() for launcher in self._launchers)
        output = (os.pread(log.fileno(), os.fstat(log.fileno()).st_size, 0) for log in self._logs)
        return Outcome(codes, *(text.decode(errors="replace") for text in output))

    def wait(self, seconds: float | None = None) -> Outcome:
        """Raises TimeoutError, with the output so far, unless all launchers end in this time."""
        start = time.monotonic()
        try:
            for launcher in self._launchers:
                launcher.wait(None if seconds is None else start + seconds - time.monotonic())
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"still running after {seconds} s: {self.so_far()}") from None
        return self.so_far()

    def close(self) -> None:
        for launcher in self._launchers:
            launcher.kill()
            launcher.wait()
        for log in self._logs:
            log.close()
