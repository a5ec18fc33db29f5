"""Time bucketing and compression of gradients. This is what `make bench-gradients` runs."""

import json
import os
import sys
import tempfile
from collections.abc import Sequence
from statistics import median
from typing import Any

import click
from comparison import print_markdown
from hosts import Hosts, Unavailable, parse_ranks
from libraries import HERE

from rankmesh.cli.benchmark import report
from rankmesh.cli.benchmark.cases import Case, comma_separated, one_of

PARTS = ("bucketing", "compression")
SMALL_ROUNDS_FACTOR = 3  # Its rounds are short, and so easier to disturb.
SECONDS_PER_ROUND = 60  # Far more than any takes: a job that needs this long has stalled.
MIB = 2**20

Record = dict[str, Any]


def measure(
    part: str, rounds: int, ranks: Sequence[int], rate: str = "", engine: str = ""
) -> list[Record]:
    layout = "+".join(map(str, ranks))
    print(f"Timing {part} gradients on {layout} ranks {engine or rate}", file=sys.stderr)
    env = {name: text for name, text in os.environ.items() if not name.startswith("RANKMESH_")}
    if engine:
        env["RANKMESH_ENGINE"] = engine
    with Hosts() as hosts, tempfile.NamedTemporaryFile("r") as results:
        if rate:
            hosts.limit(rate)
        arguments = [str(HERE / "gradients_rank.py"), part, str(rounds), results.name]
        job = hosts.start("mpich", ranks, arguments, env=env)
        outcome = job.wait(SECONDS_PER_ROUND * (rounds + 3))
        if any(outcome.codes):
            raise click.ClickException(f"the job failed with {outcome}")
        records: list[Record] = json.load(results)
    return records


def speedup(baseline: Sequence[float], times: Sequence[float]) -> str:
    """Times of one round were taken within moments, so their ratio is steadier than either."""
    return f"{median(a / b for a, b in zip(baseline, times, strict=True)):.2f}x"


def show_bucketing(rounds: int) -> None:
    rows = []
    for engine in ("mpi", ""):
        for record in measure("small", rounds * SMALL_ROUNDS_FACTOR, (2,), engine=engine):
            times = record["rounds_ms"]["one by one"], record["rounds_ms"]["bucketed"]
            gradients = f"{record['count']} x {Case('all_reduce', record['bytes']).size}"
            medians = [f"{median(each):.2f}" for each in times]
            rows.append([record["engine"], record["op"], gradients, *medians, speedup(*times)])
    title = f"Median milliseconds a step, 2 ranks on {report.machine()}."
    print_markdown(title, ["Engine", "op", "Gradients", "One by one", "Bucketed", "Speedup"], rows)
    print(flush=True)


def show_compression(rounds: int, ranks: tuple[int, ...], rates: Sequence[str]) -> None:
    jobs = {"shm": measure("large", rounds, (sum(ranks),))}
    jobs |= {rate: measure("large", rounds, ranks, rate) for rate in rates}
    rows = []
    for records in zip(*jobs.values(), strict=True):
        last = records[-1]
        row = [f"`{last['compression']}`", *(f"{last[n] / MIB:.2f}" for n in ("sent", "link"))]
        for record, (plain, *_) in zip(records, jobs.values(), strict=True):
            times = record["rounds_ms"]
            row.append(f"{median(times):,.0f} ({speedup(plain['rounds_ms'], times)})")
        rows.append(row)
    title = (
        f"Median milliseconds a step, and the speedup over no compression, on {report.machine()}.\n"
        f"{sum(ranks)} ranks on one host (shm), and {'+'.join(map(str, ranks))} on two hosts with "
        "a link of that rate. Link counts both ways together."
    )
    print_markdown(title, ["Compression", "bytes_sent, MiB", "Link, MiB", *jobs], rows)


@click.command()
@click.option("--rounds", type=click.IntRange(min=1), default=5, show_default=True)
@click.option(
    "--parts",
    default=",".join(PARTS),
    callback=comma_separated(one_of(PARTS)),
    show_default=True,
    metavar="LIST",
)
@click.option(
    "--layout",
    type=parse_ranks,
    default="1+1",
    show_default=True,
    metavar="A+B",
    help="Ranks on each of two hosts.",
)
@click.option(
    "--rates",
    default="10gbit,1gbit,200mbit",
    callback=comma_separated(str.strip),
    show_default=True,
    metavar="LIST",
    help="Speeds of the link, in tc's words.",
)
def gradients(rounds: int, parts: list[str], layout: tuple[int, ...], rates: list[str]) -> None:
    """Time many small gradients bucketed and one by one, and large ones under each compression."""
    if len(layout) != 2:
        raise click.BadParameter("give a count for each host, such as 2+2", param_hint="'--layout'")
    try:
        if "bucketing" in parts:
            show_bucketing(rounds)
        if "compression" in parts:
            show_compression(rounds, layout, rates)
    except (Unavailable, TimeoutError) as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    gradients()
