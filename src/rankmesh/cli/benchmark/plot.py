"""Times as a picture: a panel for each operation, and a line for each library."""

import os
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import click

from rankmesh.cli.benchmark.cases import Command, format_size
from rankmesh.cli.benchmark.rounds import Times

_FORMATS = (".png", ".svg", ".pdf")
_COLUMNS = 3


def _check(_context: Any, _option: Any, path: Path | None) -> Path | None:
    """Before anything is measured."""
    if path is None:
        return None
    if path.suffix.lower() not in _FORMATS:
        raise click.BadParameter(f"{path.name!r} must end in one of {', '.join(_FORMATS)}")
    if not os.access(path.parent, os.W_OK):
        raise click.BadParameter(f"cannot write in {path.parent}")
    if not find_spec("matplotlib"):
        raise click.BadParameter("it needs matplotlib: install rankmesh with its [plot] extra")
    return path


def plot_option() -> Callable[[Command], Command]:
    return click.option(
        "--plot",
        "plot_file",
        type=click.Path(dir_okay=False, writable=True, path_type=Path),
        callback=_check,
        help="Also draw the times in this PNG, SVG or PDF file.",
    )


def draw(path: Path, title: str, times: Times, labels: Mapping[str, str]) -> None:
    """The first library's line is the bold one."""
    from matplotlib.figure import Figure

    cases = list(next(iter(times.values())))
    ops = list(dict.fromkeys(case.op for case in cases if case.nbytes)) or ["barrier"]
    columns, rows = min(len(ops), _COLUMNS), -(-len(ops) // _COLUMNS)
    figure = Figure(figsize=(max(4 * columns, 7), 3.2 * rows + 0.8), layout="constrained")
    for index, op in enumerate(ops):
        panel = figure.add_subplot(rows, columns, index + 1, title=op, xscale="log", yscale="log")
        own = sorted(case for case in cases if case.op == op)
        sizes = [max(case.nbytes, 1) for case in own]
        for order, (name, by_case) in enumerate(times.items()):
            style: dict[str, Any] = {"color": "black", "linewidth": 2.5} if order == 0 else {}
            medians = [median(by_case[case]) for case in own]
            panel.plot(sizes, medians, marker=".", label=labels[name], **style)
        names = [format_size(case.nbytes) if case.nbytes else "" for case in own]
        panel.set_xticks(sizes, names, rotation=45, horizontalalignment="right")
        panel.tick_params("x", which="minor", bottom=False, labelbottom=False)
        panel.grid(alpha=0.3)
    figure.axes[0].legend()
    figure.supylabel("Microseconds per call")
    figure.suptitle(title, parse_math=False)
    figure.savefig(path)
