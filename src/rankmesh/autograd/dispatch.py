"""Chooses the binding for an array. A program that has the array has imported its library."""

import sys
from typing import Any

import numpy as np

from rankmesh.autograd.calls import Call, make_rule, refuse
from rankmesh.autograd.rules import Rule
from rankmesh.comm.communicator import Communicator

NUMBERS = (int, float, complex)


def dispatch(function: str, x: Any, comm: Communicator, *arguments: object) -> tuple[Any, Rule]:
    """The result, and the rule that gave it."""
    if not isinstance(comm, Communicator):
        raise TypeError(
            f"comm must be a Communicator, and comes after x; got {type(comm).__name__}"
        )
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(x, torch.Tensor):
        if torch.compiler.is_compiling():
            import rankmesh.autograd.torch_compiled as torch_compiled

            return torch_compiled.apply(function, x, comm, arguments)
        import rankmesh.autograd.torch_eager as torch_eager

        return torch_eager.apply(function, x, comm, arguments)
    if (jax := sys.modules.get("jax")) and isinstance(x, jax.Array):
        import rankmesh.autograd.jax_primitive as jax_primitive

        return jax_primitive.apply(function, x, comm, arguments)
    if not isinstance(x, (np.ndarray, np.generic, *NUMBERS)):
        # A container of tensors would pass through some calls, and lose its gradients.
        error = TypeError(f"x must be one array on every rank, not {type(x).__name__}")
        refuse(function, comm, error)
        raise error
    array = np.asanyarray(x)
    call = Call(comm, make_rule(function, array.shape, comm, arguments))
    y = call.run(array, np)
    if array is not x and y.ndim == 0:
        y = y[()] if isinstance(x, np.generic) else y.item()
    return y, call.rule
