"""Refusing a call of torch.distributed as Gloo does: with a RuntimeError."""

import torch

is_tracing = torch._C._is_tracing
count_modes = torch._C._len_torch_dispatch_stack


class ArgumentError(ValueError, RuntimeError):
    pass


class ArgumentTypeError(TypeError, RuntimeError):
    pass


def as_runtime_error(error: TypeError | ValueError) -> Exception:
    kind = ArgumentTypeError if isinstance(error, TypeError) else ArgumentError
    return kind(*error.args).with_traceback(error.__traceback__)
