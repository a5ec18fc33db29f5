"""Sorting, selecting by rank, searching and sets."""

from rankmesh.array.ordering.interpolation import interp
from rankmesh.array.ordering.searching import digitize, isin, searchsorted
from rankmesh.array.ordering.set_operations import intersect1d, setdiff1d, setxor1d, union1d
from rankmesh.array.ordering.sets import (
    unique,
    unique_all,
    unique_counts,
    unique_inverse,
    unique_values,
)
from rankmesh.array.ordering.sorts import argpartition, argsort, lexsort, partition, sort

__all__ = [
    "argpartition",
    "argsort",
    "digitize",
    "interp",
    "intersect1d",
    "isin",
    "lexsort",
    "partition",
    "searchsorted",
    "setdiff1d",
    "setxor1d",
    "sort",
    "union1d",
    "unique",
    "unique_all",
    "unique_counts",
    "unique_inverse",
    "unique_values",
]
