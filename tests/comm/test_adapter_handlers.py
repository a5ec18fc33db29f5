"""The adapter's native handlers against NumPy, beside ranks whose calls are parsed in Python."""

import array
import functools
import pickle
import random
import sys
import weakref
from typing import NamedTuple

import numpy as np
import pytest
from mpi.adapting import adapted, in_python

import rankmesh as rm

UNTOUCHED = -1.0


class Shape(NamedTuple):
    """A datatype of two doubles: where they lie in an item, and the distance between items."""

    places: tuple[int, int]
    extent: int

    def datatype(self, MPI):
        cell = MPI.DOUBLE.Create_indexed_block(1, self.places)
        return cell.Create_resized(0, 8 * self.extent).Commit()

    def index(self, start, count):
        return np.add.outer((start + np.arange(count)) * self.extent, self.places).ravel()


SHAPES = [Shape((0, 1), 2), Shape((0, 2), 4), Shape((0, 1), 3), Shape((2, 0), 3), Shape((1, 4), 5)]


def terms(sender, receiver, count):
    return np.arange(2.0 * count) + 1e6 * sender + 1e8 * receiver


class Blocks:
    """A buffer with a block for each peer, in a random order and with gaps if `is_loose`."""

    def __init__(self, MPI, choose, counts, is_loose=True):
        self.shape, self.counts = choose.choice(SHAPES), counts
        self.starts, end = [0] * len(counts), 0
        order = range(len(counts))
        for block in choose.sample(order, len(order)) if is_loose else order:
            self.starts[block] = end + is_loose * choose.randrange(3)
            end = self.starts[block] + counts[block]
        self.data = np.full(end * self.shape.extent, UNTOUCHED)
        self.datatype, self.spell = self.shape.datatype(MPI), choose.choice([list, np.array])

    def holding(self, blocks):
        data = self.data.copy()
        for start, count, block in zip(self.starts, self.counts, blocks, strict=True):
            data[self.shape.index(start, count)] = block
        return data

    def filled(self, blocks):
        self.data = self.holding(blocks)
        return self

    def equal(self):
        return [self.data, self.counts[0], self.datatype]

    def vector(self):
        return [self.data, self.spell(self.counts), self.spell(self.starts), self.datatype]

    def mixed(self):
        places = [8 * self.shape.extent * start for start in self.starts]
        return [self.data, (self.counts, places), [self.datatype] * len(places)]


def make_call(comm, name, how, *arguments):
    if how == "blocking":
        getattr(comm, name)(*arguments)
    elif how == "immediate":
        getattr(comm, f"I{name.lower()}")(*arguments).Wait()
    else:
        request = getattr(comm, f"{name}_init")(*arguments)
        request.Start()
        request.Wait()


