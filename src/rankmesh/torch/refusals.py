"""Refusing a call of torch.distributed as Gloo does: with a RuntimeError, and also in a trace."""

import torch

from rankmesh import errors

is_tracing = torch._C._is_tracing
count_modes = torch._C._len_torch_dispatch_stack
_MAKE_FX = torch._C._TorchDispatchModeKey.PROXY


class ArgumentError(ValueError, RuntimeError):
    pass


class ArgumentTypeError(TypeError, RuntimeError):
    pass


def as_runtime_error(error: TypeError | ValueError) -> Exception:
    kind = ArgumentTypeError if isinstance(error, TypeError) else ArgumentError
    return kind(*error.args).with_traceback(error.__traceback__)


def refuse_tracing() -> None:
    """A tracer sees only torch's operators, and would record the program without this call."""
    if is_tracing() or (count_modes() and torch._C._get_dispatch_mode(_MAKE_FX)):
        raise errors.UnsupportedError(
            "torch.jit.trace and make_fx cannot record this call, and the trace would leave it "
            "out; use torch.compile, or under make_fx a functional collective"
        )
