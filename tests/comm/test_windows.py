"""`comm.window` on every engine, against NumPy."""

import pickle
import threading
import time

import numpy as np
import pytest

import rankmesh as rm

has_windows = pytest.mark.only_on("shm", "mpi", "shm+mpi", reason="Gloo has no windows")

INDICES = [
    ...,
    (),
    2,
    -1,
    np.int32(1),
    (1, -2),
    (1, 2, ...),
    slice(1, 3),
    slice(2, 99),
    slice(3, 1),
    (slice(None, None, -2), slice(1, None, 2)),
    (..., 3),
    (None, 1, slice(None), None),
    [3, 0],
    ([0, -1], [2, 1]),
    (np.array([[0], [2]]), [1, 3]),
    (slice(1, 3), [4, 0]),
    "mask",
]
UFUNCS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
UFUNCS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def of_rank(rank, dtype=np.int64):
    shape = 4 + rank, 5
    return (np.arange(np.prod(shape)).reshape(shape) % 11 + rank).astype(dtype)


def filled(comm, dtype=np.int64):
    window = comm.window(of_rank(comm.rank).shape, dtype)
    assert not window.local.tobytes().strip(b"\0")
    window.local[...] = of_rank(comm.rank, dtype)
    window.fence()
    return window


def assert_same(found, expected):
    assert type(found) is type(expected)
    np.testing.assert_array_equal(found, expected, strict=True)


def wait_for(path):
    """Outside any call."""
    while not path.exists():
        time.sleep(0.005)


@has_windows
@pytest.mark.parametrize("dtype", ["int64", "float32", "S3"])
@pytest.mark.ranks(1, 3)
def test_get_and_put_take_numpys_indices(comm, dtype):
    target = (comm.rank + 1) % comm.size
    model = of_rank(target, dtype)
    with filled(comm, dtype) as window:
        assert window.shapes == tuple(of_rank(rank).shape for rank in range(comm.size))
        for turn, index in enumerate(INDICES):
            index = of_rank(target) % 3 == 0 if isinstance(index, str) else index
            assert_same(window.get(target, index), model[index])
            shape = np.shape(model[index])
            x = (np.arange(2 * np.prod(shape, dtype=int)) + turn).astype(dtype)[::2].reshape(shape)
            model[index] = x
            window.put(x.copy() if turn % 2 else x, target, index)
            out = np.empty_like(x)
            assert window.get(target, index, out=out) is out
            assert_same(out, x)
            assert_same(window.get(target), model)
        models = comm.all_gather_object(model)
        window.fence()
        assert_same(window.local, models[comm.rank - 1])


@has_windows
@pytest.mark.parametrize("dtype", ["int64", "uint8", "float64", "float16"])
@pytest.mark.ranks(2)
def test_accumulates_follow_numpy(comm, dtype):
    target = 1 - comm.rank
    model = of_rank(target, dtype)
    with filled(comm, dtype) as window:
        for op, ufunc in list(UFUNCS.items())[: 4 if "float" in dtype else None]:
            for index in [1, (2, 3), (..., slice(None, None, 2)), ([0, 3, 0], [1, 1, 1])]:
                x = (np.arange(model[index].size) % 3 + 1).astype(dtype).reshape(model[index].shape)
                if op == "max" and "float" in dtype and index == 1:
                    x[0] = np.nan
                window.accumulate(x, target, index, op)
                with np.errstate(invalid="ignore"):
                    ufunc.at(model, index, x)
            assert_same(window.get(target), model)
        window.accumulate([5, 6], target, (0, [2, 2]), "replace")
        model[0, 2] = 6
        for index in [(3, 3), 2, (slice(2, None), 0), ([0, 3], [4, 2])]:
            assert_same(window.fetch_add(2, target, index), model[index])
            model[index] += 2
        for expected, index in [(model[2, 2], (2, 2)), (99, (2, 2)), (model[3, 1], 3)]:
            assert_same(window.compare_swap(expected, 7, target, index), model[index])
            model[index] = np.where(model[index] == expected, 7, model[index])
        assert_same(window.get(target), model)


@has_windows
@pytest.mark.ranks(3)
def test_large_arrays_and_empty_ones(comm):
    lengths = [300_000, 0, 70_000]
    with comm.window(lengths[comm.rank]) as window:
        for rank, length in enumerate(lengths):
            window.accumulate(np.arange(length) + float(comm.rank), rank)
        window.fence()
        for rank, length in enumerate(lengths):
            assert_same(window.get(rank), 3.0 * np.arange(length) + 3)
            assert_same(window.get(rank, slice(None, None, -500)), window.get(rank)[::-500])
        window.fence()
        expected = window.local.copy()
        expected[1:] = expected[:-1]
        window.put(window.local[:-1], comm.rank, slice(1, None))
        assert_same(window.local, expected)


