"""Time an all_reduce inside `jax.jit`, against mpi4jax on each MPI.

"loop" is one call of many in a compiled loop. "function" is a jitted function of one call, which
includes what JAX takes to start it. A round takes the best of nine runs.

mpi4jax is compiled for each MPI the first time.
"""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import click
from comparison import print_markdown
from libraries import HERE, LIBRARIES, Mpi, loopback_only

from rankmesh.cli.benchmark.cases import Case
from rankmesh.cli.benchmark.report import format_time, machine
from rankmesh.cli.benchmark.rounds import Job, measure

MPI4JAX = "mpi4jax==0.9.1.post2"
BUILDS = HERE.parent / "build" / "mpi4jax"
# Intel MPI's wheel has no compiler, and has MPICH's binary interface.
COMPILED_FOR = {"openmpi": "openmpi", "mpich": "mpich", "intelmpi": "mpich"}
CASES = [
    *(Case("loop", nbytes) for nbytes in (8, 1024, 2**20, 2**23)),
    *(Case("function", nbytes) for nbytes in (8, 2**20)),
]


def build_mpi4jax(name: str) -> Path:
    mpi, target = LIBRARIES[name], BUILDS / name
    assert isinstance(mpi, Mpi)
    mpi.install()
    if not target.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-cache-dir"]
        # Given a CUDA compiler, it would insist on building for GPUs too.
        path = [each for each in os.get_exec_path() if not Path(each, "nvcc").exists()]
        variables = {"MPI4JAX_BUILD_MPICC": f"{mpi.home}/bin/mpicc", "PATH": os.pathsep.join(path)}
        subprocess.run(
            [*pip, "--no-build-isolation", "--target", target, MPI4JAX],
            env=os.environ | variables,
            check=True,
        )
    return target


@click.command(help=__doc__)
@click.option("-n", "--ranks", type=click.IntRange(2), default=2, show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=9, show_default=True)
@click.option("--mpi", "mpis", type=click.Choice(list(COMPILED_FOR)), multiple=True)
def main(ranks: int, rounds: int, mpis: tuple[str, ...]) -> None:
    jax = find_spec("jax")
    if not (jax and jax.origin):
        raise click.ClickException(f"JAX must be installed for {sys.executable}")
    jobs = []
    for name in ("rankmesh", *(mpis or COMPILED_FOR)):
        LIBRARIES[name].install()
        paths = [Path(jax.origin).parents[1]]
        paths += [build_mpi4jax(COMPILED_FOR[name])] if name in COMPILED_FOR else []
        arguments = LIBRARIES[name].interface, os.pathsep.join(map(str, paths))
        command = LIBRARIES[name].command(ranks, HERE / "jit_rank.py", *arguments)
        jobs.append(Job(name, [*loopback_only(), *command], rounds))
    times = measure(jobs, CASES, ranks)
    rows = []
    for case in CASES:
        ours, *theirs = (median(each[case]) for each in times.values())
        figures = [*map(format_time, (ours, *theirs)), f"{min(theirs) / ours:.2f}x"]
        rows.append([case.op, case.size, *figures])
    print_markdown(
        f"Median microseconds per call, {ranks} ranks on {machine()}.",
        ["Call", "Size", *(LIBRARIES[name].title for name in times), "Speedup"],
        rows,
    )


if __name__ == "__main__":
    main()
