"""Torch tensors as NumPy arrays, and back. Torch is imported only once there is a tensor."""

from __future__ import annotations

from functools import cache
from typing import Any

from rankmesh._native import set_torch, view_tensor
from rankmesh.buffers.dtypes import Array, DType, dtype_named
from rankmesh.deferred import np
from rankmesh.errors import UnsupportedError


@cache
def load_torch() -> Any:
    """From then on, native code reads and makes plain tensors itself."""
    import torch

    set_torch(torch)
    return torch


def plain_tensor(tensor: Any, argument: str, writing: bool) -> Any:
    """Checked and detached, with its values in its memory."""
    torch = load_torch()
    if not (tensor.is_cpu or tensor.is_cuda):
        raise UnsupportedError(
            f"{argument} is on {tensor.device}, and every engine takes only CPU and CUDA tensors"
        )
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_wrapper or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise TypeError(
            f"{argument} must be a plain dense tensor, not a {type(tensor).__name__} "
            f"of layout {tensor.layout} and dtype {tensor.dtype}"
        )
    if writing:  # So that autograd refuses to use what it had saved of the old values.
        torch.autograd.graph.increment_version(tensor)
    tensor = tensor.detach()
    if tensor.is_conj() or tensor.is_neg():
        if writing:
            raise ValueError(f"{argument} is a lazily conjugated or negated view, and not writable")
        tensor = tensor.resolve_conj().resolve_neg()
    return tensor


def dtype_of(tensor: Any) -> DType:
    return dtype_named(str(tensor.dtype).removeprefix("torch."))


def torch_dtype(dtype: DType) -> Any:
    return getattr(load_torch(), dtype.name)


def array_of(tensor: Any) -> Array:
    # DLPack, because `numpy()` would leave the tensor's storage unable to be resized.
    if (array := view_tensor(tensor)) is not None:
        return array
    dtype = dtype_of(tensor)
    if dtype.type.__module__ == "numpy":
        return np.from_dlpack(tensor)
    return np.from_dlpack(tensor.view(torch_dtype(np.dtype(f"i{dtype.itemsize}")))).view(dtype)


def tensor_of(array: Array) -> Any:
    torch = load_torch()
    if array.dtype.type.__module__ == "numpy":
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(torch_dtype(array.dtype))
