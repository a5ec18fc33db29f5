"""The backend, for the length of a test whose ranks go on to run others."""

import contextlib
import os
import sys

import rankmesh as rm


@contextlib.contextmanager
def backend(directory, **options):
    """Torch, once the default group is ours."""
    import torch
    import torch.distributed as dist

    import rankmesh.torch  # noqa: F401

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    world, hook = rm.world(), sys.excepthook
    address = f"file://{directory}/store"
    dist.init_process_group("rankmesh", address, rank=world.rank, world_size=world.size, **options)
    yield torch, dist
    dist.destroy_process_group()
    sys.excepthook = hook
