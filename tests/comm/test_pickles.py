"""Native code writes and reads the pickles of small, plain data, as the pickle module does."""

import pickle
import random

import pytest
from mpi.adapting import adapted

EDGES = [sign * 2**bits + step for bits in range(66) for sign in (1, -1) for step in (-1, 0, 1)]
ATOMS = [None, True, False, 0.5, -0.0, float("inf"), 1j, b"", b"\0\xff", "", "é", "\ud800", ()]
ATOMS += [kind * length for kind in ("a", b"b") for length in (1, 255, 256)]


def make(choose, made, depth=0):
    """Some objects appear twice, and some hold themselves."""
    kind = choose.choice([list, tuple, dict, "old", None, None, None] if depth < 4 else [None])
    if kind is None or (kind == "old" and not made):
        return choose.choice(choose.choice([EDGES, ATOMS]))
    if kind == "old":
        return choose.choice(made)
    count = choose.choice([0, 1, 2, 3, 4, 5, 140 * (depth == 0)])
    items = (make(choose, made, depth + 1) for _ in range(count))
    made.append(whole := tuple(items) if kind is tuple else kind())
    if kind is list:
        whole += items
    elif kind is dict:
        whole.update((choose.choice([index, f"key {index}"]), x) for index, x in enumerate(items))
    return whole


@pytest.mark.by_default_on("shm")
@pytest.mark.ranks(1)
def test_they_are_those_of_the_pickle_module(comm):
    MPI, world = adapted(comm)
    status, room = MPI.Status(), bytearray(1 << 20)
    loop = []
    loop.append(looped := (loop, 1))
    for x in [*EDGES, *ATOMS, looped, *(make(random.Random(seed), []) for seed in range(1500))]:
        expected = pickle.dumps(x, 5)
        request = world.isend(x, 0)
        world.Recv(room, status=status)
        assert request.Wait() and room[: status.count] == expected
        # Pickled again, two objects are equal only if the same parts are shared.
        request = world.Isend(expected, 0)
        assert pickle.dumps(world.recv()) == pickle.dumps(pickle.loads(expected))
        request.Wait()


@pytest.mark.by_default_on("shm")
@pytest.mark.ranks(1)
def test_a_pickle_that_is_cut_short_raises_as_in_that_module(comm):
    _, world = adapted(comm)
    whole = pickle.dumps({"a": [1, 300, 2**40, 0.5], "b": (b"x", None)}, 5)
    for data in (each[:length] for each in (whole, whole[11:]) for length in range(1, len(each))):
        world.Send(data, 0)
        with pytest.raises((pickle.UnpicklingError, EOFError)):
            world.recv()
