"""Ranks arranged along named axes."""

from __future__ import annotations

import keyword
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple, SupportsIndex

from rankmesh.geometry import _checks, _presets, _strides
from rankmesh.geometry._recut import Recut
from rankmesh.geometry.group import Group


class _Origin(NamedTuple):
    """The `refactor` call that made a layout whose ranks are not in row-major order."""

    layout: Layout
    axes: tuple[str, ...]
    sizes: dict[str, int]
    recut: Recut


class Layout:
    """Ranks `0 .. size - 1` arranged along named axes, outermost first. An immutable value.

    In `Layout(dp=2, tp=4)` the last axis has consecutive ranks: the tp groups are 0-3 and 4-7.
    Wherever `axes` is taken, it is a name or a tuple of names, whose order does not matter.
    """

    __slots__ = ("_axes", "_extents", "_origin", "_size")

    def __init__(self, /, **sizes: SupportsIndex) -> None:
        if not sizes:
            raise ValueError("a layout needs at least one axis, as in Layout(dp=2), got none")
        self._axes = tuple(map(_plain, sizes))
        self._extents = tuple(
            _checks.at_least(f"the size of axis {axis!r}", size, 1) for axis, size in sizes.items()
        )
        self._size = math.prod(self._extents)
        self._origin: _Origin | None = None

    @classmethod
    def preset(cls, name: str, /, **sizes: SupportsIndex) -> Layout:
        """A layout in the axis order of the framework `name`. An axis left out has size 1."""
        return cls(**{axis: sizes.get(axis, 1) for axis in _presets.axis_order(name, sizes)})

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._size

    @property
    def axes(self) -> tuple[str, ...]:
        """The axis names, outermost first."""
        return self._axes

    @property
    def sizes(self) -> dict[str, int]:
        """The size of each axis, outermost first."""
        return dict(zip(self._axes, self._extents, strict=True))

    def coords(self, rank: SupportsIndex) -> dict[str, int]:
        """The coordinate of `rank` along each axis."""
        coords = _strides.unravel(self._position(rank), self._extents)
        return dict(zip(self._axes, coords, strict=True))

    def rank(self, /, **coords: SupportsIndex) -> int:
        """The rank at these coordinates. Only axes of size 1 may be left out."""
        for axis in coords:
            self._number(axis)
        point = []
        for axis, extent in self.sizes.items():
            if extent > 1 and axis not in coords:
                raise ValueError(f"coordinate {axis!r} is missing; give one in [0, {extent})")
            point.append(_checks.below(f"coordinate {axis!r}", coords.get(axis, 0), extent))
        return self._ranks([_strides.ravel(point, self._extents)])[0]

    def group(self, axes: str | Iterable[str], rank: SupportsIndex) -> Group:
        """The ranks that differ from `rank` only along `axes`, in rank order."""
        return Group(sorted(self._members(self._numbers(axes), self._position(rank))))

    def groups(self, axes: str | Iterable[str]) -> list[Group]:
        """Every group over `axes`, ordered by lowest member."""
        numbers = self._numbers(axes)
        others = [number for number in range(len(self._axes)) if number not in numbers]
        offsets = _strides.slab(0, self._extents, numbers)
        found = [
            sorted(self._ranks([start + offset for offset in offsets]))
            for start in _strides.slab(0, self._extents, others)
        ]
        return [Group(members) for members in sorted(found)]

    def neighbor(self, axis: str, rank: SupportsIndex, steps: SupportsIndex = 1) -> int:
        """The rank `steps` further along `axis`, wrapping at the ends."""
        number = self._number(axis)
        point = _strides.unravel(self._position(rank), self._extents)
        point[number] = (point[number] + _checks.integer("steps", steps)) % self._extents[number]
        return self._ranks([_strides.ravel(point, self._extents)])[0]

    def crosses_nodes(self, axis: str, devices_per_node: SupportsIndex = 8) -> bool:
        """Whether any group of `axis` has members on more than one node."""
        number = self._number(axis)
        per_node = _checks.at_least("devices_per_node", devices_per_node, 1)
        if self._extents[number] == 1 or self._size <= per_node:
            return False
        if self._origin is None:
            # Groups interleave within blocks of consecutive ranks, and a node's edge inside a
            # block always splits one of them.
            return per_node % math.prod(self._extents[number:]) != 0
        return any(
            self.neighbor(axis, rank) // per_node != rank // per_node for rank in range(self._size)
        )

    def refactor(self, axes: str | Iterable[str], /, **sizes: SupportsIndex) -> Layout:
        """The same ranks, with `axes` replaced by the axes in `sizes`, one of which may be -1.

        The members of a group over `axes`, in rank order, are laid out anew, outermost first.
        The other axes keep their groups. If `axes` are not adjacent, the new ones take the place
        of the innermost.
        """
        merged = self._numbers(axes)
        names = tuple(self._axes[number] for number in merged)
        kept = [number for number in range(len(self._axes)) if number not in merged]
        for number in kept:
            if self._axes[number] in sizes:
                raise ValueError(
                    f"the layout already has an axis {self._axes[number]!r}; "
                    f"use a new name or one of the axes being replaced, {names}"
                )
        count = math.prod(self._extents[number] for number in merged)
        new = _resolve(sizes, count, f"the axes {names} span")

        # An axis of size 1 spans nothing, so it is no reason to move the others.
        place = max((n for n in merged if self._extents[n] > 1), default=merged[-1])
        before = [number for number in kept if number < place]
        after = [number for number in kept if number > place]
        result = Layout(
            **{self._axes[number]: self._extents[number] for number in before},
            **new,
            **{self._axes[number]: self._extents[number] for number in after},
        )
        # Only an earlier refactoring can have put a group's row-major order out of rank order.
        members = self._members(merged, 0) if self._origin else []
        recut = Recut(self._extents, before, merged, after, members)
        if self._origin or not recut.is_identity:
            result._origin = _Origin(self, names, new, recut)
        return result

    def _number(self, axis: object) -> int:
        if not isinstance(axis, str):
            raise TypeError(f"axis must be one of the names {self._axes}, got {axis!r}")
        if axis not in self._axes:
            raise ValueError(f"unknown axis {axis!r}; the layout's axes are {self._axes}")
        return self._axes.index(axis)

    def _numbers(self, axes: str | Iterable[str]) -> list[int]:
        names = (axes,) if isinstance(axes, str) else _checks.items("axes", axes, "axis names")
        if not names:
            raise ValueError(f"axes must name at least one of {self._axes}, got none")
        numbers = sorted(map(self._number, names))
        _checks.distinct("axes", names)
        return numbers

    def _position(self, rank: SupportsIndex) -> int:
        """The row-major position of `rank`, which is the rank itself unless axes were moved."""
        if self._origin is None:
            return _checks.below("rank", rank, self._size)
        return self._origin.recut.new_position(self._origin.layout._position(rank))

    def _ranks(self, positions: list[int]) -> list[int]:
        if self._origin is None:
            return positions
        return self._origin.layout._ranks(self._origin.recut.old_positions(positions))

    def _members(self, numbers: list[int], position: int) -> list[int]:
        return self._ranks(_strides.slab(position, self._extents, numbers))

    def _repr_svg_(self) -> str:
        from rankmesh.geometry.picture import layout_svg

        return layout_svg(self)

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other) if isinstance(other, Layout) else NotImplemented

    def __hash__(self) -> int:
        return hash(repr(self))

    def __reduce__(self) -> tuple[object, ...]:
        if self._origin is None:
            return _rebuild, (None, (), self.sizes)
        return _rebuild, (self._origin.layout, self._origin.axes, self._origin.sizes)

    def __repr__(self) -> str:
        """An expression that rebuilds the layout. Layouts are equal exactly when these are."""
        if self._origin is None:
            return f"Layout({_keywords(self.sizes)})"
        layout, axes, sizes, _ = self._origin
        return f"{layout!r}.refactor({axes}, {_keywords(sizes)})"


