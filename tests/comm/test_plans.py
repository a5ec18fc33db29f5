"""A call is validated once per signature, and after that runs no Python on shared memory."""

import copy
import gc
import inspect
import itertools
import os
import pickle
import sys
import threading
import time
import weakref

import numpy as np
import pytest

import rankmesh as rm

CALLS = """
comm.barrier()
comm.barrier(async_op=True).wait()
comm.all_reduce(x, out=y)
comm.all_reduce(x, "".join(["ma", "x"]))
comm.all_reduce(x, np.str_("min"))
comm.all_reduce(x.T, op="mean")
comm.all_reduce(1.5)
comm.all_reduce(next(counter))
comm.all_reduce(True)
comm.all_reduce(1j)
comm.all_reduce(np.float32(2))
comm.all_reduce(swapped)
comm.all_reduce(np.ones(next(counter)))
comm.all_reduce(x, async_op=True).wait()
comm.reduce(x, root=np.int64(0))
comm.scan(x)
comm.scan(x, exclusive=np.True_)
comm.reduce_scatter(x, axis=-1, counts=np.array([3]))
comm.broadcast(x, np.int64(0))
comm.broadcast(records, out=records)
comm.scatter(x, axis=1, counts=(3,))
comm.gather(x, **{"".join(["ax", "is"]): 1})
comm.all_gather(x, out=long, return_counts=True)
comm.all_gather(7)
comm.all_to_all(x, counts=[np.int64(2)], recv_counts=[2])
comm.all_to_all(x, split_axis=1, async_op=True).wait()
comm.broadcast_object({"step": next(counter), "names": ["a", "b"]})
comm.all_gather_object((1, None), async_op=True).wait()
comm.gather_object("text")
comm.scatter_object([2.5])
comm.all_to_all_object([b"bytes"])
comm.send(x, 0, next(counter)); comm.probe(); comm.recv(return_status=True)
comm.send_object([1], np.int64(0)); comm.recv_object(0)
comm.sendrecv(y, dest=0, source=rm.ANY, out=y)
comm.sendrecv(x, dest=None, source=None, async_op=True).wait()
comm.probe(block=False)
received = comm.irecv(0, out=y); comm.isend(x, 0).wait(); received.wait()
ring.neighbor_all_gather(x)
ring.neighbor_all_to_all([x, 1.5], out=[None, y], async_op=True).wait()
""".strip().splitlines()

TENSOR_CALLS = """
comm.all_reduce(t)
comm.all_reduce(t.bfloat16())
comm.all_reduce(t, out=t)
comm.all_gather(t[:0], async_op=True).wait()
comm.all_to_all(t, counts=torch.tensor([4]))
comm.send(t, 0); comm.recv()
""".strip().splitlines()


def frames_of(line, names):
    """The functions of rankmesh that run in Python for that line."""
    code, package, found = compile(line, "line", "exec"), os.path.dirname(rm.__file__), []

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(package):
            found.append(frame.f_code.co_name)

    gc.disable()
    sys.setprofile(note)
    try:
        exec(code, names)
    finally:
        sys.setprofile(None)
        gc.enable()
    return found


def names_for(comm):
    x = np.arange(6.0).reshape(2, 3)
    arrays = {"x": x, "y": x.copy(), "swapped": x.astype(">f8"), "long": np.zeros((9, 3))}
    ring, records = comm.cartesian([comm.size], True), np.zeros(2, "f4,i2")
    others = {"comm": comm, "ring": ring, "records": records, "counter": itertools.count(1)}
    return arrays | others | {"np": np, "rm": rm}


# On one rank no call ever waits, so the counts are exact.
@pytest.mark.parametrize("line", CALLS + TENSOR_CALLS)
def test_a_repeated_call_runs_no_python(comm, line):
    names = names_for(comm)
    if line in TENSOR_CALLS:
        torch = pytest.importorskip("torch")
        if torch.__version__ < "2.10":
            pytest.skip("torch 2.9 lacks DLPack's C interface, so its tensors are read in Python")
        names |= {"torch": torch, "t": torch.ones(4)}
    assert frames_of(line, names), "the first call is validated"
    assert frames_of(line, names) == []


def test_wait_all_and_wait_any_take_one_frame(comm):
    names = names_for(comm)
    for name in ("wait_all", "wait_any"):
        line = f"rm.{name}([comm.all_gather(x, async_op=True), comm.barrier(async_op=True)])"
        frames_of(line, names)
        assert frames_of(line, names) == [name]


