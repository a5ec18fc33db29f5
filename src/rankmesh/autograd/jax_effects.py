"""Keeps JAX from dropping the derivative of a call whose result one rank does not use.

The other ranks may use theirs, and would wait for this one in the backward pass. JAX has no public
switch for that.
"""

from typing import Any

from jax._src import effects
from jax._src.ad_checkpoint import remat_p
from jax._src.interpreters import partial_eval

from rankmesh.comm.jit.dispatch import EFFECT

_split_checkpoint = partial_eval.custom_partial_eval_rules[remat_p]


def _split_and_keep(trace: Any, *tracers: Any, jaxpr: Any, **parameters: Any) -> Any:
    """`checkpoint` ignores kept effects. An extra output gives its equation, to keep that."""
    unknown = [var for var, each in zip(jaxpr.invars, tracers, strict=True) if not each.is_known()]
    if EFFECT not in jaxpr.effects or not unknown:
        return _split_checkpoint(trace, *tracers, jaxpr=jaxpr, **parameters)
    outputs = [*jaxpr.outvars, unknown[0]]
    unnamed = jaxpr.debug_info._replace(result_paths=("",) * len(outputs))
    longer = jaxpr.replace(outvars=outputs, debug_info=unnamed)
    *results, extra = _split_checkpoint(trace, *tracers, jaxpr=longer, **parameters)
    trace.effect_handles.append(partial_eval.EffectHandle(extra.recipe.in_tracers, extra.recipe))
    return results


def keep_unused_derivatives() -> None:
    effects.partial_eval_kept_effects.add_type(type(EFFECT))
    partial_eval.custom_partial_eval_rules[remat_p] = _split_and_keep
