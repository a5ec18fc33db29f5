"""Torch tensors as NumPy arrays, and back. Torch is imported only once there is a tensor."""

from __future__ import annotations

from functools import cache
from typing import Any

from rankmesh._native import set_torch, view_tensor
from rankmesh.buffers.compiler import hide_from_compiler
from rankmesh.buffers.dtypes import Array, DType, dtype_named
from rankmesh.errors import UnsupportedError


@cache
def load_torch() -> Any:
    """From then on, native code reads and makes plain tensors itself."""
    import torch

    set_torch(torch)
    hide_from_compiler()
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
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        raise TypeError(f"{argument} is inside a transform of torch.func, and has no plain memory")
    if tensor._is_zerotensor() and not writing:
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if tensor.numel() and (tensor._is_zerotensor() or not tensor.untyped_storage().nbytes()):
        raise ValueError(f"{argument} has shape {list(tensor.shape)}, and its memory is freed")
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
    if tensor.is_floating_point() and tensor.element_size() == 1:  # Torch 2.9 exports no float8.
        return array_of(tensor.view(load_torch().uint8)).view(dtype_of(tensor))
    from rankmesh.buffers.dlpack import view_of_exporter

    return view_of_exporter(tensor, "the tensor")


def tensor_of(array: Array) -> Any:
    torch = load_torch()
    if array.dtype.type.__module__ == "numpy":
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(torch_dtype(array.dtype))
