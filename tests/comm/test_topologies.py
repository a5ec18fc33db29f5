import numpy as np
import pytest
from comparing import assert_same
from plain_engine import PATHS, on_path

import rankmesh as rm

both_paths = pytest.mark.parametrize("path", PATHS)
LENGTHS = pytest.mark.parametrize("length", [2, 300_000])


def message(sender, slot, length):
    return np.arange(length + sender) + 1000 * sender + 100 * slot


def check_collectives(topology, sent_from, length):
    """`sent_from` has the sender and its slot for each of this rank's sources."""
    rank, slots = topology.rank, range(len(topology.destinations))
    xs = [message(rank, slot, length) for slot in slots]
    expected = [each and message(*each, length) for each in sent_from]
    gathered = [each and message(each[0], 0, length) for each in sent_from]
    out = [None if each is None else np.zeros(2 * len(each), int)[::-2] for each in expected]
    for results, wanted in [
        (topology.neighbor_all_to_all(xs), expected),
        (topology.neighbor_all_to_all(xs, out=out if rank % 2 else None), expected),
        (topology.dup().neighbor_all_to_all(xs, async_op=True).wait(), expected),
        (topology.neighbor_all_gather(message(rank, 0, length)), gathered),
    ]:
        for result, value in zip(results, wanted, strict=True):
            assert_same(result, value)


@both_paths
@LENGTHS
@pytest.mark.parametrize(
    ("dims", "periodic"),
    [((2, 3), False), ((3, 2), True), ((1, 2, 1, 3), (True, True, False, False)), ((5,), True)],
)
@pytest.mark.ranks(6)
def test_grids(comm, path, dims, periodic, length):
    grid = on_path(comm, path).cartesian(dims, periodic)
    if comm.rank >= np.prod(dims):
        assert grid is None
        return
    ranks, sent_from = np.arange(grid.size).reshape(dims), []
    assert (grid.dims, ranks[grid.coords]) == (dims, comm.rank)
    for axis, wraps in enumerate(grid.periodic):
        for step in (-1, 1):
            inside = wraps or 0 <= grid.coords[axis] + step < dims[axis]
            sender = int(np.roll(ranks, -step, axis)[grid.coords])
            # The lower neighbour sends to its upper one, and the other way round.
            sent_from.append((sender, 2 * axis + (step < 0)) if inside else None)
    assert grid.sources == grid.destinations == [each and each[0] for each in sent_from]
    check_collectives(grid, sent_from, length)


@both_paths
@LENGTHS
@pytest.mark.ranks(5)
def test_a_graph_with_repeated_edges_and_self_edges(comm, path, length):
    graph = on_path(comm, path).graph([[1, 0, 1, 2], [0, 0], [0, 2, 2], []])
    if comm.rank == 4:
        assert graph is None
        return
    assert (graph.num_nodes, graph.num_edges, graph.neighbors_of(2)) == (4, 9, [0, 2, 2])
    sent_from = [
        [(1, 0), (0, 1), (1, 1), (2, 0)],
        [(0, 0), (0, 2)],
        [(0, 3), (2, 1), (2, 2)],
        [],
    ]
    check_collectives(graph, sent_from[comm.rank], length)


@both_paths
@LENGTHS
@pytest.mark.ranks(3)
def test_a_distributed_graph(comm, path, length):
    sources, destinations = [[0], [0, 2, 0], []], [[1, 0, 1], [], [1]]
    graph = on_path(comm, path).dist_graph(sources[comm.rank], destinations[comm.rank])
    assert (graph.sources, graph.destinations) == (sources[comm.rank], destinations[comm.rank])
    check_collectives(graph, [[(0, 1)], [(0, 0), (2, 0), (0, 2)], []][comm.rank], length)


@pytest.mark.ranks(3)
def test_a_halo_exchange_in_one_array(comm):
    ring = comm.cartesian([3], periodic=True)
    block = np.zeros((2, 4), int)
    block[:, 1:3] = np.arange(4).reshape(2, 2) + 10 * comm.rank
    ring.neighbor_all_to_all([block[:, 1], block[:, 2]], out=[block[:, 0], block[:, 3]])
    lower, upper = ring.shift_along(0)
    assert block[:, 0].tolist() == [10 * lower + 1, 10 * lower + 3]
    assert block[:, 3].tolist() == [10 * upper, 10 * upper + 2]


@pytest.mark.ranks(6)
def test_a_sub_grid_is_a_grid(comm):
    grid = comm.cartesian((2, 3), (False, True))
    row, point = grid.sub([1]), grid.sub([])
    assert (row.dims, row.periodic, row.coords) == ((3,), (True,), grid.coords[1:])
    assert row.all_gather(comm.rank).tolist() == [3 * grid.coords[0] + each for each in range(3)]
    assert (point.size, point.dims, point.neighbor_all_gather(1)) == (1, (), [])


@both_paths
@pytest.mark.ranks(4)
def test_an_out_that_does_not_fit_raises_everywhere_before_any_is_written(comm, path):
    line = on_path(comm, path).cartesian([4])
    out = [np.zeros(3), np.zeros(2 if comm.rank == 0 else 3)]
    with pytest.raises(rm.MismatchError, match=r"rank 0 +has out\[1\] of float64\[2\]") as caught:
        line.neighbor_all_gather(np.ones(3), out=out)
    assert "rank 1  sends float64[3]" in str(caught.value)
    assert not any(each.any() for each in out)
    assert line.neighbor_all_gather(comm.rank) == line.sources


