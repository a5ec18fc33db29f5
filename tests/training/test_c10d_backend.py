"""What only a backend inside torch's own process group can do, from torch 2.14."""

import datetime
import gc
import sys
import time
import weakref
from importlib.metadata import version

import jobs
import pytest
from training.backend import backend

import rankmesh as rm

pytest.importorskip("torch")

pytestmark = pytest.mark.skipif(
    tuple(map(int, version("torch").split(".")[:2])) < (2, 14), reason="needs torch 2.14"
)


def gradients(rank, prepare, **options):
    import torch

    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=1e-4, **options)
    prepare(model)
    torch.manual_seed(rank)
    for _ in range(3):
        model(torch.randn(4, 8)).square().sum().backward()
    return torch.cat([each.grad.flatten() for each in model.parameters()])


@pytest.mark.parametrize(
    ("launcher", "name"),
    [
        ("rankmesh run -n 2", "rankmesh"),
        (
            "torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2",
            "cpu:rankmesh,cuda:gloo",
        ),
    ],
    ids=["rankmesh run", "torchrun"],
)
def test_torch_finds_the_backend_with_no_import(tmp_path, launcher, name):
    source = """
        assert "rankmesh.torch" not in sys.modules
        dist.init_process_group(sys.argv[1])
        dist.all_reduce(x := torch.tensor([dist.get_rank() + 1]))
        os.write(1, f"{x.item()} {dist.group.WORLD._get_backend(x.device).name()}\\n".encode())
        dist.destroy_process_group()
    """
    script = jobs.write(
        tmp_path, source, prelude="import os, sys, torch, torch.distributed as dist"
    )
    command = [sys.executable, "-m", *launcher.split(), script, name]
    result = jobs.on_loopback(tmp_path, "torch", *command, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert (result.code, result.out) == (0, "3 rankmesh\n" * 2), result.err


@pytest.mark.ranks(2)
def test_a_mixed_string_keeps_both_backends(comm, tmp_path):
    with backend(tmp_path, "cpu:rankmesh,cuda:gloo") as (torch, dist):
        from rankmesh.torch import communicator

        for group in (dist.group.WORLD, dist.new_group()):
            assert type(group) is dist.ProcessGroup
            assert isinstance(group._get_backend(torch.device("cuda")), dist.ProcessGroupGloo)
            assert communicator(group).all_reduce(1) == 2
            dist.all_reduce(x := torch.ones(2), group=group)
            assert x.tolist() == [2, 2]
            with pytest.raises(rm.MismatchError):
                dist.all_reduce(torch.ones(2 + comm.rank), group=group)

        # The tensors of the other backend's device never reach ours, which would refuse these.
        other = dist.new_group(backend="cpu:gloo,cuda:rankmesh")
        dist.all_reduce(x := torch.ones(*[[2, 3], [3, 2]][comm.rank]), group=other)
        assert x.sum() == 12
        assert dist.barrier(other, async_op=True).wait()


@pytest.mark.ranks(2)
def test_the_profiler_and_comm_debug_mode_show_collectives(comm, tmp_path):
    with backend(tmp_path) as (torch, dist):
        from torch.distributed.tensor.debug import CommDebugMode

        def program():
            dist.all_reduce(x := torch.ones(3))
            dist.all_reduce(x, async_op=True).wait()
            dist.broadcast(x, 0)
            dist.all_gather_single(out := torch.empty(6), x)
            assert out.tolist() == [4] * 6

        with torch.profiler.profile(record_shapes=True) as profile:
            program()
        names = [each.name for each in profile.events() if each.name.startswith("c10d::")]
        assert names == [*["c10d::allreduce_"] * 2, "c10d::broadcast_", "c10d::_allgather_base_"]

        with CommDebugMode() as mode:
            program()
        ops = torch.ops.c10d
        assert mode.get_comm_counts() == {
            ops.allreduce_: 2,
            ops.broadcast_: 1,
            ops._allgather_base_: 1,
        }


@pytest.mark.ranks(2)
def test_fake_and_meta_tensors_send_nothing(comm, tmp_path):
    with backend(tmp_path) as (torch, dist):
        from torch._subclasses import FakeTensorMode
        from torch.distributed import _functional_collectives as functional

        def program():
            dist.all_reduce(x := torch.ones(3))
            dist.broadcast(x, 0, async_op=True).wait()
            dist.all_gather_single(torch.empty(6), x)
            return functional.all_gather_single(x, 0, dist.group.WORLD).shape

        if comm.rank == 0:  # Alone, so a call that was really made would be a mismatch.
            for mode in (FakeTensorMode(), torch.device("meta")):
                with mode:
                    assert program() == (6,)
        dist.all_reduce(x := torch.ones(1))
        assert x.item() == 2


@pytest.mark.ranks(3)
def test_monitored_barrier_names_the_late_ranks(comm, tmp_path):
    brief = datetime.timedelta(seconds=0.2)
    with backend(tmp_path) as (_, dist):
        dist.monitored_barrier()
        for late, words in (((1,), "Rank 1"), ((0, 2), "Ranks 0, 2")):
            group = dist.new_group()
            if comm.rank not in late:
                with pytest.raises(rm.TimeoutError, match=f"{words} failed to pass") as caught:
                    dist.monitored_barrier(group, brief if len(late) > 1 else 5 * brief)
                assert caught.value.ranks == late and "test_c10d_backend.py" in str(caught.value)
            comm.barrier()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("hook", ["FP16_COMPRESS", "ALLREDUCE"])
def test_a_built_in_hook_gives_gloos_gradients(comm, tmp_path, hook):
    with backend(tmp_path) as (torch, dist):

        def prepare(model):
            model._register_builtin_comm_hook(getattr(dist.BuiltinCommHookType, hook))

        expected = gradients(comm.rank, prepare, process_group=dist.new_group(backend="gloo"))
        assert expected.any() and torch.equal(gradients(comm.rank, prepare), expected)

        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 2))
        prepare(model)
        with pytest.raises(rm.MismatchError):
            dist.barrier() if comm.rank else model(torch.ones(3)).sum().backward()


