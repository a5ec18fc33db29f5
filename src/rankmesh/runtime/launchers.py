"""Recognising the launchers of other projects, and meeting the other ranks through them."""

import os
from importlib import import_module
from typing import Any, NamedTuple

from rankmesh.errors import Error, UnsupportedError
from rankmesh.runtime.stores import Store


class Launch(NamedTuple):
    launcher: str
    rank: int
    size: int
    local_size: int | None


# The launcher, and its variables for the rank, the size and the ranks on this host. A launcher
# started inside another sees that one's variables too, so the likelier inner ones come first.
_VARIABLES = [
    ("torchrun", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    ("mpiexec", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("mpiexec", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    # Not SLURM_NTASKS, which a batch script has even though it is a single process.
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ""),
]


def find_launch() -> Launch | None:
    for launcher, *names in _VARIABLES:
        rank, size, local_size = (os.environ.get(name, "").strip() for name in names)
        if rank and size:
            if not (rank.isdigit() and size.isdigit() and int(rank) < int(size)):
                raise ValueError(f"{names[0]}={rank} is not a rank of {names[1]}={size}")
            return Launch(launcher, int(rank), int(size), int(local_size) if local_size else None)
    return None


def _require(module: str, extra: str, launch: Launch) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise Error(
            f"{launch.launcher} started {launch.size} ranks, which need {module} to find each "
            f"other: install rankmesh with its [{extra}] extra, or use `rankmesh run`"
        ) from error


class _BroadcastStore:
    """Enough of a store for `connect`: rank 0 sets one key, and all the others get it."""

    def __init__(self, comm: Any) -> None:
        self._comm = comm
        self._value = b""

    def set(self, key: str, value: bytes) -> None:
        self._value = self._comm.bcast(value)

    def get(self, key: str) -> bytes:
        self._value = self._value or self._comm.bcast(None)
        return self._value


def open_store(launch: Launch) -> Store:
    if launch.local_size not in (None, launch.size):
        raise UnsupportedError(
            f"{launch.launcher} started {launch.size} ranks, {launch.local_size} of them on this "
            "host, and the shm engine serves only one host"
        )
    if launch.launcher == "torchrun":
        distributed = _require("torch.distributed", "torch", launch)
        if distributed.is_initialized():
            store: Store = distributed.distributed_c10d._get_default_store()
        elif not (os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")):
            raise Error(
                f"RANK and WORLD_SIZE say that this is one of {launch.size} ranks, which need "
                "MASTER_ADDR and MASTER_PORT to find each other: set those, or use `rankmesh run`"
            )
        else:
            store, _, _ = next(distributed.rendezvous("env://"))
        return store
    comm = _require("mpi4py.MPI", "mpi", launch).COMM_WORLD
    if comm.size != launch.size:
        raise Error(
            f"{launch.launcher} started {launch.size} ranks, and mpi4py's MPI library sees "
            f"{comm.size}: use the launcher that came with that library"
        )
    return _BroadcastStore(comm)
