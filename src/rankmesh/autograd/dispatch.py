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
        return _apply_eagerly(function, x, comm, arguments)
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
    return as_scalar_like(x, y) if y.ndim == 0 else y, call.rule


def as_scalar_like(x: Any, y: Any) -> Any:
    """`y` has no axes, and becomes a number if `x` is one."""
    if isinstance(x, np.generic):
        return y[()]
    return y.item() if isinstance(x, NUMBERS) else y


def _apply_eagerly(
    function: str, x: Any, comm: Communicator, arguments: tuple[Any, ...]
) -> tuple[Any, Rule]:
    """Puts the binding in its own place: an import statement costs more than a small collective."""
    from rankmesh.autograd.torch_eager import apply

    globals()["_apply_eagerly"] = apply
    return apply(function, x, comm, arguments)
