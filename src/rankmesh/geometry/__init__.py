"""Rank and index arithmetic. Nothing here needs a running job or more than the standard library."""

from ._checks import integer
from ._presets import PRESETS
from .balance import balanced_dims, partition
from .graph import Graph
from .grid import Grid
from .group import Group, Relation
from .layout import Layout, axis_names, fit_layout
from .placement import Placement

__all__ = [
    "PRESETS",
    "Graph",
    "Grid",
    "Group",
    "Layout",
    "Placement",
    "Relation",
    "axis_names",
    "balanced_dims",
    "fit_layout",
    "integer",
    "partition",
]
