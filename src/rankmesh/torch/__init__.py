"""Importing this registers "rankmesh" as a backend of torch.distributed."""

from rankmesh.torch.backend import communicator, register
from rankmesh.torch.hooks import CompressionState, compression_hook
from rankmesh.torch.mesh import device_mesh

__all__ = ["CompressionState", "communicator", "compression_hook", "device_mesh"]

register()
del register
