"""`pad`. The array is moved into the result, whose margins are then filled axis by axis."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from rankmesh.array.agreement import refusing
from rankmesh.array.dispatch import implements
from rankmesh.array.elementwise import agree_on
from rankmesh.array.manipulation.broadcasting import block_of
from rankmesh.array.manipulation.mapping import apply_along_axis
from rankmesh.array.manipulation.repeating import extend_periodically
from rankmesh.array.operands import along, as_plain, as_shard, ranks_of, with_length
from rankmesh.array.placing import placed_like
from rankmesh.array.sharded import ShardedArray
from rankmesh.array.shards import Shard, allocate, move

_STATISTICS: Mapping[str, Callable[..., Any]] = {
    "maximum": np.max,
    "minimum": np.min,
    "mean": np.mean,
    "median": np.median,
}
# Each mode's keyword, and its default.
_OPTIONS: Mapping[str, tuple[str, Any]] = {
    "constant": ("constant_values", 0),
    "linear_ramp": ("end_values", 0),
    **dict.fromkeys(("reflect", "symmetric"), ("reflect_type", "even")),
    **dict.fromkeys(_STATISTICS, ("stat_length", None)),
    **dict.fromkeys(("edge", "wrap", "empty"), ("", None)),
}


def _per_side(name: str, value: Any, ndim: int) -> list[list[Any]]:
    """A pair for each axis."""
    given = np.asarray(as_plain(value))
    try:
        return [list(pair) for pair in np.broadcast_to(given, (ndim, 2) if ndim else (1, 2))][:ndim]
    except ValueError:
        raise ValueError(
            f"{name} must be one value, a pair, or one of those for each of {ndim} axes, "
            f"and has shape {given.shape}"
        ) from None


def _read_widths(pad_width: Any, ndim: int) -> list[list[int]]:
    if isinstance(pad_width, Mapping):
        by_axis = {normalize_axis_index(axis, ndim): each for axis, each in pad_width.items()}
        pad_width = [np.broadcast_to(by_axis.get(axis, 0), 2) for axis in range(ndim)]
    widths = np.array(_per_side("pad_width", pad_width, ndim))
    if widths.size and widths.dtype.kind not in "iu":
        raise TypeError(f"pad_width must be integers, not {widths.dtype}")
    if (widths < 0).any():
        raise ValueError(f"pad_width must not be negative, and is {widths.tolist()}")
    return widths.tolist()  # type: ignore[no-any-return]


def _read_options(mode: Any, keywords: dict[str, Any], source: Shard) -> list[list[Any]]:
    if mode not in _OPTIONS:
        raise ValueError(f"mode must be a function or one of {list(_OPTIONS)}, not {mode!r}")
    name, default = _OPTIONS[mode]
    if unknown := keywords.keys() - {name}:
        raise ValueError(f"mode {mode!r} takes no {', '.join(sorted(unknown))}")
    options = _per_side(name, keywords.get(name, default), len(source.shape))
    for option in (each for pair in options for each in pair):
        if mode == "constant":  # So that it fails on all ranks.
            np.empty(1, source.dtype)[:] = option
        elif name == "reflect_type" and option not in ("even", "odd"):
            raise ValueError(f"reflect_type must be 'even' or 'odd', not '{option}'")
        elif name == "stat_length" and option is not None and round(option) < 1:
            raise ValueError(f"stat_length must be positive, not {option}")
    return options


@implements(np.pad)
def pad(array: Any, pad_width: Any, mode: Any = "constant", **kwargs: Any) -> ShardedArray:
    """A copy with margins, which are filled by any of `np.pad`'s modes."""
    if callable(mode):
        return _pad_by_function(array, pad_width, mode, kwargs)
    ranks = ranks_of(array)
    with refusing(ranks.comm, "pad"):
        source = as_shard(array, ranks)
        widths = _read_widths(pad_width, len(source.shape))
        options = _read_options(mode, kwargs, source)
        spans = list(zip(source.shape, widths, strict=True))
        if mode not in ("constant", "empty") and any(not n and any(pair) for n, pair in spans):
            raise ValueError(f"mode {mode!r} cannot extend an empty axis of shape {source.shape}")
        shape = tuple(length + sum(pair) for length, pair in spans)
        result = allocate(ranks, placed_like(source, shape), source.dtype)
    tag = agree_on(ranks, f"pad[{widths}, {mode}]", [source], options)
    interior = tuple(slice(before, before + length) for length, (before, _) in spans)
    move(result.view(interior), source, tag)
    for axis, (length, (before, after)) in enumerate(spans):
        # The earlier axes have their margins by now, and the later ones do not.
        region = result.view((*[slice(None)] * (axis + 1), *interior[axis + 1 :]))
        onwards = region.view(along(axis, slice(before, None)))
        backwards = region.view(along(axis, slice(before + length)))
        backwards = backwards.view(along(axis, slice(None, None, -1)))
        for lines, width, option in zip(
            (backwards, onwards), (before, after), options[axis], strict=True
        ):
            if width and 0 not in lines.shape:
                _extend(lines, axis, length, mode, option, tag)
    return ShardedArray(result)


