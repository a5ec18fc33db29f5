"""The rule for ranks on several hosts, on answers that no test could get a real network to give."""

import pytest

from rankmesh.diagnostics.deadlock import find_stuck
from rankmesh.engines.network.deadlocks import _Answer, _still_and_sure


def stuck(last_of_rank_1=None, received=5):
    """Two ranks wait for each other. Rank 1's clock is 1,000 s ahead."""
    rounds = []
    for time in (10, 11, 12):
        states = [
            {"quiet_since": shift + 5, "looked_after": shift + time - 0.3, "awaited": [1 - rank]}
            for rank, shift in enumerate([0, 1000])
        ]
        rounds.append(
            {
                0: _Answer(states[0], {1: (5, 2)}, time),
                1: _Answer(states[1], {0: (2, received)}, time + 1000),
            }
        )
    rounds[2][1].state.update(last_of_rank_1 or {})
    return sorted(find_stuck(0, range(2), _still_and_sure(*rounds).get))


def test_ranks_that_have_received_all_and_looked_are_stuck():
    assert stuck() == [0, 1]


def test_a_frame_on_its_way_is_no_deadlock():
    assert stuck(received=4) == []


@pytest.mark.parametrize("change", [{"quiet_since": 1010.5}, {"looked_after": 1010.9}], ids=str)
def test_a_rank_that_has_moved_or_not_looked_is_not_stuck(change):
    assert stuck(change) == []
