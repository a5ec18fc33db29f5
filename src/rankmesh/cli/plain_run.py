"""Reads the usual forms of `rankmesh run` without click, whose import is a fifth of a job's start.

It accepts only what is plainly right. Other flags, the help and all complaints are click's.
"""

import os
from collections.abc import Sequence

from rankmesh.bootstrap.commands import MAX_RANKS
from rankmesh.cli.order import Order

_SWITCHES = ("-m", "--label", "--mpi4py", "--no-bind")


def read(command_line: Sequence[str]) -> Order | None:
    words = iter(command_line)
    if next(words, "") != "run":
        return None
    count, switches = "", set[str]()
    # As with python, whatever follows `-m` is the module and its arguments.
    while (word := next(words, "")).startswith("-"):
        if "-m" in switches:
            return None
        if word == "-n":
            count = next(words, "")
        elif word in _SWITCHES:
            switches.add(word)
        else:
            return None
    if count not in map(str, range(1, MAX_RANKS + 1)):
        return None
    if not (word if "-m" in switches else os.path.exists(word)):
        return None
    if any(name.startswith("RANKMESH_") for name in os.environ):
        from rankmesh import settings

        try:
            settings.resolve({})
        except ValueError:
            return None
    return Order(
        int(count),
        word,
        tuple(words),
        {},
        is_module="-m" in switches,
        label="--label" in switches,
        mpi4py="--mpi4py" in switches,
        bind="--no-bind" not in switches,
    )
