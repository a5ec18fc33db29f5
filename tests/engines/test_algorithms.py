"""Each algorithm, forced, against NumPy, in every way that a host's ranks can arrive."""

import time

import numpy as np
import pytest
from oracle import MOVES, REDUCTIONS, draw_case, start_case

import rankmesh as rm
from rankmesh._native import Kind, Op
from rankmesh.buffers.buffer import buffer_of
from rankmesh.diagnostics.calls import Call
from rankmesh.settings import ALGORITHMS

# With a core each, as on a large server, and all on one core.
HOSTS = {
    "server": {"topology": "2x8x8"},
    "small caches": {"topology": "4x2x3"},
    "shared": {"cores": 1},
}
SERVES = {
    "one_shot": ["all_reduce", "reduce", "scan"],
    "shared_result": ["all_reduce", "reduce_scatter", "scan", "all_gather"],
    "two_shot": ["all_reduce", "reduce", "reduce_scatter"],
    "pairwise": ["all_reduce", *MOVES],
    "staged": MOVES,
    "single_copy": MOVES,
    None: MOVES + REDUCTIONS,
}
QUICK = {
    ("one_shot", 5, "server"),
    ("shared_result", 5, "shared"),
    ("two_shot", 2, "server"),
    ("two_shot", 3, "server"),
    ("pairwise", 2, "server"),
    ("staged", 2, "server"),
    ("single_copy", 2, "server"),
    ("single_copy", 3, "shared"),
    (None, 9, "small caches"),
}


def can_run(algorithm, size, host):
    if algorithm == "shared_result":
        return size > (2 if host == "shared" else 8)
    return algorithm != "pairwise" or size == 2


