"""Look for small calls that are slow beside the plain all_reduce. This is `make bench-calls`."""

import json
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from operator import itemgetter
from pathlib import Path
from statistics import median
from typing import Any, TextIO

import click
from comparison import print_markdown
from libraries import HERE, LIBRARIES, SetupError, loopback_only
from sweep_cases import BARRIERS, OBJECT_OPERATIONS, OPERATIONS, PLAIN

from rankmesh.cli.benchmark.cases import comma_separated
from rankmesh.cli.benchmark.report import format_time, machine

WORST = 10
RATIO_LIMIT = 4
TENSOR_LIMIT = 2  # Microseconds beyond making the result.
JAX_LIMIT = 30  # Microseconds.

NAMES = [each.name for each in (*BARRIERS, *OPERATIONS, *OBJECT_OPERATIONS)]
COLUMNS = {
    "us": "Microseconds",
    "plain_us": "Plain",
    "ratio": "Ratio",
    "numpy_us": "On NumPy",
    "added_us": "Added",
    "empty_us": "torch.empty",
}

Row = dict[str, Any]


def pattern_of_operations(pattern: str) -> str:
    if not any(fnmatchcase(name, pattern) for name in NAMES):
        raise ValueError(f"{pattern!r} matches none of {', '.join(NAMES)}")
    return pattern


@click.command()
@click.option(
    "--ops",
    default="*",
    callback=comma_separated(pattern_of_operations),
    metavar="LIST",
    help=f"Any of {', '.join(NAMES)}, or patterns such as 'neighbor*'.  [default: all]",
)
@click.option(
    "--rounds",
    type=click.IntRange(min=1),
    default=7,
    show_default=True,
    metavar="N",
    help="How often to measure each case. The worst are measured again, five times as often.",
)
@click.option("--all", "every_row", is_flag=True, help="Print every case, not only the worst.")
@click.option(
    "--json",
    "json_file",
    type=click.File("w", lazy=False),
    help="Also save every case's figures to this file.",
)
def sweep(ops: list[str], rounds: int, every_row: bool, json_file: TextIO | None) -> None:
    """Time every operation on small data at 2 ranks, over kinds of input and spellings.

    Each case takes turns with the plain all_reduce, and its ratio is the median over these pairs.
    Code that makes several calls is divided by their number.

    \b
    Example:
      make bench-calls ARGS="--ops 'scan,neighbor*' --all"
    """
    results = measure(ops, rounds)
    if json_file:
        json.dump({"machine": machine(), **results}, json_file, indent=2)
    print(f"Microseconds per call, 2 ranks on {machine()}.")
    print(f"The plain call is `{PLAIN}` on float32[4, 2].")

    def show(part: str, title: str, figure: Callable[[Row], float], limit: int, unit: str) -> None:
        if rows := sorted(results[part], key=figure, reverse=True):
            figures = list(map(figure, rows))
            summary = (
                f"{title}: {len(rows):,} cases, median {median(figures):.2f}{unit}, "
                f"worst {figures[0]:.2f}{unit}, "
                f"{sum(each > limit for each in figures):,} above {limit}{unit}."
            )
            print_rows(summary, rows if every_row else rows[:WORST])

    show("arrays", "NumPy arrays and numbers", itemgetter("ratio"), RATIO_LIMIT, "x")
    show("objects", "Objects", itemgetter("ratio"), RATIO_LIMIT, "x")
    show("tensors", "What a tensor adds beyond making its result", excess, TENSOR_LIMIT, " us")
    if rows := [row for row in results["tensors"] if row["code"].startswith("comm.all_reduce(")]:
        print_rows("Tensors in all_reduce. With `out`, there is no result to make.", rows)
    show("jax", "JAX arrays", itemgetter("us"), JAX_LIMIT, " us")
    print_rows("A shape never seen before on every call.", results["new_shapes"])


def measure(ops: Sequence[str], rounds: int) -> dict[str, list[Row]]:
    try:
        prefix = loopback_only()
    except SetupError as error:
        raise click.ClickException(str(error)) from None
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "results.json")
        arguments = str(rounds), ",".join(ops), str(file)
        command = LIBRARIES["rankmesh"].command(2, HERE / "sweep_rank.py", *arguments)
        if code := subprocess.run([*prefix, *command]).returncode:
            raise click.ClickException(f"the ranks stopped with exit code {code}")
        return json.loads(file.read_text())


def excess(row: Row) -> float:
    return row["added_us"] - row["empty_us"]


def print_rows(title: str, rows: Sequence[Row]) -> None:
    keys = [key for key in COLUMNS if key in rows[0]]
    cells = [
        [f"`{row['code']}`", row["kind"], *(format_time(row[key]) for key in keys)] for row in rows
    ]
    print_markdown(f"\n{title}", ["Call", "Input", *(COLUMNS[key] for key in keys)], cells)


if __name__ == "__main__":
    sweep()
