"""The stand-in GPU's streams. Work runs at once, and raises if a real GPU could reorder it.

Each stream has a vector clock. Using memory raises unless the stream follows the last write to it,
and for a write all reads too.
"""

import contextlib
import threading
from typing import NamedTuple

import torch


class Kernel:
    """One that the GPU has not finished."""

    def __init__(self):
        self.has_ended = threading.Event()
        self.alarms = []  # Those that a stream checks right after it.

    def end(self):
        if any(alarm.has_sounded for alarm in self.alarms):
            self.alarms[0].gpu.has_failed = True
        self.has_ended.set()


class Event(NamedTuple):
    clock: dict
    kernels: set
    slow_kernels: list


def _merge(clock, other):
    for stream, time in list(other.items()):
        clock[stream] = max(clock.get(stream, 0), time)


class Stream:
    """Also a lock, which a thread holds while it uses the stream."""

    def __init__(self):
        self.clock, self.kernels, self.slow_kernels = {self: 0}, set(), []
        self._lock = threading.RLock()

    def __enter__(self):
        self._lock.acquire()

    def __exit__(self, *_):
        self._lock.release()

    def mark(self):
        slow_kernels, self.slow_kernels = self.slow_kernels, []
        return Event(dict(self.clock), set(self.kernels), slow_kernels)

    def follow(self, event):
        _merge(self.clock, event.clock)
        self.kernels |= event.kernels
        while event.slow_kernels:
            event.slow_kernels.pop(0)()


class Memory:
    def __init__(self, stream):
        self.keepers = {stream}  # The allocator reuses it only when these have finished with it.
        self.users = set()
        self.write, self.reads = {}, {}  # Times, by stream.


class Alarm:
    def __init__(self, device):
        self.gpu, self.has_sounded = Device.installed, False

    def sound(self):
        self.has_sounded = True

    def check(self):
        self.gpu.has_failed |= self.has_sounded
        for kernel in self.gpu.stream.kernels:
            kernel.alarms.append(self)


class Device:
    installed = None

    def __init__(self):
        self.has_failed = False
        self.waits = 0  # How often the host has waited for a stream.
        self._finished = {}  # The clock of what it has waited for.
        self._default = Stream()
        self._local = threading.local()

    @property
    def stream(self):
        return getattr(self._local, "stream", self._default)

    @contextlib.contextmanager
    def using(self, stream):
        previous = self.stream
        with stream:
            self._local.stream = stream
            try:
                yield
            finally:
                self._local.stream = previous

    def drain(self):
        self.waits += 1
        clock = dict(self.stream.clock)
        for kernel in list(self.stream.kernels):
            assert kernel.has_ended.wait(20), "the stream hangs"
        if self.has_failed:
            raise RuntimeError("CUDA error: device-side assert triggered")
        _merge(self._finished, clock)

    def note_allocation(self, tensor):
        tensor.untyped_storage().memory = Memory(self.stream)

    def memory_of(self, tensor):
        """None for the host's."""
        with torch._C.DisableTorchFunctionSubclass():
            return getattr(tensor.untyped_storage(), "memory", None)

    def note_call(self, name, arguments, result):
        if not isinstance(result, torch.Tensor):
            return
        tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
        if name.endswith("_") and not name.endswith("__"):
            self.note_use(tensors[:1], tensors[1:])
            if not all(map(self.memory_of, tensors)):  # A copy to or from the host.
                self.drain()
        elif not self.memory_of(result):  # It is no view.
            self.note_allocation(result)
            if name != "new_empty":
                self.note_use([result], tensors)

    def note_use(self, written, read):
        stream = self.stream
        stream.clock[stream] += 1
        for is_write, tensors in ((False, read), (True, written)):
            for memory in filter(None, map(self.memory_of, tensors)):
                earlier = [*memory.write.items(), *(memory.reads.items() if is_write else ())]
                for other, time in earlier:
                    known = max(stream.clock.get(other, 0), self._finished.get(other, 0))
                    assert time <= known, "two streams race for a tensor"
                memory.users.add(stream)
                if is_write:
                    memory.write, memory.reads = {}, {}
                (memory.write if is_write else memory.reads)[stream] = stream.clock[stream]
