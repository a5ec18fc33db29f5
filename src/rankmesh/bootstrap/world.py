"""The job that this process was started as a part of."""

import os
import threading
from typing import Any

from rankmesh import errors
from rankmesh._native import Segment, SlotState
from rankmesh.bootstrap import detection, inheritance
from rankmesh.bootstrap.attach import await_repair, check_engine, claim_slot
from rankmesh.bootstrap.launch_info import LaunchInfo, read_launch_info
from rankmesh.bootstrap.named_engine import on_named_engine
from rankmesh.comm import recovery
from rankmesh.comm.communicator import Communicator
from rankmesh.comm.mpi_export import mpi_worlds
from rankmesh.diagnostics.user_warnings import warn_caller
from rankmesh.engines.shm.engine import ShmEngine
from rankmesh.engines.shm.job import SlotTaken
from rankmesh.settings import Settings, resolve


class _State:
    def __init__(self) -> None:
        self.reset(is_forked=False)
        os.register_at_fork(after_in_child=self.reset)

    def reset(self, is_forked: bool = True) -> None:
        self.lock = threading.Lock()
        self.world: Communicator | None = None
        self.settings = Settings()
        self.is_forked = is_forked
        self.may_be_outgrown = False  # The world has one rank for want of any sign of others.


_state = _State()


def _follow_repair(old: Communicator, new: Communicator) -> None:
    """So that `world()` is the same on the survivors as on the replacements."""
    own = _state.world
    if (
        own
        and own._engine.origin is old._engine.origin
        and own._engine.members == old._engine.members
    ):
        _state.world = new


recovery.after_repair.append(_follow_repair)


def world() -> Communicator:
    """The job's communicator, joined on first use. With no launcher it has one rank."""
    if _state.may_be_outgrown:
        _warn_if_outgrown()
    return _state.world or init()


def init(**settings: Any) -> Communicator:
    """Like `world`, with settings. Calling it again with other settings is an error."""
    resolved = resolve(settings)
    with _state.lock:
        if _state.world is None:
            _state.world, _state.settings = _join(resolved), resolved
        for name in settings:
            if (asked := getattr(resolved, name)) != (used := getattr(_state.settings, name)):
                raise ValueError(
                    f"the job was already joined with {name}={used!r}, and cannot change to "
                    f"{asked!r}; call init before anything calls world"
                )
        return _state.world


def launched_as() -> tuple[int, int] | None:
    """The rank and size of the world, if that is joined or a launcher has said what it will be."""
    if _state.world:
        return _state.world.rank, _state.world.size
    launch = detection.find_launch(signs := inheritance.own_signs())
    if not (launch and launch.size) or launch.launcher == detection.TORCH_GROUP:
        return None
    is_by_hand = launch.is_torchs and any(sign.is_by_hand for sign in signs)
    return None if is_by_hand else (launch.rank, launch.size)


def _join(settings: Settings) -> Communicator:
    signs, launch_info = inheritance.own_signs(), read_launch_info()
    launch, parents = detection.find_launch(signs), inheritance.parents_slot()
    if launch and inheritance.is_loader_worker():
        return on_named_engine(_as_subprocess(settings, launch.rank, launch.size))
    if parents and not launch:
        _state.may_be_outgrown = True
        return on_named_engine(_as_subprocess(settings, *parents))
    if launch and launch.variables and not launch_info:
        detection.check_agreement(signs)
    if launch_info and launch and launch.launcher == detection.OWN:
        check_engine(settings, launch_info.size)
        comm = _take_launch_info(launch_info, settings)
    elif launch and launch.size != 1:
        from rankmesh.bootstrap.joining import join_launch

        comm = join_launch(launch, settings)
    else:
        comm = on_named_engine(_alone(settings))
        _state.may_be_outgrown = True
        if launch and not launch.is_torchs:
            mpi_worlds[comm._engine.origin] = _mpi_world_of_one
    inheritance.note_joined(comm.rank, comm.size)
    return comm


def _mpi_world_of_one() -> Any:
    """A single rank joins without MPI, so that starts only when it is needed."""
    from rankmesh.bootstrap.rendezvous import start_mpi

    return start_mpi("to_mpi4py needs").COMM_SELF


def _warn_if_outgrown() -> None:
    for running in detection.ask_libraries()[:1]:
        _state.may_be_outgrown = False
        warn_caller(
            f"rankmesh.world() has one rank, since it was first called before {running.launcher} "
            f"started its {running.size}. Call it only after that, or use rankmesh."
            + ("from_torch()" if running.is_torchs else "from_mpi4py(MPI.COMM_WORLD)")
        )


def _alone(settings: Settings) -> ShmEngine:
    segment = Segment(1, len(os.sched_getaffinity(0)))
    return claim_slot(segment.fd, 0, [0], settings)


def _as_subprocess(settings: Settings, rank: int, size: int | None) -> ShmEngine:
    """It has inherited the settings of that rank, whose trace and engine are not for it."""
    # Another program may well want a world of its own. A worker runs the rank's own code.
    if size != 1 and (_state.is_forked or detection.is_multiprocessing_child()):
        warn_caller(
            f"this process is a worker of rank {rank}, not a rank, so its rankmesh.world() is "
            "rank 0 of 1. To divide data among the ranks, read comm.rank and comm.size in the "
            "rank itself, for example in the data set's __init__, and pass them to the worker"
        )
    return _alone(settings._replace(trace=None, engine=None))


def _take_launch_info(launch_info: LaunchInfo, settings: Settings) -> Communicator:
    rank = launch_info.first_slot + launch_info.rank  # A replacement's slot is another.
    try:
        fd = launch_info.open()
    except OSError as error:
        raise errors.Error(
            f"rank {rank} cannot reach its launcher, process {launch_info.launcher}: {error}"
        ) from None
    try:
        if launch_info.is_replacement:
            return await_repair(fd, launch_info.slot, settings)
        slots = range(launch_info.first_slot, launch_info.first_slot + launch_info.size)
        engine = claim_slot(fd, launch_info.slot, slots, settings, supervised=True)
    except SlotTaken:
        slot = Segment(fd).slot(launch_info.slot)
        # A subprocess that was started before its parent joined still has the parent's launch info.
        if slot.state is SlotState.running and os.getppid() != launch_info.launcher:
            return on_named_engine(_as_subprocess(settings, launch_info.rank, launch_info.size))
        raise errors.Error(
            f"process {slot.pid} has already joined as rank {rank}; a rank must call "
            "rankmesh.world() before it starts a process that does"
        ) from None
    finally:
        os.close(fd)
    return on_named_engine(engine)
