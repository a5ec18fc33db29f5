"""What can be measured, and the command-line options that choose it."""

import os
import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, TypeVar

import click

from rankmesh.bootstrap.commands import MAX_RANKS
from rankmesh.settings import GIB, KIB, MIB

T = TypeVar("T")
Command = TypeVar("Command", bound=Callable[..., Any])

OPERATIONS = (
    "barrier",
    "all_reduce",
    "broadcast",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "ping_pong",
)
UNITS = {"GiB": GIB, "MiB": MIB, "KiB": KIB, "B": 1}


class Case(NamedTuple):
    op: str
    nbytes: int

    @property
    def size(self) -> str:
        """The size as people write it; a barrier has none."""
        return format_size(self.nbytes) if self.nbytes else ""

    def __str__(self) -> str:
        return f"{self.op} {self.size}".strip()


def parse_size(text: str) -> int:
    """The bytes in a size such as "8B", "4KiB", "1.5M" or "4096"."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmg])(?:ib)?|b)?", text.strip().lower())
    if not match:
        raise ValueError(
            f"{text!r} is not a size; use a number with B, KiB, MiB or GiB, as in 4KiB"
        )
    nbytes = Fraction(match[1]) * UNITS[f"{match[2].upper()}iB" if match[2] else "B"]
    if nbytes == 0 or nbytes % 4:
        raise ValueError(f"{text!r} is not a positive multiple of 4 B, the size of a float32")
    return int(nbytes)


def format_size(nbytes: int) -> str:
    """The size in the largest unit that divides it."""
    return next(f"{nbytes // n} {unit}" for unit, n in UNITS.items() if nbytes % n == 0)


def one_of(names: Sequence[str]) -> Callable[[str], str]:
    """A parser that accepts only these names."""

    def parse(text: str) -> str:
        name = text.strip().lower().replace("-", "_")
        if name not in names:
            raise ValueError(f"{text!r} is not one of {', '.join(names)}")
        return name

    return parse


def comma_separated(parse: Callable[[str], T]) -> Callable[[Any, Any, str], list[T]]:
    """An option's callback that parses a list and drops repeats."""

    def callback(_context: Any, _option: Any, text: str) -> list[T]:
        try:
            return list(dict.fromkeys(parse(item) for item in text.split(",")))
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return callback


def grid_options(*, sizes: str, rounds: int) -> Callable[[Command], Command]:
    """Give a command the options `ranks`, `ops`, `sizes` and `rounds`, with these defaults."""
    options = [
        click.option(
            "-n",
            "--ranks",
            type=click.IntRange(2, MAX_RANKS),
            default=2,
            show_default=True,
            metavar="N",
            help="How many processes take part.",
        ),
        click.option(
            "--ops",
            default=",".join(OPERATIONS),
            callback=comma_separated(one_of(OPERATIONS)),
            metavar="LIST",
            help=f"Any of {', '.join(OPERATIONS)}.  [default: all]",
        ),
        click.option(
            "--sizes",
            default=sizes,
            callback=comma_separated(parse_size),
            show_default=True,
            metavar="LIST",
            help="Sizes of the larger of a rank's two buffers.",
        ),
        click.option(
            "--rounds",
            type=click.IntRange(min=1),
            default=rounds,
            show_default=True,
            metavar="N",
            help="How often to measure each case.",
        ),
    ]

    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def grid(ranks: int, ops: Sequence[str], sizes: Sequence[int]) -> list[Case]:
    """Every operation at every size, if this machine can hold them."""
    cases = [Case(op, nbytes) for op in ops for nbytes in ([0] if op == "barrier" else sizes)]
    largest = max(case.nbytes for case in cases)
    needed = 3 * largest * ranks  # The input, the output and the expected result.
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > memory:
        raise click.BadParameter(
            f"{format_size(largest)} on {ranks} ranks needs {needed / GIB:,.1f} GiB of memory, "
            f"and this machine has {memory / GIB:,.1f} GiB",
            param_hint="'--sizes'",
        )
    return cases
