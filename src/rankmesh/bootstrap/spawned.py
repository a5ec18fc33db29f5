"""A spawned process's side: finding its parents, and running its function.

The mpi4py adapter always imports this, so each function imports the heavy modules that it needs.
"""

import functools
import sys
from collections.abc import Sequence

from rankmesh.bootstrap.commands import SpawnSpec
from rankmesh.bootstrap.world import world
from rankmesh.comm.communicator import Communicator
from rankmesh.comm.intercomm import Intercommunicator
from rankmesh.engines.contract import Engine
from rankmesh.engines.shm import notes
from rankmesh.engines.shm.engine import ShmEngine
from rankmesh.engines.shm.job import Job


def parent() -> Intercommunicator | None:
    """In a spawned process, the intercommunicator to those that spawned it. Elsewhere None."""
    return _parent_of(world())


@functools.cache
def _parent_of(own: Communicator) -> Intercommunicator | None:
    if not (spawn_spec := _spawn_spec_of(own)):
        return None
    identity = bytes.fromhex(spawn_spec["identity"])
    return intercomm_between(
        job_of(own), spawn_spec["parents"], own._engine.members, identity, "parent"
    )


def engine_among(members: Sequence[int], identity: bytes) -> Engine:
    """Of any processes of the job, by their job-wide ids, whichever worlds they belong to."""
    own = world()
    if isinstance(own._engine, ShmEngine):
        slots = dict(zip(own._engine.members, own._engine.slots, strict=True))
        return ShmEngine(job_of(own), [slots.get(each, each) for each in members], identity)
    return own._engine.derive(members, identity)


def run_function() -> None:
    """What a spawned process does when it was given a function."""
    import pickle

    from rankmesh.bootstrap import worker

    own = world()
    sys.path[:], payload = notes.read_note(job_of(own).segment, _spawn_spec_of(own)["function"])
    with worker.loading():
        function, args = pickle.loads(bytes.fromhex(payload))
    function(own, *args)


def job_of(comm: Communicator) -> Job:
    engine = comm._engine
    assert isinstance(engine, ShmEngine)
    return engine.job


def _spawn_spec_of(own: Communicator) -> SpawnSpec:
    """Empty unless this world was spawned."""
    if not isinstance(own._engine, ShmEngine):
        return {}  # type: ignore[typeddict-item]
    segment = job_of(own).segment
    spawn_spec: SpawnSpec = notes.read_note(
        segment, segment.slot(own._engine.members[0]).spawn_spec
    )
    return spawn_spec


def intercomm_between(
    job: Job, parents: Sequence[int], children: Sequence[int], identity: bytes, name: str
) -> Intercommunicator:
    engine = ShmEngine(job, [*parents, *children], identity)
    engine.label = name
    return Intercommunicator(engine, identity, len(parents))
