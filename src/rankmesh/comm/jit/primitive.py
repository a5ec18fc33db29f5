"""The one JAX primitive behind every traced call, and its rules."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from jax._src.core import abstract_token
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from rankmesh import _native
from rankmesh.buffers.jax_arrays import jax_array_of
from rankmesh.comm.jit.dispatch import EFFECT, register_effect
from rankmesh.comm.jit.traced_call import TracedCall

_TARGET = "rankmesh_call"

# It has an operand unless the call names no array. One that is not sent still shows `vmap` that
# the call is batched.
call_p = Primitive("rankmesh")
call_p.multiple_results = True


def _evaluate(*operands: Any, call: TracedCall) -> list[Any]:
    """Under `grad` or `vmap` alone, nothing is compiled."""
    x = jax.numpy.asarray(operands[0]) if call.x else None
    out = np.empty(*call.out) if call.out else None
    call.perform(x, out)
    return [] if out is None else [jax_array_of(out, x)]


def _abstract_evaluate(*_: Any, call: TracedCall) -> tuple[list[Any], set[object]]:
    return [jax.core.ShapedArray(*call.out)] if call.out else [], {EFFECT}


def _detach(primals: Any, _: Any, *, call: TracedCall) -> tuple[list[Any], list[Any]]:
    results = call_p.bind(*primals, call=call)
    return results, [ad.Zero(jax.typeof(each).to_tangent_aval()) for each in results]


def _batch(operands: Any, axes: Any, *, call: TracedCall) -> tuple[list[Any], list[int]]:
    x = jax.numpy.moveaxis(operands[0], axes[0], 0)
    results = call_p.bind(x, call=call.batched(len(x)))
    return results, [0] * len(results)


def _lower(context: Any, *operands: Any, call: TracedCall) -> list[Any]:
    """native/xla/handler.cpp has the order of the arguments."""
    compiled = call.compile()
    context.module_context.add_keepalive(compiled)
    context.module_context.add_keepalive(call)
    sent, token = int(bool(call.x)), abstract_token
    with_token = context.replace(
        avals_in=[*context.avals_in[:sent], token], avals_out=[*context.avals_out, token]
    )
    aliases = {0: 0} if call.can_work_in_place else {}
    lower = jax.ffi.ffi_lowering(_TARGET, has_side_effect=True, operand_output_aliases=aliases)
    *results, after = lower(
        with_token, *operands[:sent], context.tokens_in.get(EFFECT), call=np.int64(compiled.number)
    )
    context.set_tokens_out(context.tokens_in.update_tokens(mlir.TokenSet({EFFECT: after})))
    return list(results)


register_effect()
if jax.__version_info__ < (0, 13):  # It only saves time, so it is not risked on an unknown release.
    from rankmesh.comm.jit.fast_path import use_fast_path

    use_fast_path()
if jax.__version_info__ < (0, 12):
    from rankmesh.comm.jit.hoisting import keep_calls_in_loops

    keep_calls_in_loops()
call_p.def_impl(_evaluate)
call_p.def_effectful_abstract_eval(_abstract_evaluate)
ad.primitive_jvps[call_p] = _detach
batching.primitive_batchers[call_p] = _batch
mlir.register_lowering(call_p, _lower, platform="cpu")
jax.ffi.register_ffi_target(_TARGET, _native.xla_handler(), platform="cpu")
