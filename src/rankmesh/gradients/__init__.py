"""Averaging gradients over the ranks, in buckets and with optional compression."""

from rankmesh.gradients.compression import RandomK, TopK
from rankmesh.gradients.sync import GradientSync

__all__ = ["GradientSync", "RandomK", "TopK"]
