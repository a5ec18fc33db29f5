"""Time a loop of uneven work and small all_reduces, beside a program that keeps every CPU busy.

A rank that gives up its CPU at the wrong moment loses a whole time slice, and only now and then.
So a round's time is its total, and a library's time is the mean of its rounds.
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from statistics import mean

import click
import comparison
from libraries import HERE, LIBRARIES, loopback_only

from rankmesh.cli.benchmark.cases import Case, comma_separated, one_of
from rankmesh.cli.benchmark.report import format_time, machine
from rankmesh.cli.benchmark.rounds import Job, measure

MPIS = ["openmpi", "mpich", "intelmpi"]


@contextlib.contextmanager
def busy_cpus() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for cpu in os.sched_getaffinity(0):
            # It ends with this process, even if that is killed.
            source = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(10**5))"
            stranger = stack.enter_context(subprocess.Popen([sys.executable, "-c", source]))
            stack.callback(stranger.kill)
            os.sched_setaffinity(stranger.pid, {cpu})
        yield


@click.command(help=__doc__)
@click.option("-n", "--ranks", type=click.IntRange(2), default=2, show_default=True)
@click.option(
    "--work",
    default="5,20,75,300,1000,5000",
    callback=comma_separated(int),
    show_default=True,
    help="Mean microseconds of work in a step.",
)
@click.option("--rounds", type=click.IntRange(1), default=7, show_default=True)
@click.option("--mpis", default=",".join(MPIS), callback=comma_separated(one_of(MPIS)))
@click.option("--idle", is_flag=True, help="Start no other program.")
def main(ranks: int, work: list[int], rounds: int, mpis: list[str], idle: bool) -> None:
    jobs = []
    for name in ["rankmesh", *mpis]:
        library = LIBRARIES[name]
        library.install()
        command = library.command(ranks, HERE / "busy_rank.py", library.interface)
        jobs.append(Job(name, [*loopback_only(), *command], rounds))
    cases = [Case("work", microseconds) for microseconds in work]
    with contextlib.nullcontext() if idle else busy_cpus():
        times = measure(jobs, cases, ranks)
    rows = []
    for case in cases:
        ours, *theirs = (mean(by_case[case]) for by_case in times.values())
        cells = map(format_time, (ours, *theirs))
        rows.append([str(case.nbytes), *cells, f"{min(theirs) / ours:.2f}x"])
    comparison.print_markdown(
        f"Mean microseconds per step, {ranks} ranks on {machine()}.",
        ["Work, µs", *(LIBRARIES[name].title for name in times), "Speedup"],
        rows,
    )


if __name__ == "__main__":
    main()
