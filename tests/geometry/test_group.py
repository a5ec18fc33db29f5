import pickle
from collections.abc import Sequence

import numpy as np
import pytest

from rankmesh.geometry import Group, Relation

A = Group([5, 1, 3, 7])
B = Group([7, 2, 5, 0])


def test_is_a_sequence():
    assert isinstance(A, Sequence)
    assert (A.ranks, A.size, len(A), list(reversed(A))) == ((5, 1, 3, 7), 4, 4, [7, 3, 1, 5])
    assert (A[0], A[-1], A[1:3], A.index(3)) == (5, 7, Group([1, 3]), 2)
    assert [x in A for x in (1, np.int32(1), 2, True, "1")] == [True, True, False, False, False]
    assert not Group([])


def test_is_a_value():
    assert pickle.loads(pickle.dumps(A)) == eval(repr(A)) == A
    assert len({A, Group(iter(A)), Group(sorted(A))}) == 2
    with pytest.raises(AttributeError):
        A.ranks = ()


def test_numpy_ranks_become_ints():
    group = Group(np.array([3, 1], np.uint8))
    assert [type(rank) for rank in group] == [int, int]
    assert group.rank_of(np.int64(1)) == 1


def test_set_algebra_keeps_mpi_order():
    assert (A | B).ranks == (5, 1, 3, 7, 2, 0)
    assert ((A & B).ranks, (B & A).ranks) == ((5, 7), (7, 5))
    assert ((A - B).ranks, (A - A).ranks) == ((1, 3), ())


def test_selection_is_by_rank_in_the_group():
    assert A.include([3, 0]).ranks == (7, 5)
    assert A.exclude([3, 0]).ranks == (1, 3)
    assert (A.include([]), A.exclude([])) == (Group([]), A)


def test_absence_is_none():
    assert (A.rank_of(5), A.rank_of(0)) == (0, None)
    assert A.translate([0, 1, 3, 0], B) == [2, None, 0, 2]


def test_compare():
    assert A.compare(Group(A)) is Relation.IDENTICAL
    assert A.compare(A[::-1]) is Relation.SIMILAR
    assert A.compare(B) is A.compare(A[:3]) is Relation.UNEQUAL


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Group([1, 2, 1]), ValueError, "1 is repeated in world_ranks"),
        (lambda: Group([0, -1]), ValueError, "world_ranks[1] must be at least 0, got -1"),
        (lambda: Group([0, 1.0]), TypeError, "world_ranks[1] must be an integer, got 1.0"),
        (lambda: Group([True]), TypeError, "world_ranks[0] must be an integer, got True"),
        (lambda: Group(np.array([True])), TypeError, "world_ranks[0] must be an integer"),
        (lambda: Group(4), TypeError, "world_ranks must be a sequence of integers, got 4"),
        (lambda: Group("01"), TypeError, "world_ranks must be a sequence of integers, got '01'"),
        (lambda: A.include([4]), ValueError, "ranks[0] must be in [0, 4), got 4"),
        (lambda: A.include([0, 0]), ValueError, "0 is repeated in ranks"),
        (lambda: A.exclude([-1]), ValueError, "ranks[0] must be in [0, 4), got -1"),
        (lambda: A.exclude([1, 1]), ValueError, "1 is repeated in ranks"),
        (lambda: A.translate([4], B), ValueError, "ranks[0] must be in [0, 4), got 4"),
        (lambda: A.translate([0], [5]), TypeError, "other must be a Group, got [5]"),
        (lambda: A.compare(None), TypeError, "other must be a Group, got None"),
        (lambda: A.rank_of(-1), ValueError, "world_rank must be at least 0, got -1"),
        (lambda: A | {1}, TypeError, "unsupported operand"),
        (lambda: A[4], IndexError, "rank 4 is out of range for a group of 4"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error) as caught:
        call()
    assert message in str(caught.value)
