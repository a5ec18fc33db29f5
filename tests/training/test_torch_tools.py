"""What torch's other tools and a program's handlers expect of a backend."""

import contextlib
import datetime
import pickle
import time
import warnings
from unittest import mock

import pytest
from training.backend import backend

import rankmesh as rm

pytest.importorskip("torch")

pytestmark = pytest.mark.ranks(2)


def calls_on(dist, group):
    peer = 1 - dist.get_rank()
    return {
        "all_reduce": lambda x: dist.all_reduce(x, group=group),
        "asynchronous": lambda x: dist.all_reduce(x, group=group, async_op=True).wait(),
        "broadcast": lambda x: dist.broadcast(x, 0, group),
        "all_gather": lambda x: dist.all_gather([x.clone(), x.clone()], x, group),
        "all_to_all_single": lambda x: dist.all_to_all_single(x, x.clone(), group=group),
        "message": lambda x: (dist.send if peer else dist.recv)(x, peer, group),
    }


def then_double(call):
    def function(x):
        call(y := x.clone())
        return 2 * y

    return function


def test_a_tracer_never_drops_a_call(comm, tmp_path):
    with backend(tmp_path) as (torch, dist), warnings.catch_warnings(action="ignore"):
        gloo, x = dist.new_group(backend="gloo"), torch.ones(2)
        for group in (gloo, None):
            for call in calls_on(dist, group).values():
                with pytest.raises(RuntimeError, match=None if group else "trace"):
                    torch.jit.trace(then_double(call), x)


@pytest.mark.exhaustive  # It imports the compiler.
def test_make_fx_never_drops_a_call(comm, tmp_path):
    with backend(tmp_path) as (torch, dist):
        from torch.distributed import _functional_collectives as functional
        from torch.fx.experimental.proxy_tensor import make_fx
        from torch.utils.flop_counter import FlopCounterMode

        x = torch.ones(2)
        for name, call in calls_on(dist, None).items():
            if torch.__version__ >= "2.14" and name not in ("asynchronous", "message"):
                other = torch.arange(2.0) + comm.rank
                graph = make_fx(then_double(call))(x)
                assert "c10d" in graph.code
                assert torch.equal(graph(other), then_double(call)(other))
            else:
                with pytest.raises(rm.UnsupportedError, match="trace"):
                    make_fx(then_double(call))(x)
        graph = make_fx(lambda x: functional.all_reduce(x, "sum", dist.group.WORLD) + 1)(x)
        assert graph(3 * x).tolist() == [7, 7]
        with FlopCounterMode(display=False):  # A mode that records no graph.
            dist.all_reduce(x)
        assert x.tolist() == [2, 2]


def test_what_catches_gloos_errors_catches_ours(comm, tmp_path):
    with backend(tmp_path) as (torch, dist):
        x, brief = torch.ones(2), datetime.timedelta(seconds=0.01)
        for group in (dist.new_group(backend="gloo"), None):
            for mistake in (
                lambda group: dist.all_gather([x.clone()], x, group),
                lambda group: dist.broadcast(x, group=group, group_src=2),
                lambda group: dist.all_to_all_single(x.clone(), x, [1, 2], [1, 2], group),
            ):
                with pytest.raises(RuntimeError):
                    mistake(group)
        with pytest.raises(RuntimeError, match="disagree"):
            dist.all_reduce(torch.ones(2 + comm.rank))
        with pytest.raises(RuntimeError, match="floating-point") as caught:
            dist.all_reduce(x.int(), dist._make_nccl_premul_sum(0.5))
        assert isinstance(caught.value, TypeError)
        with pytest.raises(RuntimeError, match="tag") as caught:
            dist.isend(x, 1 - comm.rank, tag=-5)
        assert isinstance(caught.value, ValueError)

        work = dist.irecv(x.clone(), 1 - comm.rank)
        with pytest.raises(RuntimeError) as caught:
            work.wait(brief)
        copy = pickle.loads(pickle.dumps(caught.value))
        assert isinstance(copy, TimeoutError)
        assert (str(copy), copy.ranks) == (str(caught.value), (1 - comm.rank,))
        comm.barrier()
        dist.send(x, 1 - comm.rank)
        work.wait()


def test_a_breakpoint_on_one_rank(comm, tmp_path):
    with backend(tmp_path) as (_, dist), warnings.catch_warnings(action="ignore"):
        with mock.patch("pdb.Pdb.set_trace") as prompt:
            dist.breakpoint(rank=1)
        assert prompt.called == (comm.rank == 1)