def play(MPI, comms, seed):
    """One random collective. All ranks draw the call alike, and each its own layouts."""
    rank, size = comms[0].rank, comms[0].size
    common, own = random.Random(seed), random.Random(f"{seed} {rank}")
    ranks, root = range(size), common.randrange(size)
    most = common.choice([2, 40, 3000, 30000])
    counts = [[common.choice([0, 1, 1]) * common.randint(1, most) for _ in ranks] for _ in ranks]
    name = common.choice(NAMES)
    is_even = name[-1] not in "vw"
    if is_even:
        counts = [[common.randint(1, most)] * size] * size
    elif name == "Allgatherv":
        counts = [[row[0]] * size for row in counts]
    call = functools.partial(make_call, own.choice(comms), name)
    call = functools.partial(call, own.choice(["blocking", "immediate", "persistent"]))
    spec = Blocks.equal if is_even else Blocks.vector if name[-1] == "v" else Blocks.mixed

    def sending(receivers, like=None):
        blocks = [terms(rank, to if like is None else like, counts[rank][to]) for to in receivers]
        lengths = [counts[rank][to] for to in receivers]
        return Blocks(MPI, own, lengths, not is_even and len(blocks) > 1).filled(blocks)

    def receiving(senders):
        lengths = [counts[by][rank] for by in senders]
        return Blocks(MPI, own, lengths, not is_even and len(lengths) > 1)

    if name.startswith("Gather"):
        out, due = receiving(ranks), [terms(by, rank, counts[by][rank]) for by in ranks]
        expected = out.holding(due) if rank == root else out.data.copy()
        call(sending([root]).equal(), spec(out) if rank == root else None, root)
    elif name.startswith("Scatter"):
        out = receiving([root])
        expected = out.holding([terms(root, rank, counts[root][rank])])
        call(spec(sending(ranks)) if rank == root else None, out.equal(), root)
    elif name.startswith("Allgather"):
        out, due = receiving(ranks), [terms(by, 0, counts[by][rank]) for by in ranks]
        expected, x = out.holding(due), sending([0]).equal()
        if common.random() < 0.3:
            x = MPI.IN_PLACE
            out.filled([block if by == rank else UNTOUCHED for by, block in enumerate(due)])
        call(x, spec(out))
    elif name.startswith("Alltoall"):
        in_place = common.random() < 0.3
        if in_place:
            counts = np.minimum(counts, np.transpose(counts)).tolist()
        x = sending(ranks)
        out = x if in_place else receiving(ranks)
        expected = out.holding([terms(by, rank, counts[by][rank]) for by in ranks])
        call(MPI.IN_PLACE if in_place else spec(x), spec(out))
    elif name == "Bcast":
        out = sending([0]) if rank == root else receiving([root])
        expected = out.holding([terms(root, 0, counts[0][0])])
        call(out.equal(), root)
    else:
        out, last = receiving([0]), rank + 1 if name == "Scan" else size
        expected = out.holding([sum(terms(by, 0, counts[0][0]) for by in range(last))])
        call(sending([0]).equal(), out.equal())
    assert np.array_equal(out.data, expected), (name, seed)


NAMES = [name + v for name in ("Gather", "Scatter", "Allgather", "Alltoall") for v in ("", "v")]
NAMES += ["Alltoallw", "Bcast", "Allreduce", "Scan"]


def both_ways(comm):
    """Two handles of one communicator, of which the second has no native handlers."""
    MPI, world = adapted(comm)
    parsed = MPI.Intracomm._of(type(world._object)(world._object.core))
    parsed._object.describe = lambda: None
    return MPI, [world, parsed]


@pytest.mark.ranks(1, 2, 3)
def test_collectives_on_random_layouts(comm):
    MPI, comms = both_ways(comm)
    for seed in range(80):
        play(MPI, comms, seed)


@pytest.mark.by_default_on("shm")
@pytest.mark.ranks(2, 5, chunk_bytes=1500)
def test_collectives_on_random_layouts_in_many_steps(comm):
    MPI, comms = both_ways(comm)
    for seed in range(1000, 1040):
        play(MPI, comms, seed)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("count", [3, 900])
def test_reductions_with_no_kernel(comm, count):
    MPI, comms = both_ways(comm)

    def subtract(a, b, datatype):
        assert datatype == MPI.INT and isinstance(a, MPI.buffer)
        np.subtract(np.frombuffer(a, "i"), np.frombuffer(b, "i"), out=np.frombuffer(b, "i"))

    def best(xs, sign):
        order = np.lexsort((xs["index"], sign * xs["value"]), axis=0)[:1]
        return np.take_along_axis(xs, order, 0)[0]

    draw = np.random.default_rng(0).integers
    cases = [
        (MPI.Op.Create(subtract), MPI.INT, xs := draw(0, 9, (3, count), "i"), xs[0] - xs[1] - xs[2])
    ]
    for code, datatype in {"b": MPI.INT8_T, "H": MPI.UINT16_T, "i": MPI.INT, "l": MPI.LONG}.items():
        xs = draw(0, 2, (3, count), code) * 64
        for name in ("and", "or", "xor"):
            op, logic = getattr(MPI, f"L{name.upper()}"), getattr(np, f"logical_{name}")
            cases.append((op, datatype, xs, logic.reduce(xs).astype(code)))
    pairs = MPI.SHORT_INT, MPI.TWOINT, MPI.LONG_INT, MPI.FLOAT_INT, MPI.DOUBLE_INT
    for code, datatype in zip("hilfd", pairs, strict=True):
        xs = np.zeros((3, count), np.dtype([("value", code), ("index", "i")], align=True))
        xs["value"], xs["index"] = draw(-2, 2, (2, 3, count))
        cases += [(MPI.MAXLOC, datatype, xs, best(xs, -1)), (MPI.MINLOC, datatype, xs, best(xs, 1))]
    for turn, (op, datatype, xs, expected) in enumerate(cases * 2):
        world, out = comms[(turn + comm.rank) % 2], xs[comm.rank].copy()
        world.Allreduce(MPI.IN_PLACE, [out, datatype], op)
        assert np.array_equal(out, expected)
        out = np.zeros_like(out)
        world.Ireduce([xs[comm.rank], datatype], [out, datatype], op, 1).Wait()
        assert np.array_equal(out, expected if comm.rank == 1 else np.zeros_like(out))


