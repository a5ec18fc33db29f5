"""Makes up for what torch's own process group does not pass on to or from a backend in Python.

Torch wraps each work in one that forwards only `wait` and `get_future`. Its `is_completed` is never
true, it has no source rank, and its future would hide our errors. Nor does `gather_single` reach a
backend in Python, or the group's description. And its dispatcher copies a lazily negated tensor, so
that what a call writes there would be lost.

A group's object takes neither attributes nor another class. So its class gets descriptors, which
give a group that has no backend of ours the very methods that it had.
"""

import functools
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist

from rankmesh.diagnostics.autograd import refuse_tracing
from rankmesh.torch.c10d_backend import METHODS_WITH_WORK, Backend, NonMember, caller
from rankmesh.torch.collectives import FINISHED, NAME
from rankmesh.torch.compiling import never_traced
from rankmesh.torch.refusals import count_modes, is_tracing

_OLDER_NAMES = (
    *("_allgather_base", "allgather_into_tensor_coalesced", "alltoall_base"),
    *("_reduce_scatter_base", "reduce_scatter_tensor_coalesced"),
)
_Tensor = torch._C.TensorBase  # Quicker than its subclass in `isinstance`.
_backends: dict[int, Backend] = {}  # By the id of their groups.


def adopt(group: Any, backend: Backend) -> None:
    _install()
    _backends[id(group)] = backend
    weakref.finalize(group, _backends.pop, id(group), None).atexit = False


def backend_of(group: Any) -> Backend | None:
    return _backends.get(id(group))


@never_traced
class _Method:
    def __init__(self, torchs: Any, ours: Callable[..., Any]) -> None:
        self._torchs, self._ours = torchs, ours

    def __get__(self, group: Any, owner: type | None = None) -> Any:
        if id(group) in _backends:
            return MethodType(self._ours, group)
        return self._torchs.__get__(group, owner)


@functools.cache
def _install() -> None:
    replacements: dict[str, Callable[..., Any]] = {
        name: functools.partial(_giving_our_work, name) for name in METHODS_WITH_WORK + _OLDER_NAMES
    }
    replacements |= {
        "gather_single": _gathering_directly,
        "gather_into_tensor": _gathering_directly,
        "split_group": _adopting_the_split,
        "_set_group_desc": _describing,
        "name": _giving_our_name,
        "_get_backend_name": _giving_our_name,
    }
    # A later release may drop the older names, and what it lacks needs no making up for.
    for name in replacements.keys() & vars(dist.ProcessGroup).keys():
        ours = never_traced(replacements[name](getattr(dist.ProcessGroup, name)))
        setattr(dist.ProcessGroup, name, _Method(vars(dist.ProcessGroup)[name], ours))


def _serves(group: Any, tensor: Any) -> bool:
    is_real = tensor.untyped_storage().device.type != "meta"
    return bool(is_real and group._get_backend(tensor.device).name() == NAME)


def _find_lazy(tensors: Any) -> Any:
    """One of them that is a lazily negated or conjugated view, or None."""
    for each in tensors if type(tensors) is list else (tensors,):
        if type(each) is list:
            if (found := _find_lazy(each)) is not None:
                return found
        elif isinstance(each, _Tensor) and (each.is_neg() or each.is_conj()):
            return each
    return None


def _giving_our_work(name: str, torchs: Callable[..., Any]) -> Callable[..., Any]:
    def method(group: Any, *args: Any, **keywords: Any) -> Any:
        lazy = _find_lazy(args[0]) if args else None  # What a call writes comes first.
        # Under torch.jit.trace, our refusal says more than the dispatcher's.
        if is_tracing() or (lazy is not None and _serves(group, lazy)):
            return getattr(_backends[id(group)].collectives, name)(*args, **keywords)
        outer = caller.works
        works = caller.works = []
        try:
            wrapped = torchs(group, *args, **keywords)
        finally:
            caller.works = outer
        if len(works) != 1:  # There is none for fake tensors, or those of another backend's device.
            return wrapped
        if works[0] is not FINISHED and count_modes():
            refuse_tracing()  # make_fx would record the call, and not the wait for it.
        return works[0]

    return method


def _gathering_directly(torchs: Callable[..., Any]) -> Callable[..., Any]:
    def method(group: Any, output: Any, input: Any, opts: Any = None) -> Any:
        if _serves(group, input):
            with torch.profiler.record_function("c10d::gather_into_tensor_"):
                return _backends[id(group)].collectives.gather_single(output, input, opts)
        return torchs(group, output, input, *[opts] * (opts is not None))

    return method


def _adopting_the_split(torchs: Callable[..., Any]) -> Callable[..., Any]:
    def method(group: Any, *args: Any, **keywords: Any) -> Any:
        part = torchs(group, *args, **keywords)
        for device in part._device_types if part else ():
            backend = part._get_backend(device)
            backend = getattr(backend, "wrapped_pg", backend)  # Under TORCH_DISTRIBUTED_DEBUG.
            if isinstance(backend, NonMember):
                return None
            if isinstance(backend, Backend):
                adopt(part, backend)
                backend.collectives.describe(part.group_desc)
                break
        return part

    return method


def _describing(torchs: Callable[..., Any]) -> Callable[..., Any]:
    def method(group: Any, description: str) -> None:
        torchs(group, description)
        _backends[id(group)].collectives.describe(description)

    return method


def _giving_our_name(torchs: Callable[..., Any]) -> Callable[..., Any]:
    def method(group: Any) -> Any:
        return NAME if (name := torchs(group)) == "custom" else name

    return method
