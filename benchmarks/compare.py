"""Time rankmesh against Open MPI, MPICH, Intel MPI and Gloo. This is what `make bench` runs."""

import json
import os
import sys
from pathlib import Path

import click
import comparison
from libraries import HERE, LIBRARIES, SetupError, loopback_only

from rankmesh.cli.benchmark import plot, report
from rankmesh.cli.benchmark.cases import comma_separated, grid, grid_options, one_of
from rankmesh.cli.benchmark.rounds import RANK_SCRIPT, Job, measure

# Gloo is far slower than the others, and no ratio depends on it.
GLOO_ROUNDS = 3


@click.command()
@grid_options(sizes="8B,4KiB,64KiB,1MiB,16MiB,128MiB", rounds=9)
@click.option(
    "--libraries",
    default=",".join(name for name in LIBRARIES if name != "adapter"),
    callback=comma_separated(one_of(list(LIBRARIES))),
    metavar="LIST",
    help=f"Any of {', '.join(LIBRARIES)}.  [default: all but the adapter]",
)
@click.option(
    "--json",
    "json_file",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Also save every round's times to this file.",
)
@plot.plot_option()
@click.option("--markdown", is_flag=True, help="Print the table as Markdown.")
@click.option(
    "--namespace/--no-namespace",
    default=True,
    help="Run each job in a network namespace that has only loopback.  [default: on]",
)
def compare(
    ranks: int,
    ops: list[str],
    sizes: list[int],
    rounds: int,
    libraries: list[str],
    json_file: Path | None,
    plot_file: Path | None,
    markdown: bool,
    namespace: bool,
) -> None:
    """Time rankmesh and other libraries in turn, all with the same Python loop.

    The MPIs are installed under build/peers/ on first use. Gloo runs three rounds at most.

    \b
    Example:
      make bench ARGS="-n 8 --ops barrier,all_reduce --sizes 8B,64KiB --markdown"
    """
    cases = grid(ranks, ops, sizes)
    if json_file and not os.access(json_file.parent, os.W_OK):
        raise click.BadParameter(f"cannot write in {json_file.parent}", param_hint="'--json'")
    try:
        prefix = loopback_only() if namespace else []
    except SetupError as error:
        raise click.ClickException(
            f"{error}. Run as root, or allow unprivileged user namespaces, or pass --no-namespace "
            "to let the launchers listen on this machine's own network."
        ) from None

    jobs = [job(name, ranks, rounds, prefix) for name in installed(libraries)]
    times = measure(jobs, cases, ranks)
    if json_file:
        results = {
            name: {"version": LIBRARIES[name].version(), "results": report.records(times[name])}
            for name in times
        }
        saved = {"ranks": ranks, "machine": report.machine(), "libraries": results}
        json_file.write_text(json.dumps(saved, indent=2) + "\n")
    if plot_file:
        labels = {name: LIBRARIES[name].title for name in times}
        plot.draw(plot_file, f"{ranks} ranks on {report.machine()}", times, labels)
    show = comparison.print_markdown if markdown else report.print_table
    show(comparison.title(times, ranks), *comparison.table(times))


def installed(names: list[str]) -> list[str]:
    """Install these libraries. Intel MPI exists only for x86-64, so one may be left out."""
    source = click.get_current_context().get_parameter_source("libraries")
    usable = []
    for name in names:
        try:
            LIBRARIES[name].install()
            usable.append(name)
        except SetupError as error:
            if name == "rankmesh" or source is not click.core.ParameterSource.DEFAULT:
                raise click.ClickException(str(error)) from None
            print(f"Leaving out {name}: {error}", file=sys.stderr)
    return usable


def job(name: str, ranks: int, rounds: int, prefix: list[str]) -> Job:
    library = LIBRARIES[name]
    if name == "rankmesh":
        command = library.command(ranks, RANK_SCRIPT)
    else:
        command = library.command(ranks, HERE / "peer_rank.py", library.interface)
    return Job(name, [*prefix, *command], min(rounds, GLOO_ROUNDS) if name == "gloo" else rounds)


if __name__ == "__main__":
    compare()
