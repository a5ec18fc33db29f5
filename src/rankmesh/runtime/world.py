"""The job that this process was started as a part of."""

import os
import threading
from typing import Any

from rankmesh import errors
from rankmesh._native import SeatState, Segment
from rankmesh.comm.communicator import Communicator
from rankmesh.engines.shm.engine import ShmEngine
from rankmesh.engines.shm.job import SeatTaken
from rankmesh.runtime import launchers
from rankmesh.runtime.seating import check_engine, on_named_engine, take_seat
from rankmesh.runtime.ticket import VARIABLE, Ticket, read_ticket
from rankmesh.settings import Settings, resolve

# Marks the launch that a process has joined, so that its subprocesses do not join it again.
_JOINED = "RANKMESH_JOINED"


class _State:
    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self.lock = threading.Lock()
        self.world: Communicator | None = None
        self.settings = Settings()


_state = _State()


def world() -> Communicator:
    """The job's communicator, joined on first use. With no launcher it has one rank."""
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
    if ticket := read_ticket():
        return ticket.seat - ticket.first_seat, ticket.size
    launch = launchers.find_launch()
    return (launch.rank, launch.size) if launch and not _is_by_hand(launch) else None


def _join(settings: Settings) -> Communicator:
    ticket, launch = read_ticket(), launchers.find_launch()
    if ticket:
        check_engine(settings, ticket.size)
        comm = on_named_engine(_take_ticket(ticket, settings))
    elif _is_parents(launch):
        return on_named_engine(_as_subprocess(settings))
    elif launch and launch.size > 1:
        from rankmesh.runtime.joining import join_launch

        comm = join_launch(launch, settings)
    else:
        comm = on_named_engine(_alone(settings))
    os.environ.pop(VARIABLE, None)
    os.environ[_JOINED] = f"{comm.rank} of {comm.size}|{launch!r}"
    return comm


def _is_parents(launch: launchers.Launch | None) -> bool:
    seat, _, joined = os.environ.get(_JOINED, "").partition("|")
    if not launch or joined == repr(launch):
        return joined == repr(launch)
    # A rank often sets torch's variables itself, to its own seat, once it has joined.
    return _is_by_hand(launch) and seat == f"{launch.rank} of {launch.size}"


def _is_by_hand(launch: launchers.Launch) -> bool:
    return launch.launcher.startswith("torch") and "TORCHELASTIC_RUN_ID" not in os.environ


def _alone(settings: Settings) -> ShmEngine:
    segment = Segment(1, len(os.sched_getaffinity(0)))
    return take_seat(segment.fd, 0, [0], settings)


def _as_subprocess(settings: Settings) -> ShmEngine:
    """It has inherited the settings of a rank, whose trace and engine are not for it."""
    return _alone(settings._replace(trace=None, engine=None))


def _take_ticket(ticket: Ticket, settings: Settings) -> ShmEngine:
    try:
        fd = ticket.open()
    except OSError as error:
        raise errors.Error(
            f"rank {ticket.seat} cannot reach its launcher, process {ticket.launcher}: {error}"
        ) from None
    try:
        seats = range(ticket.first_seat, ticket.first_seat + ticket.size)
        return take_seat(fd, ticket.seat, seats, settings, supervised=True)
    except SeatTaken:
        seat = Segment(fd).seat(ticket.seat)
        # A subprocess that was started before its parent joined still has the parent's ticket.
        if seat.state is SeatState.running and os.getppid() != ticket.launcher:
            return _as_subprocess(settings)
        raise errors.Error(
            f"process {seat.pid} has already joined as rank {ticket.seat}; a rank must call "
            "rankmesh.world() before it starts a process that does"
        ) from None
    finally:
        os.close(fd)