def fit_layout(size: int, sizes: Mapping[str, int]) -> Layout:
    """The layout of `size` ranks with these axis sizes, one of which may be -1."""
    return Layout(**_resolve(sizes, _checks.at_least("size", size, 1), "the layout must have"))


def axis_names(layout: Layout, axes: str | Iterable[str]) -> tuple[str, ...]:
    """Check a name or a tuple of names, and return them in the layout's own order."""
    return tuple(layout.axes[number] for number in layout._numbers(axes))


def _resolve(sizes: Mapping[str, SupportsIndex], count: int, subject: str) -> dict[str, int]:
    """`sizes` with any -1 filled in so that they multiply to `count`."""
    goal = f"{subject} {count} rank{'s' * (count != 1)}"
    if not sizes:
        raise ValueError(f"{goal}: give at least one axis size, as in dp={count}, got none")
    given = {}
    for axis, value in sizes.items():
        size = _checks.integer(f"the size of axis {axis!r}", value)
        if size < 1 and size != -1:
            raise ValueError(
                f"the size of axis {axis!r} must be at least 1, or -1 for what is left, got {size}"
            )
        given[_plain(axis)] = size
    shown = _keywords(given)
    unknown = [axis for axis, size in given.items() if size == -1]
    product = abs(math.prod(given.values()))
    if len(unknown) > 1:
        raise ValueError(f"at most one size may be -1, got {shown}")
    if unknown:
        if count % product:
            raise ValueError(
                f"the known sizes in {shown} multiply to {product}, but {goal}, "
                f"which is not a multiple of {product}"
            )
        given[unknown[0]] = count // product
    elif product != count:
        raise ValueError(f"the sizes {shown} multiply to {product}, but {goal}")
    return given


def _plain(axis: object) -> str:
    if not isinstance(axis, str):
        raise TypeError(f"an axis name must be a string, got {axis!r}")
    # Subclasses (enums, NumPy's strings) print differently, which would leak into a layout's repr.
    return str.__str__(axis)


def _keywords(sizes: dict[str, int]) -> str:
    """`sizes` as the arguments of a call, unambiguous whatever the names hold."""
    if all(a.isascii() and a.isidentifier() and not keyword.iskeyword(a) for a in sizes):
        return ", ".join(f"{axis}={size}" for axis, size in sizes.items())
    return f"**{sizes!r}"


def _rebuild(origin: Layout | None, axes: tuple[str, ...], sizes: dict[str, int]) -> Layout:
    return Layout(**sizes) if origin is None else origin.refactor(axes, **sizes)
