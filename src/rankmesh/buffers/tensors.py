"""Torch tensors as NumPy arrays, and back. Torch is imported only once there is a tensor."""

import sys
from typing import Any

import numpy as np

from rankmesh._native import set_tensor_hook, view_tensor
from rankmesh.buffers.dtypes import Array, DType, dtype_named
from rankmesh.errors import UnsupportedError


def plain_tensor(tensor: Any, argument: str, writing: bool) -> Any:
    """Checked and detached, with its values in its memory."""
    import torch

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


def plain_view(x: Any, writing: bool = False) -> Array | None:
    """Over a tensor's memory if that is all there is to it, as is usual, and otherwise None."""
    torch = sys.modules.get("torch")
    if not torch or type(x) not in (torch.Tensor, torch.nn.Parameter) or x.is_neg() or x.is_conj():
        return None
    array = view_tensor(x)
    if writing and array is not None:
        torch._C._increment_version((x,))
    return array


set_tensor_hook(plain_view)


def dtype_of(tensor: Any) -> DType:
    return dtype_named(str(tensor.dtype).removeprefix("torch."))


def torch_dtype(dtype: DType) -> Any:
    import torch

    return getattr(torch, dtype.name)


def array_of(tensor: Any) -> Array:
    # DLPack, because `numpy()` would leave the tensor's storage unable to be resized.
    if (array := view_tensor(tensor)) is not None:
        return array
    dtype = dtype_of(tensor)
    if dtype.type.__module__ == "numpy":
        return np.from_dlpack(tensor)
    return np.from_dlpack(tensor.view(torch_dtype(np.dtype(f"i{dtype.itemsize}")))).view(dtype)


def tensor_of(array: Array) -> Any:
    import torch

    if array.dtype.type.__module__ == "numpy":
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(torch_dtype(array.dtype))
