"""The futures of DDP's hooks: when their callbacks run, and the ways to wait for them."""

import queue
import threading
import time
import warnings
from unittest import mock

import pytest
from training.backend import backend

import rankmesh as rm

pytest.importorskip("torch")


def layers_and_model(hook=None, state=None, **options):
    """With a bucket for each of three equal layers, from the second step on."""
    import torch

    torch.manual_seed(0)
    layers = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(3)))
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.001, **options)
    if hook:
        model.register_comm_hook(state, hook)
    return layers, model


def gradients(model, rank, steps=1):
    import torch

    for step in range(steps):
        model.zero_grad()
        batch = torch.randn(4, 16, generator=torch.Generator().manual_seed(10 * step + rank))
        model(batch).square().sum().backward()
    return torch.cat([each.grad.flatten() for each in model.parameters()])


@pytest.mark.ranks(2)
def test_callbacks_keep_one_order_whoever_is_late(comm, tmp_path):
    with backend(tmp_path) as (_, dist):
        from torch.distributed.algorithms.join import Join

        def hook(events, bucket):
            def finish(future):
                events.append(f"finish {index}")
                return future.value()[0]

            events.append(f"start {(index := bucket.index())}")
            work = dist.all_reduce(bucket.buffer(), async_op=True)
            time.sleep(0.04 if comm.rank and index == 1 else 0.002)
            return work.get_future().then(finish)

        _, model = layers_and_model(hook, events := [])
        with Join([model]):
            gradients(model, comm.rank, steps=2 + comm.rank)
        assert events[2:] == 2 * [f"{what} {n}" for what in ("start", "finish") for n in range(3)]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("static_graph", [False, True])
def test_powersgd_with_several_buckets_gives_all_ranks_one_gradient(comm, tmp_path, static_graph):
    with backend(tmp_path) as (torch, _):
        from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power

        state = power.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
        _, model = layers_and_model(power.powerSGD_hook, state, static_graph=static_graph)
        for _ in range(8):
            own = gradients(model, comm.rank)
            assert torch.equal(own, comm.broadcast(own))


@pytest.mark.ranks(2)
def test_a_hook_may_wait_in_any_way(comm, tmp_path):
    with backend(tmp_path) as (torch, dist):

        def poll(work, future):
            while not future.done():
                time.sleep(0.001)

        def through_the_work(work, future):
            work.wait()
            future.value()

        def in_cpp(work, future):
            torch._C.Future.wait(future)

        def collect(work, future):
            torch.futures.collect_all([future]).wait()

        def through_another_future(work, future):
            other = torch.futures.Future()
            future.add_done_callback(lambda _: other.set_result(None))
            other.wait()

        def hook(pause, bucket):
            work = dist.all_reduce(bucket.buffer().div_(2), async_op=True)
            pause(work, future := work.get_future())
            return future.then(lambda done: done.value()[0])

        expected, began = gradients(layers_and_model()[1], comm.rank), time.monotonic()
        for pause in (poll, through_the_work, in_cpp, collect, through_another_future):
            assert torch.equal(gradients(layers_and_model(hook, pause)[1], comm.rank), expected)
        assert time.monotonic() - began < 9  # The helper's last resort takes longer.


@pytest.mark.ranks(2)
def test_a_pass_that_waits_for_something_else_is_not_overtaken(comm, tmp_path):
    with backend(tmp_path) as (_, dist):

        def hook(events, bucket):
            future = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
            future.add_done_callback(lambda _: events.append("finish"))
            time.sleep(0.05 * comm.rank)
            events.append("start")
            return future.then(lambda done: done.value()[0])

        def pause(_):
            threading.Event().wait(0.25 * comm.rank)

        layers, model = layers_and_model(hook, events := [])
        gradients(model, comm.rank)
        layers[0].weight.register_hook(pause)  # The later layers' buckets have started by then.
        gradients(model, comm.rank)
        assert events == ["start", "finish", *3 * ["start"], *3 * ["finish"]]


