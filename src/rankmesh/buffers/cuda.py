"""Every call that needs a GPU. Tests put a stand-in in the place of these functions."""

import contextlib
import datetime
from collections.abc import Iterator, Sequence
from typing import Any

import torch


def find_lack() -> str | None:
    """What keeps this process from using NCCL."""
    if not torch.distributed.is_nccl_available():
        return f"torch {torch.__version__} was built without NCCL"
    return None if torch.cuda.is_available() else "torch sees no CUDA device"


def count_devices() -> int:
    return int(torch.cuda.device_count())


def current_device() -> Any:
    """None if there is no GPU."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else None


def select_unless_chosen(index: int) -> None:
    if not torch.cuda.is_initialized():  # Choosing a device, or using one, initialises it.
        torch.cuda.set_device(index)


def identify(device: Any) -> str:
    """The same in all processes, however CUDA_VISIBLE_DEVICES numbers it."""
    return str(torch.cuda.get_device_properties(device).uuid)


def empty(shape: Sequence[int], dtype: Any, device: Any) -> Any:
    return torch.empty(shape, dtype=dtype, device=device)


def pinned(shape: Sequence[int], dtype: Any) -> Any:
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)


def current_stream(device: Any) -> Any:
    return torch.cuda.current_stream(device)


def is_capturing(device: Any) -> bool:
    with torch.cuda.device(device):
        return bool(torch.cuda.is_current_stream_capturing())


def mark(device: Any) -> Any:
    """An event that follows what the current stream has been given so far."""
    return torch.cuda.current_stream(device).record_event()


def follow(event: Any, device: Any) -> None:
    torch.cuda.current_stream(device).wait_event(event)


def has_passed(event: Any) -> bool:
    with torch.cuda.device(event.device):
        return bool(event.query())


def drain(device: Any) -> None:
    torch.cuda.current_stream(device).synchronize()


def adopt(tensor: Any) -> None:
    """Keeps the stream that made it from reusing its memory while the current one needs it."""
    tensor.record_stream(torch.cuda.current_stream(tensor.device))


def make_stream(device: Any) -> Any:
    return torch.cuda.Stream(device, priority=-1)


@contextlib.contextmanager
def using(stream: Any) -> Iterator[None]:
    # The outer one goes back without making a context on a new thread's device 0.
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield


class Alarm:
    """Lets the host fail work that a stream has been given already."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._is_quiet = torch.ones(1, dtype=torch.bool, device="cpu", pin_memory=True)
        self._view = self._is_quiet.numpy()

    def sound(self) -> None:
        """Makes no call of CUDA's, which could block."""
        self._view[0] = False

    def check(self) -> None:
        """If it has sounded when the current stream gets here, all later use of the GPU raises."""
        is_quiet = self._is_quiet.to(self._device, non_blocking=True)
        torch._assert_async(is_quiet, "rankmesh: a rank failed, and a collective was cut short")


def connect_nccl(store: Any, rank: int, size: int, device: Any, limit: datetime.timedelta) -> Any:
    """Blocks until all members have called it."""
    options = torch.distributed.ProcessGroupNCCL.Options()
    options._timeout = limit
    group = torch.distributed.ProcessGroupNCCL(store, rank, size, options)
    group.eager_connect_single_device(device)
    return group
