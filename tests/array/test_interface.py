import copy
import pickle
import tracemalloc

import numpy as np
import pytest
from array_cases import assert_equal, numbered

import rankmesh as rm
import rankmesh.array as ra

pytestmark = pytest.mark.by_default_on("shm", "shm+mpi")


@pytest.mark.ranks(4)
def test_uneven_rows_flattening_and_reshaping_columns(comm):
    five = ra.shard(numbered((5, 3)), over=comm)
    assert comm.all_gather(len(five.local)).tolist() == [2, 1, 1, 1]
    assert_equal(five, numbered((5, 3)))
    flat = ra.shard(numbered((6, 256)), over=comm).reshape(-1)
    assert flat.local.shape == (384,)
    assert_equal(flat, numbered(6 * 256))
    columns = ra.shard(numbered((12, 8)), over=comm, split=1).reshape(16, 6)
    assert columns.split == 1
    assert_equal(columns, numbered((16, 6)))


@pytest.mark.ranks(3, 4)
def test_interiors_negative_steps_and_shifts(comm):
    x, y = numbered((10, 10)), numbered((8, 8), offset=3)
    a, b = (ra.shard(each, over=comm) for each in (x, y))
    for whole, part in ((a, b), (x, y)):
        whole[1:-1, 1:-1] = part
        whole[::-3] = part[::-1][2:6, :1]
        whole[1:] = whole[:-1]
        whole[whole > 90] = -1
    assert_equal(a, x)
    assert (a[3, -2].item(), float(a[9, 0])) == (x[3, -2], x[9, 0])
    with pytest.raises(OverflowError):
        a.astype(np.uint8)[0] = 300


@pytest.mark.ranks(3)
def test_makers(comm):
    for name, arguments in [
        ("zeros", [(4, 2)]),
        ("zeros", [()]),
        ("ones", [5, "i1"]),
        ("full", [(4, 3), [1, 2, 3]]),
        ("full", [2, 2.5, "f2"]),
        ("arange", [10]),
        ("arange", [5, 5]),
        ("arange", [9, -4, -3, "i2"]),
        ("arange", [0.1, 7.7, 0.07]),
        ("arange", [0.1, 7.7, 0.07, "f4"]),
        ("arange", [0, 5, 0.5, int]),
        ("arange", [255, 256, 1, "u1"]),
        ("linspace", [0.1, 3.3]),
        ("linspace", [1, 1j, 7, False]),
        ("linspace", [np.float32(1), np.float32(7.1), 11]),
        ("linspace", [2, 3, 1]),
        ("linspace", [0, 5e-324, 9]),
    ]:
        made = getattr(ra, name)(*arguments, over=comm)
        assert_equal(made, getattr(np, name)(*arguments), f"{name}{arguments}")
    assert_equal(ra.linspace(-5, 5, 8, dtype=int, over=comm), np.linspace(-5, 5, 8, dtype=int))
    made = ra.fromfunction(lambda i, j: 10 * i + j, (2, 5), dtype=int, over=comm, ghost=(1, 2))
    assert_equal(made, np.fromfunction(lambda i, j: 10 * i + j, (2, 5), dtype=int))
    assert made.padded.shape == (len(made.local) + 2, 9)
    assert ra.empty((7, 2), "bfloat16", over=comm).dtype.name == "bfloat16"


