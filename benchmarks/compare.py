"""Time rankmesh against Open MPI, MPICH, Intel MPI and Gloo. This is what `make bench` runs."""

import json
import os
import sys
import sysconfig
from fnmatch import fnmatchcase
from pathlib import Path
from statistics import median

import click
import comparison
from everyday_calls import CALLS
from libraries import HERE, LIBRARIES, SetupError, loopback_only

from rankmesh.cli.benchmark import plot, report
from rankmesh.cli.benchmark.cases import Case, comma_separated, grid, grid_options, one_of
from rankmesh.cli.benchmark.rounds import RANK_SCRIPT, Job, Times, measure

# Gloo is far slower than the others, and no ratio depends on it.
GLOO_ROUNDS = 3


def calls_matching(pattern: str) -> tuple[str, ...]:
    names = tuple(name for name in CALLS if fnmatchcase(name, pattern.strip()))
    if not names:
        raise ValueError(f"{pattern!r} matches no everyday call; --list-calls shows them")
    return names


@click.command()
@click.option(
    "--grid",
    "which",
    type=click.Choice(["sizes", "everyday", "both"]),
    help="Operations by size, or everyday calls on small data.  "
    "[default: the one that --ops, --sizes or --calls narrows, or else both]",
)
@grid_options(sizes="8B,4KiB,64KiB,1MiB,16MiB,128MiB", rounds=9)
@click.option(
    "--calls",
    default="*",
    callback=comma_separated(calls_matching),
    metavar="LIST",
    help="Names of everyday calls, or patterns such as '*tensor*'.  [default: all]",
)
@click.option("--list-calls", is_flag=True, help="Show the everyday calls' code, and time nothing.")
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
@click.option("--markdown", is_flag=True, help="Print the tables as Markdown.")
@click.option(
    "--namespace/--no-namespace",
    default=True,
    help="Run each job in a network namespace that has only loopback.  [default: on]",
)
def compare(
    which: str | None,
    ranks: int,
    ops: list[str],
    sizes: list[int],
    rounds: int,
    calls: list[tuple[str, ...]],
    list_calls: bool,
    libraries: list[str],
    json_file: Path | None,
    plot_file: Path | None,
    markdown: bool,
    namespace: bool,
) -> None:
    """Time rankmesh and other libraries in turn, all with the same Python loop.

    The MPIs are installed under build/peers/ on first use. Gloo runs three rounds at most,
    and has no part in the everyday grid.

    \b
    Examples:
      make bench ARGS="-n 8 --ops barrier,all_reduce --sizes 8B,64KiB --markdown"
      make bench ARGS="--calls 'halo*,scan' --libraries rankmesh,mpich"
    """
    names = [name for name in CALLS if any(name in matches for matches in calls)]
    if list_calls:
        print(*(CALLS[name] for name in names), sep="\n\n")
        return
    which = which or implied_grid()
    cases = grid(ranks, ops, sizes) if which != "everyday" else []
    if which == "everyday" and plot_file:
        raise click.UsageError("--plot draws the grid of sizes, which is not being run")
    if which == "everyday" and libraries == ["gloo"]:
        raise click.UsageError("Gloo has no part in the everyday grid")
    if json_file and not os.access(json_file.parent, os.W_OK):
        raise click.BadParameter(f"cannot write in {json_file.parent}", param_hint="'--json'")
    try:
        prefix = loopback_only() if namespace else []
    except SetupError as error:
        raise click.ClickException(
            f"{error}. Run as root, or allow unprivileged user namespaces, or pass --no-namespace "
            "to let the launchers listen on this machine's own network."
        ) from None

    libraries = installed(libraries)
    show = comparison.print_markdown if markdown else report.print_table
    by_size: Times = {}
    everyday: Times = {}
    if cases:
        by_size = measure([job(name, ranks, rounds, prefix) for name in libraries], cases, ranks)
        if json_file:  # Already, so that a failure in the other grid does not lose these.
            save(json_file, ranks, by_size, everyday)
        if plot_file:
            labels = {name: LIBRARIES[name].title for name in by_size}
            plot.draw(plot_file, f"{ranks} ranks on {report.machine()}", by_size, labels)
        show(comparison.title(by_size, ranks), *comparison.table(by_size))
    jobs = [everyday_job(name, ranks, rounds, prefix) for name in libraries if name != "gloo"]
    if which != "sizes" and jobs:
        everyday = measure(jobs, [Case(name, 0) for name in names], ranks)
        if json_file:
            save(json_file, ranks, by_size, everyday)
        if by_size:
            print()
        show(comparison.title(everyday, ranks), *comparison.everyday_table(everyday))


def implied_grid() -> str:
    sizes, everyday = is_given("ops") or is_given("sizes"), is_given("calls")
    return "both" if sizes == everyday else "sizes" if sizes else "everyday"


def is_given(option: str) -> bool:
    source = click.get_current_context().get_parameter_source(option)
    return source is not click.core.ParameterSource.DEFAULT


def installed(names: list[str]) -> list[str]:
    """Install these libraries. Intel MPI exists only for x86-64, so one may be left out."""
    usable = []
    for name in names:
        try:
            LIBRARIES[name].install()
            usable.append(name)
        except SetupError as error:
            if name == "rankmesh" or is_given("libraries"):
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


def everyday_job(name: str, ranks: int, rounds: int, prefix: list[str]) -> Job:
    library, packages = LIBRARIES[name], sysconfig.get_path("platlib")
    command = library.command(ranks, HERE / "everyday_rank.py", library.interface, packages)
    return Job(name, [*prefix, *command], rounds)


def save(path: Path, ranks: int, by_size: Times, everyday: Times) -> None:
    libraries = {name: {"version": LIBRARIES[name].version()} for name in by_size | everyday}
    for name, times in by_size.items():
        libraries[name]["results"] = report.records(times)
    for name, times in everyday.items():
        libraries[name]["everyday"] = [
            {"call": case.op, "median_us": median(rounds), "rounds_us": rounds}
            for case, rounds in times.items()
        ]
    saved = {"ranks": ranks, "machine": report.machine(), "libraries": libraries}
    path.write_text(json.dumps(saved, indent=2) + "\n")


if __name__ == "__main__":
    compare()
