"""Writes the tables of docs/array-functions.md from what is exported and dispatched."""

from pathlib import Path

import array_api_strict as xp
import numpy as np

import rankmesh.array as ra
from rankmesh.array.dispatch import FUNCTIONS

PAGE = Path(__file__).parents[1] / "docs/array-functions.md"
HEADING = "## In the namespace\n"
# By the start of the module that defines them.
FAMILIES = {
    "[Making](arrays.md#making-one)": ("making", "standard.creation"),
    "[Elementwise](arrays.md#computing)": ("standard.ufuncs", "standard.elements"),
    "[Reductions](arrays.md#computing)": ("standard.reductions",),
    "[Views and moves](arrays.md#views-and-moves)": ("standard.views", "plans"),
    "[Indexing](array-indexing.md)": ("advanced_indexing",),
    "[Rearranging](array-indexing.md)": ("manipulation",),
    "[Sorting and searching](array-statistics.md)": ("ordering",),
    "[Scans and statistics](array-statistics.md)": ("statistics",),
    "[Products](array-linalg.md)": ("products",),
    "[Files](array-files.md)": ("files", "storage"),
    "Dtypes, constants and inspection": ("standard.dtypes", "standard.inspection"),
}
SUBMODULES = {"linalg": "array-linalg.md", "fft": "array-fft.md", "random": "array-fft.md"}


def family_of(name):
    value = getattr(ra, name)
    home = value.__module__.removeprefix("rankmesh.array.") if is_function(value) else ""
    for family, modules in FAMILIES.items():
        if home.startswith(modules):
            return family
    if home:  # Such as a product that `linalg` defines.
        return {"linalg": "[Products](array-linalg.md)"}[home.partition(".")[0]]
    return "Dtypes, constants and inspection"


def is_function(value):
    return callable(value) and not isinstance(value, type)


def is_our_class(value):
    return isinstance(value, type) and not value.__module__.startswith("numpy")


def row(title, names, standard):
    cells = [[n for n in names if (n in standard) == wanted] for wanted in (True, False)]
    return f"| {title} | " + " | ".join(map(listing, cells)) + " |"


def listing(names):
    return ", ".join(f"`{name}`" for name in sorted(names))


def numpy_name(function):
    if function in vars(np.ufunc).values():
        return f"ufunc.{function.__name__}"
    module = getattr(function, "__module__", "numpy").removeprefix("numpy").lstrip(".")
    return f"{module}.{function.__name__}".lstrip(".")


def counterparts():
    """NumPy's own object for each exported name that it has too."""
    return {
        f"{prefix}{name}": getattr(theirs, name)
        for prefix, ours, theirs in [
            ("", ra, np),
            ("linalg.", ra.linalg, np.linalg),
            ("fft.", ra.fft, np.fft),
        ]
        for name in ours.__all__
        if is_function(getattr(theirs, name, None))
    }


def tables():
    names = [n for n in ra.__all__ if n not in SUBMODULES and not is_our_class(getattr(ra, n))]
    lines = [HEADING, "| Family | Of the standard | Beyond it |", "|---|---|---|"]
    lines += [row(f, [n for n in names if family_of(n) == f], xp.__all__) for f in FAMILIES]
    for name, page in SUBMODULES.items():
        ours, standard = getattr(ra, name), dir(getattr(xp, name, None))
        functions = [n for n in ours.__all__ if is_function(getattr(ours, n))]
        lines.append(row(f"[`ra.{name}`]({page})", functions, standard))
    shared = counterparts() | {"sliding_window_view": np.lib.stride_tricks.sliding_window_view}
    only_numpy = {numpy_name(each) for each in FUNCTIONS if each not in shared.values()}
    only_ours = [n for n, f in shared.items() if f not in FUNCTIONS and not isinstance(f, np.ufunc)]
    lines += [
        "\n## Under one name only\n",
        "| Called | Functions |",
        "|---|---|",
        f"| Only as `np.f` | All other elementwise ufuncs, {listing(only_numpy)} |",
        f"| Only as `ra.f`, although NumPy has the name | {listing(only_ours)} |",
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(HEADING)[0] + tables())
