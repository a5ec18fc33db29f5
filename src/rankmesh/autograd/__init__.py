"""Collectives that PyTorch and JAX can differentiate. Importing this imports neither."""

from rankmesh.autograd.functions import (
    all_gather,
    all_reduce,
    all_to_all,
    broadcast,
    reduce_scatter,
    replicate,
    shift,
    split,
)

__all__ = [
    "all_gather",
    "all_reduce",
    "all_to_all",
    "broadcast",
    "reduce_scatter",
    "replicate",
    "shift",
    "split",
]
