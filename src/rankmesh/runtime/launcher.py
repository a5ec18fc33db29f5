"""What `rankmesh run` does: a crew at the command line, with its signals and its terminal."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from typing import IO

from rankmesh.runtime.crew import Crew
from rankmesh.runtime.recipes import rank_command
from rankmesh.runtime.supervisor import Supervisor, describe_failure
from rankmesh.settings import GRACE_SECONDS

_STOPPING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_CUT_OFF = ("raised BrokenPipeError: [Errno 32] Broken pipe", "was killed by SIGPIPE")


def _relay_terminal(pipe: IO[bytes]) -> None:
    """Rank 0 is not in the terminal's foreground group, and so cannot read it directly."""
    # Blocked, the signal does not stop a launcher that runs in the background; the read fails.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])
    with contextlib.suppress(BrokenPipeError), pipe:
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


def _handle_signals(supervisor: Supervisor, received: list[int]) -> None:
    crew = supervisor.crew

    def stop(number: int, _: object) -> None:
        received.append(number)
        supervisor.forward(number)

    def suspend(number: int, _: object) -> None:
        crew.send_signal(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        crew.send_signal(signal.SIGCONT)

    def relay(number: int, _: object) -> None:
        crew.send_signal(number)

    handlers = dict.fromkeys(_STOPPING_SIGNALS, stop)
    handlers |= {signal.SIGTSTP: suspend, signal.SIGUSR1: relay, signal.SIGUSR2: relay}
    for number, handler in handlers.items():
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, handler)


def run_job(
    target: Sequence[str],
    size: int,
    environment: Mapping[str, str],
    *,
    label: bool,
    bind: bool,
    grace: float = GRACE_SECONDS,
) -> int:
    """Returns the exit code."""
    crew = Crew(size, label=label, bind=bind)

    def is_cut_off() -> bool:
        """As by `| head`, which is no news to the user."""
        cause = supervisor.root is not None and supervisor.failures[supervisor.root]["cause"]
        return crew.screens[0].is_closed and cause in _CUT_OFF

    def say(text: str) -> None:
        if not is_cut_off():
            crew.say(text)

    supervisor = Supervisor(crew, lambda *failure: say(describe_failure(*failure)), grace)
    received: list[int] = []
    _handle_signals(supervisor, received)
    try:
        first = crew.start(
            0, rank_command(*target), environment, subprocess.PIPE if os.isatty(0) else None
        )
        if first.stdin:
            threading.Thread(target=_relay_terminal, args=(first.stdin,), daemon=True).start()
        for seat in crew.seats[1:]:
            if not received:
                crew.start(seat, rank_command(*target), environment)
        supervisor.watch()
        unfinished = bool(crew.running) or len(crew.exits) < size
    finally:
        crew.close()
    for line in supervisor.aftermath():
        say(line)
    for fd, screen in enumerate(crew.screens, 1):
        if screen.is_closed:  # Python would otherwise fail once more, flushing it at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), fd)
    if is_cut_off():
        return 128 + signal.SIGPIPE
    if supervisor.root is not None:
        return (supervisor.abort or supervisor.failures[supervisor.root]).get("code", 1)
    return 128 + received[0] if received and unfinished else 0
