"""Rank and index arithmetic. Nothing here needs a running job or more than the standard library.

Every rank imports this package, so what few need is left in `placement` and `picture`.
"""

from ._checks import integer
from ._presets import PRESETS
from .balance import balanced_dims, partition
from .graph import Graph
from .grid import Grid
from .group import Group, Relation
from .layout import Layout, axis_names, fit_layout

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
