"""The tensors of one call as NumPy arrays, and what must follow once those have been filled."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from rankmesh._native import view_plain_tensor
from rankmesh.buffers.dtypes import Array
from rankmesh.buffers.tensors import array_of, plain_tensor

Shape = tuple[int, ...]


class Operands:
    """Unlike a communicator's `out`, a tensor that torch.distributed fills keeps its version."""

    __slots__ = ("_outlives_call", "finishers")

    def __init__(self, outlives_call: bool) -> None:
        self._outlives_call = outlives_call
        self.finishers: list[Callable[[], object]] = []

    def array(self, tensor: Any, *, written: bool = False) -> Array:
        """Over the tensor's own memory if it can be, and otherwise a copy that is written back."""
        # An alias holds on to the memory even if the program gives the tensor other memory.
        alias = tensor.detach() if self._outlives_call else tensor
        if (array := view_plain_tensor(alias)) is not None:
            return array
        if hasattr(tensor, "trigger_wait"):  # The result of a functional collective.
            tensor = tensor.trigger_wait()
        on_host = plain_tensor(tensor, "the tensor", writing=False).cpu()
        if on_host.numel() and not on_host.untyped_storage().nbytes():
            raise ValueError(f"the tensor has shape {list(tensor.shape)}, and its memory is freed")
        if written and on_host.data_ptr() != tensor.data_ptr():
            self.finishers.append(lambda: overwrite(tensor, on_host))
        return array_of(on_host)

    def output(self, tensor: Any, shape: Shape) -> Array:
        """In a shape with as many elements."""
        array = self.array(tensor, written=True)
        if array.flags.c_contiguous:
            return array.reshape(shape)
        scratch = np.empty(shape, array.dtype)
        self.finishers.insert(0, lambda: np.copyto(array, scratch.reshape(array.shape)))
        return scratch

    def arrays(self, tensors: Sequence[Any], *, written: bool = False) -> list[Array]:
        arrays = [self.array(tensor, written=written) for tensor in tensors]
        if len({array.dtype for array in arrays}) > 1:
            dtypes = ", ".join(str(array.dtype) for array in arrays)
            raise TypeError(f"the tensors of a list must have one dtype, and have {dtypes}")
        return arrays

    def spread(self, flat: Array, parts: Sequence[Array]) -> None:
        """Afterwards, `parts` get their runs of `flat`."""

        def copy() -> None:
            for part, stop in zip(parts, accumulate(each.size for each in parts), strict=True):
                part[...] = flat[stop - part.size : stop].reshape(part.shape)

        self.finishers.insert(0, copy)  # Ahead of writing the parts back.


def end_to_end(parts: Sequence[Array]) -> Array:
    return np.concatenate(parts, axis=None)


def overwrite(tensor: Any, values: Any) -> None:
    # Whichever thread finishes the call may be in another mode than the one that made the tensor.
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        (tensor if tensor.is_sparse else tensor.data).copy_(values)
