"""The carried error as plain data for a checkpoint, and back."""

from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import numpy as np

from rankmesh.buffers.array_kinds import ArrayKind, array_kind_of, view_of
from rankmesh.buffers.buffer import describe_array
from rankmesh.buffers.dtypes import Array
from rankmesh.buffers.tensors import tensor_of
from rankmesh.geometry import integer
from rankmesh.gradients.buckets import GradientSpecs, carry_dtype
from rankmesh.gradients.compression import Compression, applies_to, is_real_float
from rankmesh.gradients.trees import Name, plain_name

VERSION = 1
TENSORS = (ArrayKind.TORCH, ArrayKind.CUDA)
_MOST_STEPS = 2**62


class State(NamedTuple):
    steps: int
    carried: dict[Name, Array]
    tensors: set[Name]  # The entries that were torch tensors.


def write_state(
    steps: int, carried: Mapping[Name, Array], tensors: Container[Name]
) -> dict[str, Any]:
    """A tensor's error is a tensor, since by default `torch.load` refuses NumPy's arrays."""
    copies = {
        name: tensor_of(error.copy()) if name in tensors else error.copy()
        for name, error in carried.items()
    }
    return {"version": VERSION, "steps": steps, "carried": copies}


def read_state(state: object) -> State:
    """Checked, and in memory of its own."""
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict from state_dict(), not {type(state).__name__}")
    if state.get("version", VERSION) != VERSION:
        raise ValueError(
            f"state has format version {state['version']!r}, and this rankmesh reads {VERSION}"
        )
    for key in ("version", "steps", "carried"):
        if key not in state:
            raise ValueError(f"state has no {key!r}, and must be a dict from state_dict()")
    steps = integer("state['steps']", state["steps"])
    if not 0 <= steps < _MOST_STEPS:
        raise ValueError(f"state['steps'] must be from 0 to 2**62 - 1, not {steps}")
    if not isinstance(entries := state["carried"], Mapping):
        raise TypeError(f"state['carried'] must be a dict, not {type(entries).__name__}")
    carried = {plain_name(name): _read_error(name, error) for name, error in entries.items()}
    return State(
        steps, carried, {name for name in carried if array_kind_of(entries[name]) in TENSORS}
    )


def _read_error(name: object, error: object) -> Array:
    what = f"the carried error of gradient {name!r}"
    array = view_of(error, array_kind_of(error), what)
    if not is_real_float(array.dtype):
        raise TypeError(f"{what} must hold real floats, and has dtype {array.dtype}")
    copy = array.astype(carry_dtype(array.dtype), order="C")
    if not np.isfinite(copy).all():
        raise ValueError(f"{what} holds inf or NaN, and must be finite")
    return copy


def find_unusable(
    carried: Mapping[Name, Array], specs: GradientSpecs, compression: Compression
) -> ValueError | None:
    for name, error in carried.items():
        spec = specs.get(name)
        if spec is None:
            problem = "no gradient has that name"
        elif spec.shape != error.shape:
            problem = f"that gradient is {spec}"
        elif not applies_to(spec.dtype, compression):
            problem = f"compression={compression!r} carries nothing for {spec.dtype}"
        else:
            continue
        return ValueError(
            f"the state carries {describe_array(error.dtype, error.shape)} for gradient {name!r}, "
            f"but {problem}; load it without that entry of state['carried']"
        )
    return None
