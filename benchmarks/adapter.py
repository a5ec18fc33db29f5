"""Time one mpi4py program of everyday calls on the adapter and on three MPIs.

The calls are mpi4py's side of the everyday grid, and those of adapter_calls.py.
"""

import fnmatch
from statistics import geometric_mean, median

import click
import comparison
from adapter_calls import ADAPTER_CALLS, LARGE_CALLS
from compare import everyday_job
from everyday_calls import CALLS
from libraries import LIBRARIES, loopback_only

from rankmesh.cli.benchmark.cases import Case
from rankmesh.cli.benchmark.report import format_time, machine
from rankmesh.cli.benchmark.rounds import measure

NAMES = ["adapter", "openmpi", "mpich", "intelmpi"]


@click.command(help=__doc__)
@click.option("-n", "--ranks", type=click.IntRange(2), default=2, show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True)
@click.option(
    "--large", is_flag=True, help="Time the v and w collectives on larger blocks instead."
)
@click.argument("patterns", nargs=-1)
def main(ranks: int, rounds: int, large: bool, patterns: tuple[str, ...]) -> None:
    names = [
        name
        for name in (LARGE_CALLS if large else ADAPTER_CALLS | CALLS)
        if any(fnmatch.fnmatch(name, each) for each in patterns or "*")
    ]
    if not names:
        raise click.UsageError(f"no call matches {' or '.join(patterns)}")
    for name in NAMES:
        LIBRARIES[name].install()
    jobs = [everyday_job(name, ranks, rounds, loopback_only()) for name in NAMES]
    times = measure(jobs, [Case(name, 0) for name in names], ranks)
    rows = {name: [median(times[each][Case(name, 0)]) for each in NAMES] for name in names}
    speedups = {name: min(theirs) / ours for name, (ours, *theirs) in rows.items()}
    comparison.print_markdown(
        f"Median microseconds per call, {ranks} ranks on {machine()}.",
        ["Call", *(LIBRARIES[name].title for name in NAMES), "Speedup over the best"],
        [[name, *map(format_time, row), f"{speedups[name]:.2f}x"] for name, row in rows.items()],
    )
    mean, lowest = geometric_mean(speedups.values()), min(speedups.values())
    print(f"{len(rows)} calls: geometric mean {mean:.2f}x, lowest {lowest:.2f}x")


if __name__ == "__main__":
    main()