def test_setting_a_groups_timeout(comm, tmp_path):
    with backend(tmp_path) as (_, dist):
        group = dist.new_group()
        group.set_timeout(datetime.timedelta(seconds=0.05))
        if comm.rank == 0:
            with pytest.raises(rm.TimeoutError, match=r"after 0\.05 s"):
                dist.barrier(group)
        comm.barrier()


@pytest.mark.parametrize("async_op", [False, True])
def test_gather_single(comm, tmp_path, async_op):
    import torch.distributed

    if not hasattr(torch.distributed, "gather_single"):
        pytest.skip("needs torch 2.14")
    with backend(tmp_path) as (torch, dist):
        out = torch.zeros(6) if comm.rank else None
        work = dist.gather_single(torch.arange(3.0) + 3 * comm.rank, out, 1, async_op=async_op)
        assert not work or work.wait()
        assert out is None or out.tolist() == list(range(6))


@pytest.mark.parametrize("way", ["wait_all", "collect_all", "callback", "with a plain future"])
def test_an_error_of_one_future_does_not_wait_for_the_others(comm, tmp_path, way):
    with backend(tmp_path) as (torch, dist):
        other = dist.new_group()
        if comm.rank == 0:
            futures = [dist.barrier(other, async_op=True).get_future()]
            x = torch.ones(2 if way == "callback" else 3)
            failing = dist.all_reduce(x, async_op=True).get_future()
            futures.append(failing.then(lambda _: 1 / 0) if way == "callback" else failing)
            futures += [torch.futures.Future()] * (way == "with a plain future")
            with pytest.raises(ZeroDivisionError if way == "callback" else rm.MismatchError):
                if way == "collect_all":
                    torch.futures.collect_all(futures).then(lambda done: done.value()).wait()
                else:
                    torch.futures.wait_all(futures)
            assert not futures[0].done()
            comm.send(0, 1)
            futures[0].wait()
        else:
            time.sleep(0.05)  # So that rank 0 is waiting already.
            with contextlib.suppress(rm.MismatchError):
                dist.all_reduce(torch.ones(2))
            try:
                comm.irecv(0).wait(10)
            finally:
                dist.barrier(other)


def test_a_deadlock_in_wait_all(comm, tmp_path):
    with backend(tmp_path) as (torch, dist):
        groups = [dist.new_group(timeout=datetime.timedelta(seconds=10)) for _ in range(2)]
        with pytest.raises(rm.DeadlockError):
            torch.futures.wait_all([dist.barrier(groups[comm.rank], async_op=True).get_future()])


def pipeline_gradients(name, group):
    import torch
    from torch.distributed import pipelining

    kind, rank = getattr(pipelining, f"Schedule{name}"), group.rank()
    is_single = issubclass(kind, pipelining.schedules.PipelineScheduleSingle)
    indices = [rank] if is_single else [rank, 3 - rank] if "V" in name else [rank, 2 + rank]
    count, cpu = 2 * len(indices), torch.device("cpu")
    torch.manual_seed(rank)
    layers = [torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()) for _ in indices]
    stages = [
        pipelining.PipelineStage(layer, index, count, cpu, group=group)
        for layer, index in zip(layers, indices, strict=True)
    ]
    schedule = kind(stages[0] if is_single else stages, 4, loss_fn=torch.nn.functional.mse_loss)
    target = {"target": torch.randn(8, 4)} if count - 1 in indices else {}
    schedule.step(*[torch.randn(8, 4)] * (0 in indices), **target)
    return [layer[0].weight.grad for layer in layers]


@pytest.mark.exhaustive  # It imports the compiler.
def test_every_pipeline_schedule_gives_gloos_gradients(comm, tmp_path):
    import torch

    if torch.__version__ < "2.10":
        pytest.skip("pipelines of this release fail on Gloo too")
    names = "GPipe 1F1B LoopedBFS Interleaved1F1B InterleavedZeroBubble ZBVZeroBubble DualPipeV"
    with backend(tmp_path) as (torch, dist):
        gloo = dist.new_group(backend="gloo")
        for name in names.split():
            expected = pipeline_gradients(name, gloo)
            assert all(each.any() for each in expected)
            found = pipeline_gradients(name, dist.group.WORLD)
            torch.testing.assert_close(found, expected, rtol=0, atol=0, msg=name)
