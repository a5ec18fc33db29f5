"""Time torch.distributed on rankmesh against Gloo. This is what `make bench-torch` runs."""

import subprocess
from statistics import geometric_mean, median

import click
from comparison import print_markdown
from libraries import HERE, LIBRARIES, loopback_only

from rankmesh.cli.benchmark.cases import comma_separated, grid, grid_options, one_of
from rankmesh.cli.benchmark.report import format_time, machine
from rankmesh.cli.benchmark.rounds import Job, measure

BACKENDS = ("rankmesh", "gloo")
PARTS = ("collectives", "decoding", "ddp")


def torchrun(ranks: int, script: str, *args: str) -> list[str]:
    return [*loopback_only(), *LIBRARIES["gloo"].command(ranks, HERE / script, *args)]


def time_collectives(ranks: int, ops: list[str], sizes: list[int], rounds: int) -> None:
    cases = grid(ranks, ops, sizes)
    jobs = [Job(name, torchrun(ranks, "peer_rank.py", name), rounds) for name in BACKENDS]
    times = measure(jobs, cases, ranks)
    rows, speedups = [], {}
    for case in cases:
        ours, theirs = (median(times[name][case]) for name in BACKENDS)
        speedups.setdefault(case.size, []).append(theirs / ours)
        rows.append(
            [case.op, case.size, *map(format_time, (ours, theirs)), f"{theirs / ours:.1f}x"]
        )
    for size, each in speedups.items():
        rows += [["geomean", size, "", "", f"{geometric_mean(each):.1f}x"]] * (len(each) > 1)
    title = f"Median microseconds per call, {ranks} ranks on {machine()}."
    print_markdown(title, ["Operation", "Size", "rankmesh", "Gloo", "Speedup"], rows)


@click.command()
@grid_options(sizes="8B,4KiB,64KiB,1MiB,16MiB", rounds=7)
@click.option(
    "--parts",
    default=",".join(PARTS),
    callback=comma_separated(one_of(PARTS)),
    metavar="LIST",
    help=f"Any of {', '.join(PARTS)}.  [default: all]",
)
def training(ranks: int, ops: list[str], sizes: list[int], rounds: int, parts: list[str]) -> None:
    """Time the two backends in turn under torchrun: collectives, GPT-2 decoding and DDP steps."""
    if "collectives" in parts:
        time_collectives(ranks, ops, sizes, rounds)
    if models := [part for part in parts if part != "collectives"]:
        subprocess.run(torchrun(ranks, "training_rank.py", str(rounds), *models), check=True)


if __name__ == "__main__":
    training()
