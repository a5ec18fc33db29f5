"""Rank and index arithmetic. Nothing here needs a running job or more than the standard library.

Every rank imports this package, so what few need is left in `placement` and `picture`.
"""

from rankmesh.geometry._checks import integer
from rankmesh.geometry._presets import PRESETS
from rankmesh.geometry.balance import balanced_dims, partition
from rankmesh.geometry.graph import Graph
from rankmesh.geometry.grid import Grid
from rankmesh.geometry.group import Group, Relation
from rankmesh.geometry.layout import Layout, axis_names, fit_layout

__all__ = [
    "PRESETS",
    "Graph",
    "Grid",
    "Group",
    "Layout",
    "Relation",
    "axis_names",
    "balanced_dims",
    "fit_layout",
    "integer",
    "partition",
]
