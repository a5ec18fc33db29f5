"""Whether JAX is tracing a call. Native code asks only once a program has imported JAX."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rankmesh.diagnostics.user_warnings import warn_caller
from rankmesh.errors import UnsupportedError

_OLDEST_JAX = (0, 7)
_METHODS = {
    *("barrier", "broadcast", "all_reduce", "reduce", "scan", "reduce_scatter", "all_gather"),
    *("gather", "scatter", "all_to_all", "send", "recv", "sendrecv", "isend", "irecv"),
}
_RUNS_NOW = (
    "this call has no traced array, so it runs once, while JAX traces the function, and a compiled "
    "function would keep its result as a constant"
)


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


def is_tracer(x: object) -> bool:
    jax = sys.modules.get("jax")
    return bool(jax and isinstance(x, jax.core.Tracer))


def is_tracing() -> bool:
    if not sys.modules.get("jax"):
        return False
    find, eager = _traces()
    return find(()) is not eager


def _is_staging() -> bool:
    """Whether Python runs once for many executions: under `jit` or `scan`, but not `grad` alone."""
    if not is_tracing():
        return False
    jax = sys.modules["jax"]
    return isinstance(jax.lax.neg(0), jax.core.Tracer)


def warn_if_tracing() -> None:
    """For a call that was given no JAX array, and receives one."""
    if _is_staging():
        warn_caller(
            f"{_RUNS_NOW}; to receive on every run, pass a JAX array or a jax.ShapeDtypeStruct as "
            "`out`"
        )


def trace_state() -> object:
    """Something whose `value` changes when tracing begins, to spare a barrier `is_tracing`."""
    _traces()  # On JAX 0.7 its first call changes the value.
    for name in ("jax._src.core", "jax._src.config"):
        if hasattr(state := getattr(sys.modules.get(name), "trace_state", None), "value"):
            return state
    return _EverChanging()


class _EverChanging:
    value = property(lambda _: object())


def traced_form(validator: Callable[..., object], array: object) -> Callable[..., Any] | None:
    """What to call in place of the method, if anything. `array` is its `x`, or else its `out`."""
    jax, name = sys.modules["jax"], validator.__name__
    if name not in _METHODS:
        return None
    if array is None:  # A barrier, which may be a step of one of our own calls.
        is_ours = sys._getframe(1).f_globals.get("__name__", "").startswith("rankmesh.")
        return None if is_ours or not _is_staging() else _traced(validator)
    if isinstance(array, jax.core.Tracer | jax.ShapeDtypeStruct):
        return _traced(validator)
    if name == "sendrecv" or is_tracing():
        return functools.partial(_on_concrete_array, validator)
    return None


def _traced(validator: Callable[..., object]) -> Callable[..., Any]:
    jax = sys.modules["jax"]
    if jax.__version_info__ < _OLDEST_JAX:
        raise UnsupportedError(f"a traced call needs JAX 0.7 or later, not {jax.__version__}")
    with needing_private_names():
        from rankmesh.comm.jit.tracing import trace
    return functools.partial(trace, validator)


@contextmanager
def needing_private_names() -> Iterator[None]:
    """Around the import of a module that uses JAX's."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        version = sys.modules["jax"].__version__
        raise UnsupportedError(
            f"rankmesh cannot keep traced calls in order on JAX {version}: {error}"
        ) from error


def _on_concrete_array(validator: Callable[..., object], /, *positional: Any, **named: Any) -> Any:
    """Such a call runs now, unless its `out` stands for a shape."""
    out = named.get("out")
    if isinstance(out, sys.modules["jax"].ShapeDtypeStruct) or (
        belongs_to_jax(out) and is_tracing()
    ):
        return _traced(validator)(*positional, **named)
    if _is_staging():
        warn_caller(f"{_RUNS_NOW}; to make it on every run, pass jax.numpy.copy(x)")
    return NotImplemented
