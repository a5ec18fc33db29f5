"""Every call of torch.distributed gives what it gives on Gloo, or what NumPy says it should."""

import datetime
import gc
import sys
import time
import warnings
import weakref

import numpy as np
import pytest
from training.backend import backend

import rankmesh as rm

pytest.importorskip("torch")


def values(rank, *shape, dtype="float32"):
    import torch

    count = int(np.prod(shape))
    return ((torch.arange(count) * 3 + rank * 5) % 7 + 1).reshape(shape).to(getattr(torch, dtype))


def here(back=1):
    return f"test_calls.py:{sys._getframe(1).f_lineno - back}"


def every_call(dist, group, rank, size, shape, dtype, async_op):
    """Yields each call's name and the tensors that it has filled."""
    import torch

    def own(seed=0, rows=1):
        longer = [rows * shape[0], *shape[1:]] if shape else [rows] * (rows > 1)
        return values(rank + seed, *longer, dtype=dtype)

    def run(name, results, *args, **keywords):
        work = getattr(dist, name)(*args, group=group, async_op=async_op, **keywords)
        assert (work is not None) == async_op
        if work:
            work.wait()
        return name, results

    def blanks():
        return [torch.zeros_like(own()) for _ in range(size)]

    root, parts = size - 1, [own(seed) for seed in range(size)]
    names = ["SUM", "PRODUCT", "MIN", "MAX"] if dtype != "complex64" else ["SUM"]
    names += ["BAND", "BOR", "BXOR"] if "int" in dtype else ["AVG"] if size != 3 else []
    for op in (getattr(dist.ReduceOp, name) for name in names):
        yield run("all_reduce", [x := own()], x, op)
        if dtype != "complex64":
            x = own()
            yield run("reduce", [x] * (rank == root), x, root, op)
            yield run("reduce_scatter", [x := own()], x, parts, op)
            if shape:
                yield run("reduce_scatter_single", [x := own()], x, own(rows=size), op)
    yield run("all_reduce_coalesced", both := [own(), own(1, rows=2)], both)
    yield run("broadcast", [x := own()], x, root)
    yield run("all_gather", out := blanks(), out, own())
    if dtype != "complex64":
        yield run("gather", out := blanks(), own(), out if rank == root else None, root)
    yield run("scatter", [x := own()], x, parts if rank == root else None, root)
    if dist.get_backend(group) == "gloo" and torch.__version__ < "2.13":  # It takes no lists there.
        run("all_to_all_single", None, out := torch.stack(blanks()), torch.stack(parts))
        yield "all_to_all", list(out)
    else:
        yield run("all_to_all", out := blanks(), out, parts)
    if shape:
        yield run("all_gather_single", [x := own(rows=size)], x, own(1))
        yield run("all_to_all_single", [x := own(rows=size)], x, own(1, rows=size))
        sent, due = [peer + rank for peer in range(size)], [rank + peer for peer in range(size)]
        x, out = (values(rank, sum(sent), *shape[1:], dtype=dtype) for _ in range(2))
        yield run("all_to_all_single", [out], out, x, due, sent)
    lists = [[torch.zeros_like(own()), torch.zeros_like(own(rows=2))] for _ in range(size)]
    yield run("all_gather_coalesced", sum(lists, []), lists, [own(), own(rows=2)])  # noqa: RUF017
    yield run("barrier", [])


@pytest.mark.ranks(2, 3)
def test_collectives_match_gloo(comm, tmp_path):
    cases = [((5, 3), "float32"), ((), "float64"), ((40_000,), "int64"), ((4,), "uint8")]
    cases += [((2, 2), "bfloat16"), ((3,), "float16"), ((3,), "complex64")]
    with backend(tmp_path) as (torch, dist), warnings.catch_warnings(action="ignore"):
        gloo = dist.new_group(backend="gloo")
        for index, (shape, dtype) in enumerate(cases):
            ours = [
                list(every_call(dist, None, comm.rank, comm.size, shape, dtype, async_op))
                for async_op in (False, True)
            ]
            theirs = list(
                every_call(dist, gloo, comm.rank, comm.size, shape, dtype, index % 2 == 1)
            )
            assert len(theirs) > 8
            for (name, expected), *both in zip(theirs, *ours, strict=True):
                for _, results in both:
                    torch.testing.assert_close(
                        results, expected, rtol=0, atol=0, msg=f"{name} of {dtype}{shape}"
                    )


