"""The planner by itself, with no processes."""

import numpy as np
from array_cases import draw_sizes, draw_slice

from rankmesh.array.distribution import cut
from rankmesh.array.indexing import apply_index, parse_index
from rankmesh.array.planner import find_route


def split(shape, axis, sizes):
    return cut(shape, len(sizes), {axis: (sizes, range(len(sizes)))}, {None: axis})


def view(distribution, key):
    return apply_index(distribution, parse_index(key, distribution.shape), 0)[0]


def owners(distribution):
    """Of each element, listed one by one as the planner never does."""
    found = np.full(distribution.shape, -1)
    for rank in range(len(distribution.holds)):
        found[distribution.box(rank)] = rank
    return found


def test_ranks_exchange_just_the_elements_that_change_hands():
    for seed in range(200):
        rng = np.random.default_rng(seed)
        shape, counts = (17, 11), rng.integers(0, [18, 12]).tolist()
        wholes = [
            split(shape, a, draw_sizes(rng, shape[a], 5)) for a in rng.integers(2, size=2).tolist()
        ]
        keys = [tuple(map(draw_slice, [rng] * 2, shape, counts)) for _ in wholes]
        takers, givers = (owners(whole)[key] for whole, key in zip(wholes, keys, strict=True))
        tiles = [view(whole, key).tiles for whole, key in zip(wholes, keys, strict=True)]
        for rank in range(5):
            route = find_route(*tiles, rank)
            for pieces, own, others in (
                (route.sends, givers, takers),
                (route.receives, takers, givers),
            ):
                peers, sizes = np.unique(
                    others[(own == rank) & (others != rank)], return_counts=True
                )
                assert sorted((p.peer, p.size) for p in pieces) == list(
                    zip(peers, sizes, strict=True)
                )
            assert (
                sum(to.size for to, _ in route.copies)
                == ((takers == rank) & (givers == rank)).sum()
            )


def test_a_trillion_elements_over_4096_blocks():
    side, sizes = 4096 * 250, [250] * 4096
    rows, columns = (split((side, side), axis, sizes) for axis in (0, 1))
    route = find_route(view(columns, np.s_[::-2]).tiles, view(rows, np.s_[1::2]).tiles, 7)
    assert {piece.size for piece in route.sends + route.receives} == {125 * 250}
    assert (len(route.sends), len(route.receives), len(route.copies)) == (4095, 4095, 1)


def test_routes_are_found_again():
    first, second = (
        find_route(
            split((8, 8), 0, [3, 5]).tiles, view(split((9, 8), 1, [4, 4]), np.s_[1:]).tiles, 0
        )
        for _ in range(2)
    )
    assert first is second