def chosen(comm, name, nbytes):
    x = buffer_of(np.zeros(nbytes // 4, np.float32))
    op = Op.sum if name in REDUCTIONS else Op.none
    return comm._engine.team.choose_algorithm(Call(Kind[name], x=x, op=op)).name


def compare_with_numpy(comm, algorithm, rounds):
    for index, name in enumerate(SERVES[algorithm]):
        assert algorithm in (None, chosen(comm, name, 64))
        for case, most_elements in enumerate([0, 0, 0, 12_000, 400_000 // comm.size] * rounds):
            seed = [comm.size, index, case]
            drawn = draw_case(np.random.default_rng(seed), name, comm.size, most_elements)
            start_case(comm, drawn, np.random.default_rng([*seed, 1 + comm.rank]))()


@pytest.mark.parametrize(
    ("algorithm", "size", "host"),
    [
        pytest.param(
            algorithm,
            size,
            host,
            marks=[] if (algorithm, size, host) in QUICK else [pytest.mark.exhaustive],
        )
        for algorithm in (*ALGORITHMS, None)
        for size in (2, 3, 5, 8, 9, 17)
        for host in HOSTS
        if can_run(algorithm, size, host) and (size > 8 or host != "small caches")
    ],
)
def test_against_numpy(algorithm, size, host, request):
    rounds = 8 if request.config.option.every_engine and size < 8 else 2

    def main(comm):
        compare_with_numpy(comm, algorithm, rounds)

    settings = HOSTS[host] | {"algorithm": algorithm}
    rm.launch(main, size, **settings)
    if request.config.option.every_engine:  # In many steps, whose ends fall inside elements.
        rm.launch(main, size, chunk_bytes=4000, **settings)


@pytest.mark.ranks(3, cores=1)
def test_evenly_spaced_lengths_do_not_pass_for_equal(comm):
    """A weaker hash of these has a sum of three times that of the last rank to arrive."""

    def of_length(lengths, dtype):
        time.sleep(0.05 * (comm.rank == 2))
        return np.full(lengths[comm.rank], comm.rank, dtype)

    with pytest.raises(rm.MismatchError):
        comm.all_reduce(of_length([4096, 1071104, 537600], np.int32))
    lengths = [9350, 13976, 11663]
    joined = comm.all_gather(of_length(lengths, np.complex64))
    assert np.array_equal(joined, np.repeat(range(3), lengths))


SERVER = pytest.mark.ranks(9, topology="2x2x3")


@SERVER
def test_ranks_meet_first_those_that_share_their_cache(comm):
    paths = comm.all_gather_object(comm._engine.team.arrival_path)
    groups = {}
    for rank, path in enumerate(paths):
        for node, children in path:
            groups.setdefault((node, children), []).append(rank)
    caches, first_node = [[0, 1, 2], [3, 4, 5], [6, 7, 8]], list(range(6))
    assert sorted(groups.values(), key=len) == [*caches, first_node, list(range(9))]
    assert sorted(children for _, children in groups) == [2, 2, 3, 3, 3]


@SERVER
def test_any_one_rank_that_differs_is_found_through_the_tree(comm):
    for odd in [[rank] for rank in range(comm.size)] + [[0, 3, 6], [0, 1, 2]]:
        differs = comm.rank in odd
        for length in (2, 50_000):
            x = np.ones(length, np.int32 if differs else np.float32)
            for call in (comm.all_reduce, comm.broadcast, comm.all_gather):
                out = np.zeros(length * (comm.size if call == comm.all_gather else 1), x.dtype)
                with pytest.raises(rm.MismatchError, match="int32"):
                    call(x, out=out)
                assert not out.any()
        with pytest.raises(rm.MismatchError, match="barrier"):
            comm.barrier() if differs else comm.all_reduce(1)
    assert comm.all_reduce(1) == comm.size


@SERVER
def test_each_rank_checks_what_it_is_due_for_all(comm):
    rank, size = comm.rank, comm.size
    counts = np.random.default_rng(0).integers(0, 4, (size, size))
    x, due = np.repeat(100 * rank + np.arange(size), counts[rank]), counts[:, rank]
    expected = np.repeat(100 * np.arange(size) + rank, due)
    for wrong in range(size):
        out = np.full(due.sum(), -1)
        claimed = np.roll(due, 1) if rank == wrong else due
        with pytest.raises(rm.MismatchError, match="recv_counts"):
            comm.all_to_all(x, counts=counts[rank], recv_counts=claimed, out=out)
        with pytest.raises(ValueError if rank == wrong else rm.MismatchError, match="must hold"):
            comm.all_to_all(x, counts=counts[rank], out=np.zeros(len(out) + (rank == wrong), int))
        assert (out == -1).all()
        comm.all_to_all(x, counts=counts[rank], recv_counts=due, out=out)
        assert np.array_equal(out, expected)


@SERVER
def test_the_same_mistake_on_every_rank_is_found(comm):
    x = np.ones(comm.size)
    with pytest.raises((ValueError, rm.MismatchError), match="must hold"):
        comm.all_gather(x, out=np.zeros(comm.size**2 + 1))
    with pytest.raises(rm.MismatchError, match="recv_counts"):
        comm.all_to_all(x, recv_counts=[2] * comm.size)
    with pytest.raises(rm.MismatchError, match="recv_counts"):
        comm.all_to_all(x, counts=[2, 0] + [1] * (comm.size - 2), recv_counts=[1] * comm.size)


@SERVER
def test_the_table_by_size(comm):
    sizes = [8, 2**13, 2**24]
    assert [chosen(comm, "all_reduce", each) for each in sizes] == [
        "shared_result",
        "two_shot",
        "two_shot",
    ]
    assert [chosen(comm, "all_to_all", each) for each in sizes] == [
        "staged",
        "staged",
        "single_copy",
    ]


@SERVER
def test_channels_that_have_been_idle_still_deliver(comm):
    """With more than eight, a rank polls only those in use."""
    rng = np.random.default_rng(0)
    for step in range(150):
        senders = range(comm.size) if step % 50 == 0 else rng.choice(comm.size, 2, replace=False)
        length = rng.choice([1, 100_000], p=[0.9, 0.1])
        sent = comm.isend(np.full(length, step + comm.rank), 0) if comm.rank in senders else None
        for sender in senders if comm.rank == 0 else ():
            for _ in range(40):
                comm.probe(tag=1, block=False)
            assert np.array_equal(comm.recv(sender), np.full(length, step + sender))
        if sent:
            sent.wait()
        comm.barrier()
