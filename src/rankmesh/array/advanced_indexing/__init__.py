"""Masks and integer arrays as indices, and the functions that are built on them."""

from rankmesh.array.advanced_indexing.editing import delete, insert
from rankmesh.array.advanced_indexing.positions import argwhere, flatnonzero, nonzero, unravel_index
from rankmesh.array.advanced_indexing.putting import place, put, put_along_axis, putmask
from rankmesh.array.advanced_indexing.taking import compress, extract, take, take_along_axis

__all__ = [
    "argwhere",
    "compress",
    "delete",
    "extract",
    "flatnonzero",
    "insert",
    "nonzero",
    "place",
    "put",
    "put_along_axis",
    "putmask",
    "take",
    "take_along_axis",
    "unravel_index",
]