@pytest.mark.ranks(2)
def test_such_reductions_compare_their_operations(comm):
    MPI, comms = both_ways(comm)
    for world in comms:
        with pytest.raises(rm.MismatchError, match=r"(?s)op=LAND on INT.*op=LOR on INT"):
            world.Allreduce(MPI.IN_PLACE, np.ones(1, "i"), MPI.LOR if comm.rank else MPI.LAND)


@pytest.mark.ranks(2)
def test_a_persistent_request_keeps_its_arguments_as_they_were(comm):
    MPI, world = adapted(comm)
    x, out, counts = np.zeros(2), np.zeros(4), np.array([2, 2])
    pair = MPI.DOUBLE.Create_contiguous(2).Commit()
    request = world.Allgatherv_init(spec := [x, 1, pair], [out, counts, MPI.DOUBLE])
    spec[1], counts[:] = 0, 1
    pair.Free()
    world.Free()
    for step in range(3):
        x[:] = step + comm.rank
        request.Start()
        request.Wait()
        assert out.tolist() == [step, step, step + 1, step + 1]


@pytest.mark.ranks(2)
def test_ranks_may_differ_in_their_picklers(comm):
    MPI, world = adapted(comm)
    seen = []
    if comm.rank:
        MPI.pickle.__init__(pickle.dumps, lambda data: seen.append(data) or pickle.loads(data))
    try:
        assert world.allgather({"rank": comm.rank}) == [{"rank": 0}, {"rank": 1}]
    finally:
        MPI.pickle.__init__()
    assert bool(seen) == bool(comm.rank)


@pytest.mark.ranks(2)
def test_a_persistent_request_keeps_memory_whose_view_is_released(comm):
    MPI, world = adapted(comm)
    for make in (MPI.buffer, memoryview):
        view, out = make(np.arange(4.0)), np.zeros(4)
        request = world.Send_init([view, MPI.DOUBLE], 1 - comm.rank)
        view.release()
        request.Start()
        world.Recv(out)
        assert request.Wait() and out.tolist() == [0, 1, 2, 3]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["Bcast", "Allgatherv"])
def test_a_buffer_that_raises_takes_its_turn(comm, name):
    class Raising(np.ndarray):
        def __array__(self):
            raise ValueError("no memory")

    (released := memoryview(bytearray(8))).release()
    _, world = adapted(comm)
    for bad in (released, np.zeros(1).view(Raising)):
        with pytest.raises(rm.MismatchError if comm.rank else ValueError):
            getattr(world, name)(
                np.zeros(1) if comm.rank else bad, *[np.zeros(2)][: name != "Bcast"]
            )
        assert world.allreduce(1) == 2


@pytest.mark.ranks(3)
def test_an_empty_pickle_leaves_the_next_whole(comm):
    MPI, world = adapted(comm)
    ring = world.Create_cart([3], [True])
    MPI.pickle.__init__(bytes, bytes)
    try:
        assert ring.neighbor_alltoall([b"", b"A" * 1000]) == [b"A" * 1000, b""]
    finally:
        MPI.pickle.__init__()


@pytest.mark.by_default_on("shm")
@pytest.mark.ranks(2)
def test_a_rank_that_only_sends_lets_go_of_its_buffers(comm):
    _, world = adapted(comm)
    sent = []
    for _ in range(20):
        if comm.rank:
            world.Recv(np.empty(2**17), 0)
            world.recv(source=0)
        else:
            world.Isend(x := np.ones(2**17), 1)
            world.ssend(None, 1)
            sent.append(weakref.ref(x))
    assert sum(each() is not None for each in sent) < 10


