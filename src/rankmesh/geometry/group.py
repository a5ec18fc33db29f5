"""Ordered sets of ranks."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator, Sequence
from typing import SupportsIndex, overload

from rankmesh.geometry import _checks


class Relation(enum.Enum):
    """How two groups or two communicators compare."""

    IDENTICAL = enum.auto()
    """One and the same communicator, or groups with the same members in the same order."""
    CONGRUENT = enum.auto()
    """Separate communicators with the same members in the same order."""
    SIMILAR = enum.auto()
    """The same members in another order."""
    UNEQUAL = enum.auto()
    """Different members."""


class Group(Sequence[int]):
    """An immutable sequence of distinct world ranks.

    A member's *rank* in the group is its index, so `group[rank]` is a world rank. As in MPI,
    `a & b` and `a - b` keep the order of `a`, and `a | b` is `a` followed by the rest of `b`.
    """

    __slots__ = ("_lookup", "_ranks")

    def __init__(self, world_ranks: Iterable[SupportsIndex] = ()) -> None:
        self._ranks = _checks.indices("world_ranks", world_ranks)
        _checks.distinct("world_ranks", self._ranks)
        self._lookup: dict[int, int] | None = None

    @property
    def ranks(self) -> tuple[int, ...]:
        """The members' world ranks, in the group's order."""
        return self._ranks

    @property
    def size(self) -> int:
        """The number of members."""
        return len(self._ranks)

    def rank_of(self, world_rank: SupportsIndex) -> int | None:
        """The rank in this group of `world_rank`, or None if it is not a member."""
        return self._index().get(_checks.at_least("world_rank", world_rank, 0))

    def include(self, ranks: Iterable[SupportsIndex]) -> Group:
        """The members at these ranks of this group, in the order given."""
        return Group(self._ranks[rank] for rank in self._selection(ranks))

    def exclude(self, ranks: Iterable[SupportsIndex]) -> Group:
        """This group without the members at these ranks of it."""
        dropped = set(self._selection(ranks))
        return Group(member for rank, member in enumerate(self._ranks) if rank not in dropped)

    def translate(self, ranks: Iterable[SupportsIndex], other: Group) -> list[int | None]:
        """For each of these ranks of this group, that member's rank in `other`, or None."""
        index = _require_group(other)._index()
        return [index.get(self._ranks[r]) for r in _checks.indices("ranks", ranks, self.size)]

    def compare(self, other: Group) -> Relation:
        """IDENTICAL, SIMILAR (the same members in another order) or UNEQUAL."""
        if self._ranks == _require_group(other)._ranks:
            return Relation.IDENTICAL
        return Relation.SIMILAR if set(self._ranks) == set(other._ranks) else Relation.UNEQUAL

    def _selection(self, ranks: Iterable[SupportsIndex]) -> tuple[int, ...]:
        selection = _checks.indices("ranks", ranks, self.size)
        _checks.distinct("ranks", selection)
        return selection

    def _index(self) -> dict[int, int]:
        # Built on first use: most groups are only ever iterated.
        if self._lookup is None:
            self._lookup = {member: rank for rank, member in enumerate(self._ranks)}
        return self._lookup

    def __or__(self, other: Group) -> Group:
        if not isinstance(other, Group):
            return NotImplemented
        return Group(self._ranks + (other - self)._ranks)

    def __and__(self, other: Group) -> Group:
        if not isinstance(other, Group):
            return NotImplemented
        index = other._index()
        return Group(member for member in self._ranks if member in index)

    def __sub__(self, other: Group) -> Group:
        if not isinstance(other, Group):
            return NotImplemented
        index = other._index()
        return Group(member for member in self._ranks if member not in index)

    def __len__(self) -> int:
        return len(self._ranks)

    @overload
    def __getitem__(self, rank: SupportsIndex) -> int: ...
    @overload
    def __getitem__(self, rank: slice) -> Group: ...
    def __getitem__(self, rank: SupportsIndex | slice) -> int | Group:
        if isinstance(rank, slice):
            return Group(self._ranks[rank])
        try:
            return self._ranks[_checks.integer("rank", rank)]
        except IndexError:
            raise IndexError(f"rank {rank} is out of range for a group of {self.size}") from None

    def __iter__(self) -> Iterator[int]:
        return iter(self._ranks)

    def __contains__(self, world_rank: object) -> bool:
        try:
            return _checks.integer("world_rank", world_rank) in self._index()
        except TypeError:
            return False

    def __eq__(self, other: object) -> bool:
        return self._ranks == other._ranks if isinstance(other, Group) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._ranks)

    def __reduce__(self) -> tuple[type[Group], tuple[tuple[int, ...]]]:
        return Group, (self._ranks,)

    def __repr__(self) -> str:
        return f"Group({list(self._ranks)})"


def _require_group(other: object) -> Group:
    if not isinstance(other, Group):
        raise TypeError(f"other must be a Group, got {other!r}")
    return other
