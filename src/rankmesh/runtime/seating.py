"""From a seat in a job to a communicator."""

from collections.abc import Sequence

from rankmesh.comm.base import digest
from rankmesh.comm.communicator import Communicator
from rankmesh.engines.shm.engine import ShmEngine
from rankmesh.engines.shm.job import Job
from rankmesh.errors import UnsupportedError
from rankmesh.runtime.leaving import leave_when_exiting
from rankmesh.settings import Settings


def check_engine(settings: Settings, size: int) -> None:
    """For ranks that no MPI launcher has started."""
    if settings.engine == "mpi" and size > 1:
        raise UnsupportedError(
            f"the 'mpi' engine needs its {size} ranks to be started by mpiexec or srun; "
            "'shm' and 'gloo' work with any launcher"
        )


def take_seat(
    fd: int, seat: int, seats: Sequence[int], settings: Settings, *, supervised: bool = False
) -> ShmEngine:
    """The engine among `seats`. `fd` stays the caller's."""
    if settings.timeout is not None:
        import numpy  # noqa: F401  Now, so that no call times out while a peer imports it.
    job = Job(fd, seat, settings, supervised=supervised)
    leave_when_exiting()
    return ShmEngine(job, seats, digest("world", seats[0]))


def as_world(engine: ShmEngine) -> Communicator:
    return Communicator(engine, digest("world", engine.members[0]))


def on_named_engine(engine: ShmEngine) -> Communicator:
    """The world of these ranks, which have met on shared memory and may want another engine."""
    if engine.settings.engine in (None, "shm"):
        return as_world(engine)
    from rankmesh.runtime.joining import join_from_host

    return join_from_host(as_world(engine), engine.job)
