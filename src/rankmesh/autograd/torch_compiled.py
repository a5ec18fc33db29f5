"""The binding for torch.compile: one custom operator, which carries out any rule.

The operator has an ordered effect, so the compiler neither drops, merges nor reorders its calls.
Beside the result it gives the call's serial, which its backward takes.
"""

import os
from collections.abc import Sequence
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch._library.effects import EffectType
from torch.utils.checkpoint import CheckpointPolicy, _CachingTorchDispatchMode

from rankmesh._native import find_site
from rankmesh.autograd.arguments import MAKERS
from rankmesh.autograd.calls import Call
from rankmesh.autograd.rules import Rule, adjoint, assuming_like_ranks, result_shape
from rankmesh.autograd.torch_inductor import keep_in_order
from rankmesh.comm.communicator import Communicator
from rankmesh.diagnostics.derivatives import Serial

_PACKAGE = os.path.dirname(__file__) + os.sep

# A graph names a communicator by a small number, so that the compiler's caches serve the next run.
_numbers: WeakKeyDictionary[Communicator, int] = WeakKeyDictionary()
_communicators: WeakValueDictionary[int, Communicator] = WeakValueDictionary()
_next_number = count()


def apply(
    function: str, x: Any, comm: Communicator, arguments: tuple[Any, ...]
) -> tuple[Any, Rule]:
    # Taking its id makes the compiler guard on which communicator it is.
    number, rank, size, file, line = _find_constants(comm, id(comm))
    rule = MAKERS[function](x.shape, rank, size, *arguments)
    total = None
    has_own_counts = function == "all_to_all" and arguments[2] is not None
    if has_own_counts and rule.axis == rule.join_axis and len(rule.recv_counts) == 0:
        # The ranks first tell each other their counts, which become unbacked sizes.
        swap = Rule("all_to_all", counts=(1,) * size, recv_counts=(1,) * size)
        sent = torch.tensor(rule.counts, device="cpu")
        arriving, _ = _collective(sent, None, number, file, line, None, *swap)
        rule = rule._replace(recv_counts=tuple(arriving.tolist()))
        total = arriving.sum().item()  # Inductor cannot save a tensor whose length is a sum.
    elif function == "all_to_all" and isinstance(arguments[3], torch.Tensor):
        total = arguments[3].sum().item()
    rule = assuming_like_ranks(rule, x.shape, rank, size)
    return _collective(x, None, number, file, line, total, *rule)[0], rule


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _find_constants(comm: Communicator, _: int) -> tuple[int, int, int, str, int]:
    """Runs while the compiler traces, when the program's line is on the traced stack."""
    if comm not in _numbers:
        _numbers[comm] = next(_next_number)
        _communicators[_numbers[comm]] = comm
    stack = torch._guards.TracingContext.extract_stack()
    sites = [
        (each.filename, each.lineno) for each in stack if not each.filename.startswith(_PACKAGE)
    ]
    file, line = sites[-1] if sites else find_site()
    return _numbers[comm], comm.rank, comm.size, os.fsdecode(file), line


@torch.library.custom_op(  # type: ignore[untyped-decorator]
    "rankmesh::differentiable_collective",
    mutates_args=(),
    schema="(Tensor x, Tensor? origin, int comm, str file, int line, SymInt? total, str name, "
    "bool mean, int axis, int join_axis, int root, int steps, bool periodic, SymInt[] counts, "
    "SymInt[] recv_counts) -> (Tensor, Tensor)",
    tags=torch.Tag.cudagraph_unsafe,
)
def _collective(
    x: Any, origin: Any, number: int, file: str, line: int, total: Any, *fields: Any
) -> Any:
    serial = None if origin is None else Serial(*origin.tolist()).derived(False)
    call = Call(_communicators[number], Rule(*fields), (os.fsencode(file), line), serial)
    plain = x.detach()
    y = call.run(plain, torch)
    y = y.clone(memory_format=torch.contiguous_format) if y is plain else y.contiguous()
    assert call.serial
    return y, torch.tensor(list(call.serial), device="cpu")


@_collective.register_fake  # type: ignore[untyped-decorator]
def _(x: Any, origin: Any, number: int, file: str, line: int, total: Any, *fields: Any) -> Any:
    rule, comm = Rule(*fields), _communicators[number]
    if total is not None:
        rule = rule._replace(recv_counts=[total])
    is_inexact = x.is_floating_point() or x.is_complex()
    dtype = torch.float64 if rule.mean and not is_inexact else x.dtype
    serial = torch.empty(len(Serial._fields), dtype=torch.int64, device="cpu")
    return x.new_empty(result_shape(rule, x.shape, comm.rank), dtype=dtype), serial


@_collective.register_torch_dispatch(_CachingTorchDispatchMode)  # type: ignore[untyped-decorator]
def _(mode: Any, *call: Any) -> Any:
    """Under activation checkpointing its result is kept, since an effect cannot be recomputed."""
    policy, mode.policy_fn = mode.policy_fn, lambda *_, **__: CheckpointPolicy.MUST_SAVE
    try:
        return mode.__torch_dispatch__(*call)
    finally:
        mode.policy_fn = policy


def _setup_context(ctx: Any, inputs: Sequence[Any], output: tuple[Any, Any]) -> None:
    ctx.place, ctx.rule = inputs[2:5], Rule(*inputs[6:])
    is_along_one_axis = ctx.rule.name == "all_to_all" and ctx.rule.axis == ctx.rule.join_axis
    ctx.total = inputs[0].shape[ctx.rule.axis] if is_along_one_axis else None
    ctx.save_for_backward(output[1])


def _backward(context: Any, gradient: Any, _: Any) -> tuple[Any, ...]:
    [serial], rule = context.saved_tensors, adjoint(context.rule)
    y, _ = _collective(gradient, serial, *context.place, context.total, *rule)
    return y, *[None] * (len(context.needs_input_grad) - 1)


_collective.register_autograd(_backward, setup_context=_setup_context)
_collective.register_effect(EffectType.ORDERED)
keep_in_order(torch.ops.rankmesh.differentiable_collective.default)