@pytest.mark.ranks(4)
def test_roots_local_blocks_and_other_meshes(comm):
    x, mesh = numbered((7, 6), "int16"), comm.mesh(y=2, x=2)
    a = ra.shard(x if comm.rank == 2 else None, over=mesh, split={"x": 0, "y": 1}, root=2)
    assert (a.split, a.T.split, a.over) == ({"y": 1, "x": 0}, {"y": 0, "x": 1}, mesh)
    assert a.bounds == (np.s_[0:4, 4:7][comm.rank % 2], np.s_[0:3, 3:6][comm.rank // 2])
    assert_equal(a, x)
    gathered = a.gather(root=1)
    assert np.array_equal(gathered, x) if comm.rank == 1 else gathered is None
    again = ra.from_local(a.local, over=mesh, split=a.split)
    assert_equal(again, x)
    assert np.shares_memory(again.local, a.local)
    backwards = a.redistribute(0, over=comm.subgroup([3, 2, 1, 0]), sizes=[7, 0, 0, 0])
    assert (backwards.bounds is None) == (comm.rank != 3)
    assert_equal(a + backwards, 2 * x)
    assert (a + backwards).bounds == a.bounds
    with pytest.raises(ValueError, match="must have the same ranks"):
        a + ra.shard(x, over=mesh["x"])


@pytest.mark.ranks(3)
def test_numpys_functions(comm):
    x = numbered((5, 4)) - 50.25
    x[2, 1] = x[4, 3] = np.nan
    a = ra.shard(x, over=comm)
    for function in [
        np.sin,
        np.argmax,
        lambda a: np.min(a, axis=0),
        lambda a: np.fmax.reduce(a),
        lambda a: np.where(a > 0, a, a[::-1]),
        lambda a: np.clip(a, -3, x[0]),
        lambda a: np.round(a, 1),
        lambda a: np.divmod(a, 7)[1],
        lambda a: np.add(a, 1, out=np.ones_like(a.T).T, where=a[::-1] > 0),
        lambda a: np.flip(np.swapaxes(a, 0, 1), 1),
        lambda a: np.moveaxis(a[None], 0, -1),
        lambda a: np.count_nonzero(a > 0, axis=1),
        lambda a: np.sum(a > 0, axis=0, out=np.zeros_like(a[0], int)),
        lambda a: np.dot(a[:2], a[3]),
        lambda a: a.astype("f2")[:2].sum(),
        lambda a: 2 ** -a[:, 0].astype("f4") // 3,
        lambda a: np.ravel(a * 1j).imag,
        copy.deepcopy,
    ]:
        assert_equal(
            function(a),
            function(x),
            str(function.__code__.co_firstlineno) if hasattr(function, "__code__") else "",
        )
    assert (np.allclose(a, x), np.allclose(a, x, equal_nan=True)) == (False, True)
    assert np.array_equal(a, x, equal_nan=True)
    assert [row.shape for row in a] == [(4,)] * 5


@pytest.mark.ranks(2)
def test_nothing_gathers_behind_the_users_back(comm):
    a = ra.zeros((4, 4), over=comm)
    for attempt in (np.asarray, np.poly, np.packbits, pickle.dumps):
        with pytest.raises(TypeError, match="gather"):
            attempt(a)
    with pytest.raises(TypeError, match="out must be a sharded array"):
        x = np.zeros((4, 4))
        x += a
    with pytest.raises(IndexError, match="not of float64"):
        a[[0.5, 1]]
    with pytest.raises(ValueError, match="one element"):
        bool(a)
    if comm.rank == 0:  # None of this is collective.
        assert repr(a[1:].T) == "<ShardedArray float64[4, 3] split=1 over 'world'>"


@pytest.mark.ranks(3)
def test_a_plan_counts_casts_and_runs_again(comm):
    source = ra.shard(numbered(12) + 0.5, over=comm)
    target = ra.zeros(9, np.int16, over=comm, sizes=[1, 0, 8])
    plan = ra.plan(target[:6], source[::-2])
    # The source's elements 11 and 9 are on rank 2, 7 and 5 on rank 1, and 3 and 1 on rank 0.
    assert plan.send_counts == [[0, 0, 2], [0, 0, 2], [1, 0, 1]][comm.rank]
    assert plan.recv_counts == [[0, 0, 1], [0, 0, 0], [2, 2, 1]][comm.rank]
    assert plan.send_offsets == [0, *np.cumsum(plan.send_counts)[:-1]]
    assert plan.recv_offsets == [0, *np.cumsum(plan.recv_counts)[:-1]]
    for step in range(2):
        plan.run()
        assert target.gather().tolist() == [*(numbered(12)[::-2] + step), 0, 0, 0]
        source += 1


@pytest.mark.ranks(2)
def test_the_programs_own_receives_see_none_of_it(comm):
    wildcard = comm.irecv()
    assert_equal(ra.arange(10, over=comm)[::-1].redistribute(0), np.arange(10)[::-1])
    assert wildcard.cancel()
    comm.barrier()  # A wildcard fails once its peers have left.


@pytest.mark.only_on("shm", reason="the other engines pack strided pieces")
@pytest.mark.parametrize(("split", "ghost"), [(0, 1), (0, 2), (1, 1)])
@pytest.mark.ranks(2)
def test_a_ghost_update_allocates_no_array(comm, split, ghost):
    a = ra.ones((2000, 2000), complex, over=comm, split=split, ghost=ghost)
    a.update_ghosts(periodic=True)
    tracemalloc.start()
    a.update_ghosts(periodic=True)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1000 * a.dtype.itemsize  # The shortest edge.
    assert rm.wait_all([a.update_ghosts(periodic=True, async_op=True)]) == [None]
    assert a.padded.all()


@pytest.mark.ranks(4)
def test_operands_over_a_communicator_and_a_mesh(comm):
    x, mesh = numbered((4, 4)), comm.mesh(y=2, x=2)
    whole = ra.shard(x, over=comm, split=None)
    tiled = ra.shard(x, over=mesh, split={"y": 0, "x": 1})
    assert_equal(whole @ tiled, x @ x)
    assert_equal((whole + tiled).reshape(2, 8), (x + x).reshape(2, 8))
    assert (whole + tiled).over is mesh


@pytest.mark.ranks(3)
def test_a_row_that_one_rank_holds_does_not_spread_to_all(comm):
    x = numbered((3, 6, 6))
    a = ra.shard(x, over=comm)
    for compute in (lambda a: a[1].reshape(-1), lambda a: a[1] @ a[2], lambda a: a[1] + x):
        assert compute(a).local.size == compute(x).size // 3
        assert_equal(compute(a), compute(x))


@pytest.mark.ranks(3)
def test_masks_outs_and_uneven_overlaps(comm):
    x = numbered((3, 3), "int64")
    a = ra.shard(x, over=comm)
    a[a[:, 0] > 4] = x[x[:, 0] > 4] = -1
    assert_equal(a, x)
    with pytest.raises(IndexError, match="mask"):
        a[a[:, :1] > 4] = 0
    with pytest.raises(TypeError, match="cannot cast"):
        a @= np.eye(3) / 2
    with pytest.raises(TypeError, match="masked"):
        a + np.ma.masked_less(x, 0)
    with pytest.raises(TypeError, match="no sharded out"):
        np.sum(x, axis=0, out=a[0])
    halves = ra.full((3, 1), 60000, "f2", over=comm)
    assert halves.sum(axis=0, out=ra.zeros(1, over=comm)).item() == 180000
    line = ra.arange(12, over=comm, sizes=[12, 0, 0])
    line[::2] = line[:6]
    assert line[::2].gather().tolist() == list(range(6))


@pytest.mark.ranks(2)
def test_updates_in_another_order_do_not_swap_their_data(comm):
    arrays = [ra.full(4, value, over=comm, ghost=1) for value in (1, 2)]
    for a in arrays:
        a.update_ghosts(periodic=True)
    rm.wait_all([a.update_ghosts(True, async_op=True) for a in arrays[:: 1 - 2 * comm.rank]])
    assert [a.padded.tolist() for a in arrays] == [[1] * 4, [2] * 4]


MISTAKES = {
    "ra.zeros((4, 3 + odd), over=comm)": r"rank 2 +zeros\(float64\[4, 4\] split=0\) +<string>:1",
    "ra.zeros(6, over=comm, sizes=[2 - odd, 2, 2 + odd])": r"rank 2 +zeros.* with blocks #",
    "ra.shard(np.zeros(4, 'f4' if odd else 'f8'), over=comm)": r"rank 2 +shard\(float32\[4\]",
    "ra.arange(odd, 5 + odd, over=comm)": r"rank 2 +arange\(int64\[5\] split=0, 1, 6, 1\)",
    "ra.from_local(np.zeros((2, 3 + odd)), over=comm)": r"rank 2 +float64\[2, 4\]",
    "ra.from_local(np.zeros((2,) * (1 + odd)), over=comm)": "do not fit together",
    "a.redistribute(odd)": r"rank 2 +redistribute\(.* to float64\[6, 4\] split=1\)",
    "a.sum(axis=odd)": r"rank 2 +sum\(.*axis=\(1,\)",
    "a.sum() if odd else a.max()": r"rank 2 +sum",
    "a.__setitem__(slice(odd, 3 + odd), a[3:])": r"rank 2 +assign",
    "a.with_ghosts(1).update_ghosts(periodic=bool(odd))": r"periodic=\(True, True\)",
}


@pytest.mark.ranks(3)
def test_ranks_that_disagree_all_hear_of_it(comm):
    a = ra.shard(numbered((6, 4)), over=comm)
    names = {"ra": ra, "np": np, "comm": comm, "a": a, "odd": int(comm.rank == 2)}
    for call, report in MISTAKES.items():
        with pytest.raises(rm.MismatchError, match=report):
            eval(call, names)
    assert_equal(a, numbered((6, 4)))


REFUSALS = {
    "a + np.zeros(4 + odd)": (ValueError, "cannot be broadcast"),
    "a[: 6 - odd] + a[::-1]": (ValueError, "cannot be broadcast"),
    "a.__setitem__(..., a[odd:])": (ValueError, r"shape \(5, 4\) into shape \(6, 4\)"),
    "a.__setitem__(6 * odd, 0)": (IndexError, "index 6 is out of bounds"),
    "a @ np.zeros(4 + odd)": (ValueError, "equal inner lengths"),
    "ra.zeros(6, over=comm, sizes=[2, 2, 2 + odd])": (
        ValueError,
        "add up to 7, and must add up to 6",
    ),
    "ra.zeros(6, over=comm, sizes=[2, 2, 2][odd:])": (ValueError, "one per rank: 3"),
    "ra.zeros(6, over=comm, split=odd)": (ValueError, "split is 1, and the array has 1 axes"),
    "ra.zeros(6, object if odd else int, over=comm)": (TypeError, "not references"),
    "ra.zeros(6, over=comm, ghost=-odd)": (ValueError, "0 or more"),
    "ra.zeros(6, over=comm.mesh(x=3), split={'xy'[odd]: 0})": (ValueError, "split names 'y'"),
    "a.reshape(4 + odd, -1)": (ValueError, r"24 elements into shape \(5, -1\)"),
    "a.max(axis=2 * odd)": (np.exceptions.AxisError, "axis 2"),
    "a.gather(root=3 * odd)": (ValueError, "root must be a rank"),
}


@pytest.mark.ranks(3)
def test_a_bad_argument_raises_on_every_rank(comm):
    a = ra.shard(numbered((6, 4)), over=comm)
    names = {"ra": ra, "np": np, "comm": comm, "a": a}
    for call, (error, text) in REFUSALS.items():
        with pytest.raises(error, match=text):
            eval(call, names | {"odd": 1})
        with pytest.raises(error if comm.rank == 1 else rm.MismatchError, match=text):
            eval(call, names | {"odd": int(comm.rank == 1)})
    with pytest.raises(ValueError, match="no ghost cells"):
        a.update_ghosts()
    assert_equal(a, numbered((6, 4)))
