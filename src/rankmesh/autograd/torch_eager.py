"""The binding for PyTorch's autograd, and for torch.func."""

from typing import Any

import torch

from rankmesh._native import find_site
from rankmesh.autograd.calls import Call, make_rule
from rankmesh.autograd.rules import Rule
from rankmesh.autograd.serials import compare, latest_number, lineage
from rankmesh.comm.communicator import Communicator

_is_transformed = torch._C._are_functorch_transforms_active
_current_backward = torch._C._current_graph_task_id
_forward_ad = torch.autograd.forward_ad


def apply(
    function: str, x: Any, comm: Communicator, arguments: tuple[Any, ...]
) -> tuple[Any, Rule]:
    call = Call(comm, make_rule(function, x.shape, comm, arguments, keep=True))
    if _current_backward() >= 0 and not call.plan.is_local:
        # Checkpointing repeats it, and a rank that skips the backward may be in a call like it.
        compare(comm, (latest_number(comm)[0], 0, *lineage(call.rule)))
    return _record(x, call), call.plan.rule


def _record(x: Any, call: Call) -> Any:
    if _is_transformed():
        record = _Transformed.apply
    elif (x.requires_grad and torch.is_grad_enabled()) or _forward_ad._current_level >= 0:
        record, x = _apply_natively, _unwrap_if_dead(x)
    else:
        return _run(x, call)
    site = call.site or find_site()
    y = record(x, call)
    call.site = site  # Only now, since a forward call's line is on the stack anyway.
    return y


def _run(x: Any, call: Call) -> Any:
    plain = x.detach() if x.requires_grad else x
    y = call.run(plain, torch)
    return x if y is plain else y  # Autograd must know if the two share memory.


class _Collective(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, x: Any, call: Call) -> Any:
        context.call = call
        return _run(x, call)

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, None]:
        return _record(gradient, context.call.backward()), None

    @staticmethod
    def jvp(context: Any, tangent: Any, _: None) -> Any:
        return _record(tangent, context.call.tangent())


class _Transformed(_Collective):
    """torch.func needs this form, which takes several times as long to apply."""

    @staticmethod
    def forward(x: Any, call: Call) -> Any:  # type: ignore[override]
        y = _run(x, call)
        return x.view_as(x) if y is x else y

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, Call], _: Any) -> None:
        context.call = inputs[1]

    @staticmethod
    def vmap(_: Any, axes: tuple[int, None], x: Any, call: Call) -> tuple[Any, int]:
        """Rules count axes from the front, so a batch at the back changes none."""
        return _record(x.movedim(axes[0], -1), call), x.ndim - 1


# The engine calls this, which would look `backward` up and check it on every call.
_Collective._backward_cls.apply = _Collective.backward

# Outside torch.func, all that Function.apply adds to this is to unwrap what has escaped from there.
_apply_natively = super(torch.autograd.Function, _Collective).apply
_unwrap_if_dead = torch._C._functorch.unwrap_if_dead

# A compiled function may call `backward()`, or make a call that cannot go into its graph. The
# compiler would then take up these frames.
_frames = torch._C._dynamo.eval_frame
for _entry in (apply, _Collective.backward):
    _frames.set_code_exec_strategy(
        _entry.__code__,
        _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.SKIP),
    )
