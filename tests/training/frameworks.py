"""Runs torch's parallel frameworks on Gloo and on rankmesh: frameworks.py DIRECTORY SIZE...

Rank 0 saves what each gave as DIRECTORY/SIZE-BACKEND.pt. The imports take far longer than the work,
so the ranks are forked after them.
"""

import contextlib
import gc
import io
import os
import runpy
import sys
import warnings
from pathlib import Path

import ml_dtypes  # noqa: F401
import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import rankmesh as rm
import rankmesh.torch

EXAMPLE = Path(__file__).parents[2] / "examples/transformer.py"


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))


def batch(seed, rows=8):
    return torch.randn(rows, 8, generator=torch.Generator().manual_seed(seed))


def train(model, seed, steps=3, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1, foreach=False)
    for step in range(steps):
        optimizer.zero_grad()
        (model(batch(100 * seed + step)) - 1).square().mean().backward()
        optimizer.step()
    return model


def weights(model):
    wholes = [getattr(each, "full_tensor", each.clone)() for each in model.parameters()]
    return [each.detach() for each in wholes]


def line():
    return rankmesh.torch.device_mesh(rm.Layout(all=dist.get_world_size()))


def grid():
    return rankmesh.torch.device_mesh(rm.Layout(dp=dist.get_world_size() // 2, tp=2))


def ddp(rank, _):
    found = []
    for options in ({"bucket_cap_mb": 1e-4}, {"static_graph": True}):
        found += weights(train(DistributedDataParallel(network(), **options), rank))
    model = DistributedDataParallel(network())
    zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
    found += weights(train(model, rank, optimizer=zero))
    with Join([model := DistributedDataParallel(network())]):
        train(model, rank, steps=2 + rank)
    return found + weights(model)


def ddp_hooks(rank, _):
    power = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
    found = []
    for state, hook in (
        (None, default_hooks.fp16_compress_hook),
        (power, powerSGD_hook.powerSGD_hook),
    ):
        model = DistributedDataParallel(network())
        model.register_comm_hook(state, hook)
        found += weights(train(model, rank, steps=4))
    return found


def dtensor(rank, _):
    mesh, whole = grid(), batch(0, rows=7)
    x = distribute_tensor(whole, mesh, [Shard(0), Shard(1)])
    product = x @ distribute_tensor(batch(1), mesh, [Replicate(), Shard(0)])
    assert product.placements[1] == Partial()
    moved = product.redistribute(mesh, [Shard(1), Shard(0)])
    torch.testing.assert_close(moved.full_tensor(), whole @ batch(1))
    return [moved.full_tensor(), x.mean().full_tensor(), x.max().full_tensor()]


def tensor_parallel(rank, _):
    model = parallelize_module(network(), line(), {"0": ColwiseParallel(), "2": RowwiseParallel()})
    found = weights(train(model, 0))
    torch.testing.assert_close(found, weights(train(network(), 0)))
    return found


def fsdp2(rank, _):
    found = []
    for mesh in (line(), grid()):  # The second replicates along one axis.
        model = network()
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh)
        found += weights(train(model, rank))
    return found


def pipeline(rank, _):
    size = dist.get_world_size()
    torch.manual_seed(rank)
    layer = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    stage = PipelineStage(layer, rank, size, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)
    schedule.step(*[batch(0)] * (rank == 0), **{"target": batch(1)} if rank == size - 1 else {})
    dist.all_gather(gradients := [torch.empty(8, 8) for _ in range(size)], layer[0].weight.grad)
    return gradients


def checkpoints(rank, directory):
    saved = train(fully_shard(network(), mesh=line()), rank)
    checkpoint.save(saved.state_dict(), checkpoint_id=directory / "now")
    checkpoint.async_save(saved.state_dict(), checkpoint_id=directory / "later").result()
    for name in ("now", "later"):
        loaded = parallelize_module(network(), line(), {"0": RowwiseParallel()})
        checkpoint.load(loaded.state_dict(), checkpoint_id=directory / name)
        torch.testing.assert_close(weights(loaded), weights(saved), rtol=0, atol=0)
    return weights(loaded)


FRAMEWORKS = [ddp, ddp_hooks, dtensor, tensor_parallel, fsdp2, pipeline, checkpoints]
if torch.__version__ < "2.10":  # Its stages send an int64 and receive a float32, and Gloo aborts.
    FRAMEWORKS.remove(pipeline)


def example(backend):
    sys.argv = [str(EXAMPLE), "--backend", backend, "--tp", "2", "--steps", "10"]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    return output.getvalue()


def run_rank(rank, size, backend, directory):
    port = 29500 + 10 * size + 2 * (backend == "gloo")
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_PORT=str(port))
    dist.init_process_group(backend)
    assert dist.get_backend() == backend
    found = {each.__name__: each(rank, directory / f"{size}-{backend}") for each in FRAMEWORKS}
    dist.destroy_process_group()
    os.environ["MASTER_PORT"] = str(port + 1)
    found["example"] = example(backend)
    if rank == 0:
        torch.save(found, directory / f"{size}-{backend}.pt")


if __name__ == "__main__":
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    gc.freeze()
    for size in map(int, sys.argv[2:]):
        for backend in ("gloo", "rankmesh"):
            arguments = size, backend, Path(sys.argv[1])
            torch.multiprocessing.start_processes(run_rank, arguments, size, start_method="fork")
