"""The binding for JAX: one linear primitive, which carries out any rule.

It has the ordered effect of the plain calls, and lowers to their primitive. A derivative takes its
forward call's number as a second operand, since that is known only when the function runs.
"""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from rankmesh._native import Family, find_site, skip_frames_under
from rankmesh.autograd.calls import Call, make_rule
from rankmesh.autograd.rules import LOCAL, Rule, adjoint, assuming_like_ranks, result_shape
from rankmesh.autograd.serials import compare, latest_number, lineage, take_number
from rankmesh.autograd.sites import caller_at
from rankmesh.buffers.dtypes import encode_dtype
from rankmesh.buffers.jax_arrays import jax_array_of
from rankmesh.comm.communicator import Communicator
from rankmesh.comm.jit.detection import is_tracing, needing_private_names
from rankmesh.comm.jit.traced_call import Spec, TracedCall
from rankmesh.diagnostics.derivatives import Serial

with needing_private_names():
    from rankmesh.autograd.jax_effects import keep_unused_derivatives
    from rankmesh.comm.jit.dispatch import EFFECT
    from rankmesh.comm.jit.primitive import call_p

skip_frames_under(os.fsencode(os.path.dirname(jax.__file__) + os.sep))

_PACKED = re.compile(r"u?int[124]|float[46]_.*")
_NUMBER = jax.ShapeDtypeStruct((2,), np.int32)

linear_p = Primitive("rankmesh_autograd")


def apply(
    function: str, x: Any, comm: Communicator, arguments: tuple[Any, ...]
) -> tuple[Any, Rule]:
    call = Call(comm, make_rule(function, x.shape, comm, arguments))
    if call.rule.mean and not jnp.issubdtype(x.dtype, jnp.inexact):
        x = x.astype(float)
    if not (isinstance(x, jax.core.Tracer) or is_tracing()):
        return _evaluate(x, call=call), call.rule
    call.site = find_site()
    return linear_p.bind(x, call=call), call.rule


@dataclass(frozen=True, eq=False, repr=False)
class _Step(TracedCall):
    """Runs `method(x, out)` in Python, in order with the plain calls."""

    def __repr__(self) -> str:
        return f"autograd({self.comm.name!r})"

    @property
    def family(self) -> Family:
        return Family.arrays

    def make_plan(self) -> None:
        return None

    def perform(self, x: Any, out: Any) -> None:
        self.method(x, out)


def _spec_of(x: Any) -> Spec | None:
    if x is None:
        return None
    dtype = np.dtype(x.dtype)
    if _PACKED.fullmatch(dtype.name):
        raise TypeError(f"x has dtype {dtype}, which XLA packs; use one of whole bytes")
    encode_dtype(dtype)  # Native code cannot read an array until it has met a dtype.
    return Spec(x.shape, dtype)


def _bind_step(
    call: Call, method: Callable[[Any, Any], object], x: Any = None, out: Any = None
) -> Any:
    assert call.site
    step = _Step(call.comm, method, _spec_of(x), _spec_of(out), {}, call.site)
    results = call_p.bind(*([] if x is None else [x]), call=step)
    return None if out is None else results[0]


def _agree(call: Call, number: Any) -> None:
    assert call.serial
    collectives, since = number.tolist()
    compare(call.comm, Serial(collectives, since, call.serial.function, call.serial.derivation))


def _evaluate(x: Any, *numbers: Any, call: Call) -> Any:
    """Outside `jit`, where the call can find out the other ranks' lengths."""
    is_local = call.rule.name in LOCAL

    def run() -> Any:
        if is_local:
            return call.move(jnp.asarray(x), jnp)
        if numbers:
            _agree(call, numbers[0])
        array = jnp.asarray(x)
        return jax_array_of(call.move(np.asarray(array), np), array)

    y = caller_at(call.site)(run) if call.site else run()
    if not (numbers and is_local):
        take_number(call.comm, call.rule)
    return y


def _abstract_evaluate(x: Any, *_: Any, call: Call) -> tuple[Any, set[object]]:
    """A local rule has the effect too, or JAX might drop it before its backward is known."""
    comm = call.comm
    call.rule = assuming_like_ranks(call.rule, x.shape, comm.rank, comm.size)
    return jax.core.ShapedArray(result_shape(call.rule, x.shape, comm.rank), x.dtype), {EFFECT}


def _stage(x: Any, *numbers: Any, call: Call) -> Any:
    """What `_evaluate` does, as steps of a compiled function."""
    comm, rule = call.comm, call.rule
    if rule.name in LOCAL:
        if not numbers:
            _bind_step(call, lambda *_: take_number(comm, rule))
        return call.move(x, jnp)
    if numbers:
        _bind_step(call, lambda number, _: _agree(call, number), numbers[0])

    def move(array: Any, out: Any) -> None:
        call.move(array, np, out)
        take_number(comm, rule)

    result = jax.ShapeDtypeStruct(result_shape(rule, x.shape, comm.rank), x.dtype)
    return _bind_step(call, move, x, result)


def _derive(call: Call, rule: Rule, is_tangent: bool) -> Call:
    """The serial's first two fields are left to the operand."""
    serial = call.serial or Serial(0, 0, *lineage(call.rule))
    if not is_tangent and call.serial and serial.derivation % 2:
        serial = serial._replace(derivation=serial.derivation // 2)  # It takes the tangent's place.
    return Call(call.comm, rule, call.site, serial.derived(is_tangent))


def _jvp(primals: Any, tangents: Any, *, call: Call) -> tuple[Any, Any]:
    def read_number(_: None, out: Any) -> None:
        out[...] = latest_number(call.comm)

    y = linear_p.bind(*primals, call=call)
    if type(tangents[0]) is ad.Zero:
        return y, ad.Zero(jax.typeof(y).to_tangent_aval())
    number = primals[1] if len(primals) > 1 else _bind_step(call, read_number, out=_NUMBER)
    return y, linear_p.bind(tangents[0], number, call=_derive(call, call.rule, is_tangent=True))


def _transpose(cotangent: Any, _: Any, *numbers: Any, call: Call) -> list[Any]:
    # The other ranks' cotangents may not be zero. Under `linear_transpose` no forward call has run.
    cotangent = ad.instantiate_zeros(cotangent)
    number = numbers[0] if numbers else jnp.zeros_like(_NUMBER)
    backward = _derive(call, adjoint(call.rule), is_tangent=False)
    return [linear_p.bind(cotangent, number, call=backward), *[None] * len(numbers)]


def _batch(operands: Any, axes: Any, *, call: Call) -> tuple[Any, int | None]:
    """Rules count axes from the front, so a batch at the back changes none."""
    x, *numbers = operands
    if numbers and axes[1] is not None:  # `vmap` copies the residuals that it returns.
        numbers = [jnp.max(numbers[0], axes[1], initial=0)]
    if axes[0] is None:
        return linear_p.bind(x, *numbers, call=call), axes[0]
    return linear_p.bind(jnp.moveaxis(x, axes[0], -1), *numbers, call=call), x.ndim - 1


keep_unused_derivatives()
linear_p.def_impl(_evaluate)
linear_p.def_effectful_abstract_eval(_abstract_evaluate)
ad.primitive_jvps[linear_p] = _jvp
ad.primitive_transposes[linear_p] = _transpose
batching.primitive_batchers[linear_p] = _batch
mlir.register_lowering(linear_p, mlir.lower_fun(_stage, multiple_results=False))