@has_windows
@pytest.mark.ranks(3)
def test_all_kinds_of_update_are_atomic_together(comm):
    turns = 3000 if comm.engine == "shm" else 15
    with comm.window(4, np.int64) as window:
        for _ in range(turns):
            window.fetch_add(1, 0, 2)
            window.accumulate(np.ones(4, np.int64), 0)
            window.accumulate(1, 0, [2, 2])
            seen = 0
            while (found := window.compare_swap(seen, seen + 1, 0, 2)) != seen:
                seen = found
        window.fence()
        assert window.get(0).tolist() == [3 * turns, 3 * turns, 15 * turns, 3 * turns]


@pytest.mark.only_on("shm", reason="across hosts a million round trips take minutes")
@pytest.mark.ranks(8)
def test_a_counter_loses_no_update_in_a_million(comm):
    with comm.window((), np.int64) as window:
        tickets = np.array([window.fetch_add(1, 0, ()) for _ in range(125_000)])
        assert np.array_equal(np.sort(comm.all_gather(tickets)), np.arange(1_000_000))
        assert window.get(0) == 1_000_000


@has_windows
@pytest.mark.ranks(3)
def test_a_lock_keeps_out_ranks_and_threads(comm):
    turns = 1000 if comm.engine == "shm" else 5
    torn = []

    def count():
        for _ in range(turns):
            with window.lock(1):
                value = window.get(1, 0) + 1
                window.put(value, 1, 0)
                window.put(value, 1, 1)
            with window.lock(1, shared=True):
                torn.append(window.get(1, 0) != window.get(1, 1))

    with comm.window(2, np.int64) as window:
        thread = threading.Thread(target=count)
        thread.start()
        count()
        thread.join()
        with window.lock(0, shared=True):
            window.fence()  # So all hold it at once.
        assert window.get(1).tolist() == [6 * turns] * 2
    assert torn == [False] * 2 * turns


@has_windows
@pytest.mark.ranks(2)
def test_the_target_need_not_be_in_a_call(comm, tmp_path):
    with filled(comm) as window:
        if comm.rank == 0:
            with window.lock(1):
                window.put(40, 1, (0, 0))
                assert window.fetch_add(2, 1, (0, 0)) == 40
            assert window.get(1, (0, 0)) == 42
            (tmp_path / "done").touch()
        wait_for(tmp_path / "done")
        assert window.local[0, 0] == (0, 42)[comm.rank]


@has_windows
@pytest.mark.ranks(2, timeout=1)
def test_a_wait_for_a_lock_times_out_and_breaks_nothing(comm, tmp_path):
    (tmp_path / str(comm.rank)).touch()
    wait_for(tmp_path / str(1 - comm.rank))
    with comm.window(1) as window:
        if comm.rank == 0:
            with window.lock(1, shared=True):
                window.fence()
                wait_for(tmp_path / "timed out")
        else:
            window.fence()
            wording = r"lock\(rank=1\) on '.*window' at .*test_windows.py:\d+ timed out"
            with pytest.raises(rm.TimeoutError, match=wording) as caught, window.lock(1):
                pass
            assert caught.value.ranks == (0,)
            (tmp_path / "timed out").touch()
        with window.lock(1):
            window.accumulate(1, 1)
        window.fence()
        assert window.get(1, 0) == 2


@has_windows
@pytest.mark.ranks(3)
def test_a_holder_that_leaves_gives_peer_error(comm):
    with pytest.raises(rm.PeerError if comm.rank else KeyError) as caught, comm.window(1) as window:
        if comm.rank == 0:
            window.lock(2).__enter__()
        window.fence()
        with window.lock(2) if comm.rank else {}[0]:
            pass
    fate = "held the lock, which is now free" if comm.engine == "shm" else "holds the lock"
    assert comm.rank == 0 or (caught.value.rank == 0 and fate in str(caught.value))


