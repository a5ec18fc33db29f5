"""What a rank of a GPU test works with, on real CUDA or on the stand-in."""

import contextlib
import faulthandler
import warnings
from unittest import mock

import numpy as np
import torch
from comparing import assert_same
from fake_cuda import FakeCuda

import rankmesh as rm
from rankmesh.buffers import cuda, staging
from rankmesh.buffers.tensors import array_of, tensor_of
from rankmesh.engines.nccl.group import Group

_SLOW_KERNEL_CYCLES = 10**9


class Bench:
    def __init__(self, comm, fake, spies):
        self.comm = comm
        self.fake = fake
        self._pinned, self._nccl = spies

    def put(self, array):
        return staging.copy_on(cuda.current_device(), tensor_of(np.array(array, order="C")))

    def expect(self, tensor, expected):
        if expected is None:
            assert tensor is None
            return
        assert tensor.is_cuda
        assert tensor.device == cuda.current_device()
        assert not tensor.requires_grad
        host = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
        assert_same(array_of(host), np.asarray(expected))

    @contextlib.contextmanager
    def going_by(self, path):
        """What the block does must go by "nccl" with no host memory, or be "staged" alone."""
        self._pinned.reset_mock()
        self._nccl.reset_mock()
        yield
        assert (self._nccl.called, self._pinned.called) == (path == "nccl", path == "staged")

    @contextlib.contextmanager
    def after_slow(self, kernel):
        """The block's stream is not the default one, and runs `kernel` only after a long while."""
        if self.fake:
            self.fake.run_slowly(kernel)
            yield
            return
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(_SLOW_KERNEL_CYCLES)
            kernel()
            yield


@contextlib.contextmanager
def bench_on(comm, hardware, directory, engine="nccl", devices=None, **settings):
    """A new world of `comm`'s ranks. By default, each has a GPU of its own."""
    faulthandler.enable()  # A rank that crashes shows its threads' stacks.
    devices = comm.size if devices is None else devices
    fake = FakeCuda(devices) if hardware == "stand-in" else None
    if not fake:
        torch.cuda.set_device(comm.rank % devices)  # The process may have served another test.
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        enter(fake.installed() if fake else contextlib.nullcontext())
        enter(mock.patch.object(staging, "joined_device", None))
        pinned = enter(mock.patch.object(cuda, "pinned", wraps=cuda.pinned))
        nccl = enter(mock.patch.object(Group, "run", autospec=True, side_effect=Group.run))
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always", RuntimeWarning)
            world = rm.connect(directory, comm.rank, comm.size, engine=engine, **settings)
        bench = Bench(enter(world), fake, (pinned, nccl))
        bench.warnings = [str(each.message) for each in heard]
        yield bench
        comm.barrier()
