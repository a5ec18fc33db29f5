"""What `rankmesh run` does: a job at the command line, with its signals and its terminal."""

import os
import signal
import sys
from collections.abc import Mapping, Sequence

from rankmesh.bootstrap.commands import rank_command
from rankmesh.diagnostics import limits
from rankmesh.launcher.policy import FailurePolicy
from rankmesh.launcher.process_set import ProcessSet, naming_limits
from rankmesh.launcher.supervisor import Supervisor, describe_failure

_STOPPING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_CUT_OFF = ("raised BrokenPipeError: [Errno 32] Broken pipe", "was killed by SIGPIPE")


def _handle_signals(supervisor: Supervisor, received: list[int]) -> None:
    process_set = supervisor.process_set

    def stop(number: int, _: object) -> None:
        received.append(number)
        supervisor.forward(number)

    def suspend(number: int, _: object) -> None:
        process_set.send_signal(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        process_set.send_signal(signal.SIGCONT)

    def forward(number: int, _: object) -> None:
        process_set.send_signal(number)

    handlers = dict.fromkeys(_STOPPING_SIGNALS, stop)
    handlers |= {signal.SIGTSTP: suspend, signal.SIGUSR1: forward, signal.SIGUSR2: forward}
    for number, handler in handlers.items():
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, handler)


def _start_ranks(
    process_set: ProcessSet,
    command: Sequence[str],
    environment: Mapping[str, str],
    received: list[int],
) -> str | None:
    """Returns what went wrong, if anything did."""
    try:
        process_set.input.forward_always()
    except RuntimeError:
        return f"cannot start the job: {limits.too_many_threads(len(process_set.slots))}"
    for slot in process_set.slots:
        if received:
            break
        try:
            with naming_limits(len(process_set.slots), slot):
                process_set.start(slot, command, environment, reads_input=slot == 0)
        except OSError as error:
            return f"cannot start rank {slot}: {error.strerror}"
    return None


def run_job(
    target: Sequence[str],
    size: int,
    environment: Mapping[str, str],
    *,
    label: bool,
    bind: bool,
    grace: float,
    policy: FailurePolicy,
) -> int:
    """Returns the exit code."""
    try:
        with naming_limits(size, 0):
            process_set = ProcessSet(size, label=label, bind=bind)
    except OSError as error:
        print(f"rankmesh: cannot start the job: {error.strerror}", file=sys.stderr)
        return 1

    def is_cut_off() -> bool:
        """As by `| head`, which is no news to the user."""
        cause = supervisor.root is not None and supervisor.failures[supervisor.root]["cause"]
        return process_set.screens[0].is_closed and cause in _CUT_OFF

    def say(text: str) -> None:
        if not is_cut_off():
            process_set.say(text)

    def restart(slot: int, variables: dict[str, str]) -> None:
        reads_input = process_set.segment.slot(slot).rank == 0
        process_set.start(slot, command, {**environment, **variables}, reads_input)

    command = rank_command(*target)
    supervisor = policy.supervise(
        process_set, lambda *failure: say(describe_failure(*failure)), grace, restart
    )
    received: list[int] = []
    _handle_signals(supervisor, received)
    try:
        problem = _start_ranks(process_set, command, environment, received)
        if not problem:
            supervisor.watch()
        unfinished = bool(process_set.running) or len(process_set.exits) < size
    finally:
        process_set.close()
    for line in [problem] if problem else supervisor.aftermath():
        say(line)
    process_set.screens[0].drain(lambda: supervisor.output_timeout)
    if failure := process_set.screens[0].failure:
        process_set.say(f"could not write the output: {failure.strerror}")
    unfinished |= not process_set.drain(lambda: supervisor.output_timeout)
    for fd, screen in enumerate(process_set.screens, 1):
        if screen.is_closed:  # Python would otherwise fail once more, flushing it at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), fd)
    if problem or any(screen.failure for screen in process_set.screens):
        return 1
    if is_cut_off():
        return 128 + signal.SIGPIPE
    if supervisor.root is not None:
        return (supervisor.abort or supervisor.failures[supervisor.root]).get("code", 1)
    return 128 + received[0] if received and unfinished else 0
