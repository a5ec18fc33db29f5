"""Make sixteen ordinary mistakes on each library, and print what happens as a Markdown table."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from typing import IO, Any

import click
from libraries import HERE, LIBRARIES, Library, loopback_only
from mistake_rank import CASES

from rankmesh.cli.benchmark.cases import comma_separated, one_of

TIMEOUT = 6  # Seconds from the mistake, after which a job counts as hung.
START_TIMEOUT = 120


def read_events(log: IO[bytes], kind: str) -> list[tuple[float, Any]]:
    lines = os.pread(log.fileno(), 2**20, 0).split(b"\n")[:-1]
    events = [json.loads(line[7:]) for line in lines if line.startswith(b"event: ")]
    return sorted((at, detail) for event, at, detail in events if event == kind)


def observe(library: Library, number: int, warm: int, prefix: list[str]) -> str:
    ranks = CASES[number][1]
    arguments = library.interface, str(number), str(warm)
    command = library.command(ranks, HERE / "mistake_rank.py", *arguments)
    if "mpi4py" in command:  # A user starts plain python, without mpi4py's aborting wrapper.
        at = command.index("mpi4py")
        del command[at - 1 : at + 1]
    with tempfile.TemporaryFile("a+b") as log:
        job = subprocess.Popen(
            [*prefix, *command], stdin=subprocess.DEVNULL, stdout=log, stderr=subprocess.DEVNULL
        )
        deadline = time.monotonic() + START_TIMEOUT
        while job.poll() is None and time.monotonic() < deadline:
            time.sleep(0.02)
            if len(starts := read_events(log, "start")) == ranks:
                deadline = starts[-1][0] + TIMEOUT
        starts, results, errors = (read_events(log, each) for each in ("start", "result", "error"))
        if hangs := job.poll() is None:
            job.terminate()
            for _, pid in starts:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            job.wait()
    if not starts:
        raise click.ClickException(f"{library.title} did not start: {' '.join(command)}")
    if hangs:
        return "hang"
    if errors:
        names = ", ".join(dict.fromkeys(name for _, name in errors))
        return f"{names} ({1000 * (errors[-1][0] - starts[-1][0]):,.0f} ms)"
    if len(results) < ranks:  # Not the exit code: a library may crash at exit after any result.
        return "job ends"
    return "right" if all(right for _, right in results) else "wrong"


@click.command()
@click.option(
    "--libraries",
    default=",".join(name for name in LIBRARIES if name != "adapter"),
    callback=comma_separated(one_of(list(LIBRARIES))),
    metavar="LIST",
    show_default=True,
)
@click.option(
    "--warm",
    type=click.IntRange(min=0),
    default=0,
    show_default=True,
    metavar="N",
    help="How often to make the same calls correctly first.",
)
def mistakes(libraries: list[str], warm: int) -> None:
    """Print each library's answer to each mistake.

    "wrong" is a wrong result with no message, and "job ends" a crash or a kill by the launcher
    with no exception. An exception comes with the time until the last rank raised.
    """
    chosen, prefix = [LIBRARIES[name] for name in libraries], loopback_only()
    for library in chosen:
        library.install()
    click.echo(f"| Mistake | {' | '.join(each.title for each in chosen)} |")
    click.echo("|---" * (1 + len(chosen)) + "|")
    for number, (title, _, _) in enumerate(CASES):
        answers = [observe(each, number, warm, prefix) for each in chosen]
        click.echo(f"| {title} | {' | '.join(answers)} |")


if __name__ == "__main__":
    mistakes()
