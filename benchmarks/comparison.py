"""The tables that set the libraries' times side by side."""

from collections.abc import Sequence
from itertools import groupby
from statistics import geometric_mean, median

from everyday_calls import CALLS
from libraries import LIBRARIES, Mpi

from rankmesh.cli.benchmark.cases import Case
from rankmesh.cli.benchmark.report import format_time, machine
from rankmesh.cli.benchmark.rounds import Times

Table = tuple[list[str], list[list[str]]]
"""A header and rows."""


def title(times: Times, ranks: int) -> str:
    versions = []
    for library in map(LIBRARIES.__getitem__, times):
        origin = " from torch" if library.interface == "gloo" else ""
        versions.append(f"{library.title}{origin} {library.version()}")
    return f"Median microseconds per call, {ranks} ranks on {machine()}.\n{', '.join(versions)}."


def table(times: Times) -> Table:
    """The grid of operations and sizes."""
    everything = list(next(iter(times.values())))
    by_op = {op: list(cases) for op, cases in groupby(everything, lambda case: case.op)}
    rows = []
    for op, cases in by_op.items():
        rows += [[op, case.size, *_figures(times, [case]).values()] for case in cases]
        if len(cases) > 1:
            rows.append([op, "geomean", *_figures(times, cases).values()])
    overall = _figures(times, everything)
    if len(by_op) > 1:
        rows.append(["overall", "geomean", *overall.values()])
    return ["Operation", "Size", *overall], rows


def everyday_table(times: Times) -> Table:
    """The everyday grid, which ends with its geometric mean and its call of lowest speedup."""
    cases = list(next(iter(times.values())))
    rows = [[CALLS[case.op].topic, case.op, *_figures(times, [case]).values()] for case in cases]
    overall = _figures(times, cases)
    if len(cases) > 1:
        rows.append(["overall", f"geomean of {len(cases)}", *overall.values()])
        if "Speedup" in overall:
            lowest = min(cases, key=lambda case: _speedup(times, [case]))
            rows.append(["overall", f"lowest: {lowest}", *_figures(times, [lowest]).values()])
    return ["Topic", "Call", *overall], rows


def _figures(times: Times, cases: Sequence[Case]) -> dict[str, str]:
    """By column, the geometric means over these cases, which for a single case are its own."""
    cells = {LIBRARIES[name].title: format_time(_best(times, [name], cases)) for name in times}
    if _mpis(times):
        cells["Best MPI"] = format_time(_best(times, _mpis(times), cases))
        if _ours(times):
            cells["Speedup"] = f"{_speedup(times, cases):.2f}x"
    return cells


def _speedup(times: Times, cases: Sequence[Case]) -> float:
    """The best MPI's median over rankmesh's."""
    return _best(times, _mpis(times), cases) / _best(times, _ours(times), cases)


def _best(times: Times, names: Sequence[str], cases: Sequence[Case]) -> float:
    """The geometric mean of the lowest median that any of these libraries has in each case."""
    return geometric_mean(min(median(times[name][case]) for name in names) for case in cases)


def _mpis(times: Times) -> list[str]:
    return [name for name in times if isinstance(LIBRARIES[name], Mpi)]


def _ours(times: Times) -> list[str]:
    """The adapter stands in only where rankmesh itself was not timed."""
    return [name for name in ("rankmesh", "adapter") if name in times][:1]


def print_markdown(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print(title, end="\n\n")
    for cells in (header, ["---", *["--:"] * (len(header) - 1)], *rows):
        print(f"| {' | '.join(cells)} |")
