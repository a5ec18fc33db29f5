"""Keeps torch.compile out of the backend."""

from types import FunctionType
from typing import TypeVar

import torch

T = TypeVar("T")

_frames = torch._C._dynamo.eval_frame
_SKIP_WITH_CALLEES = _frames._FrameExecStrategy(
    _frames._FrameAction.SKIP, _frames._FrameAction.SKIP
)


def never_traced(target: T) -> T:
    """For a function or a class that torch's C++ calls, perhaps from within a compiled function.

    Unlike `torch.compiler.disable`, it costs nothing per call, and does not import the compiler.
    """
    for function in vars(target).values() if isinstance(target, type) else [target]:
        if isinstance(function, FunctionType):
            _frames.set_code_exec_strategy(function.__code__, _SKIP_WITH_CALLEES)
    return target
