"""MPI's groups, as handles to rankmesh's groups of job-wide ids."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any, Self

import rankmesh
from rankmesh import geometry
from rankmesh.MPI import constants as c
from rankmesh.MPI.exceptions import MPIException
from rankmesh.MPI.handles import Handle

__all__ = ["GROUP_EMPTY", "GROUP_NULL", "Group"]

COMPARISONS = {
    geometry.Relation.IDENTICAL: c.IDENT,
    geometry.Relation.CONGRUENT: c.CONGRUENT,
    geometry.Relation.SIMILAR: c.SIMILAR,
    geometry.Relation.UNEQUAL: c.UNEQUAL,
}

Ranges = Sequence[tuple[int, int, int]]


class _Members:
    def __init__(self, ids: geometry.Group) -> None:
        self.ids = ids


_NOBODY = _Members(geometry.Group())


def _expand(ranges: Ranges) -> list[int]:
    ranks: list[int] = []
    for first, last, stride in ranges:
        if stride == 0 or (last - first) * stride < 0:
            raise MPIException(c.ERR_ARG, f"steps of {stride} never lead from {first} to {last}")
        ranks += range(first, last + (1 if stride > 0 else -1), stride)
    return ranks


class Group(Handle[_Members]):
    __slots__ = ()
    _error_class = c.ERR_GROUP

    def Free(self) -> None:
        self._make_null()

    @classmethod
    def _from_ids(cls, ids: Iterable[int]) -> Self:
        group = ids if isinstance(ids, geometry.Group) else geometry.Group(ids)
        return cls._of(_Members(group) if group else _NOBODY)

    def _ids(self) -> geometry.Group:
        return self._live().ids

    @classmethod
    def _ids_of(cls, argument: object) -> geometry.Group:
        return cls._checked(argument)._live().ids

    def _rank(self, rank: int) -> int:
        if not 0 <= operator.index(rank) < self.size:
            raise MPIException(c.ERR_RANK, f"a group of {self.size} has no rank {rank}")
        return rank

    def _selection(self, ranks: Iterable[int]) -> list[int]:
        selection = [self._rank(rank) for rank in ranks]
        if len(set(selection)) < len(selection):
            raise MPIException(c.ERR_RANK, f"a rank is named twice in {selection}")
        return selection

    def Get_size(self) -> int:
        return len(self._ids())

    def Get_rank(self) -> int:
        world = rankmesh.world()
        rank = self._ids().rank_of(world.group[world.rank])
        return c.UNDEFINED if rank is None else rank

    size = property(Get_size)
    rank = property(Get_rank)

    def Translate_ranks(
        self, ranks: Sequence[int] | None = None, group: Group | None = None
    ) -> list[int]:
        """The ranks in `group` (by default the world's) of these members (by default all)."""
        ids = self._ids()
        target = rankmesh.world().group if group is None else self._ids_of(group)
        found = (
            rank if rank == c.PROC_NULL else target.rank_of(ids[self._rank(rank)])
            for rank in (range(len(ids)) if ranks is None else ranks)
        )
        return [c.UNDEFINED if rank is None else int(rank) for rank in found]

    def Compare(self, group: Group) -> int:
        return COMPARISONS[self._ids().compare(self._ids_of(group))]

    def Dup(self) -> Self:
        return self._from_ids(self._ids())

    @classmethod
    def Union(cls, group1: Group, group2: Group) -> Self:
        return cls._from_ids(cls._ids_of(group1) | cls._ids_of(group2))

    @classmethod
    def Intersection(cls, group1: Group, group2: Group) -> Self:
        return cls._from_ids(cls._ids_of(group1) & cls._ids_of(group2))

    Intersect = Intersection

    @classmethod
    def Difference(cls, group1: Group, group2: Group) -> Self:
        return cls._from_ids(cls._ids_of(group1) - cls._ids_of(group2))

    def Incl(self, ranks: Sequence[int]) -> Self:
        return self._from_ids(self._ids().include(self._selection(ranks)))

    def Excl(self, ranks: Sequence[int]) -> Self:
        return self._from_ids(self._ids().exclude(self._selection(ranks)))

    def Range_incl(self, ranks: Ranges) -> Self:
        return self.Incl(_expand(ranks))

    def Range_excl(self, ranks: Ranges) -> Self:
        return self.Excl(_expand(ranks))

    @classmethod
    def Create_from_session_pset(cls, session: Any, pset_name: str) -> Self:
        return cls(session.Create_group(pset_name))


GROUP_NULL = Group._predefined("GROUP_NULL", None)
GROUP_EMPTY = Group._predefined("GROUP_EMPTY", _NOBODY)
