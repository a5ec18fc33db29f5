"""Run the libraries' jobs in turn, round after round, and collect their times."""

import json
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from typing import NamedTuple

import click

from rankmesh.cli.benchmark.cases import Case
from rankmesh.cli.benchmark.loop import RESULT_PREFIX

RANK_SCRIPT = Path(__file__).with_name("rank.py")
STALL_SECONDS = 600

Times = dict[str, dict[Case, list[float]]]
"""Microseconds per call: by library and case, one for each round."""


class Job(NamedTuple):
    """A command that starts ranks of the timing loop, and how often to run it."""

    name: str
    command: Sequence[str]
    rounds: int


def measure(jobs: Sequence[Job], cases: Sequence[Case]) -> Times:
    """Time every case under every job, with a progress bar on standard error.

    Each job has exited before the next starts, since idle MPI ranks spin. Taking turns spreads
    the machine's slow spells over all libraries.
    """
    from rich.console import Console
    from rich.progress import Progress

    turns = [(i, job) for job in jobs for i in range(job.rounds)]
    turns.sort(key=lambda turn: turn[0])
    times: Times = {job.name: {case: [] for case in cases} for job in jobs}
    console = Console(stderr=True)
    # A thread that redraws on a timer would take a core from a rank while it is being timed.
    with Progress(
        console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as progress:
        task = progress.add_task("", total=len(turns) * len(cases))
        for index, job in turns:
            label = f"{job.name}, round {index + 1} of {job.rounds}"
            progress.update(task, description=label, refresh=True)
            results = _run(job, cases, lambda: progress.update(task, advance=1, refresh=True))
            for case, microseconds in zip(cases, results, strict=True):
                times[job.name][case].append(microseconds)
    return times


def _run(job: Job, cases: Sequence[Case], advance: Callable[[], None]) -> list[float]:
    """One round's microseconds per call, case by case."""
    results: list[float] = []
    argv = [*job.command, *(f"{case.op}:{case.nbytes}" for case in cases)]
    with tempfile.TemporaryFile("a+", errors="replace") as log:
        launcher = Popen(argv, stdin=DEVNULL, stdout=PIPE, stderr=log, text=True)
        try:
            while line := _next_line(launcher):
                if not line.startswith(RESULT_PREFIX):
                    print(line, end="", file=log, flush=True)
                    continue
                seconds, right = json.loads(line.removeprefix(RESULT_PREFIX))
                if not right:
                    case = cases[len(results)]
                    raise click.ClickException(f"{job.name} gave a wrong result in {case}")
                results.append(seconds * 1e6)
                advance()
            launcher.wait()
        finally:
            launcher.terminate()  # Unlike a kill, this lets it end its ranks.
            launcher.communicate()
        if launcher.returncode or len(results) < len(cases):
            where = f"in {cases[len(results)]}" if len(results) < len(cases) else "at its end"
            log.seek(0)
            output = "".join(log.readlines()[-40:])
            raise click.ClickException(
                f"{job.name} stopped {where}, with exit code {launcher.returncode}\n{output}"
            )
    return results


def _next_line(launcher: Popen[str]) -> str:
    """The next line of output, or "" at its end. A job that stalls is ended."""
    assert launcher.stdout is not None
    watchdog = threading.Timer(STALL_SECONDS, launcher.terminate)
    watchdog.start()
    try:
        return launcher.stdout.readline()
    finally:
        watchdog.cancel()
