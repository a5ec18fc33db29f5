import pickle

import pytest

from rankmesh.geometry.placement import Placement

pytestmark = pytest.mark.filterwarnings("error")


def test_ranks_fill_nodes_in_order():
    placement = Placement(20)
    assert (placement.node(19), placement.local_rank(19), placement.device(19)) == (2, 3, 3)
    assert (placement.num_nodes, Placement(16).num_nodes) == (3, 2)


def test_device_ids():
    assert [Placement(4, 2, [1, 0]).device(rank) for rank in range(4)] == [1, 0, 1, 0]
    assert Placement(4, 8, [4, 5, 6, 7]).device(1) == 5
    assert Placement(12, 16, range(12)).device(11) == 11


def test_a_gap_only_warns():
    with pytest.warns(UserWarning, match=r"has a gap: it skips \[11\]") as caught:
        placement = Placement(12, 16, [*range(11), 12])
    assert [warning.filename for warning in caught] == [__file__]
    assert placement.device(11) == 12


def test_a_shared_device_only_warns():
    with pytest.warns(UserWarning, match="ranks 0 and 11 share device 0"):
        placement = Placement(12, 16, range(11))
    assert placement.device(11) == 0
    assert pickle.loads(pickle.dumps(placement)) == placement


def test_is_a_value():
    assert len({Placement(4, 2), Placement(4, 2, [0, 1]), Placement(4, 2, [1, 0])}) == 2
    with pytest.raises(AttributeError):
        Placement(4).world_size = 5


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Placement(12, 16, [*range(11), 3]), ValueError, "3 is repeated in device_ids"),
        (
            lambda: Placement(12, 16, [*range(11), -1]),
            ValueError,
            "[11] must be in [0, 16), got -1",
        ),
        (
            lambda: Placement(12, 16, [*range(11), 16]),
            ValueError,
            "[11] must be in [0, 16), got 16",
        ),
        (lambda: Placement(12, 16, []), ValueError, "device_ids is empty"),
        (lambda: Placement(2, 8, "0,1"), TypeError, "device_ids must be a sequence of integers"),
        (lambda: Placement(0), ValueError, "world_size must be at least 1, got 0"),
        (lambda: Placement(4, 0), ValueError, "devices_per_node must be at least 1, got 0"),
        (lambda: Placement(4).node(4), ValueError, "rank must be in [0, 4), got 4"),
        (lambda: Placement(4).local_rank(-1), ValueError, "rank must be in [0, 4), got -1"),
        (lambda: Placement(4).device(1.0), TypeError, "rank must be an integer, got 1.0"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error) as caught:
        call()
    assert message in str(caught.value)