@pytest.mark.ranks(3)
def test_what_gloo_lacks_matches_numpy(comm, tmp_path):
    rank, everyone = comm.rank, range(comm.size)
    with backend(tmp_path) as (torch, dist):
        dist.all_reduce(x := values(rank, 4), dist._make_nccl_premul_sum(0.5))
        assert x.tolist() == (sum(values(each, 4).numpy() for each in everyone) / 2).tolist()

        dist.all_reduce(x := -values(rank, 7, dtype="int32"), dist.ReduceOp.AVG)
        total = sum(values(each, 7).numpy() for each in everyone)
        assert x.tolist() == np.trunc(-total / 3).tolist()

        dist.all_gather(out := [torch.empty(each, 2) for each in everyone], values(rank, rank, 2))
        assert [each.tolist() for each in out] == [values(n, n, 2).tolist() for n in everyone]

        dist.reduce_scatter(x := torch.empty(rank), [values(rank, each) for each in everyone])
        assert x.tolist() == sum(values(each, rank).numpy() for each in everyone).tolist()

        dist.all_gather_single(stacked := torch.empty(3, 2, 2), values(rank, 2, 2))
        assert stacked.tolist() == [values(each, 2, 2).tolist() for each in everyone]

        dist.all_reduce(flags := torch.tensor([rank == 1, False]))
        assert flags.tolist() == [True, False]

        dist.broadcast(x := values(rank, 3, dtype="float8_e4m3fn"), 1)
        assert x.float().tolist() == values(1, 3).tolist()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("async_op", [False, True])
def test_unusual_tensors(comm, tmp_path, async_op):
    rank = comm.rank
    with backend(tmp_path) as (torch, dist):
        from torch.distributed import _functional_collectives as functional

        def run(call, *args):
            if work := call(*args, async_op=async_op):
                work.wait()

        def total(make):
            return make(0) + make(1)

        whole = values(rank, 4, 6)
        run(dist.all_reduce, whole[:, ::2].T)
        assert torch.equal(whole[:, ::2], total(lambda r: values(r, 4, 6))[:, ::2])
        assert torch.equal(whole[:, 1::2], values(rank, 4, 6)[:, 1::2])

        run(dist.all_gather_single, (out := torch.zeros(3, 4)).T, values(rank, 3, 2).T)
        assert torch.equal(out.T, torch.cat([values(r, 3, 2).T for r in range(2)]))

        run(dist.all_reduce, negated := values(rank, 3)._neg_view())
        assert torch.equal(negated, -total(lambda r: values(r, 3)))
        run(dist.all_reduce, torch.empty(0, 3))

        run(dist.broadcast, x := values(0, 1).expand(3) if rank == 0 else torch.zeros(3), 0)
        assert x.tolist() == [1, 1, 1]

        # As on Gloo, autograd does not hear of the write.
        parameter = torch.nn.Parameter(values(rank, 3))
        square = parameter.square().sum()
        run(dist.all_reduce, parameter)
        square.backward()
        assert torch.equal(parameter.grad, 2 * total(lambda r: values(r, 3)))

        pending = functional.all_reduce(values(rank, 3), "sum", dist.group.WORLD)
        run(dist.all_gather, out := [torch.empty(3), torch.empty(3)], pending)
        assert torch.equal(out[1], total(lambda r: values(r, 3)))

        def dense(r):
            return values(r, 5, 2) * (torch.arange(5) % (r + 2) == 0)[:, None]

        run(dist.all_reduce, sparse := dense(rank).to_sparse(1))
        assert torch.equal(sparse.to_dense(), total(dense))

        with torch.inference_mode():
            run(dist.all_gather, out := [torch.empty(2), torch.empty(2)], values(rank, 2))
        assert torch.equal(out[1], values(1, 2))


