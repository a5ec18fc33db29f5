"""Whether JAX is tracing a call. Native code asks only once a program has imported JAX."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from rankmesh.diagnostics.user_warnings import warn_caller
from rankmesh.errors import UnsupportedError

_OLDEST_JAX = (0, 7)
_METHODS = {
    *("barrier", "broadcast", "all_reduce", "reduce", "scan", "reduce_scatter", "all_gather"),
    *("gather", "scatter", "all_to_all", "send", "recv", "sendrecv", "isend", "irecv"),
}


def belongs_to_jax(x: object) -> bool:
    jax = sys.modules["jax"]
    return isinstance(x, jax.Array | jax.core.Tracer | jax.ShapeDtypeStruct)


@functools.cache
def _traces() -> tuple[Callable[[tuple[()]], object], object]:
    """What gives the current trace, and the one under which nothing is traced."""
    import jax.extend.core

    if jax.__version_info__ < _OLDEST_JAX:
        return lambda _: None, None
    find = getattr(jax.extend.core, "find_top_trace", None) or vars(jax.core)["find_top_trace"]
    with jax.core.eval_context():
        return find, find(())


def is_tracing() -> bool:
    find, eager = _traces()
    return find(()) is not eager


def warn_if_tracing() -> None:
    """For a call that was given no JAX array, and receives one."""
    if "jax" in sys.modules and is_tracing():
        warn_caller(
            "this call runs now, while JAX traces the function, and a compiled function would keep "
            "its result as a constant; to receive on every run, pass a JAX array or a "
            "jax.ShapeDtypeStruct as `out`"
        )


def trace_state() -> object:
    """Something whose `value` changes when tracing begins, to spare a barrier `is_tracing`."""
    for name in ("jax._src.core", "jax._src.config"):
        if hasattr(state := getattr(sys.modules.get(name), "trace_state", None), "value"):
            return state
    return _EverChanging()


class _EverChanging:
    value = property(lambda _: object())


def traced_form(validator: Callable[..., object], array: object) -> Callable[..., Any] | None:
    """What to call in place of the method, if anything. `array` is its `x`, or else its `out`."""
    jax = sys.modules["jax"]
    if not isinstance(array, jax.core.Tracer | jax.ShapeDtypeStruct) and not is_tracing():
        is_both = validator.__name__ == "sendrecv"
        return functools.partial(_sendrecv_by_shape, validator) if is_both else None
    if validator.__name__ not in _METHODS:
        return None
    if array is None and sys._getframe(1).f_globals.get("__name__", "").startswith("rankmesh."):
        return None  # A barrier that is a step of one of our own calls.
    if jax.__version_info__ < _OLDEST_JAX:
        raise UnsupportedError(f"a traced call needs JAX 0.7 or later, not {jax.__version__}")
    try:
        from rankmesh.comm.jit.tracing import trace
    except (ImportError, AttributeError) as error:
        raise UnsupportedError(
            f"rankmesh cannot keep traced calls in order on JAX {jax.__version__}: {error}"
        ) from error
    return functools.partial(trace, validator)


def _sendrecv_by_shape(validator: Callable[..., object], /, *positional: Any, **named: Any) -> Any:
    """Outside `jit`, its `out` too may only give a shape."""
    out = named.get("out")
    traced = isinstance(out, sys.modules["jax"].ShapeDtypeStruct) and traced_form(validator, out)
    return traced(*positional, **named) if traced else NotImplemented
