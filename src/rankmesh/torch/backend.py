"""Registering the backend, and making what `init_process_group` and `new_group` ask for."""

import contextlib
import functools
import os
from typing import Any

import torch
import torch.distributed as dist

from rankmesh import _native
from rankmesh.bootstrap.attach import check_engine
from rankmesh.bootstrap.joining import join
from rankmesh.bootstrap.rendezvous import TorchRendezvous
from rankmesh.bootstrap.world import launched_as, world
from rankmesh.buffers.tensors import load_torch
from rankmesh.comm.communicator import Communicator
from rankmesh.core.request import Request
from rankmesh.settings import resolve
from rankmesh.torch import collecting, future, interception, rendezvous
from rankmesh.torch.c10d_backend import CAN_BE_SUBCLASSED, Backend
from rankmesh.torch.collectives import NAME
from rankmesh.torch.compiling import never_traced
from rankmesh.torch.group import ProcessGroup


@functools.cache
def register() -> None:
    """The entry point that torch loads, from 2.14, when a program names the backend."""
    # Torch's own group refuses the tensors of other devices. Ours is handed all of them.
    devices = ["cpu", "cuda"] if CAN_BE_SUBCLASSED else ["cpu"]
    dist.Backend.register_backend(NAME, _make_backend, extended_api=True, devices=devices)
    future.install()
    rendezvous.install()
    collecting.install()
    load_torch()
    never_traced(Request._orphan)  # It runs wherever the program drops a work.
    for path in (os.path.dirname(torch.__file__) + os.sep, contextlib.__file__):
        _native.skip_frames_under(os.fsencode(path))


def communicator(group: dist.ProcessGroup | None = None) -> Communicator:
    """The communicator behind a process group of this backend, or behind the default one.

    Its collectives and the group's match in the order issued. It raises ValueError for a group of
    another backend, among whose ranks `rankmesh.from_torch` makes a communicator.
    """
    if group is None:
        if not dist.is_initialized():
            raise ValueError(f"there is no default group: call init_process_group({NAME!r})")
        group = dist.group.WORLD
    if comm := find_communicator(group):
        return comm
    if isinstance(group, dist.ProcessGroup):
        raise ValueError(
            f"the group's backend is {dist.get_backend(group)!r}, not {NAME!r}; "
            "rankmesh.from_torch makes a communicator among its ranks"
        )
    raise TypeError(f"group must be a process group that this rank belongs to, not {group!r}")


def find_communicator(group: object) -> Communicator | None:
    if isinstance(group, ProcessGroup):
        return group.comm
    backend = interception.backend_of(group)
    return backend.collectives.comm if backend else None


@never_traced
def _make_backend(options: Any, _: object) -> Backend | ProcessGroup:
    if not CAN_BE_SUBCLASSED:
        group = ProcessGroup(_make_communicator(options), options.store)
        group.set_timeout(options.timeout)
        return group
    # Torch asks again for each device of a mixed string that names us more than once.
    if not (backend := interception.backend_of(options.process_group)):
        backend = Backend(_make_communicator(options), options.timeout)
        interception.adopt(options.process_group, backend)
    return backend


def _make_communicator(options: Any) -> Communicator:
    ranks, default = options.global_ranks_in_group, find_communicator(dist.group.WORLD)
    if ranks and default:
        # Within one job, a deadlock is found whichever groups it runs through.
        comm = default.subgroup(ranks)
        assert comm
    else:
        comm = _join(options)
    comm.name = f"group {options.group_id}" if ranks else "world"
    return comm


def _join(options: Any) -> Communicator:
    rank, size, settings = options.group_rank, options.group_size, resolve({})
    seconds = settings.timeout or options.timeout.total_seconds()
    rendezvous = TorchRendezvous(options.store, rank, size, seconds)
    if all(rendezvous.gather(launched_as() == (rank, size))):
        return world().dup()
    check_engine(settings, size)
    return join(rendezvous, settings)
