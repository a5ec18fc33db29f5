"""Claiming this process's slot in a job's shared file, and making its communicator."""

from collections.abc import Sequence

from rankmesh.bootstrap.shutdown import leave_when_exiting
from rankmesh.comm.base import digest
from rankmesh.comm.communicator import Communicator
from rankmesh.engines.shm.engine import ShmEngine
from rankmesh.engines.shm.job import Job
from rankmesh.errors import UnsupportedError
from rankmesh.settings import Settings


def check_engine(settings: Settings, size: int) -> None:
    """For ranks that no MPI launcher has started."""
    if settings.engine == "mpi" and size > 1:
        raise UnsupportedError(
            f"the 'mpi' engine needs its {size} ranks to be started by mpiexec or srun; "
            "'shm' and 'gloo' work with any launcher"
        )


def claim_slot(
    fd: int, slot: int, slots: Sequence[int], settings: Settings, *, supervised: bool = False
) -> ShmEngine:
    """The engine among `slots`. `fd` stays the caller's."""
    if settings.timeout is not None:
        import numpy  # noqa: F401  Now, so that no call times out while a peer imports it.
    job = Job(fd, slot, settings, supervised=supervised)
    leave_when_exiting()
    return ShmEngine(job, slots, digest("world", slots[0]))


def as_world(engine: ShmEngine) -> Communicator:
    return Communicator(engine, digest("world", engine.members[0]))
