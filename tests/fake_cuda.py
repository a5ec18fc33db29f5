"""A stand-in for `rankmesh.buffers.cuda`: host memory that acts as a GPU's, and Gloo for NCCL."""

import functools
import itertools
import threading
from unittest import mock

import torch
import torch.distributed as distributed
from fake_streams import Alarm, Device, Kernel, Stream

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
            Device.installed.note_call(name, args, result)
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
        self.kernels = None  # If it is a list, collectives add theirs, and those do not end.
        self._is_cut_off = False

    def stall(self, is_cut_off=False):
        """Later kernels go on until they are ended or aborted. If cut off, they move no data."""
        self.kernels, self._is_cut_off = [], is_cut_off

    def resume(self):
        kernels, self.kernels = self.kernels or [], None
        for kernel in kernels:
            kernel.end()

    def abort(self):
        self.resume()
        self.aborted.set()

    def __getattr__(self, method):
        def run(*arguments):
            listed = (each if isinstance(each, list) else [each] for each in arguments)
            tensors = [each for each in itertools.chain(*listed) if isinstance(each, torch.Tensor)]
            assert all(each.is_cuda and each.is_contiguous() for each in tensors)
            if self.trouble:
                return self.trouble()
            Device.installed.note_use(tensors[:1], tensors[1:])
            if self.kernels is not None:
                self.kernels.append(kernel := Kernel())
                Device.installed.stream.kernels.add(kernel)
            return mock.Mock() if self._is_cut_off else getattr(self._group, method)(*arguments)

        return run


class FakeCuda:
    """A slow kernel runs only once something waits for an event that was marked after it."""

    connect_nccl = FakeNccl
    Alarm = Alarm

    def __init__(self, devices):
        self._devices = devices
        self._streams = itertools.cycle([Stream() for _ in range(STREAMS_IN_POOL)])
        self.gpu = Device()
        self.selected = None
        self.capturing = False

    def installed(self):
        Device.installed = self.gpu
        names = [name for name in dir(self) if name[0] != "_" and hasattr(cuda, name)]
        return mock.patch.multiple(cuda, **{name: getattr(self, name) for name in names})

    def run_slowly(self, kernel):
        self.gpu.stream.slow_kernels.append(kernel)

    def current_stream(self, device):
        return self.gpu.stream

    def is_capturing(self, device):
        return self.capturing

    def mark(self, device):
        return self.gpu.stream.mark()

    def follow(self, event, device):
        self.gpu.stream.follow(event)

    def has_passed(self, event):
        return all(kernel.has_ended.is_set() for kernel in event.kernels)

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
        self.gpu.note_allocation(made)
        return made.as_subclass(DeviceTensor)

    def pinned(self, shape, dtype):
        return torch.empty(shape, dtype=dtype)

    def make_stream(self, device):
        """Torch hands out its pool in turn."""
        return next(self._streams)

    def using(self, stream):
        return self.gpu.using(stream)

    def drain(self, device):
        self.gpu.drain()

    def adopt(self, tensor):
        self.gpu.memory_of(tensor).keepers.add(self.gpu.stream)