@pytest.mark.ranks(3)
def test_messages_objects_and_subgroups(comm, tmp_path):
    rank = comm.rank
    after, before = (rank + 1) % 3, (rank - 1) % 3
    with backend(tmp_path) as (torch, dist):
        from rankmesh.torch import communicator

        # Everyone sends first, and more than a channel holds.
        operations = [
            dist.P2POp(dist.isend, values(rank, 1000, 1000), after),
            dist.P2POp(dist.irecv, out := torch.empty(10**6), before),
        ]
        assert all(work.wait() for work in dist.batch_isend_irecv(operations))
        assert torch.equal(out, values(before, 10**6))

        if rank:
            dist.send(values(rank, 2, 3), 0, tag=rank)
        for tag in (2, 1) if rank == 0 else ():
            assert dist.recv(out := torch.empty(3, 2).T, tag=tag) == tag
            assert torch.equal(out, values(tag, 2, 3))

        dist.all_gather_object(objects := [None] * 3, {"rank": "x" * rank})
        assert objects == [{"rank": "x" * each} for each in range(3)]

        ends = dist.new_group([0, 2], group_desc="ends")
        if rank != 1:
            dist.broadcast(x := values(rank, 2), 2, group=ends)
            assert torch.equal(x, values(2, 2))
            inner = communicator(ends)
            assert (inner.name, inner.group.ranks, inner.all_reduce(rank)) == ("ends", (0, 2), 2)
            with rm.from_torch(ends) as adopted:
                assert adopted.all_reduce(rank) == 2
            dist.destroy_process_group(ends)

        with dist._coalescing_manager(async_ops=True) as batch:
            for x in (both := [values(rank, 2), values(rank, 3)]):
                dist.all_reduce(x)
        batch.wait()
        assert torch.equal(both[1], sum(values(each, 3) for each in range(3)))

        # A barrier finishes what came before it.
        dist.all_gather(out := [torch.zeros(2) for _ in range(3)], values(rank, 2), async_op=True)
        dist.barrier()
        assert torch.equal(out[before], values(before, 2))


@pytest.mark.ranks(2)
def test_futures(comm, tmp_path):
    rank, expected = comm.rank, (values(0, 3) + values(1, 3)).tolist()
    with backend(tmp_path) as (torch, dist):

        def start(x):
            time.sleep(0.02 * rank)  # So that rank 0's future is pending.
            return dist.all_reduce(x, async_op=True).get_future()

        assert start(values(rank, 3)).wait()[0].tolist() == expected

        def reduce_again(future):
            return start(future.value()[0]).wait()[0] / 2

        assert start(values(rank, 3)).then(reduce_again).wait().tolist() == expected
        assert [x.tolist() for (x,) in torch.futures.wait_all([start(values(rank, 3))])] == [
            expected
        ]

        seen = []
        start(values(rank, 3)).add_done_callback(lambda future: seen.append(future.value()))
        while not seen:
            time.sleep(0.005)
        assert seen[0][0].tolist() == expected

        with pytest.raises(rm.MismatchError, match=r"float32\[3\]"):
            start(values(rank, 3 + rank)).then(lambda future: future.value()).wait()
        with pytest.raises(rm.MismatchError):
            torch.futures.wait_all([start(values(rank, 3 + rank))])
        with pytest.raises(ZeroDivisionError):
            start(values(rank, 3)).then(lambda _: 1 / 0).wait()


@pytest.mark.ranks(2)
def test_a_work_can_be_polled_and_asked(comm, tmp_path):
    with backend(tmp_path) as (torch, dist):
        good = dist.all_reduce(torch.ones(2), async_op=True)
        bad = dist.all_reduce(torch.ones(2 + comm.rank), async_op=True)
        while not (good.is_completed() and bad.is_completed()):
            time.sleep(0.001)
        assert good.is_success() and good.result()[0].tolist() == [2, 2]
        assert not bad.is_success() and isinstance(bad.exception(), rm.MismatchError)


@pytest.mark.ranks(2)
def test_mismatches_name_the_line_and_leave_the_group_usable(comm, tmp_path):
    rank = comm.rank
    with backend(tmp_path) as (torch, dist):
        with pytest.raises(rm.MismatchError) as caught:
            dist.all_reduce(x := values(rank, 4, dtype=["float32", "float16"][rank]))
        assert str(caught.value).count(here()) == 2 and "float16[4]" in str(caught.value)
        assert x.tolist() == values(rank, 4).tolist()

        with pytest.raises(rm.MismatchError, match="barrier"):
            dist.barrier() if rank else dist.broadcast(torch.ones(1), 0)
        with pytest.raises(rm.MismatchError):
            dist.all_gather([torch.empty(2 + rank)] * 2, values(rank, 2 + rank))
        with pytest.raises(rm.MismatchError):  # The totals agree, and the pieces do not.
            splits = [[2, 2], [3, 1]][rank], [[1, 3], [3, 1]][rank]
            dist.all_to_all_single(torch.empty(4), values(rank, 4), *splits)
        with pytest.raises(ValueError if rank else rm.MismatchError, match="2 times the input"):
            dist.all_gather_single(torch.empty(4 + rank), values(rank, 2))
        with pytest.raises(ValueError if rank else rm.MismatchError, match="memory is freed"):
            freed = values(rank, 4)
            freed.untyped_storage().resize_(16 * (1 - rank))
            dist.all_reduce(freed)

        dist.all_reduce(x := values(rank, 4))
        assert torch.equal(x, values(0, 4) + values(1, 4))