@pytest.mark.ranks(3)
def test_splitting_a_group(comm, tmp_path):
    """`dist.split_group` refuses to without an accelerator, and otherwise calls this method."""
    with backend(tmp_path) as (torch, dist):
        from rankmesh.torch import communicator

        ends = dist.group.WORLD.split_group([0, 2], group_desc="ends")
        assert (ends is None) == (comm.rank == 1)
        if ends:
            assert (ends.rank(), ends.size()) == (comm.rank // 2, 2)
            assert (communicator(ends).name, communicator(ends).group.ranks) == ("ends", (0, 2))
            work = ends.allreduce([x := torch.tensor([comm.rank + 1])])
            assert work.wait() and work.is_completed() and x.item() == 4
            ends.shutdown()


@pytest.mark.ranks(2)
def test_a_raw_operator(comm, tmp_path):
    with backend(tmp_path) as (torch, dist):
        x = torch.tensor([comm.rank + 1])
        _, work = torch.ops.c10d.broadcast_([x], dist.group.WORLD.boxed(), 1, 0)
        assert dist.Work.unbox(work).wait() and x.item() == 2


@pytest.mark.ranks(2)
def test_under_torchs_debug_wrapper(comm, tmp_path):
    with backend(tmp_path) as (torch, dist):
        from rankmesh.torch import communicator

        expected = gradients(comm.rank, id)
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        try:
            group = dist.new_group()
        finally:
            dist.set_debug_level(dist.DebugLevel.OFF)
        assert communicator(group).size == 2
        assert torch.equal(gradients(comm.rank, id, process_group=group), expected)
        with pytest.raises(RuntimeError, match="Detected mismatch between collectives"):
            dist.all_reduce(torch.ones(2 + comm.rank), group=group)


@pytest.mark.ranks(2)
def test_other_backends_keep_torchs_own_methods(comm, tmp_path):
    with backend(tmp_path) as (torch, dist):
        gloo = dist.new_group(backend="gloo")
        assert gloo.allreduce.__func__.__module__.startswith("torch")
        assert (gloo.name(), dist.group.WORLD.name()) == ("gloo", "rankmesh")
        work = dist.all_reduce(x := torch.ones(1), group=gloo, async_op=True)
        while not work.is_completed():
            time.sleep(0.001)
        assert type(work) is dist.Work and x.item() == 2


@pytest.mark.ranks(2)
def test_a_destroyed_group_is_let_go_of(comm, tmp_path):
    with backend(tmp_path) as (_, dist):
        from rankmesh.torch import communicator

        group = dist.new_group()
        dist.barrier(group)
        remains = weakref.ref(group), weakref.ref(communicator(group))
        dist.destroy_process_group(group)
        del group
        gc.collect()
        assert [each() for each in remains] == [None, None]


@pytest.mark.exhaustive
def test_a_release_that_has_dropped_an_older_name(tmp_path):
    source = """
import torch, torch.distributed as dist, rankmesh.torch
del dist.ProcessGroup._allgather_base, dist.ProcessGroup.gather_into_tensor
address = f"file://{os.getcwd()}/store"
dist.init_process_group("rankmesh", address, rank=rm.world().rank, world_size=2)
work = dist.all_reduce(x := torch.ones(1), async_op=True)
print(work.wait(), work.is_completed(), x.item())
dist.destroy_process_group()
"""
    assert jobs.run(tmp_path, 2, source).lines == 2 * ["True True 2.0"]
