"""Recognising the launchers of other projects."""

import os
import sys
from typing import NamedTuple


class Launch(NamedTuple):
    launcher: str
    rank: int
    size: int


# The launcher, and its variables for the rank and the size. A launcher started inside
# another sees that one's variables too, so the likelier inner ones come first.
_VARIABLES = [
    ("torchrun", "RANK", "WORLD_SIZE"),
    ("mpiexec", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("mpiexec", "PMI_RANK", "PMI_SIZE"),
    # Not SLURM_NTASKS, which a batch script has even though it is a single process.
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
]


def find_launch() -> Launch | None:
    for launcher, *names in _VARIABLES:
        rank, size = (os.environ.get(name, "").strip() for name in names)
        if rank and size:
            if not (rank.isdigit() and size.isdigit() and int(rank) < int(size)):
                raise ValueError(f"{names[0]}={rank} is not a rank of {names[1]}={size}")
            return Launch(launcher, int(rank), int(size))
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return Launch("torch.distributed", distributed.get_rank(), distributed.get_world_size())
    return None