def _extend(lines: Shard, axis: int, length: int, mode: str, option: Any, tag: int) -> None:
    """Fills what lies beyond the first `length` rows along the axis."""
    margin = lines.view(along(axis, slice(length, None)))
    edge = lines.view(along(axis, slice(length - 1, length)))
    if mode == "constant":
        margin.local[...] = option
    elif mode == "wrap":
        extend_periodically(lines, axis, length, tag)
    elif mode == "edge" or (mode in ("reflect", "symmetric") and length == 1):
        margin.local[...] = block_of(edge, margin.distribution, tag)
    elif mode in ("reflect", "symmetric"):
        _mirror(lines, axis, length, int(mode == "reflect"), option == "odd", tag)
    elif mode == "linear_ramp":
        _ramp(margin, edge, axis, option, tag)
    elif mode in _STATISTICS:
        start = 0 if option is None else max(length - round(option), 0)
        rows = ShardedArray(lines.view(along(axis, slice(start, length))))
        values = _STATISTICS[mode](rows, axis=axis, keepdims=True)
        if lines.dtype.kind in "iu" and values.dtype.kind == "f":
            values = np.rint(values)
        margin.local[...] = block_of(as_shard(values, lines.ranks), margin.distribution, tag)


def _mirror(lines: Shard, axis: int, filled: int, skip: int, is_odd: bool, tag: int) -> None:
    """Mirrors all that is filled at its end, until the lines are full. `skip` omits the edge."""
    while count := min(filled - skip, lines.shape[axis] - filled):
        target = lines.view(along(axis, slice(filled, filled + count)))
        mirrored = lines.view(along(axis, slice(filled - skip - 1, None, -1)))
        move(target, mirrored.view(along(axis, slice(count))), tag)
        if is_odd:
            edge = lines.view(along(axis, slice(filled - 1, filled)))
            target.local[...] = 2 * block_of(edge, target.distribution, tag) - target.local
        filled += count


def _ramp(margin: Shard, edge: Shard, axis: int, end: Any, tag: int) -> None:
    """The steps of `np.linspace(end, edge, width, endpoint=False)`, for this rank's rows only."""
    edges, width = block_of(edge, margin.distribution, tag), margin.shape[axis]
    dtype = np.result_type(end, edge.dtype, 1.0)
    # With one flat line, NumPy rounds all lines another way.
    is_flat = bool((np.subtract(ShardedArray(edge), end, dtype=dtype) / width == 0).any())
    own = margin.distribution.box(margin.ranks.rank)[axis]
    steps = (width - 1 - np.arange(own.start, own.stop)).astype(dtype)
    steps = steps.reshape(with_length((1,) * edges.ndim, axis, len(steps)))
    rise = np.subtract(edges, end, dtype=dtype)
    values = (steps / width * rise if is_flat else steps * (rise / width)) + end
    margin.local[...] = np.floor(values) if margin.dtype.kind in "iu" else values


def _pad_by_function(
    array: Any, pad_width: Any, function: Callable[..., Any], keywords: dict[str, Any]
) -> ShardedArray:
    result = pad(array, pad_width)

    def fill(line: Any, widths: list[int], axis: int) -> Any:
        function(line, tuple(widths), axis, keywords)
        return line

    for axis, widths in enumerate(_read_widths(pad_width, result.ndim) if result.size else ()):
        result[...] = apply_along_axis(fill, axis, result, widths, axis)
    return result
