"""From the arguments of a call that JAX is tracing to its traced result."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rankmesh import _native
from rankmesh._native import Kind, Op
from rankmesh.buffers.buffer import as_input
from rankmesh.comm.base import Base
from rankmesh.comm.jit.primitive import call_p
from rankmesh.comm.jit.shapes import shape_collective
from rankmesh.comm.jit.traced_call import MESSAGES, Spec, TracedCall
from rankmesh.core.arguments import ANY, tag_of
from rankmesh.core.plans import NOBODY, CollectivePlan, MessagePlan
from rankmesh.diagnostics.calls import Purpose

_native.skip_frames_under(os.fsencode(os.path.dirname(jax.__file__) + os.sep))
_signature = functools.cache(inspect.signature)

Validator = Callable[..., Any]


def trace(validator: Validator, comm: Base, /, *positional: Any, **named: Any) -> Any:
    """NotImplemented if the call is to run now after all."""
    bound = _signature(validator).bind(comm, *positional, **named)
    bound.apply_defaults()
    _, *rest = bound.arguments.items()
    keywords, name = dict(rest), validator.__name__
    x, out = keywords.pop("x", None), keywords.pop("out", None)
    is_async = keywords.pop("async_op", name in ("isend", "irecv"))
    is_traced = any(isinstance(each, jax.core.Tracer) for each in (x, out))
    if (is_async and not is_traced) or not (is_traced or _is_like_array(out) or out is None):
        return NotImplemented
    wants_counts = keywords.pop("return_counts", False)
    try:
        if is_async or keywords.pop("return_status", False):
            what = "a Request" if is_async else "a Status"
            raise TypeError(f"{name} cannot give {what} while JAX traces it; use the plain call")
        for key, value in keywords.items():
            if any(isinstance(each, jax.core.Tracer) for each in jax.tree.leaves(value)):
                raise TypeError(f"{key} must be known when JAX traces {name}, and is itself traced")
        if name in MESSAGES:
            sent, result = _shape_message(validator, comm, x, out, keywords)
        else:
            sent, result = _shape_collective(validator, comm, x, out, keywords)
    except (TypeError, ValueError) as error:
        if name in Kind.__members__:
            comm._refuse(Kind[name], Purpose.ARRAYS, error)
        raise
    if name in MESSAGES and not (sent or result):
        return None
    call = TracedCall(comm, getattr(type(comm), name), sent, result, keywords, _native.find_site())
    operands = [x] if sent else [each for each in (x, out) if isinstance(each, jax.core.Tracer)][:1]
    if sent and sent.shape != x.shape:
        operands = [jnp.reshape(x, sent.shape)]
    if not (results := call_p.bind(*operands, call=call)):
        return None
    return (results[0], list(keywords["recv_counts"])) if wants_counts else results[0]


def _is_like_array(x: object) -> bool:
    return isinstance(x, jax.Array | jax.core.Tracer | jax.ShapeDtypeStruct)


def _spec(comm: Base, x: Any, argument: str) -> Spec | None:
    if x is None:
        return None
    if not _is_like_array(x):
        raise TypeError(
            f"{argument} must be a JAX array while JAX traces the call, not {type(x).__name__}"
        )
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended):
        raise TypeError(f"{argument} has dtype {x.dtype}; for keys, pass jax.random.key_data")
    spec = Spec(tuple(x.shape), np.dtype(jax.dtypes.canonicalize_dtype(x.dtype)))
    if spec.dtype.name.startswith(("int2", "uint2", "int4", "uint4", "float4_", "float6_")):
        raise TypeError(f"{argument} has dtype {x.dtype}, which XLA packs; use one of whole bytes")
    as_input(spec.stand_in(), comm._engine.settings.max_message_bytes, argument)
    return spec


def _check_data(x: object) -> None:
    if x is None or isinstance(x, jax.ShapeDtypeStruct):
        raise TypeError(f"x must be an array on a rank that sends it, not {x!r}")


def _shape_message(
    validator: Validator, comm: Base, x: Any, out: Any, keywords: dict[str, Any]
) -> tuple[Spec | None, Spec | None]:
    sent, like = _spec(comm, x, "x"), _spec(comm, out, "out")
    plan: MessagePlan = validator(comm, *[None] * (validator.__name__ != "recv"), **keywords)
    tag = tag_of(keywords["tag"], plan.any_tag)
    keywords["tag"] = ANY if keywords["tag"] is ANY else tag
    if plan.dest != NOBODY:
        _check_data(x)
    return (None if plan.dest == NOBODY else sent), (
        None if plan.source == NOBODY else like or sent
    )


def _shape_collective(
    validator: Validator, comm: Base, x: Any, out: Any, keywords: dict[str, Any]
) -> tuple[Spec | None, Spec | None]:
    name = validator.__name__
    if name == "barrier":
        validator(comm)
        return None, None
    given, like = _spec(comm, x, "x"), _spec(comm, out, "out")
    stand_in = (given or like or Spec((), np.dtype(bool))).stand_in()
    # Off the root, a scatter counts a negative axis from the back of its `out`.
    receiver = {"out": np.empty((0,) * stand_in.ndim)} if name == "scatter" else {}
    plan: CollectivePlan = validator(comm, stand_in, **keywords, **receiver)
    if plan.sends:
        _check_data(x)
        if like:
            raise TypeError("out cannot be written while JAX traces the call; use its result")
    sent, result = shape_collective(plan, given, like, keywords)
    if result and plan.call.op is not Op.none:
        result = Spec(result.shape, np.dtype(jax.dtypes.canonicalize_dtype(plan.result_dtype)))
    return sent, result
