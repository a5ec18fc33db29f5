"""The backend, for the length of a test whose ranks go on to run others."""

import contextlib
import os
import sys

import rankmesh as rm


def add_newer_names(dist):
    """Before 2.13, torch has these calls only under names that it has since deprecated."""
    if not hasattr(dist, "all_gather_single"):
        dist.all_gather_single = dist.all_gather_into_tensor
        dist.reduce_scatter_single = dist.reduce_scatter_tensor


@contextlib.contextmanager
def backend(directory, name="rankmesh", **options):
    """Torch, once the default group is ours."""
    import torch
    import torch.distributed as dist

    import rankmesh.torch  # noqa: F401

    add_newer_names(dist)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    world, hook = rm.world(), sys.excepthook
    address = f"file://{directory}/store"
    dist.init_process_group(name, address, rank=world.rank, world_size=world.size, **options)
    yield torch, dist
    dist.destroy_process_group()
    sys.excepthook = hook
