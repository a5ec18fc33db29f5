"""Time mpi4py-fft, unedited, on the adapter and on MPICH: a 3-D transform, forward and back.

It is built from its source distribution, which needs FFTW's headers.
"""

import subprocess
import sys
from statistics import median

import click
from comparison import print_markdown
from libraries import ENVIRONMENTS, HERE, LIBRARIES, loopback_only

from rankmesh.cli.benchmark.cases import Case
from rankmesh.cli.benchmark.report import format_time, machine
from rankmesh.cli.benchmark.rounds import Job, measure

PACKAGE = ENVIRONMENTS / "mpi4py-fft"


@click.command(help=__doc__)
@click.option("-n", "--ranks", type=click.IntRange(2), default=2, show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=9, show_default=True)
def main(ranks: int, rounds: int) -> None:
    if not PACKAGE.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*pip, "--target", PACKAGE, "mpi4py-fft==2.0.6"], check=True)
    jobs = []
    for name in ("adapter", "mpich"):
        LIBRARIES[name].install()
        command = LIBRARIES[name].command(ranks, HERE / "fft_rank.py", str(PACKAGE))
        jobs.append(Job(name, [*loopback_only(), *command], rounds))
    cases = [Case("fft", edge) for edge in (32, 256)]
    times = measure(jobs, cases, ranks)
    pairs = {case.nbytes: [median(each[case]) for each in times.values()] for case in cases}
    print_markdown(
        f"Median microseconds, {ranks} ranks on {machine()}.",
        ["Grid", "rankmesh.MPI", "MPICH", "Speedup"],
        [
            [f"{edge} cubed", format_time(ours), format_time(theirs), f"{theirs / ours:.2f}x"]
            for edge, (ours, theirs) in pairs.items()
        ],
    )


if __name__ == "__main__":
    main()
