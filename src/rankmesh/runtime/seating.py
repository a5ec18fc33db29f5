"""From a seat in a job to a communicator."""

from collections.abc import Sequence

from rankmesh.comm.base import digest
from rankmesh.comm.communicator import Communicator
from rankmesh.engines.shm.engine import ShmEngine
from rankmesh.engines.shm.job import Job
from rankmesh.errors import UnsupportedError
from rankmesh.runtime.leaving import leave_when_exiting
from rankmesh.settings import Settings


def check_engine(settings: Settings) -> None:
    if settings.engine not in (None, "shm"):
        raise UnsupportedError(
            f"this version of rankmesh has no {settings.engine!r} engine; "
            "'shm' serves the processes of one host"
        )


def take_seat(
    fd: int, seat: int, seats: Sequence[int], settings: Settings, *, supervised: bool = False
) -> Communicator:
    """The world of `seats`. `fd` stays the caller's."""
    job = Job(fd, seat, settings, supervised=supervised)
    leave_when_exiting()
    identity = digest("world", seats[0])
    return Communicator(ShmEngine(job, seats, identity), identity)
