"""Starts a function that makes calls from JAX's C++ dispatcher.

JAX starts any function with an effect from Python, because of the effect's token. That resolves
each argument's sharding and layout anew every time. But to the executable a token is only one more
argument and result. So such a function gets a second dispatcher, which is given the token by hand.
"""

from __future__ import annotations

import weakref
from typing import Any

import jax
import numpy as np
from jax._src import pjit
from jax._src.dispatch import needs_check_special, runtime_tokens
from jax._src.interpreters import pxla
from jax._src.lib import _jax
from jax._src.sharding_impls import physical_sharding
from jax._src.tree_util import dispatch_registry
from jax._src.util import weakref_lru_cache

from rankmesh.comm.jit.dispatch import EFFECT, run_to_end

_call_from_python = pjit._pjit_call_impl_python
_ONLY_OURS = {EFFECT}


class _Function:
    """A jaxpr with its options. It has an executable for each placement of its arguments."""

    def __init__(self, jaxpr: Any, **options: Any) -> None:
        self._jaxpr, self._options = weakref.ref(jaxpr), options  # JAX drops this with the jaxpr.
        self._calls: dict[int, object] = {}  # The dispatcher would not keep them alive.
        self._dispatcher: Any = None
        self._extras: list[Any] = []

    def call(self, arguments: tuple[Any, ...]) -> Any:
        """The results, then the executable and whatever else JAX's Python gives with them."""
        if self._dispatcher:
            return run_to_end(self._start, arguments, self._calls.values()), *self._extras
        results, *self._extras = self._call_from_python(arguments)
        if _needs_no_python(*self._extras):
            with jax.default_device(self._extras[0].xla_executable.local_devices()[0]):
                self._token = jax.device_put(np.zeros(0, bool))
            self._dispatcher = _jax.pjit(
                *(self._options["name"], None, self._on_miss, [], []),
                *(pxla.JitGlobalCppCacheKeys(), dispatch_registry, pxla.cc_shard_arg),
            )
        return results, *self._extras

    def _call_from_python(self, arguments: tuple[Any, ...]) -> Any:
        return _call_from_python(*arguments, jaxpr=self._jaxpr(), **self._options)

    def _start(self, *arguments: Any) -> Any:
        runtime_tokens.current_tokens[EFFECT], *results = self._dispatcher(self._token, *arguments)
        return results

    def _on_miss(self, token: Any, *arguments: Any) -> tuple[list[Any], Any, bool]:
        results, compiled, *_ = self._call_from_python(arguments)
        self._calls |= {id(each): each for each in compiled.unsafe_call.keepalive}
        results = [token, *results]
        return results, _describe(compiled, len(arguments), results), False


_function_of = weakref_lru_cache(_Function)


def _needs_no_python(compiled: Any, profiler: Any, constants: Any = ()) -> bool:
    return not (compiled.unsafe_call.has_host_callbacks or profiler or constants)


def _describe(compiled: Any, count: int, results: list[Any]) -> Any:
    """What the dispatcher keeps about an executable. The token is the first of each list."""
    arrays, tree = dispatch_registry.flatten(results, None)  # A random key becomes its data.
    if not all(type(each) is type(arrays[0]) for each in arrays):
        return None
    device = jax.sharding.SingleDeviceSharding(compiled.xla_executable.local_devices()[0])
    kept = compiled._kept_var_idx
    shardings = [
        physical_sharding(aval, each)
        if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended)
        else each
        for aval, each in zip(compiled.in_avals, compiled._in_shardings, strict=True)
    ]
    known = {
        "xla_executable": compiled.xla_executable,
        "out_pytree_def": tree,
        "in_shardings": [device, *shardings],
        "out_shardings": [device, *(each.sharding for each in arrays[1:])],
        "out_avals": [each.aval for each in arrays],
        "out_committed": [each._committed for each in arrays],
        "kept_var_bitvec": [True, *(index in kept for index in range(count))],
        "in_device_local_layouts": [None, *compiled._dispatch_in_layouts],
        "const_args": [],
    }
    kind = pxla.MeshExecutableFastpathData
    return kind(*(known[field] for field in kind._fields))  # JAX 0.7.0 has no `const_args`.


def _call(*arguments: Any, jaxpr: Any, **options: Any) -> Any:
    if jaxpr.effects != _ONLY_OURS or needs_check_special():
        return _call_from_python(*arguments, jaxpr=jaxpr, **options)
    return _function_of(jaxpr, **options).call(arguments)


def use_fast_path() -> None:
    vars(pjit)["_pjit_call_impl_python"] = _call
