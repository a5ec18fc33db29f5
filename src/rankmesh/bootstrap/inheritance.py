"""What a rank's own children inherit, and must not take for a launch of theirs."""

import os
import sys
from itertools import takewhile

from rankmesh.bootstrap import ancestry, detection
from rankmesh.bootstrap.detection import Sign
from rankmesh.bootstrap.launch_info import VARIABLE

# The rank, the size and the id of the process that has joined, and then the signs that it saw.
_JOINED = "RANKMESH_JOINED"
# These can give a nested job's rank the very variables that the outer rank has.
_LAUNCHERS = ("mpiexec", "mpirun", "hydra_pmi_proxy", "slurmstepd", "torchrun", "pt_elastic")

_joined_pid = 0  # Not read from the note, since a process keeps its id when it execs.


def note_joined(rank: int, size: int) -> None:
    global _joined_pid
    _joined_pid = os.getpid()
    os.environ.pop(VARIABLE, None)
    facts = rank, size, os.getpid(), *detection.read_signs()
    os.environ[_JOINED] = "|".join(map(str, facts))


def has_joined() -> bool:
    return _joined_pid == os.getpid()


def parents_slot() -> tuple[int, int] | None:
    """The rank and size of the process above this one that has joined a job, of any library."""
    if note := os.environ.get(_JOINED):
        rank, size, *_ = note.split("|")
        return int(rank), int(size)
    return next(((w.rank, w.least) for w in detection.ask_libraries(inherited=True)), None)


def _is_relaunched_below(rank_pid: int) -> bool:
    lineage = list(ancestry.lineage())
    between = list(takewhile(lambda process: process[0] != rank_pid, lineage))
    is_below = len(between) < len(lineage)
    return is_below and any(name.startswith(_LAUNCHERS) for _, name in between[1:])


def own_signs() -> list[Sign]:
    """Less those that a process above this one has used."""
    signs = detection.read_signs()
    if has_joined() or not (note := os.environ.get(_JOINED)):
        return signs
    rank, size, pid, *used = note.split("|")
    # A rank often sets torch's variables itself, to its own slot, once it has joined.
    signs = [s for s in signs if not (s.is_by_hand and (s.rank, s.size) == (rank, size))]
    fresh = [sign for sign in signs if str(sign) not in used]
    return signs if signs and not fresh and _is_relaunched_below(int(pid)) else fresh


def is_loader_worker() -> bool:
    """Those of a DataLoader come and go, several to a rank, so none can stand for the rank."""
    data = sys.modules.get("torch.utils.data")
    return bool(data and data.get_worker_info())
