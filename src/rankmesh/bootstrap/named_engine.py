"""A world on one host: on shared memory, unless the `engine` setting names another engine."""

from rankmesh.bootstrap.attach import as_world
from rankmesh.comm.communicator import Communicator
from rankmesh.engines.shm.engine import ShmEngine


def on_named_engine(engine: ShmEngine) -> Communicator:
    """The world of these ranks, which have met on shared memory and may want another engine."""
    if engine.settings.engine in (None, "shm"):
        return as_world(engine)
    from rankmesh.bootstrap.joining import join_from_host

    return join_from_host(as_world(engine), engine.job)
