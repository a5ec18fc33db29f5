"""The effect that orders compiled calls, and how a function that has it is run.

JAX would return while such a function still runs. Later calls could then overtake its calls, and
its errors would turn up elsewhere, as JAX's own class. So the function is waited for. JAX has no
public way to order an effect or to see a function start, and all use of its private names is here.
"""

from __future__ import annotations

import functools
import threading
from contextlib import suppress
from typing import Any

import jax
from jax._src import effects
from jax._src.dispatch import runtime_tokens
from jax._src.interpreters.pxla import ExecuteReplicated

from rankmesh import _native
from rankmesh.diagnostics import compiled


class Communication(effects.Effect):
    def __repr__(self) -> str:
        return "rankmesh"


EFFECT = Communication()
_execute = ExecuteReplicated.__call__


def _wait() -> None:
    if token := runtime_tokens.current_tokens.get(EFFECT):
        token.block_until_ready()
        del runtime_tokens.current_tokens[EFFECT]


def _stop(thread: int, interruption: BaseException) -> None:
    """Fails the call that the function is in, or its next, and waits for that."""
    compiled.interruptions[thread] = interruption
    _native.forbid_gil_free_calls()
    with suppress(jax.errors.JaxRuntimeError):
        _wait()


def _run(executable: Any, arguments: tuple[Any, ...]) -> Any:
    thread = threading.get_ident()
    outer = compiled.running.get(thread)
    try:
        compiled.running[thread] = executable.keepalive
        results = _execute(executable, *arguments)
        _wait()
        return results
    except BaseException as error:
        failure = compiled.failures.get(thread)
        try:
            _stop(thread, error)
        finally:
            runtime_tokens.clear()  # They hold the error, and would fail every later function.
        if failure is None or not isinstance(error, jax.errors.JaxRuntimeError | ValueError):
            raise
    finally:
        compiled.failures.pop(thread, None)
        compiled.interruptions.pop(thread, None)
        if outer is None:
            compiled.running.pop(thread, None)
        else:
            compiled.running[thread] = outer
    raise failure


@functools.wraps(_execute)
def _execute_in_order(executable: Any, *arguments: Any) -> Any:
    if EFFECT not in executable.ordered_effects:
        return _execute(executable, *arguments)
    return _native.run_compiled(_run, (executable, arguments))


for allowed in (
    effects.ordered_effects,
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.remat_allowed_effects,
):
    allowed.add_type(Communication)
setattr(ExecuteReplicated, "__call__", _execute_in_order)  # noqa: B010
