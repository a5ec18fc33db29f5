"""Making the process groups that `init_process_group` and `new_group` ask for."""

import contextlib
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
from rankmesh.torch import collecting, rendezvous
from rankmesh.torch.compiling import never_traced
from rankmesh.torch.group import NAME, ProcessGroup


def register() -> None:
    dist.Backend.register_backend(NAME, _make_group, extended_api=True, devices=["cpu"])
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
    if isinstance(group, ProcessGroup):
        return group.comm
    if isinstance(group, dist.ProcessGroup):
        raise ValueError(
            f"the group's backend is {dist.get_backend(group)!r}, not {NAME!r}; "
            "rankmesh.from_torch makes a communicator among its ranks"
        )
    raise TypeError(f"group must be a process group that this rank belongs to, not {group!r}")


@never_traced
def _make_group(options: Any, _: object) -> ProcessGroup:
    ranks, default = options.global_ranks_in_group, dist.group.WORLD
    if ranks and isinstance(default, ProcessGroup):
        # Within one job, a deadlock is found whichever groups it runs through.
        comm = default.comm.subgroup(ranks)
        assert comm
    else:
        comm = _join(options)
    comm.name = f"group {options.group_id}" if ranks else "world"
    comm._configure(stall_timeout=options.timeout.total_seconds())
    return ProcessGroup(comm, options.store)


def _join(options: Any) -> Communicator:
    rank, size, settings = options.group_rank, options.group_size, resolve({})
    seconds = settings.timeout or options.timeout.total_seconds()
    rendezvous = TorchRendezvous(options.store, rank, size, seconds)
    if all(rendezvous.gather(launched_as() == (rank, size))):
        return world().dup()
    check_engine(settings, size)
    return join(rendezvous, settings)
