"""Time sharded arrays against mpi4py by hand. This is what `make bench-arrays` runs."""

import json
import statistics
import subprocess
import sysconfig
import tempfile
import timeit

import click
import comparison
from compare import installed
from libraries import HERE, LIBRARIES, Mpi, loopback_only

from rankmesh.array import distribution, indexing, planner
from rankmesh.cli.benchmark import report
from rankmesh.cli.benchmark.cases import comma_separated, one_of

MPIS = [name for name, library in LIBRARIES.items() if isinstance(library, Mpi)]


def contest(name: str, rounds: int) -> dict[str, dict[str, list[float]]]:
    """The MPI's own Python borrows rankmesh from this one, after its own mpi4py."""
    script = HERE / "arrays_rank.py"
    start = (
        f"import runpy, site, sys; site.addsitedir({sysconfig.get_path('purelib')!r}); "
        f"sys.path.append({str(HERE.parent)!r}); runpy.run_path({str(script)!r}, None, '__main__')"
    )
    with tempfile.NamedTemporaryFile("r") as file:
        command = LIBRARIES[name].command(2, "-c", start, str(rounds), file.name)
        subprocess.run([*loopback_only(), *command], check=True)
        results: dict[str, dict[str, list[float]]] = json.load(file)
    return results


def planning_ms(side: int, blocks: int) -> float:
    """One rank's route from every other row, backwards, to columns, with nothing cached."""
    lengths = [len(range(block, side, blocks)) for block in range(blocks)]

    def plan() -> None:
        for cached in (planner.find_route, indexing.apply_index, distribution._tiles_of):
            cached.cache_clear()
        views = []
        for axis, rows in ((1, slice(side // 2)), (0, slice(None, None, -2))):
            whole = distribution.cut((side, side), blocks, {axis: (lengths, range(blocks))}, {})
            views.append(indexing.apply_index(whole, indexing.parse_index(rows, whole.shape), 1)[0])
        planner.find_route(views[0].tiles, views[1].tiles, 1)

    return (
        statistics.median(timeit.repeat(plan, "import gc; gc.enable()", number=1, repeat=15)) * 1e3
    )


@click.command()
@click.option("--rounds", type=click.IntRange(min=1), default=21, show_default=True)
@click.option("--libraries", default=",".join(MPIS), callback=comma_separated(one_of(MPIS)))
@click.option("--markdown", is_flag=True, help="Print the tables as Markdown.")
def arrays(rounds: int, libraries: list[str], markdown: bool) -> None:
    """Time redistribution and ghost cells at 2 ranks against each MPI, and then planning alone."""
    show = comparison.print_markdown if markdown else report.print_table
    results = {name: contest(name, rounds) for name in installed(libraries)}
    rows = []
    for case in next(iter(results.values())):
        for name, cases in results.items():
            theirs, ours = cases[case]["mpi4py"], cases[case]["rankmesh"]
            speedup = statistics.median(a / b for a, b in zip(theirs, ours, strict=True))
            times = [f"{statistics.median(each):,.1f}" for each in (theirs, ours)]
            rows.append([case, LIBRARIES[name].title, *times, f"{speedup:.2f}x"])
    show("Median microseconds a call.", ["Case", "MPI", "mpi4py", "rankmesh", "Speedup"], rows)
    sizes = [(10**3, 64), (10**6, 64), (10**6, 4096)]
    rows = [[f"{side**2:.0e}", str(n), f"{planning_ms(side, n):.2f}"] for side, n in sizes]
    show("Planning on one rank.", ["Elements", "Blocks", "Milliseconds"], rows)


if __name__ == "__main__":
    arrays()
