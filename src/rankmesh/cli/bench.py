"""`rankmesh bench`: time the operations on this machine."""

import json
import platform
import sys
from pathlib import Path
from statistics import geometric_mean, median

import click

import rankmesh
from rankmesh.cli.benchmark import plot, report
from rankmesh.cli.benchmark.cases import Case, grid, grid_options
from rankmesh.cli.benchmark.choices import Choices, find_choices
from rankmesh.cli.benchmark.mpis import MPI_SCRIPT, find_installed
from rankmesh.cli.benchmark.rounds import RANK_SCRIPT, Job, JobError, Times, measure

OURS = "rankmesh"


@click.command()
@grid_options(sizes="8B,4KiB,64KiB,1MiB,16MiB", rounds=5)
@click.option(
    "--mpi/--no-mpi",
    "with_mpi",
    default=True,
    help="Also time mpi4py's MPI, if one is installed.  [default: on]",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
@plot.plot_option()
def bench(
    ranks: int,
    ops: list[str],
    sizes: list[int],
    rounds: int,
    with_mpi: bool,
    as_json: bool,
    plot_file: Path | None,
) -> None:
    """Time collectives and messages on this machine.

    Calls are made from Python on float32 NumPy arrays, and their results are checked. A time is
    the slowest rank's, and ping_pong's is one way. GB/s is the size divided by the median time.
    The report also has the host's topology, each case's algorithm, and the speedup over MPI.

    \b
    Example:
      rankmesh bench -n 4 --ops all_reduce,broadcast --sizes 8B,4KiB,1MiB
    """
    cases = grid(ranks, ops, sizes)
    times = _measure(cases, ranks, rounds, with_mpi)
    choices = find_choices(ranks, cases)
    if plot_file:
        title = f"{ranks} ranks on {report.machine()}"
        plot.draw(plot_file, title, times, {name: name for name in times})
    (_print_json if as_json else _print_table)(ranks, times, choices)


def _measure(cases: list[Case], ranks: int, rounds: int, with_mpi: bool) -> Times:
    """An MPI that is missing or fails does not cost the user the rest of the report."""
    command = [sys.executable, "-m", "rankmesh", "run", "-n", str(ranks), str(RANK_SCRIPT)]
    ours = Job(OURS, command, rounds)
    if with_mpi:
        try:
            name, mpi = find_installed()
            return measure([ours, Job(name, mpi.command(ranks, MPI_SCRIPT), rounds)], cases, ranks)
        except (LookupError, JobError) as error:
            if isinstance(error, JobError) and error.job == OURS:
                raise
            click.echo(f"Leaving out MPI: {error}", err=True)
    return measure([ours], cases, ranks)


def _print_json(ranks: int, times: Times, choices: Choices) -> None:
    results = report.records(times[OURS])
    for record, case in zip(results, times[OURS], strict=True):
        record["algorithm"] = choices.algorithms[case] or None
    mpis = [{"name": name, "results": report.records(times[name])} for name in list(times)[1:]]
    facts = {
        "ranks": ranks,
        "machine": report.machine(),
        "results": results,
        "version": rankmesh.__version__,
        "kernel": platform.release(),
        "host": choices.host,
        "mpi": mpis[0] if mpis else None,
    }
    click.echo(json.dumps(facts, indent=2))


def _print_table(ranks: int, times: Times, choices: Choices) -> None:
    header = ["Operation", "Size", "Median", "Best round", "Worst round", "GB/s", "Algorithm"]
    rows = [
        [
            case.op,
            case.size,
            *(report.format_time(pick(values)) for pick in (median, min, max)),
            f"{case.nbytes / median(values) / 1000:.2f}" if case.nbytes else "",
            choices.algorithms[case],
        ]
        for case, values in times[OURS].items()
    ]
    for name in list(times)[1:]:
        speedups = [median(times[name][case]) / median(times[OURS][case]) for case in times[OURS]]
        for row, theirs, speedup in zip(rows, times[name].values(), speedups, strict=True):
            row += [report.format_time(median(theirs)), f"{speedup:.2f}x"]
        if len(rows) > 1:
            blanks = [""] * (len(header) - 1)
            rows.append(["overall", "geomean", *blanks, f"{geometric_mean(speedups):.2f}x"])
        header += [name, "Speedup"]
    title = (
        f"Microseconds per call, {ranks} ranks on {report.machine()}\n"
        f"rankmesh {rankmesh.__version__}, Linux {platform.release()}.\n{choices.describe()}"
    )
    report.print_table(title, header, rows)
