"""Lets torch's default `env://` rendezvous work under launchers that set none of its variables."""

import os
from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any
from urllib.parse import parse_qsl, urlparse

from rankmesh.bootstrap import detection, inheritance
from rankmesh.bootstrap.launch_info import read_launch_info
from rankmesh.bootstrap.rendezvous import HostRendezvous
from rankmesh.bootstrap.torch_variables import has_own_address
from rankmesh.bootstrap.world import launched_as, world

_HANDLERS = import_module("torch.distributed.rendezvous")._rendezvous_handlers
_TORCHS_OWN = _HANDLERS["env"]


def install() -> None:
    _HANDLERS["env"] = _meet


def _publish(**variables: int) -> None:
    os.environ.update({name: str(value) for name, value in variables.items()})


def _numbering() -> Mapping[str, str]:
    """The environment, unless its RANK and WORLD_SIZE were meant for a process further up."""
    if not any(sign.is_torchs for sign in detection.read_signs()):
        return os.environ
    signs = inheritance.own_signs()
    if not (read_launch_info() or inheritance.has_joined()):
        detection.check_agreement(signs)
    return os.environ if any(sign.is_torchs for sign in detection.nearest(signs)) else {}


def _meet(url: str, **options: Any) -> Iterator[tuple[Any, int, int]]:
    given = dict(parse_qsl(urlparse(url).query))
    variables = {} if {"rank", "world_size"} <= given.keys() else _numbering()
    rank = given.get("rank", variables.get("RANK"))
    size = given.get("world_size", variables.get("WORLD_SIZE"))
    # Torch's own store would listen on every interface, which our launcher's ranks do not need.
    has_address = (
        os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT") and not has_own_address()
    )
    # A program that numbers its ranks itself, as under mp.spawn, must also say where they meet.
    is_numbered = rank is not None or size is not None
    if is_numbered and (has_address or (rank, size) != tuple(map(str, launched_as() or ()))):
        yield from _TORCHS_OWN(url, **options)
        return
    with world().dup() as comm, comm.split_by_host() as host:
        store = HostRendezvous(comm).torch_store(is_one_host=host.size == comm.size)
    _publish(RANK=comm.rank, WORLD_SIZE=comm.size, LOCAL_RANK=host.rank, LOCAL_WORLD_SIZE=host.size)
    yield store, comm.rank, comm.size
