"""Time rankmesh's MPI, Gloo and hierarchical engines against the plain libraries beneath them."""

import json
import os
import sys
import tempfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import click
from comparison import print_markdown
from hosts import Hosts, Unavailable, parse_ranks
from libraries import HERE, LIBRARIES, SetupError

from rankmesh.cli.benchmark import report
from rankmesh.cli.benchmark.cases import (
    OPERATIONS,
    Case,
    comma_separated,
    grid,
    grid_options,
    one_of,
    parse_size,
)

PARTS = ("one_host", "two_hosts")
LAUNCHERS = {"mpich": "mpich", "openmpi": "openmpi", "gloo": "torchrun"}
UNLIMITED = "unlimited"
# MPICH has an all_reduce that works host by host and a flat one. On one host the first is twice as
# fast as its own choice. On two, either can win, by the speed of the link, so both are timed.
COMPOSITION = "MPIR_CVAR_ALLREDUCE_COMPOSITION"
MPICH_ALL_REDUCES = {"default": "0", "by host": "1", "flat": "2"}
SECONDS_PER_TURN = 30  # Far more than any takes: a job that needs this long has stalled.
START_SECONDS = 120

Record = dict[str, Any]


class Setup(NamedTuple):
    """What one job measures on."""

    library: str
    ranks: tuple[int, ...]
    rate: str = UNLIMITED
    mpich_all_reduce: str | None = None


@click.command()
@grid_options(sizes="8B,4KiB,64KiB,1MiB,4MiB,16MiB,128MiB", rounds=9)
@click.option(
    "--parts",
    default=",".join(PARTS),
    callback=comma_separated(one_of(PARTS)),
    show_default=True,
    metavar="LIST",
    help="--ranks, --ops and --sizes are for one host. Two hosts have options of their own.",
)
@click.option(
    "--libraries",
    default=",".join(LAUNCHERS),
    callback=comma_separated(one_of(list(LAUNCHERS))),
    show_default=True,
    metavar="LIST",
)
@click.option(
    "--layouts",
    default="2+2",
    callback=comma_separated(parse_ranks),
    show_default=True,
    metavar="LIST",
    help="Ranks on each of two hosts.",
)
@click.option(
    "--rates",
    default=f"{UNLIMITED},1gbit",
    callback=comma_separated(str.strip),
    show_default=True,
    metavar="LIST",
    help="Speeds of the link, in tc's words.",
)
@click.option(
    "--link-ops",
    default="all_reduce,all_gather,broadcast",
    callback=comma_separated(one_of(OPERATIONS)),
    show_default=True,
    metavar="LIST",
    help="Operations on two hosts.",
)
@click.option(
    "--link-sizes",
    default="8B,4KiB,64KiB,1MiB,16MiB,64MiB",
    callback=comma_separated(parse_size),
    show_default=True,
    metavar="LIST",
    help="Sizes on two hosts.",
)
@click.option(
    "--json",
    "json_file",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Also save every round's times to this file.",
)
@click.option("--markdown", is_flag=True, help="Print the tables as Markdown.")
def engines(
    ranks: int,
    ops: list[str],
    sizes: list[int],
    rounds: int,
    parts: list[str],
    libraries: list[str],
    layouts: list[tuple[int, ...]],
    rates: list[str],
    link_ops: list[str],
    link_sizes: list[int],
    json_file: Path | None,
    markdown: bool,
) -> None:
    """Time a plain library and rankmesh on top of it, in turns, within the same processes.

    On one host the library's engine is named, so that it carries every byte. On two hosts rankmesh
    has its hierarchical default. A ratio is rankmesh's time over the plain library's, as the median
    over rounds, so below 1 rankmesh is faster.

    \b
    Example:
      python benchmarks/engines.py --parts one_host --libraries mpich --ops all_reduce --sizes 1MiB
    """
    if json_file and not os.access(json_file.parent, os.W_OK):
        raise click.BadParameter(f"cannot write in {json_file.parent}", param_hint="'--json'")
    one_host_cases = grid(ranks, ops, sizes)
    link_cases = grid(max(map(sum, layouts)), link_ops, link_sizes)
    show = print_markdown if markdown else report.print_table
    saved: dict[str, Any] = {"machine": report.machine()}

    def publish(part: str, records: list[Record]) -> None:
        """At once, so that a later job's failure loses nothing."""
        saved.setdefault(part, []).extend(records)
        if json_file:
            json_file.write_text(json.dumps(saved, indent=2) + "\n")
        show(*(one_host_table if part == "one_host" else two_hosts_table)(records))
        print(flush=True)

    try:
        if "openmpi" in libraries:
            LIBRARIES["openmpi"].install()
        for library in libraries if "one_host" in parts else []:
            setup = Setup(library, (ranks,), UNLIMITED, "by host" if library == "mpich" else None)
            publish("one_host", measure(setup, one_host_cases, rounds))
        for library in libraries if "two_hosts" in parts else []:
            for variant in ("default", "flat") if library == "mpich" else (None,):
                setups = [Setup(library, each, rate, variant) for rate in rates for each in layouts]
                records = [r for setup in setups for r in measure(setup, link_cases, rounds)]
                publish("two_hosts", records)
    except (SetupError, Unavailable, TimeoutError) as error:
        raise click.ClickException(str(error)) from None