@has_windows
@pytest.mark.ranks(2)
def test_bad_accesses_raise_at_the_origin_and_change_nothing(comm):
    other = 1 - comm.rank
    rows = 4 + other
    with filled(comm, np.int16) as window:
        calls = {
            "get": lambda *place: window.get(*place),
            "put": lambda *place: window.put(1, *place),
            "accumulate": lambda *place: window.accumulate(1, *place),
            "fetch_add": lambda *place: window.fetch_add(1, *place),
            "compare_swap": lambda *place: window.compare_swap(1, 2, *place),
        }
        for name, call in calls.items():
            wording = rf"{name}\(rank={other}\) .*test_windows.py:\d+ failed on rank {comm.rank}: "
            wording += rf"rank {other} has int16\[{rows}, 5\]"
            for index in [rows, (-rows - 1, 0), (0, 5), (0, 0, 0), [0, rows], 1.0]:
                with pytest.raises(IndexError, match=wording):
                    call(other, index)
            for rank in (-1, 2):
                with pytest.raises(ValueError, match="rank must be a rank from 0 to 1"):
                    call(rank, (0, 0))
        for error, wording, call in [
            (
                ValueError,
                r"shape \(9,\)",
                lambda: window.put(np.ones(9, "h"), other, np.s_[2:99, 0]),
            ),
            (
                TypeError,
                "float64, and the window has int16",
                lambda: window.put(1.5, other, (0, 0)),
            ),
            (OverflowError, "70000", lambda: window.fetch_add(70_000, other, (0, 0))),
            (ValueError, "twice", lambda: window.fetch_add(1, other, [0, 0])),
            (ValueError, "op must be", lambda: window.accumulate(1, other, 0, "mean")),
            (ValueError, "out is", lambda: window.get(other, 0, out=np.empty(5))),
            (TypeError, "cannot be pickled", lambda: pickle.dumps(window)),
        ]:
            with pytest.raises(error, match=wording):
                call()
        window.fence()
        local = window.local
    assert_same(local, of_rank(comm.rank, np.int16))
    for call in (*calls.values(), window.lock, window.view):
        with pytest.raises(ValueError, match="has been freed"):
            call(0)


@has_windows
@pytest.mark.ranks(2)
def test_the_ranks_compare_their_calls(comm):
    with pytest.raises(rm.MismatchError, match=r"rank 1 +window\(dtype=int32\) .*test_windows.py"):
        comm.window(3, ["float64", "int32"][comm.rank])
    with pytest.raises([rm.MismatchError, ValueError][comm.rank], match="negative extents"):
        comm.window(-comm.rank)
    with pytest.raises(MemoryError):
        comm.window(2**50)
    window = comm.window(1)
    with pytest.raises(rm.MismatchError, match=r"(?s)fence\(\).*free\(\)"):
        window.free() if comm.rank else window.fence()
    # Leaving by an error waits for nobody.
    with pytest.raises([KeyError, rm.PeerError][comm.rank]), comm.window(1) as window:
        window.fence() if comm.rank else {}[0]


@has_windows
@pytest.mark.ranks(2)
def test_windows_are_apart_and_outlive_their_communicator(comm):
    with comm.dup() as parent:
        windows = [parent.window(1, np.int64) for _ in range(3)]
    for number, window in enumerate(windows):
        window.put(10 * number + comm.rank, 1 - comm.rank)
        window.fence()
    assert [each.local[0] for each in windows] == [n + 1 - comm.rank for n in (0, 10, 20)]
    windows[1].free()  # The others are left to the end of the job.


@has_windows
@pytest.mark.ranks(2)
def test_views(comm):
    other = 1 - comm.rank
    with filled(comm) as window:
        if comm.engine == "shm":
            window.view(other)[0] += 100
        else:
            with pytest.raises(rm.UnsupportedError, match="use get and put"):
                window.view(other)
            window.accumulate(100, other, 0)
        window.fence()
        assert_same(window.view(comm.rank)[0], of_rank(comm.rank)[0] + 100)


@pytest.mark.only_on("gloo", "shm+gloo", reason="the others have windows")
@pytest.mark.ranks(3)
def test_gloo_says_that_it_has_none(comm):
    with pytest.raises(rm.UnsupportedError, match=r"there are no windows on .* engine is \S*gloo"):
        comm.window(3)


@has_windows
@pytest.mark.ranks(1)
def test_unusual_indices_values_and_shapes(comm):
    first = type("Index", (), {"__index__": lambda _: 0})()
    with comm.window((2, 3), np.int8) as window:
        row, lock = window.get(0, first), window.lock(0)
        window.put(7, 0)
        assert row.tolist() == [0, 0, 0]
        with pytest.raises(OverflowError):
            window.put(np.int64(300), 0, (0, 0))
        with pytest.raises(OverflowError):
            window.compare_swap(np.int64(256 + 7), 5, 0, (0, 0))
        assert (window.get(0) == 7).all()
    with pytest.raises(ValueError, match="freed"), lock:
        pass
    with pytest.raises(ValueError, match="dimension"):
        comm.window((1,) * 300)
