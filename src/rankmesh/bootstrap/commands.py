"""The commands that start a world's processes, whether a launcher or a spawn asks for them."""

import sys
from collections.abc import Sequence

MAX_RANKS = 256

TYPE_CHECKING = False  # Importing it from typing would delay every job.
if TYPE_CHECKING:
    from typing import TypedDict

    class SpawnSpec(TypedDict):
        """How to start a spawned world."""

        parents: list[int]
        identity: str  # Of the intercommunicator, in hexadecimal.
        commands: list[list[str]]  # One for each process.
        directory: str
        environment: dict[str, str]
        function: int  # The offset of a note.
else:
    SpawnSpec = dict


def rank_command(*target: str) -> list[str]:
    """Python, set to run `target` as bootstrap/main.py describes."""
    # It binds no name.
    start = "__import__('rankmesh').importing.load('rankmesh.bootstrap.main').main()"
    return [sys.executable, "-P", "-c", start, *target]


def is_rank_command(command: Sequence[str]) -> bool:
    start = rank_command()
    return list(command[1 : len(start)]) == start[1:]


def check_rank_count(n: object, name: str = "n") -> int:
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"{name} must be a whole number of ranks, not {n!r}")
    count: int = n.__index__()
    if not 1 <= count <= MAX_RANKS:
        raise ValueError(f"{name} must be from 1 to {MAX_RANKS} ranks, not {count}")
    return count
