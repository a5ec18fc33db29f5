"""CUDA tensors on their way through host memory. Each such copy has ended when its call returns."""

from typing import Any

import numpy as np
import torch

from rankmesh.buffers import cuda
from rankmesh.buffers.dtypes import Array
from rankmesh.buffers.tensors import array_of, dtype_of, tensor_of
from rankmesh.errors import UnsupportedError

# Torch's current device is per thread, and so would be device 0 in the program's other threads.
joined_device: Any = None


def overwrite(target: Any, source: Any) -> None:
    # Inference mode is per thread too, and only within it may its tensors be written.
    with torch.inference_mode(target.is_inference()):
        target.copy_(source)


def copy_on(device: Any, tensor: Any, dtype: Any = None) -> Any:
    """Contiguous, and in memory of its own."""
    made = cuda.empty(tensor.shape, dtype or tensor.dtype, device)
    made.copy_(tensor)
    return made


def download(tensor: Any) -> Array:
    host = cuda.pinned(tensor.shape, tensor.dtype)
    host.copy_(tensor)
    return array_of(host)


def upload(array: Array, like: Any) -> Any:
    """On `like`'s device, or this rank's. A rank with no GPU gets a CPU tensor."""
    device = (joined_device or cuda.current_device()) if like is None else like.device
    return tensor_of(array) if device is None else copy_on(device, tensor_of(array))


def hand_over(tensor: Any, like: Any) -> Any:
    """A result that an engine has made on a stream of its own."""
    cuda.adopt(tensor)
    return tensor if like is None or like.device == tensor.device else copy_on(like.device, tensor)


class HostCopy:
    """A call's CUDA tensor, and the pinned memory, if any, that the engine uses in its place."""

    def __init__(self, tensor: Any) -> None:
        if cuda.is_capturing(tensor.device):  # A replay would skip all that the host does.
            raise UnsupportedError("a call cannot be captured in a CUDA graph")
        self.tensor = tensor
        self.ready = cuda.mark(tensor.device)  # Other threads and streams may do the rest.
        self._host: Any = None

    def meta_array(self) -> Array:
        """Has the tensor's shape and dtype, and takes no memory."""
        return np.broadcast_to(np.zeros((), dtype_of(self.tensor)), tuple(self.tensor.shape))

    def layout(self) -> Array:
        """Has the tensor's strides too, and must never be read."""
        meta_array = self.meta_array()
        strides = [stride * meta_array.itemsize for stride in self.tensor.stride()]
        bare = meta_array.view(f"V{meta_array.itemsize}")
        return np.lib.stride_tricks.as_strided(bare, strides=strides, writeable=False)

    def read(self) -> Array:
        array = self.reserve()
        cuda.follow(self.ready, self.tensor.device)
        self._host.copy_(self.tensor)
        return array

    def reserve(self) -> Array:
        self._host = cuda.pinned(self.tensor.shape, self.tensor.dtype)
        return array_of(self._host)

    def write_back(self, part: Any = ...) -> None:
        """Does nothing if the engine has written to the tensor itself."""
        if self._host is not None:
            cuda.follow(self.ready, self.tensor.device)
            overwrite(self.tensor[part], self._host[part])
