"""The table that sets the libraries' times side by side."""

from collections.abc import Sequence
from itertools import groupby
from statistics import geometric_mean, median

from libraries import LIBRARIES, Mpi

from rankmesh.cli.benchmark.cases import Case
from rankmesh.cli.benchmark.report import format_time, machine
from rankmesh.cli.benchmark.rounds import Times


def title(times: Times, ranks: int) -> str:
    versions = []
    for library in map(LIBRARIES.__getitem__, times):
        origin = " from torch" if library.interface == "gloo" else ""
        versions.append(f"{library.title}{origin} {library.version()}")
    return f"Median microseconds per call, {ranks} ranks on {machine()}.\n{', '.join(versions)}."


def table(times: Times) -> tuple[list[str], list[list[str]]]:
    """The header and the rows. The speedup is the best MPI's median over rankmesh's."""
    mpis = [name for name in times if isinstance(LIBRARIES[name], Mpi)]
    ours = next((name for name in ("rankmesh", "adapter") if name in times), None)
    header = ["Operation", "Size", *(LIBRARIES[name].title for name in times)]
    if mpis:
        header += ["Best MPI", "Speedup"] if ours else ["Best MPI"]

    def row(op: str, size: str, cases: Sequence[Case]) -> list[str]:
        """The geometric means over these cases, which for a single case are its own figures."""
        medians = {name: [median(times[name][case]) for case in cases] for name in times}
        means = {name: geometric_mean(values) for name, values in medians.items()}
        cells = [op, size, *map(format_time, means.values())]
        if mpis:
            best = geometric_mean(min(medians[name][i] for name in mpis) for i in range(len(cases)))
            cells.append(format_time(best))
            if ours:
                cells.append(f"{best / means[ours]:.2f}x")
        return cells

    everything = list(next(iter(times.values())))
    by_op = {op: list(cases) for op, cases in groupby(everything, lambda case: case.op)}
    rows = []
    for op, cases in by_op.items():
        rows += [row(op, case.size, [case]) for case in cases]
        if len(cases) > 1:
            rows.append(row(op, "geomean", cases))
    if len(by_op) > 1:
        rows.append(row("overall", "geomean", everything))
    return header, rows


def print_markdown(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print(title, end="\n\n")
    for cells in (header, ["---", *["--:"] * (len(header) - 1)], *rows):
        print(f"| {' | '.join(cells)} |")
