"""Keeps JAX from moving a call out of a `scan`.

When JAX before 0.12 differentiates a scan, it moves whatever does not depend on the iteration ahead
of the loop, effects or not. A barrier or a receive would then be made once, and out of order. It
has no public switch for that, so its two private steps are skipped for a loop that makes calls.
"""

import sys
from typing import Any

import jax
from jax._src.interpreters import partial_eval
from jax._src.lax.control_flow import loops

from rankmesh.comm.jit.dispatch import EFFECT

_hoist = loops._scan_known_hoisting
_split = partial_eval.partial_eval_jaxpr_nounits
_CHECKPOINTED_SCAN = loops._scan_partial_eval_custom.__code__


def _hoist_unless_calling(body: Any, constants: Any, residual_count: int, *rest: Any) -> Any:
    if EFFECT not in body.effects:
        return _hoist(body, constants, residual_count, *rest)
    return body, constants, [False] * residual_count, []


def _split_unless_calling(body: Any, stays: Any, *rest: Any, **named: Any) -> Any:
    """Under `checkpoint`: the part ahead of the loop only passes the constants on."""
    if sys._getframe(1).f_code is not _CHECKPOINTED_SCAN or EFFECT not in body.effects:
        return _split(body, stays, *rest, **named)
    constants = [aval for aval, in_loop in zip(body.in_avals, stays, strict=True) if not in_loop]
    identity = jax.make_jaxpr(lambda *values: values)(*constants)
    ahead, *_ = _split(identity, [False] * len(constants), False)
    loop = partial_eval.move_binders_to_front(body, [not in_loop for in_loop in stays])
    return ahead, loop, [True] * len(body.out_avals), constants


def keep_calls_in_loops() -> None:
    vars(loops)["_scan_known_hoisting"] = _hoist_unless_calling
    vars(partial_eval)["partial_eval_jaxpr_nounits"] = _split_unless_calling