@pytest.mark.ranks(2)
def test_a_hook_that_waits_for_an_event_or_a_queue_is_soon_helped(comm, tmp_path):
    with backend(tmp_path) as (torch, dist):

        def through_an_event(future):
            has_run = threading.Event()
            future.add_done_callback(lambda _: has_run.set())
            assert has_run.wait(5)

        def through_a_queue(future):
            results = queue.Queue()
            future.then(lambda _: dist.all_reduce(torch.ones(1))).then(results.put)
            results.get(timeout=5)

        def hook(pause, bucket):
            pause(future := dist.all_reduce(bucket.buffer().div_(2), async_op=True).get_future())
            return future.then(lambda done: done.value()[0])

        expected = gradients(layers_and_model()[1], comm.rank, steps=2)
        for pause in (through_an_event, through_a_queue):
            model = layers_and_model(hook, pause)[1]
            assert torch.equal(gradients(model, comm.rank, steps=2), expected)


@pytest.mark.ranks(2)
def test_a_hook_that_waits_for_a_lock_is_helped_and_warned(comm, tmp_path):
    with backend(tmp_path) as (torch, dist):

        def hook(_, bucket):
            future = dist.all_reduce(bucket.buffer().div_(2), async_op=True).get_future()
            future.add_done_callback(lambda _: has_run.release())
            assert has_run.acquire(timeout=20)
            return future.then(lambda done: done.value()[0])

        has_run, expected = threading.Lock(), gradients(layers_and_model()[1], comm.rank)
        has_run.acquire()
        with (
            mock.patch("rankmesh.torch.future._LONGEST_STALL_SECONDS", 0.1),
            warnings.catch_warnings(record=True, action="always") as caught,
        ):
            assert torch.equal(gradients(layers_and_model(hook)[1], comm.rank), expected)
        assert any("has stood still" in str(each.message) for each in caught)


@pytest.mark.ranks(2)
def test_a_deadlock_with_a_rank_that_has_joined(comm, tmp_path):
    with backend(tmp_path) as (torch, dist):
        from torch.distributed.algorithms.join import Join

        _, model = layers_and_model()
        with pytest.raises(rm.DeadlockError), Join([model]):
            if comm.rank:
                model(torch.ones(16))
                dist.recv(torch.empty(1), 0)


@pytest.mark.ranks(2)
def test_ddp_ending_in_a_nested_pass_needs_no_helper(comm, tmp_path):
    with backend(tmp_path) as (_, dist):
        from torch.utils.checkpoint import checkpoint

        def hook(threads, bucket):
            future = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
            future.add_done_callback(lambda _: threads.add(threading.current_thread()))
            return future.then(lambda done: done.value()[0])

        layers, model = layers_and_model(hook, threads := set())
        first = layers[0].forward
        layers[0].forward = lambda x: checkpoint(first, x.requires_grad_(), use_reentrant=True)
        gradients(model, comm.rank, steps=3)
        assert threads == {threading.current_thread()}


@pytest.mark.ranks(2)
def test_a_failed_pass_does_not_hold_up_the_next(comm, tmp_path):
    with backend(tmp_path) as (torch, dist):
        layers, broken = layers_and_model(process_group=(group := dist.new_group()))
        gradients(broken, comm.rank, steps=2)
        if comm.rank == 0:
            layers[0].weight.register_hook(lambda _: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                gradients(broken, comm.rank)
        own = gradients(layers_and_model()[1], comm.rank)
        assert torch.equal(own, comm.broadcast(own))
        for _ in range(2 * comm.rank):  # The buckets that rank 0 had started.
            dist.all_reduce(torch.zeros(16 * 17), group=group)
        dist.barrier(group)


@pytest.mark.ranks(2)
def test_a_deadlock_in_the_first_step_of_a_static_graph(comm, tmp_path):
    with backend(tmp_path) as (torch, dist):
        _, model = layers_and_model(static_graph=True)
        with pytest.raises(rm.DeadlockError):
            dist.recv(torch.empty(1), 0) if comm.rank else gradients(model, 0)


@pytest.mark.ranks(2)
def test_an_interrupt_in_a_callback_comes_out_of_wait(comm, tmp_path):
    def interrupted(_):
        raise KeyboardInterrupt

    with backend(tmp_path) as (_, dist):
        future = dist.barrier(async_op=True).get_future().then(interrupted)
        with pytest.raises(KeyboardInterrupt):
            future.wait()