@pytest.mark.ranks(2)
def test_a_mismatch_in_ddp_comes_out_of_backward(comm, tmp_path):
    with backend(tmp_path) as (torch, dist):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 2))
        loss = model(torch.ones(3)).sum()
        with pytest.raises(rm.MismatchError) as caught:
            dist.barrier() if comm.rank else loss.backward()
        assert str(caught.value).count(here()) == 2


@pytest.mark.ranks(2)
def test_a_deadlock_through_two_groups_and_a_backward_pass(comm, tmp_path):
    with backend(tmp_path) as (torch, dist):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 2))
        loss, other = model(torch.ones(3)).sum(), dist.new_group()
        with pytest.raises(rm.DeadlockError) as caught:
            dist.recv(torch.empty(1), 0, other) if comm.rank else loss.backward()
        assert str(caught.value).count(here()) == 2


@pytest.mark.ranks(2)
def test_timeouts(comm, tmp_path):
    brief = datetime.timedelta(seconds=0.05)
    with backend(tmp_path) as (torch, dist):
        impatient = dist.new_group(timeout=brief)
        if comm.rank == 0:
            work = dist.all_reduce(x := torch.ones(1), async_op=True)
            with pytest.raises(rm.TimeoutError, match="rank 1"):
                work.wait(brief)
            with pytest.raises(rm.TimeoutError, match=r"after 0\.05 s"):
                dist.barrier(impatient)
            comm.barrier()
            work.wait()
        else:
            comm.barrier()
            dist.all_reduce(x := torch.ones(1))
        assert x.item() == 2


@pytest.mark.ranks(2)
def test_abort_ends_what_is_pending(comm, tmp_path):
    with backend(tmp_path) as (_, dist):
        group = dist.new_group()
        if comm.rank:
            dist.distributed_c10d._abort_process_group(group)
        else:
            with pytest.raises(rm.Error, match="aborted"):
                dist.barrier(group)


@pytest.mark.ranks(2)
def test_a_finished_call_lets_go_of_its_tensors(comm, tmp_path):
    with backend(tmp_path) as (torch, dist):
        out = [torch.empty(2), torch.empty(2)]
        dist.all_gather(out, values(comm.rank, 2), async_op=True).wait()
        last = weakref.ref(out.pop())
        assert last() is None


@pytest.mark.ranks(2)
def test_a_dropped_work_is_finished_by_a_later_blocking_call(comm, tmp_path):
    with backend(tmp_path) as (torch, dist):
        dist.all_gather(
            out := [torch.zeros(2), torch.zeros(2)], values(comm.rank, 2), async_op=True
        )
        dist.all_reduce(torch.ones(1))
        assert torch.equal(out[1], values(1, 2))

        x = torch.zeros(2 + comm.rank)
        with pytest.warns(RuntimeWarning, match="never waited for: MismatchError"):
            dist.all_gather([x.clone(), x.clone()], x, async_op=True)
            dist.barrier()
            gc.collect()  # The error's traceback refers to the work.


@pytest.mark.ranks(2)
def test_a_groups_methods_take_torchs_keywords(comm, tmp_path):
    with backend(tmp_path) as (torch, dist):
        group = dist.group.WORLD
        x, y, z = (torch.tensor([comm.rank + 1]) for _ in range(3))
        group.allreduce(x, op=dist.ReduceOp.MIN).wait()
        group.broadcast(y, root=1).wait()
        (
            group.send([z], dstRank=0, tag=0) if comm.rank else group.recv([z], srcRank=1, tag=0)
        ).wait()
        assert (x.item(), y.item(), z.item()) == (1, 2, 2)


@pytest.mark.ranks(2)
def test_the_compiler_is_shown_none_of_our_frames(comm, tmp_path):
    """It fails on them, as under torch.compile of a DDP model. Compiling for real takes seconds."""
    with backend(tmp_path) as (torch, dist):
        from torch._C._dynamo.eval_frame import set_eval_frame
        from torch._dynamo.types import ConvertFrameReturn

        def notice(frame, *_):
            shown.append(f"{frame.f_globals['__name__']}.{frame.f_code.co_name}")
            return ConvertFrameReturn()

        def program():
            dist.broadcast(torch.ones(2), 0, async_op=True).get_future().wait()

        shown = []
        before = set_eval_frame(notice)
        try:
            program()
        finally:
            set_eval_frame(before)
        assert f"{__name__}.program" in shown
        assert not [each for each in shown if each.startswith("rankmesh")]