@pytest.mark.ranks(2, 3)
def test_every_engine_validates_a_signature_once(comm):
    names = names_for(comm) | {"other": (comm.rank + 1) % comm.size}
    lines = {
        "comm.all_reduce(np.ones(next(counter)))": "all_reduce",
        "comm.all_gather(x, axis=np.int64(1), async_op=True).wait()": "all_gather",
        "comm.broadcast_object(next(counter))": "broadcast_object",
        "comm.sendrecv(x, dest=other, source=rm.ANY, tag=next(counter))": "sendrecv",
        "ring.neighbor_all_gather(x)": "neighbor_all_gather",
    }
    for line, validator in lines.items():
        assert [frames_of(line, names).count(validator) for _ in range(3)] == [1, 0, 0], line


def test_tracing_adds_only_the_trace(tmp_path):
    def main(comm):
        names = names_for(comm)
        frames_of("comm.all_reduce(x)", names)
        return frames_of("comm.all_reduce(x)", names)

    import cloudpickle

    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    [frames] = rm.launch(main, 1, trace=tmp_path / "trace.json")
    assert "begin_span" in frames
    assert not {"all_reduce", "run", "start", "collective", "resume", "complete"} & set(frames)


def test_the_cache_is_bounded_and_keeps_no_function(comm):
    for length in range(1, 5000):
        assert comm.broadcast(np.array(b"x", f"S{length}")) == b"x"
        assert len(comm._plans) <= 2048

    class Add:
        def __call__(self, left, right):
            return left + right

    kind = weakref.ref(Add)
    comm.all_reduce(np.ones(1), Add())
    del Add
    gc.collect()
    assert kind() is None


@pytest.mark.ranks(2)
def test_calls_that_differ_in_one_argument_do_not_share_a_plan(comm):
    xs = [np.arange(1, 5).reshape(2, 2) + 10 * rank for rank in range(2)]
    x = xs[comm.rank]
    for _ in range(2):
        for op, ufunc in [("sum", np.add), ("max", np.maximum), (np.subtract, np.subtract)]:
            for dtype in ("i2", ">i2", "f4", ">f8"):
                result = comm.all_reduce(x.astype(dtype), op)
                assert np.array_equal(result, ufunc(*xs)) and result.dtype == dtype
        assert comm.all_reduce(True) == 2 and comm.all_reduce(np.True_) is np.True_
        for root in (0, 1):
            assert np.array_equal(comm.broadcast(x, root), xs[root])
        for parts in (xs, [each[0] for each in xs], [each[None] for each in xs]):
            assert np.array_equal(
                comm.all_gather(parts[comm.rank], axis=-1), np.concatenate(parts, -1)
            )
        for root in (True, 1.0, "1"):
            with pytest.raises(TypeError, match="root must be an integer"):
                comm.broadcast(x, root)


def test_renaming_a_dtypes_fields_is_noticed(comm):
    x = np.zeros(2, [("a", "f4")])
    assert comm.broadcast(x).dtype.names == ("a",)
    x.dtype.names = ("b",)
    assert comm.broadcast(x).dtype.names == ("b",)


@pytest.mark.ranks(2)
def test_what_is_read_on_every_call_is_checked_on_every_call(comm):
    x, frozen = np.ones((4, 2)), np.ones((4, 2))
    frozen.flags.writeable = False
    twice = np.lib.stride_tricks.as_strided(np.ones(5), (4, 2), (8, 8))
    for keywords, error, message in [
        ({"out": np.ones((4, 3))}, ValueError, r"must be float64\[2, 2\]"),
        ({"out": np.ones((4, 2), "f4")}, TypeError, r"must be float64\[2, 2\]"),
        ({"out": frozen}, ValueError, "read-only"),
        ({"out": twice}, ValueError, "overlaps itself"),
        ({"counts": [1, 2]}, ValueError, "must add up to 4"),
        ({"counts": np.array([5, -1])}, ValueError, "0 or more"),
        ({"counts": [True, 3]}, TypeError, "must be an integer"),
    ]:
        comm.all_to_all(x, counts=[2, 2], out=x.copy())
        with pytest.raises(rm.MismatchError if comm.rank else error, match=message):
            comm.all_to_all(x, **{} if comm.rank else keywords)


