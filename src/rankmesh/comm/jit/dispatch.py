"""The effect that orders compiled calls, and how a function that has it is run.

JAX would return while such a function still runs. Later calls could then overtake its calls, and
its errors would turn up elsewhere, as JAX's own class. So the function is waited for. JAX has no
public way to order an effect or to see a function start, so this uses its private names.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import jax
from jax._src import effects
from jax._src.api_util import InternalFloatingPointError
from jax._src.dispatch import RuntimeTokenSet, runtime_tokens
from jax._src.interpreters.pxla import ExecuteReplicated

from rankmesh import _native
from rankmesh.comm.jit.signals import SignalLog
from rankmesh.diagnostics.compiled import Run, runs


class Communication(effects.Effect):  # type: ignore[misc]
    def __repr__(self) -> str:
        return "rankmesh"


Start = Callable[..., Any]

EFFECT = Communication()
_XLA_ERRORS = jax.errors.JaxRuntimeError, ValueError
_initialize = ExecuteReplicated.__init__
_execute = ExecuteReplicated.__call__
_token_input = RuntimeTokenSet.get_token_input
_ready_tokens: dict[tuple[Any, ...], Any] = {}  # By their devices.


def _ready_token_input(tokens: Any, effect: Any, devices: Any) -> Any:
    """The function before has finished, so one token serves all. JAX's own way takes far longer."""
    if effect is not EFFECT:
        return _token_input(tokens, effect, devices)
    key = tuple(devices)
    if key not in _ready_tokens:
        _ready_tokens[key] = _token_input(RuntimeTokenSet(), effect, devices)
    return _ready_tokens[key]


def _wait() -> None:
    if (token := runtime_tokens.current_tokens.get(EFFECT)) is not None:
        token.block_until_ready()
        del runtime_tokens.current_tokens[EFFECT]


def _start(run: Run, start: Start, arguments: tuple[Any, ...], has_callbacks: bool) -> Any:
    may_block = has_callbacks or not jax.config.read("jax_cpu_enable_async_dispatch")
    if not may_block or threading.current_thread() is not threading.main_thread():
        return start(*arguments)
    with SignalLog() as log:
        run.check_signals = log.raise_if_interrupted
        try:
            return start(*arguments)
        finally:
            run.check_signals = None


def _stop(run: Run, error: BaseException) -> None:
    """Fails the call that the function is in, or a later one, and waits for that."""
    run.interruption = error
    try:
        with suppress(*_XLA_ERRORS):
            _wait()
    finally:
        runtime_tokens.clear()  # They hold the error, and would fail later functions.


def _run(
    start: Start, arguments: tuple[Any, ...], calls: Collection[object], has_callbacks: bool
) -> Any:
    thread, run = threading.get_ident(), Run(calls)
    outer = runs.get(thread)  # A callback may start a function too.
    try:
        runs[thread] = run
        results = _start(run, start, arguments, has_callbacks)
        _wait()
        return results
    except BaseException as error:
        failure = run.failure
        _stop(run, error)
        # A cycle through a traceback would keep the arrays of a program that goes on.
        run.failure = run.interruption = None
        if failure is None or not isinstance(error, _XLA_ERRORS):
            raise
    finally:
        runs.pop(thread, None)
        if outer:
            runs[thread] = outer
    try:
        raise failure
    finally:
        del failure


def run_to_end(
    start: Start, arguments: tuple[Any, ...], calls: Collection[object], has_callbacks: bool = False
) -> Any:
    """`start` starts a function that has `calls`, and leaves its token in `runtime_tokens`."""
    return _native.run_compiled(_run, (start, arguments, calls, has_callbacks))


@functools.wraps(_execute)
def _execute_in_order(executable: Any, *arguments: Any) -> Any:
    if EFFECT not in executable.ordered_effects:
        return _execute(executable, *arguments)
    calls, has_callbacks = executable.keepalive, executable.has_host_callbacks
    try:
        return run_to_end(_execute, (executable, *arguments), calls, has_callbacks)
    except InternalFloatingPointError as error:
        raise FloatingPointError(
            f"invalid value ({error.ty}) encountered in {executable.name}. JAX would run it again "
            "to find the operation, which would repeat its calls on this rank alone; find it under "
            "jax.disable_jit() on all ranks"
        ) from None


def _initialize_for_python(executable: Any, *arguments: Any, **keywords: Any) -> None:
    """JAX would start one that was compiled ahead of time from C++, and leave out its token."""
    _initialize(executable, *arguments, **keywords)
    executable.has_unordered_effects |= EFFECT in executable.ordered_effects


def register_effect() -> None:
    for allowed in (
        effects.ordered_effects,
        effects.lowerable_effects,
        effects.control_flow_allowed_effects,
        effects.custom_derivatives_allowed_effects,
        effects.remat_allowed_effects,
    ):
        allowed.add_type(Communication)
    setattr(ExecuteReplicated, "__init__", _initialize_for_python)  # noqa: B010
    setattr(ExecuteReplicated, "__call__", _execute_in_order)  # noqa: B010
    setattr(RuntimeTokenSet, "get_token_input", _ready_token_input)  # noqa: B010
