"""Times as tables and as JSON."""

import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

from rankmesh.cli.benchmark.cases import Case


def machine() -> str:
    """The processor, and how many of its CPUs this process may use."""
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{len(os.sched_getaffinity(0))} CPUs of {model[1] if model else platform.machine()}"


def format_time(microseconds: float) -> str:
    """Three digits, or whole microseconds: more would be noise."""
    decimals = 2 if microseconds < 10 else 1 if microseconds < 100 else 0
    return f"{microseconds:,.{decimals}f}"


def records(times: dict[Case, list[float]]) -> list[dict[str, Any]]:
    """One library's times, ready for JSON."""
    return [
        {"op": case.op, "bytes": case.nbytes, "median_us": median(rounds), "rounds_us": rounds}
        for case, rounds in times.items()
    ]


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print rows in sections, one for each value of the first column."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.HORIZONTALS, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, name in enumerate(header):
        table.add_column(name, justify="right" if index else "left")
    for index, (section, *cells) in enumerate(rows):
        opens = index == 0 or section != rows[index - 1][0]
        if opens:
            table.add_section()
        table.add_row(section if opens else "", *cells)
    # A narrow terminal should wrap the lines, never cut digits off.
    console = Console(width=1000, highlight=False)
    console.print(title, markup=False)
    console.print(table)
