"""Let the libraries' jobs take turns at each case, round after round, and collect their times."""

import contextlib
import json
import os
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired
from typing import NamedTuple

import click

from rankmesh.cli.benchmark.cases import Case
from rankmesh.cli.benchmark.loop import RESULT_PREFIX

RANK_SCRIPT = Path(__file__).with_name("rank.py")
STALL_SECONDS = 600

Times = dict[str, dict[Case, list[float]]]
"""Microseconds per call: by library and case, one for each round."""


class JobError(click.ClickException):
    def __init__(self, job: str, problem: str) -> None:
        super().__init__(f"{job} {problem}")
        self.job = job


class Job(NamedTuple):
    """A command that starts ranks of the timing loop, and how often it times each case."""

    name: str
    command: Sequence[str]
    rounds: int


def measure(jobs: Sequence[Job], cases: Sequence[Case], ranks: int) -> Times:
    """Time every case under every job, with a progress bar on standard error.

    A shared machine's speed can double or halve from one second to the next, so the turns are
    short. All jobs stay up for that, and those that wait sleep in a read, outside their library.
    """
    from rich.console import Console
    from rich.progress import Progress

    rounds = range(max(job.rounds for job in jobs))
    turns = [job for index in rounds for job in jobs if index < job.rounds]
    times: Times = {job.name: {case: [] for case in cases} for job in jobs}
    console = Console(stderr=True)
    with contextlib.ExitStack() as stack:
        # A thread that redraws on a timer would take a core from a rank while it is being timed.
        progress = Progress(
            console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
        )
        if console.is_terminal:  # Rich 13 ends even a disabled display with a blank line.
            stack.enter_context(progress)
        task = progress.add_task("starting", total=len(turns) * len(cases))
        running = {job.name: stack.enter_context(_start(job, ranks)) for job in jobs}
        for each in running.values():
            each.time(cases[0])  # Untimed: none may still be starting while another is measured.
        for case in cases:
            for job in turns:
                progress.update(task, description=str(case), advance=1, refresh=True)
                times[job.name][case].append(running[job.name].time(case))
    return times


class _Running(NamedTuple):
    name: str
    launcher: Popen[str]
    orders: list[int]  # A pipe to each rank.
    log: Path

    def time(self, case: Case) -> float:
        """Microseconds per call."""
        for pipe in self.orders:
            os.write(pipe, f"{case.op}:{case.nbytes}\n".encode())
        chatter = []
        while line := self._next_line():
            if line.startswith(RESULT_PREFIX):
                seconds, right = json.loads(line.removeprefix(RESULT_PREFIX))
                if not right:
                    raise JobError(self.name, f"gave a wrong result in {case}")
                return float(seconds) * 1e6
            chatter.append(line)
        code = self.launcher.wait()
        output = chatter + self.log.read_text(errors="replace").splitlines(keepends=True)
        raise JobError(
            self.name, f"stopped in {case}, with exit code {code}\n{''.join(output[-40:])}"
        )

    def _next_line(self) -> str:
        """The next line of output, or "" at its end. A job that stalls is ended."""
        assert self.launcher.stdout is not None
        watchdog = threading.Timer(STALL_SECONDS, self.launcher.terminate)
        watchdog.start()
        try:
            return str(self.launcher.stdout.readline())
        finally:
            watchdog.cancel()


@contextlib.contextmanager
def _start(job: Job, ranks: int) -> Iterator[_Running]:
    with tempfile.TemporaryDirectory() as directory:
        pipes, log = [Path(directory, str(rank)) for rank in range(ranks)], Path(directory, "log")
        for pipe in pipes:
            os.mkfifo(pipe)
        orders = [os.open(pipe, os.O_RDWR) for pipe in pipes]  # Write-only would wait for a reader.
        with log.open("w") as errors:
            launcher = Popen(
                [*job.command, directory], stdin=DEVNULL, stdout=PIPE, stderr=errors, text=True
            )
        try:
            yield _Running(job.name, launcher, orders, log)
        finally:
            for order in orders:
                os.close(order)
            with contextlib.suppress(TimeoutExpired):
                launcher.wait(3)
            launcher.terminate()  # Unlike a kill, this lets it end its ranks.
            launcher.communicate()
