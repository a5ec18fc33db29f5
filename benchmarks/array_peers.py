"""Time whole-array functions against Heat, Dask and NumPy, and measure their memory and growth.

Each of the ranks, Dask's workers and NumPy has one thread. Heat runs on the installed MPI. Dask's
figure is the better of one chunk for each worker and eight. Every library's result is compared
with NumPy's. A time is the median of the rounds, which end early for a library that is slow.

Heat and Dask are installed the first time. They use this environment's NumPy and PyTorch.
"""

import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import click
import numpy as np
from array_workloads import inputs_of
from comparison import print_markdown
from libraries import HERE, LIBRARIES, loopback_only

from rankmesh.cli.benchmark.cases import Case
from rankmesh.cli.benchmark.mpis import find_installed
from rankmesh.cli.benchmark.report import machine
from rankmesh.cli.benchmark.rounds import Job, JobError, _start

# Heat's requirements would bring a second PyTorch, of several GB.
PACKAGES = [["--no-deps", "heat==1.8.0"], ["dask==2026.11.0"]]
TITLES = {
    "sort": "sort",
    "median": "median",
    "fft": "3-D FFT",
    "qr": "tall QR",
    "matmul": "matrix product",
    "cumsum": "cumulative sum",
    "stencil": "stencil, by slices",
    "halo": "stencil, by ghost cells",
}
NOT_IN_THE_MEAN = {"halo"}  # The stencil counts once.
LACKING = {("dask", "sort")}
WARM_UP_BYTES = 10**6
ENOUGH_SECONDS = 4  # Of one library in one case.
RANKS = 2

Figure = float | str  # Seconds, or why there are none.


def install(place: Path) -> None:
    if (finished := place / "installed").exists():
        return
    print(f"Installing Heat and Dask in {place}", file=sys.stderr)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--target", place]
    for packages in PACKAGES:
        subprocess.run([*pip, *packages], check=True)
    finished.touch()


class Libraries:
    """Their jobs, which stay up between orders and start again after a failure."""

    def __init__(self, place: Path, data: Path, limit: int) -> None:
        self._place, self._data, self._limit = place, data, limit
        self._prefix = [*loopback_only(), "env", "OMP_NUM_THREADS=1", "OPENBLAS_NUM_THREADS=1"]
        self._running: dict[str, tuple[contextlib.ExitStack, Any]] = {}

    def start(self, name: str, ranks: int = RANKS) -> Any:
        script = HERE / "array_peers_rank.py", name, str(self._data), str(self._limit)
        if name == "rankmesh":
            command = LIBRARIES[name].command(ranks, *script)
        elif name == "heat":
            command = [f"PYTHONPATH={self._place}", *find_installed()[1].command(ranks, *script)]
        else:
            command, ranks = [f"PYTHONPATH={self._place}", sys.executable, *map(str, script)], 1
        return _start(Job(name, [*self._prefix, *command], 0), ranks)

    def time(self, name: str, case: Case) -> Figure:
        if (name.split()[0], case.op) in LACKING:
            return "lacks it"
        if name not in self._running:
            stack = contextlib.ExitStack()
            self._running[name] = stack, stack.enter_context(self.start(name))
        began = time.monotonic()
        try:
            return self._running[name][1].time(case) / 1e6
        except JobError as error:
            is_late = time.monotonic() - began > self._limit
            self._running.pop(name)[0].close()
            if "wrong result" in error.message:
                return "wrong"
            if not is_late:
                print(error.message, file=sys.stderr)
            return f"over {self._limit} s" if is_late else "fails"

    def close(self) -> None:
        while self._running:
            self._running.popitem()[1][0].close()

    @contextlib.contextmanager
    def given(self, case: Case) -> Iterator[None]:
        for place, array in enumerate(inputs_of(*case)):
            np.save(self._data / f"{case.op} {case.nbytes} input {place}.npy", array)
        yield
        for path in self._data.glob(f"{case.op} {case.nbytes} *"):
            path.unlink()

    def compare(self, names: list[str], case: Case, rounds: int) -> dict[str, Figure]:
        """NumPy must be the first."""
        times: dict[str, list[float]] = {name: [] for name in names}
        problems = {}
        for name in names * rounds:
            if name not in problems and sum(times[name]) < ENOUGH_SECONDS:
                if isinstance(figure := self.time(name, case), str):
                    problems[name] = figure
                else:
                    times[name].append(figure)
        return {name: problems.get(name) or median(times[name]) for name in names}

    def peak(self, case: Case, ranks: int) -> float:
        """In MB, with the inputs, in processes that have done nothing else."""
        with self.start("rankmesh", ranks) as job:
            return job.time(Case(f"peak {case.op}", case.nbytes)) / 1e6