def test_a_bound_method_is_pickled_by_its_own_name():
    from rankmesh import MPI

    for name in ("Allreduce", "Igatherv", "Send", "isend"):
        assert pickle.loads(pickle.dumps(getattr(MPI.COMM_SELF, name))).__name__ == name


WITH_NO_PYTHON = """
comm.Get_rank(), comm.size
comm.Barrier()
comm.Allreduce([x, MPI.DOUBLE], [y, 4, "d"], op=MPI.MAX)
comm.Allreduce(MPI.IN_PLACE, flags, MPI.LOR)
comm.Reduce([flags, MPI.TWOINT], [flags.copy(), MPI.TWOINT], MPI.MINLOC, np.int64(0))
comm.Scan(x, y); comm.Exscan(x, y); comm.Reduce_scatter(x, y, [4])
comm.Bcast(bytearray(4)); comm.Bcast(array.array("d", [1])); comm.Bcast([x, 1, scattered])
comm.Gather(x, y); comm.Scatter(x, y); comm.Allgather(x, y); comm.Alltoall(x, y)
comm.Gatherv(x, [y, [4], [0], MPI.DOUBLE]); comm.Scatterv([x, ([4], [0])], y)
comm.Allgatherv(x, [y, np.array([4])]); comm.Alltoallv(MPI.IN_PLACE, y)
comm.Alltoallw([x, [column]], [y, ([1], [8]), [column]])
ring.Neighbor_allgather(x[:2], y); ring.Neighbor_alltoall(x, y)
comm.Sendrecv([x, 1, column], 0, 1, [y, 1, column], 0, 1, status); status.Get_count(MPI.DOUBLE)
comm.Sendrecv_replace(x, 0)
comm.Send(x, 0); comm.Probe(status=status); comm.Recv(y, status.Get_source(), status.tag)
comm.Iprobe()
""".strip().splitlines()

# These have one frame each, so that a signal cannot come between them and their caller.
WITH_THIN_METHODS = """
MPI.Request.Waitall([comm.Irecv([y, 1, scattered]), comm.Isend(x[:3], 0)], [status])
comm.Iallreduce(x, y).Wait(); comm.Iallgatherv(x, y).Test()
request = comm.Irecv(y); comm.Send(x, 0); MPI.Request.Waitany([request])
MPI.Prequest.Startall(persistent); MPI.Request.Waitall(persistent)
""".strip().splitlines()
THIN = {"Irecv", "Wait", "Test", "Waitall", "Waitany"}


@pytest.mark.by_default_on("shm")
@pytest.mark.ranks(1)
def test_a_repeated_call_runs_no_python(comm):
    if comm.engine != "shm":
        pytest.skip("other engines have threads and Python of their own")
    MPI, world = adapted(comm)
    x, y = np.arange(4.0), np.zeros(4)
    names = {"MPI": MPI, "np": np, "array": array, "comm": world, "x": x, "y": y}
    names |= {
        "flags": np.ones(2, "i"),
        "status": MPI.Status(),
        "ring": world.Create_cart([1], [True]),
        "column": MPI.DOUBLE.Create_vector(2, 1, 2).Commit(),
        "scattered": MPI.DOUBLE.Create_indexed([1, 2], [3, 0]).Commit(),
        "persistent": [world.Recv_init(y, 0), world.Send_init(x, 0), world.Allreduce_init(x, y)],
    }

    def functions_run(code):
        seen = set()
        sys.setprofile(lambda frame, event, _: event == "call" and seen.add(frame.f_code.co_name))
        try:
            exec(code, names)
        finally:
            sys.setprofile(None)
        return seen - {"<module>"}

    for line in WITH_NO_PYTHON + WITH_THIN_METHODS:
        exec(line, names)
        assert functions_run(line) <= (THIN if line in WITH_THIN_METHODS else set()), line
    with in_python():
        names["comm"] = adapted(comm)[1]
        assert functions_run("comm.Barrier()")
