"""Time the everyday calls on the MPI and Gloo engines, against the plain libraries beneath them.

Both sides run under the same launcher, with the libraries' default settings and rankmesh's checks.
"""

import sys
import sysconfig
from pathlib import Path
from statistics import geometric_mean, median

import click
from comparison import print_markdown
from everyday_calls import CALLS
from everyday_torch import IDIOMS
from libraries import HERE, LIBRARIES, loopback_only

from rankmesh.cli.benchmark.cases import Case, comma_separated, one_of
from rankmesh.cli.benchmark.report import format_time, machine
from rankmesh.cli.benchmark.rounds import Job, measure

PLAIN = {"mpi": "mpi4py on MPICH", "gloo": "torch.distributed"}


def command(engine: str, interface: str, ranks: int) -> list[str]:
    script = [str(HERE / "everyday_rank.py"), interface, sysconfig.get_path("platlib")]
    launched = LIBRARIES["gloo"].command(ranks, *script)
    if engine == "mpi":
        mpiexec = [str(Path(sys.executable).with_name("mpiexec")), "-hosts", "127.0.0.1"]
        launched = [*mpiexec, "-bind-to", "core", "-n", str(ranks), sys.executable, *script]
    return [*loopback_only(), "env", f"RANKMESH_ENGINE={engine}", *launched]


@click.command(help=__doc__)
@click.option("-n", "--ranks", type=click.IntRange(2), default=2, show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True)
@click.option("--engines", default=",".join(PLAIN), callback=comma_separated(one_of(list(PLAIN))))
def main(ranks: int, rounds: int, engines: list[str]) -> None:
    for engine in engines:
        cases = [Case(name, 0) for name in (CALLS if engine == "mpi" else IDIOMS)]
        jobs = [Job(each, command(engine, each, ranks), rounds) for each in ("rankmesh", engine)]
        times = measure(jobs, cases, ranks)
        pairs = {case.op: [median(each[case]) for each in times.values()] for case in cases}
        pairs["geomean"] = [*map(geometric_mean, zip(*pairs.values(), strict=True))]
        print_markdown(
            f"Median microseconds per call, {ranks} ranks on {machine()}.",
            ["Call", f'engine="{engine}"', PLAIN[engine], "Speedup"],
            [
                [name, format_time(ours), format_time(plain), f"{plain / ours:.2f}x"]
                for name, (ours, plain) in pairs.items()
            ],
        )


if __name__ == "__main__":
    main()
