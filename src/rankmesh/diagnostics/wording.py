"""Pieces that every report shares. The launcher imports this, so it needs no NumPy."""

import os
from collections.abc import Iterable, Sequence


def name_ranks(ranks: Iterable[int]) -> str:
    """'rank 3', or 'ranks 0-2, 5'."""
    runs: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    if not runs:
        return "no rank"
    text = ", ".join(str(low) if low == high else f"{low}-{high}" for low, high in runs)
    return f"rank {text}" if text.isdigit() else f"ranks {text}"


def name_site(file: str | bytes, line: int) -> str:
    """'train.py:88', relative to the working directory if the file is under it.

    Where a library made the call, native code joins the two: 'train.py:88 via lib/ops.py:120'.
    """
    if not file:
        return "an unknown line"
    path, via, library = os.fsdecode(file).partition(" via ")
    library = library.rpartition("-packages/")[2].removeprefix(_STANDARD_LIBRARY)
    return f"{path.removeprefix(os.path.join(_START_DIRECTORY, ''))}{via}{library}:{line}"


def printable(text: str) -> str:
    """With Python's escapes for whatever a terminal would obey or cannot show. Lines are kept."""
    return "".join(
        ascii(each)[1:-1] if not each.isprintable() and _is_control(each) else each for each in text
    )


def _is_control(character: str) -> bool:
    """Also a surrogate, as in an undecodable file name, or a change of the writing direction."""
    ranges = "\x00\x08", "\x0b\x9f", "\u202a\u202e", "\u2066\u2069", ("\ud800", "\udfff")
    return any(pair[0] <= character <= pair[1] for pair in ranges)


def table(rows: Sequence[Sequence[str]]) -> str:
    """Indented lines with aligned columns. One very long cell does not widen the others."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), 72) for column in zip(*rows, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def name_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


_START_DIRECTORY = os.path.abspath(os.curdir)
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
