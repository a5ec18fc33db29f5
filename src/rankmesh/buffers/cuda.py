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


def mark(device: Any) -> Any:
    """An event that follows what the current stream has been given so far."""
    return torch.cuda.current_stream(device).record_event()


def follow(event: Any, device: Any) -> None:
    torch.cuda.current_stream(device).wait_event(event)


def drain(device: Any) -> None:
    torch.cuda.current_stream(device).synchronize()


def adopt(tensor: Any) -> None:
    """Keeps the stream that made it from reusing its memory while the current one needs it."""
    tensor.record_stream(torch.cuda.current_stream(tensor.device))


def make_stream(device: Any) -> Any:
    return torch.cuda.Stream(device, priority=-1)


@contextlib.contextmanager
def using(stream: Any) -> Iterator[None]:
    torch.cuda.set_device(stream.device)  # For good: going back would make a context on device 0.
    with torch.cuda.stream(stream):
        yield


def connect_nccl(store: Any, rank: int, size: int, device: Any, limit: datetime.timedelta) -> Any:
    """Blocks until all members have called it."""
    options = torch.distributed.ProcessGroupNCCL.Options()
    options._timeout = limit
    group = torch.distributed.ProcessGroupNCCL(store, rank, size, options)
    group.eager_connect_single_device(device)
    return group
