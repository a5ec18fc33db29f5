"""Lets a function under torch.compile make calls, each of which ends a graph and runs as it is."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

_AUTOGRAD = os.path.join(os.path.dirname(os.path.dirname(__file__)), "autograd", "")


def hide_from_compiler() -> None:
    """Otherwise it would compile this package's functions too, and its NumPy code as PyTorch's."""
    if rules := sys.modules.get("torch._dynamo.trace_rules"):
        rules.add("rankmesh")
        # It follows a compiled function into this package, which puts its calls into the graph.
        rules.get_mod_inlinelist().add(_AUTOGRAD)


def bind_for_compiler(method: Any, instance: object, _: object = None) -> Any:
    """The compiler reads this as a native method's `__get__`. Python uses the native slot."""
    return method if instance is None else functools.partial(_call, method, instance)


def _call(method: Callable[..., Any], /, *arguments: object, **keywords: object) -> Any:
    return _uncompiled()(method, arguments, keywords)


vars(_call)["_torchdynamo_disable"] = True  # It is not to be inlined.


@functools.cache
def _uncompiled() -> Any:
    hide_from_compiler()
    disable = sys.modules["torch"].compiler.disable
    return disable(lambda method, arguments, keywords: method(*arguments, **keywords))
