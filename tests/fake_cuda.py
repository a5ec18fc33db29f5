"""A stand-in for `rankmesh.buffers.cuda`: host memory that acts as a GPU's, and Gloo for NCCL."""

import functools
import itertools
import threading
from unittest import mock

import torch
import torch.distributed as distributed

from rankmesh.buffers import cuda

STREAMS_IN_POOL = 32


class DeviceTensor(torch.Tensor):
    """Only `copy_` takes it to or from the host."""

    is_cuda, is_cpu = True, False

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        name = function.__name__
        if name in ("__dlpack__", "__array__", "numpy", "tolist", "item"):
            raise RuntimeError(f"{name} would read a device's memory from the host")
        if name != "copy_" and any(type(each) is torch.Tensor for each in args):
            raise RuntimeError(f"{name} has tensors on two devices")
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
            is_new = type(result) is torch.Tensor and name != "copy_"
            return result.as_subclass(cls) if is_new else result


@functools.cache
def loopback_device():
    """One for all groups. Each has a thread that may spin, and dozens would starve the ranks."""
    return distributed.ProcessGroupGloo.create_device(hostname="127.0.0.1")


class FakeNccl:
    """Gloo's groups have the same methods, from the same base class."""

    def __init__(self, store, rank, size, device, limit):
        options = distributed.ProcessGroupGloo._Options()
        options._devices = [loopback_device()]
        self._group = distributed.ProcessGroupGloo(store, rank, size, options)
        self.aborted = threading.Event()
        self.trouble = None  # Called in place of a collective.

    def abort(self):
        self.aborted.set()

    def __getattr__(self, method):
        def run(*arguments):
            for each in arguments:
                for tensor in each if isinstance(each, list) else [each]:
                    if isinstance(tensor, torch.Tensor):
                        assert tensor.is_cuda
                        assert tensor.is_contiguous()
            return self.trouble() if self.trouble else getattr(self._group, method)(*arguments)

        return run


class FakeCuda:
    """A slow kernel runs only once something waits for an event that was marked after it."""

    connect_nccl = FakeNccl

    def __init__(self, devices):
        self._devices = devices
        self._slow_kernels = []
        self._streams = itertools.cycle([threading.Lock() for _ in range(STREAMS_IN_POOL)])
        self.selected = None

    def installed(self):
        names = [name for name in dir(self) if name[0] != "_" and hasattr(cuda, name)]
        return mock.patch.multiple(cuda, **{name: getattr(self, name) for name in names})

    def run_slowly(self, kernel):
        self._slow_kernels.append(kernel)

    def mark(self, device):
        event, self._slow_kernels = self._slow_kernels, []
        return event

    def follow(self, event, device):
        while event:
            event.pop(0)()

    def find_lack(self):
        return None if self._devices else "there is no stand-in GPU"

    def count_devices(self):
        return self._devices

    def current_device(self):
        return torch.device("cpu") if self._devices else None

    def select_unless_chosen(self, index):
        self.selected = index

    def identify(self, device):
        return f"GPU {self.selected}"

    def empty(self, shape, dtype, device):
        made = torch.empty(shape, dtype=dtype)
        made.untyped_storage().fill_(0x55)
        return made.as_subclass(DeviceTensor)

    def pinned(self, shape, dtype):
        return torch.empty(shape, dtype=dtype)

    def make_stream(self, device):
        """A lock, since a stream runs one thing at a time. Torch hands out its pool in turn."""
        return next(self._streams)

    def using(self, stream):
        return stream

    def drain(self, _):
        pass

    adopt = drain
