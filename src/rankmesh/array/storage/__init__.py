"""Checkpoints, and datasets of other libraries."""

from rankmesh.array.storage.archives import Archive
from rankmesh.array.storage.datasets import read, write
from rankmesh.array.storage.saving import savez

__all__ = ["Archive", "read", "savez", "write"]