@pytest.mark.ranks(3)
def test_bad_topologies_raise_on_every_rank(comm):
    line = comm.cartesian([3])
    edge = [[1], [], []][comm.rank]
    for call, error, message in [
        (lambda: comm.cartesian((2, 2)), ValueError, r"\(2, 2\) needs 4 ranks, and 'world' has 3"),
        (lambda: comm.cartesian((0, 3)), ValueError, r"dims\[0\] must be at least 1"),
        (lambda: comm.cartesian([3], comm.rank == 2), rm.MismatchError, r"rank 2 .*\(True,\)"),
        (lambda: comm.graph([[1], [0, 5]]), ValueError, "missing node 5"),
        (lambda: comm.graph([[1], []]), ValueError, "nodes 0 and 1 disagree"),
        (lambda: comm.graph([[]] * 4), ValueError, "needs 4 ranks"),
        (lambda: comm.graph([[]] * (1 + comm.rank)), rm.MismatchError, r"graph\(\[\[\], \[\]\]\)"),
        (lambda: comm.dist_graph([], edge), rm.MismatchError, "edge from rank 0 to rank 1"),
        (lambda: comm.dist_graph([3], []), ValueError, "sources must be a rank from 0 to 2, not 3"),
        (lambda: line.sub([0] if comm.rank else []), rm.MismatchError, r"sub\(\[\]\)"),
        (lambda: line.neighbor_all_to_all([1]), ValueError, "one per destination: 2"),
    ]:
        with pytest.raises(error, match=message):
            call()
    with pytest.raises(ValueError if comm.rank == 1 else rm.MismatchError, match="not 7"):
        comm.dist_graph([], [7] if comm.rank == 1 else [])
    with pytest.raises(rm.MismatchError, match=r"rank 2 +barrier"):
        line.barrier() if comm.rank == 2 else line.neighbor_all_gather(1)
    assert comm.all_reduce(1) == line.all_reduce(1) == 3


def random_edges(rng, size):
    """Each rank's sources and destinations, with repeated edges and loops."""
    edges = rng.integers(size, size=(3 * size, 2)).tolist()
    sources = [[a for a, b in edges if b == rank] for rank in range(size)]
    return sources, [[b for a, b in edges if a == rank] for rank in range(size)]


def check_random_neighborhoods(comm, rounds):
    rng, own = np.random.default_rng(0), np.random.default_rng(1 + comm.rank)
    sources, destinations = random_edges(rng, comm.size)
    graph = comm.dist_graph(sources[comm.rank], destinations[comm.rank])

    def draw(rank):
        shape = [(), (0, 3), (5,), (3, 4), (300, 2), (9000, 5)][rng.integers(6)]
        dtype = ["u1", "f8", "M8[s]", "f4,i1"][rng.integers(4)]
        return (np.arange(np.prod(shape, dtype=int)) % 200 + rank).astype(dtype).reshape(shape).T

    for _ in range(rounds):
        xs = [[draw(rank) for _ in peers] for rank, peers in enumerate(destinations)]
        queues = [
            iter([x for x, peer in zip(sent, peers, strict=True) if peer == comm.rank])
            for sent, peers in zip(xs, destinations, strict=True)
        ]
        expected = [next(queues[source]) for source in sources[comm.rank]]
        out = [np.zeros_like(x) if own.random() < 0.5 else None for x in expected]
        if own.random() < 0.3:
            results = graph.neighbor_all_to_all(xs[comm.rank], out=out, async_op=True).wait()
        else:
            results = graph.neighbor_all_to_all(xs[comm.rank], out=out)
        for result, wanted in zip(results, expected, strict=True):
            assert result.dtype == wanted.dtype and np.array_equal(result, wanted)
        assert comm.all_reduce(np.ones(100))[0] == graph.all_reduce(np.ones(100))[0] == comm.size


@pytest.mark.ranks(1, 2, 3, 5)
def test_neighbours_with_arrays_of_every_size_and_dtype(comm, thinning):
    check_random_neighborhoods(comm, 60 // thinning)


@pytest.mark.only_on("shm", reason="only its neighbourhood collectives go in chunks")
@pytest.mark.ranks(2, 3, chunk_bytes=1000)
def test_neighbours_in_small_chunks(comm):
    check_random_neighborhoods(comm, 10)


@pytest.mark.ranks(2)
def test_a_neighbours_out_that_does_not_fit_is_named(comm):
    line, dtype = comm.cartesian([2]), np.dtype([(f"field{n}", "f4") for n in range(8)])
    out = [np.zeros(3, dtype), np.zeros(2, dtype)]
    with pytest.raises(
        rm.MismatchError, match=r"0 +sends .*field7.*\[2\] .*\n.*1 +has out\[0\].*\[3\]"
    ):
        line.neighbor_all_gather(np.ones(2, dtype), out=out)
    assert not any(each["field0"].any() for each in out)
    assert line.neighbor_all_gather(comm.rank)[1 - comm.rank] == 1 - comm.rank
