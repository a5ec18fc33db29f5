"""Communicators among the ranks of one that the program already has."""

from typing import Any

from rankmesh.bootstrap.attach import check_engine
from rankmesh.bootstrap.joining import join
from rankmesh.bootstrap.rendezvous import MpiRendezvous, TorchRendezvous, require, start_mpi
from rankmesh.comm.communicator import Communicator
from rankmesh.settings import resolve


def from_mpi4py(comm: Any, **settings: Any) -> Communicator:
    """Collective: a communicator among the ranks of an mpi4py one, in the same order.

    It is a world of its own, with separate traffic, and `comm` stays the caller's.
    """
    mpi = start_mpi("from_mpi4py needs")
    if not isinstance(comm, mpi.Comm):
        raise TypeError(f"comm must be an mpi4py communicator, such as COMM_WORLD, not {comm!r}")
    if comm == mpi.COMM_NULL:
        raise ValueError("comm is COMM_NULL: it has been freed, or this rank is not a member")
    if comm.Is_inter():
        raise ValueError("comm is an intercommunicator; pass what its Merge() gives")
    resolved = resolve(settings)
    return join(MpiRendezvous(comm, resolved.timeout), resolved)


def from_torch(group: Any = None, **settings: Any) -> Communicator:
    """Collective: a communicator among the ranks of a torch process group, or of the default one.

    It is a world of its own, with separate traffic, and `group` stays the caller's. If the group
    uses NCCL, the engine is "nccl" unless another is named.
    """
    distributed = require("torch.distributed", "from_torch needs")
    if group is None:
        if not distributed.is_initialized():
            raise ValueError("there is no default group: call init_process_group, or rm.world()")
        group = distributed.group.WORLD
    if not isinstance(group, distributed.ProcessGroup):
        if isinstance(group, int) and group == distributed.GroupMember.NON_GROUP_MEMBER:
            raise ValueError("this rank is not a member of the group; only members call from_torch")
        raise TypeError(f"group must be a torch.distributed process group, not {group!r}")
    resolved = resolve(settings)
    gpus = [device for device in group._device_types if device.type != "cpu"]
    backends = [group._get_backend(device).name() for device in gpus]
    if resolved.engine is None and "nccl" in backends:
        resolved = resolved._replace(engine="nccl")
    check_engine(resolved, group.size())
    store = group.get_group_store()
    return join(TorchRendezvous(store, group.rank(), group.size(), resolved.timeout), resolved)