def measure(setup: Setup, cases: Sequence[Case], rounds: int) -> list[Record]:
    layout = format_ranks(setup.ranks)
    print(f"Timing {setup.library} on {layout} ranks, link {setup.rate}", file=sys.stderr)
    one_host = len(setup.ranks) == 1
    env = {name: text for name, text in os.environ.items() if not name.startswith("RANKMESH_")}
    if setup.mpich_all_reduce:
        env[COMPOSITION] = MPICH_ALL_REDUCES[setup.mpich_all_reduce]
    if sum(setup.ranks) > len(os.sched_getaffinity(0)):
        env["RANKMESH_CORES"] = "1"  # The hosts share cores, and the MPIs are told to yield too.
    with Hosts() as hosts, tempfile.NamedTemporaryFile("r") as results:
        if setup.rate != UNLIMITED:
            hosts.limit(setup.rate)
        arguments = [
            # With `-m mpi4py`, an exception aborts the job instead of hanging it.
            *(() if setup.library == "gloo" else ("-m", "mpi4py")),
            *(HERE / "engine_rank.py", LIBRARIES[setup.library].interface),
            *("named" if one_host else "default", str(rounds), results.name),
            *(f"{case.op}:{case.nbytes}" for case in cases),
        ]
        job = hosts.start(LAUNCHERS[setup.library], setup.ranks, arguments, env=env)
        outcome = job.wait(START_SECONDS + SECONDS_PER_TURN * rounds * len(cases))
        if any(outcome.codes):
            raise click.ClickException(f"{setup.library} failed with {outcome}")
        return [setup._asdict() | with_ratios(json.loads(line)) for line in results]


def with_ratios(record: Record) -> Record:
    """Times of one round were taken within moments, so their ratio is steadier than either."""
    times = record["rounds_us"]
    return record | {
        "median_us": {name: median(rounds) for name, rounds in times.items()},
        "ratio": median(a / b for a, b in zip(times["rankmesh"], times["plain"], strict=True)),
    }


def title(record: Record, where: str) -> str:
    library = LIBRARIES[record["library"]]
    # MPICH and Gloo are this environment's own, not those that compare.py installs.
    version = (
        library.version() if record["library"] == "openmpi" else metadata.version(library.package)
    )
    details = f"{library.package} {version}"
    if variant := record["mpich_all_reduce"]:
        details += f", all_reduce: {variant}"
    return (
        f"Engine {record['engine']} against plain {library.title} ({details}), "
        f"{where}.\nMedian microseconds per call on {report.machine()}."
    )


def time_header(record: Record) -> list[str]:
    return [LIBRARIES[record["library"]].title, "rankmesh", "Ratio"]


def time_cells(record: Record) -> list[str]:
    times = (report.format_time(record["median_us"][name]) for name in ("plain", "rankmesh"))
    return [*times, f"{record['ratio']:.2f}"]


def format_ranks(ranks: Sequence[int]) -> str:
    return "+".join(map(str, ranks))


def size_of(record: Record) -> str:
    return Case(record["op"], record["bytes"]).size


def one_host_table(records: Sequence[Record]) -> tuple[str, list[str], list[list[str]]]:
    first = records[0]
    rows = [[record["op"], size_of(record), *time_cells(record)] for record in records]
    header = ["Operation", "Size", *time_header(first)]
    return title(first, f"{first['ranks'][0]} ranks on one host"), header, rows


def two_hosts_table(records: Sequence[Record]) -> tuple[str, list[str], list[list[str]]]:
    rows = [
        [
            *(record["rate"], format_ranks(record["ranks"]), record["op"], size_of(record)),
            *time_cells(record),
            *(f"{record['link_bytes'][name] / 2**20:.2f}" for name in ("plain", "rankmesh")),
        ]
        for record in records
    ]
    header = [
        "Link",
        "Ranks",
        "Operation",
        "Size",
        *time_header(records[0]),
        "Plain, MiB",
        "rankmesh, MiB",
    ]
    where = "on two hosts; MiB are what a call puts on the link, both ways together"
    return title(records[0], where), header, rows


if __name__ == "__main__":
    engines()
