"""What `rankmesh run` does: a crew at the command line, with its signals and its terminal."""

import os
import signal
import sys
from collections.abc import Mapping, Sequence

from rankmesh.diagnostics import limits
from rankmesh.grace import GRACE_SECONDS
from rankmesh.runtime.crew import Crew, naming_limits
from rankmesh.runtime.recipes import rank_command
from rankmesh.runtime.supervisor import Supervisor, describe_failure

_STOPPING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_CUT_OFF = ("raised BrokenPipeError: [Errno 32] Broken pipe", "was killed by SIGPIPE")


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


def _start_ranks(
    crew: Crew, command: Sequence[str], environment: Mapping[str, str], received: list[int]
) -> str | None:
    """Returns what went wrong, if anything did."""
    try:
        crew.input.relay_always()
    except RuntimeError:
        return f"cannot start the job: {limits.too_many_threads(len(crew.seats))}"
    for seat in crew.seats:
        if received:
            break
        try:
            with naming_limits(len(crew.seats), seat):
                crew.start(seat, command, environment, reads_input=seat == 0)
        except OSError as error:
            return f"cannot start rank {seat}: {error.strerror}"
    return None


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
    try:
        with naming_limits(size, 0):
            crew = Crew(size, label=label, bind=bind)
    except OSError as error:
        print(f"rankmesh: cannot start the job: {error.strerror}", file=sys.stderr)
        return 1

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
        problem = _start_ranks(crew, rank_command(*target), environment, received)
        if not problem:
            supervisor.watch()
        unfinished = bool(crew.running) or len(crew.exits) < size
    finally:
        crew.close()
    for line in [problem] if problem else supervisor.aftermath():
        say(line)
    crew.screens[0].drain(lambda: supervisor.patience)
    if failure := crew.screens[0].failure:
        crew.say(f"could not write the output: {failure.strerror}")
    unfinished |= not crew.drain(lambda: supervisor.patience)
    for fd, screen in enumerate(crew.screens, 1):
        if screen.is_closed:  # Python would otherwise fail once more, flushing it at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), fd)
    if problem or any(screen.failure for screen in crew.screens):
        return 1
    if is_cut_off():
        return 128 + signal.SIGPIPE
    if supervisor.root is not None:
        return (supervisor.abort or supervisor.failures[supervisor.root]).get("code", 1)
    return 128 + received[0] if received and unfinished else 0
