"""Sorting, selecting by rank, searching and sets."""

from rankmesh.array.ordering.searching import digitize, isin, searchsorted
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
    "isin",
    "lexsort",
    "partition",
    "searchsorted",
    "sort",
    "unique",
    "unique_all",
    "unique_counts",
    "unique_inverse",
    "unique_values",
]
