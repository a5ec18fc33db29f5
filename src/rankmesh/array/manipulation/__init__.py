"""Joining, splitting, repeating, shifting and padding arrays, and users' functions on blocks."""

from rankmesh.array.manipulation.broadcasting import broadcast_arrays, broadcast_to
from rankmesh.array.manipulation.convolution import convolve, correlate
from rankmesh.array.manipulation.differences import diff, gradient, unwrap
from rankmesh.array.manipulation.joining import (
    append,
    column_stack,
    concat,
    concatenate,
    dstack,
    hstack,
    stack,
    vstack,
)
from rankmesh.array.manipulation.mapping import apply_along_axis, map_blocks
from rankmesh.array.manipulation.padding import pad
from rankmesh.array.manipulation.repeating import repeat, roll, tile
from rankmesh.array.manipulation.views import (
    array_split,
    atleast_1d,
    atleast_2d,
    atleast_3d,
    dsplit,
    expand_dims,
    fliplr,
    flipud,
    hsplit,
    rot90,
    split,
    squeeze,
    unstack,
    vsplit,
)
from rankmesh.array.manipulation.windows import sliding_window_view

__all__ = [
    "append",
    "apply_along_axis",
    "array_split",
    "atleast_1d",
    "atleast_2d",
    "atleast_3d",
    "broadcast_arrays",
    "broadcast_to",
    "column_stack",
    "concat",
    "concatenate",
    "convolve",
    "correlate",
    "diff",
    "dsplit",
    "dstack",
    "expand_dims",
    "fliplr",
    "flipud",
    "gradient",
    "hsplit",
    "hstack",
    "map_blocks",
    "pad",
    "repeat",
    "roll",
    "rot90",
    "sliding_window_view",
    "split",
    "squeeze",
    "stack",
    "tile",
    "unstack",
    "unwrap",
    "vsplit",
    "vstack",
]
