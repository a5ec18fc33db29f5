"""`rankmesh bench`: time the operations on this machine."""

import json
import sys
from pathlib import Path
from statistics import median

import click

from rankmesh.cli.benchmark import plot, report
from rankmesh.cli.benchmark.cases import grid, grid_options
from rankmesh.cli.benchmark.rounds import RANK_SCRIPT, Job, measure


@click.command()
@grid_options(sizes="8B,4KiB,64KiB,1MiB,16MiB", rounds=5)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
@plot.plot_option()
def bench(
    ranks: int, ops: list[str], sizes: list[int], rounds: int, as_json: bool, plot_file: Path | None
) -> None:
    """Time collectives and messages on this machine.

    Calls are made from Python on float32 NumPy arrays, and their results are checked. A time is
    the slowest rank's, and ping_pong's is one way. GB/s is the size divided by the median time.

    \b
    Example:
      rankmesh bench -n 4 --ops all_reduce,broadcast --sizes 8B,4KiB,1MiB
    """
    command = [sys.executable, "-m", "rankmesh", "run", "-n", str(ranks), str(RANK_SCRIPT)]
    times = measure([Job("rankmesh", command, rounds)], grid(ranks, ops, sizes), ranks)["rankmesh"]
    if plot_file:
        title = f"{ranks} ranks on {report.machine()}"
        plot.draw(plot_file, title, {"rankmesh": times}, {"rankmesh": "rankmesh"})
    if as_json:
        results = {"ranks": ranks, "machine": report.machine(), "results": report.records(times)}
        click.echo(json.dumps(results, indent=2))
        return
    rows = [
        [
            case.op,
            case.size,
            *(report.format_time(pick(values)) for pick in (median, min, max)),
            f"{case.nbytes / median(values) / 1000:.2f}" if case.nbytes else "",
        ]
        for case, values in times.items()
    ]
    report.print_table(
        f"Microseconds per call, {ranks} ranks on {report.machine()}",
        ["Operation", "Size", "Median", "Best round", "Worst round", "GB/s"],
        rows,
    )
