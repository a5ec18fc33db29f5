"""Claiming this process's slot in a job's shared file, and making its communicator."""

import time
from collections.abc import Sequence

from rankmesh.bootstrap.shutdown import leave_when_exiting
from rankmesh.comm.base import digest
from rankmesh.comm.communicator import Communicator
from rankmesh.engines.shm import notes
from rankmesh.engines.shm.engine import ShmEngine, take_world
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
    return ShmEngine(_join(fd, slot, settings, supervised), slots, digest("world", slots[0]))


def await_repair(fd: int, slot: int, settings: Settings) -> Communicator:
    """A replacement's world. The launcher ends the wait if no rank is left to call `repair`."""
    job = _join(fd, slot, settings, supervised=True)
    while not (offset := job.segment.slot(slot).world):
        time.sleep(0.002)
    notes.offer_world(job.segment, offset)
    return Communicator._from(take_world(job, notes.read_note(job.segment, offset)))


def _join(fd: int, slot: int, settings: Settings, supervised: bool) -> Job:
    if settings.timeout is not None:
        import numpy  # noqa: F401  Now, so that no call times out while a peer imports it.
    job = Job(fd, slot, settings, supervised=supervised)
    leave_when_exiting()
    return job


def as_world(engine: ShmEngine) -> Communicator:
    return Communicator(engine, digest("world", engine.members[0]))
