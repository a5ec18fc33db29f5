"""The processes above this one, which show in what order nested launchers started each other."""

import os
from collections.abc import Iterator, Mapping


def _read(pid: int, name: str) -> bytes:
    """Empty for a process that has gone, or that belongs to another user."""
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""


def lineage() -> Iterator[tuple[int, str]]:
    """The id and name of this process, then of its parent, and so on."""
    pid = os.getpid()
    while stat := _read(pid, "stat"):
        name, _, rest = stat.partition(b"(")[2].rpartition(b")")
        yield pid, os.fsdecode(name)
        pid = int(rest.split()[1])


def generations(variables: Mapping[str, str]) -> int:
    """How many processes in a row, from this one upwards, were started with these values.

    It is 0 if the program has set them itself, and 1 if its parent has.
    """
    entries = {os.fsencode(f"{name}={value}") for name, value in variables.items()}
    count = 0
    for pid, _ in lineage():
        if not entries.issubset(_read(pid, "environ").split(b"\0")):
            break
        count += 1
    return count


def is_interactive_shell(pid: int) -> bool:
    program, *words = os.fsdecode(_read(pid, "cmdline")).rstrip("\0").split("\0")
    return program.endswith("sh") and set(words) <= {"-i", "-l", "-il", "-li", "--login", "--norc"}
