"""Masks and integer arrays as indices, and the functions that are built on them."""

from rankmesh.array.advanced_indexing.editing import delete, insert
from rankmesh.array.advanced_indexing.positions import (
    argwhere,
    flatnonzero,
    ix_,
    nonzero,
    ravel_multi_index,
    unravel_index,
)
from rankmesh.array.advanced_indexing.putting import place, put, put_along_axis, putmask
from rankmesh.array.advanced_indexing.taking import compress, extract, take, take_along_axis

__all__ = [
    "argwhere",
    "compress",
    "delete",
    "extract",
    "flatnonzero",
    "insert",
    "ix_",
    "nonzero",
    "place",
    "put",
    "put_along_axis",
    "putmask",
    "ravel_multi_index",
    "take",
    "take_along_axis",
    "unravel_index",
]
