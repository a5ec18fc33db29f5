"""Lets torch's default `env://` rendezvous work under launchers that set none of its variables."""

import os
from collections.abc import Iterator
from importlib import import_module
from typing import Any
from urllib.parse import parse_qsl, urlparse

from rankmesh.runtime.meetings import HostMeeting
from rankmesh.runtime.ticket import read_ticket
from rankmesh.runtime.world import launched_as, world

_HANDLERS = import_module("torch.distributed.rendezvous")._rendezvous_handlers
_TORCHS_OWN = _HANDLERS["env"]


def install() -> None:
    _HANDLERS["env"] = _meet
    # Programs read these before they call init_process_group.
    if ticket := read_ticket():
        rank = ticket.seat - ticket.first_seat
        _publish(RANK=rank, WORLD_SIZE=ticket.size, LOCAL_RANK=rank, LOCAL_WORLD_SIZE=ticket.size)


def _publish(**variables: int) -> None:
    os.environ.update({name: str(value) for name, value in variables.items()})


def _meet(url: str, **options: Any) -> Iterator[tuple[Any, int, int]]:
    given = dict(parse_qsl(urlparse(url).query))
    rank = given.get("rank", os.environ.get("RANK"))
    size = given.get("world_size", os.environ.get("WORLD_SIZE"))
    has_address = os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")
    # A program that numbers its ranks itself, as under mp.spawn, must also say where they meet.
    is_numbered = rank is not None or size is not None
    if is_numbered and (has_address or (rank, size) != tuple(map(str, launched_as() or ()))):
        yield from _TORCHS_OWN(url, **options)
        return
    with world().dup() as comm, comm.split_by_host() as host:
        store = HostMeeting(comm).torch_store(is_one_host=host.size == comm.size)
    _publish(RANK=comm.rank, WORLD_SIZE=comm.size, LOCAL_RANK=host.rank, LOCAL_WORLD_SIZE=host.size)
    yield store, comm.rank, comm.size