@pytest.mark.ranks(2)
def test_a_mistake_gives_the_same_error_after_the_call_has_succeeded(comm):
    def ones(shape=6, dtype="f4"):
        return np.ones(shape, dtype)

    for mistake in [
        lambda comm, k: comm.all_reduce(ones(6 + k)),
        lambda comm, k: comm.all_reduce(ones(dtype=["f4", "i4"][k])),
        lambda comm, k: comm.all_reduce(ones([(2, 3), (3, 2)][k])),
        lambda comm, k: comm.all_reduce(ones(), ["sum", "max"][k]),
        lambda comm, k: comm.broadcast(ones(), k),
        lambda comm, k: comm.all_reduce(ones()) if k else comm.broadcast(ones()),
    ]:
        reports = []
        for _ in range(3):
            with pytest.raises(rm.MismatchError) as caught:
                mistake(comm, comm.rank)
            reports.append(str(caught.value).splitlines()[1:])
            mistake(comm, 0), mistake(comm, 1)
        assert reports[0] == reports[1] == reports[2] and "test_plans.py" in reports[0][0]


@pytest.mark.ranks(2)
def test_objects_arrive_as_pickle_would_bring_them(comm):
    shared, loop = [1], []
    loop.append(loop)
    for sent in [None, -(2**70), float("inf"), "\udc80é", b"\x80", (), {1: {2: (3,)}}, {4}, 1j]:
        received = comm.broadcast_object(sent)
        assert received == sent and type(received) is type(sent)
    first, second = comm.broadcast_object([shared, shared])
    assert first is second and first is not shared
    received = comm.broadcast_object(loop)
    assert received[0] is received
    array, scalar = comm.broadcast_object((np.arange(3), np.float64(1)))
    assert array.tolist() == [0, 1, 2] and array.flags.writeable and type(scalar) is np.float64
    assert comm.broadcast_object([lambda: 7])[0]() == 7


def test_an_error_of_the_communicator_comes_before_one_of_x(comm):
    with pytest.raises(ValueError, match="op must be"):
        comm.all_reduce(None, "total")
    freed = comm.dup()
    freed.broadcast(1)
    freed.free()
    for x in (1, None):
        with pytest.raises(ValueError, match="has been freed"):
            freed.broadcast(x)


def test_a_tensor_whose_size_overflows_is_refused(comm):
    torch = pytest.importorskip("torch")
    comm.all_reduce(torch.ones(1))
    with pytest.raises((ValueError, RuntimeError)):
        comm.all_reduce(torch.ones(1).expand(2**62))


def test_a_planned_method_is_still_a_method(comm):
    assert list(inspect.signature(comm.all_reduce).parameters) == ["x", "op", "out", "async_op"]
    assert "rank order" in rm.Communicator.all_reduce.__doc__
    assert rm.Communicator.all_reduce(comm, op="max", x=np.ones(1)) == 1
    for wrong in (lambda: comm.all_reduce(), lambda: comm.all_reduce(np.ones(1), x=np.ones(1))):
        with pytest.raises(TypeError, match="'x'"):
            wrong()
    for method in (rm.Communicator.scan, rm.Request.wait):
        assert pickle.loads(pickle.dumps(method)) is copy.deepcopy(method) is method
    assert weakref.WeakMethod(comm.scan)()(2) == 2


def test_a_cycle_through_a_request_is_collected(comm):
    class Holder(np.ndarray):
        pass

    x = np.ones(2).view(Holder)
    x.request = comm.all_reduce(x, async_op=True)
    x = weakref.ref(x)
    gc.collect()
    assert x() is None


def test_another_thread_may_end_a_request_during_a_threads_first_call(comm):
    request, is_inside, results = comm.all_reduce(2, async_op=True), threading.Event(), []

    def pause(frame, event, _):
        if event == "call" and not is_inside.is_set():
            is_inside.set()
            time.sleep(0.05)

    def wait():
        sys.setprofile(pause)
        results.append(request.wait())

    thread = threading.Thread(target=wait)
    thread.start()
    is_inside.wait()
    results.append(request.wait())
    thread.join()
    assert results == [2, 2]


def test_wait_any_does_not_pass_over_a_failure(comm):
    comm.send(np.ones(3), 0)
    comm.probe()
    failed = comm.irecv(0, out=np.ones(2))
    with pytest.raises(rm.MismatchError):
        rm.wait_any([failed, comm.barrier(async_op=True)])


def test_a_sendrecv_that_only_receives_cannot_be_cancelled(comm):
    request = comm.sendrecv(1, dest=None, source=0, async_op=True)
    assert not request.cancel()
    comm.send(5, 0)
    assert request.wait() == 5 and request.status is None