def best(*figures: Figure) -> Figure:
    return min((each for each in figures if isinstance(each, float)), default=figures[0])


def ratio(first: Figure, second: Figure) -> float | None:
    return first / second if isinstance(first, float) and isinstance(second, float) else None


def show(figure: Figure | None, form: str = "{:.3f}") -> str:
    return form.format(figure) if isinstance(figure, float) else figure or ""


@click.command(help=__doc__)
@click.option("--megabytes", type=click.IntRange(20), default=500, show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
@click.option("--limit", type=click.IntRange(1), default=30, help="Seconds for one call.")
@click.option("--case", "cases", type=click.Choice(list(TITLES)), multiple=True)
@click.option("--packages", type=Path, default=HERE.parent / "build" / "array-peers")
def main(megabytes: int, rounds: int, limit: int, cases: tuple[str, ...], packages: Path) -> None:
    install(packages := packages.resolve())
    dasks = [f"dask {RANKS} 1", f"dask {RANKS} 8"]
    names = ["numpy", "rankmesh", "heat", *dasks]
    speed, growth, leads = [], [], []
    with (
        tempfile.TemporaryDirectory() as data,
        contextlib.closing(Libraries(packages, Path(data), limit)) as libraries,
    ):
        for op in cases or TITLES:
            print(f"Timing {TITLES[op]}", file=sys.stderr)
            with libraries.given(case := Case(op, WARM_UP_BYTES)):
                libraries.compare(names, case, 1)
            with libraries.given(case := Case(op, megabytes * 10**5)):
                tenth = libraries.compare(names[:2], case, rounds)
            with libraries.given(case := Case(op, megabytes * 10**6)):
                times = libraries.compare(names, case, rounds)
                two, four = (libraries.peak(case, ranks) for ranks in (2, 4))
            ours, dask = times["rankmesh"], best(*map(times.__getitem__, dasks))
            lead = ratio(best(times["heat"], dask), ours)
            leads += [lead] if lead and op not in NOT_IN_THE_MEAN else []
            ratios = [show(each, "{:.2f}x") for each in (lead, ratio(times["numpy"], ours))]
            speed.append(
                [TITLES[op], *map(show, (ours, times["heat"], dask, times["numpy"])), *ratios]
            )
            factors = [show(ratio(times[name], tenth[name]), "{:.1f}x") for name in names[1::-1]]
            memory = f"{two:.0f}", f"{four:.0f}", f"{four / two:.2f}"
            growth.append([TITLES[op], *memory, show(tenth["rankmesh"]), *factors])
    if leads:
        speed.append([f"geomean of {len(leads)}", *[""] * 4, f"{geometric_mean(leads):.2f}x", ""])
    found = {each.name: each.version for each in metadata.distributions(path=[str(packages)])}
    print_markdown(
        f"Seconds for {megabytes} MB, {RANKS} ranks on {machine()}.\n"
        f"Heat {found['heat']} on {find_installed()[0]} and torch {metadata.version('torch')}, "
        f"Dask {found['dask']}, NumPy {np.__version__}.",
        ["Case", "rankmesh", "Heat", "Dask", "NumPy", "Over the faster peer", "Over NumPy"],
        speed,
    )
    print_markdown(
        "\nA rank's peak memory in MB, inputs included, and time's growth with ten times the data.",
        ["Case", "2 ranks", "4 ranks", "Ratio", "Seconds for a tenth", "Growth", "NumPy's growth"],
        growth,
    )


if __name__ == "__main__":
    main()
