"""Collectives on device tensors, by NCCL's own on flat ones. Moves go as bytes."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as distributed

from rankmesh._native import Kind, Op
from rankmesh.buffers import cuda
from rankmesh.buffers.buffer import ArraySpec, Buffer
from rankmesh.buffers.staging import copy_on, download, overwrite
from rankmesh.buffers.tensors import torch_dtype
from rankmesh.diagnostics.calls import CUT, JOINED, Call
from rankmesh.engines.contract import Arrival
from rankmesh.engines.generic.route import cut_at, pieces_of
from rankmesh.engines.nccl.group import Group

_OPS = {
    Op.sum: distributed.ReduceOp.SUM,
    Op.mean: distributed.ReduceOp.SUM,
    Op.prod: distributed.ReduceOp.PRODUCT,
    Op.min: distributed.ReduceOp.MIN,
    Op.max: distributed.ReduceOp.MAX,
}
_INTEGERS = ("int8", "uint8", "int32", "int64")
_FLOATS = ("float16", "bfloat16", "float32", "float64")


def suits_nccl(call: Call, spec: ArraySpec, size: int, reproducible: bool) -> bool:
    """Whether NCCL gives the promised result. Ranks that agree on the call agree on this."""
    if call.kind in (Kind.scan, Kind.exclusive_scan):
        return False
    if call.op is Op.none:
        return True
    if spec.dtype.name in _INTEGERS:
        return call.op in _OPS and call.op is not Op.mean
    is_order_free = size <= 2 or not reproducible
    keeps_nan = call.op in (Op.sum, Op.prod, Op.mean)
    return spec.dtype.name in _FLOATS and keeps_nan and is_order_free


def carry_by_nccl(
    group: Group, call: Call, agreed: Arrival, largest: ArraySpec, private: bool
) -> Any:
    """The result, if this rank gets one, in memory of its own: a kernel may outlive its call.

    A `private` call does not show NCCL the program's `x` either.
    """
    for each in (call.x, call.out):
        if each and each.host_copy:
            cuda.follow(each.host_copy.ready, group.device)
            cuda.adopt(each.host_copy.tensor)  # The program may drop it before the kernels run.
    x = None
    if call.x:
        assert call.x.host_copy
        x = call.x.host_copy.tensor.reshape(call.x.array.shape)
        is_copied_anyway = call.kind in (Kind.all_reduce, Kind.reduce, Kind.broadcast)
        if x.device != group.device or (private and not is_copied_anyway):
            x = copy_on(group.device, x)
    if call.op is Op.none:
        result = _move(group, call, x, agreed, largest)
    else:
        result = _reduce(group, call, x)
    if call.out and not call.out.host_copy:
        return download(result.to(torch_dtype(call.out.array.dtype)))
    return result


def fill(out: Buffer, result: Any) -> None:
    filled = tuple(map(slice, result.shape)) or ...  # `out` may be longer.
    if out.host_copy:
        overwrite(out.host_copy.tensor[filled], result)
    else:
        out.array[filled] = result


def _flat(tensor: Any) -> Any:
    # `reshape` may leave a lone element with a stride that a view as bytes refuses.
    return tensor.contiguous().as_strided([tensor.numel()], [1])


def _bytes(tensor: Any) -> Any:
    return _flat(tensor).view(torch.uint8)


def _places(flat: Any, pieces: Sequence[Any], pitch: int | None = None) -> list[Any]:
    """Where they lie in `flat`: one after another, or one every `pitch` elements."""
    starts = accumulate((pitch or piece.numel() for piece in pieces), initial=0)
    pairs = zip(starts, pieces, strict=False)
    return [flat[start : start + piece.numel()].view(piece.shape) for start, piece in pairs]


def _packed(group: Group, pieces: Sequence[Any], dtype: Any, pitch: int | None = None) -> Any:
    flat = cuda.empty([sum(pitch or piece.numel() for piece in pieces)], dtype, group.device)
    for place, piece in zip(_places(flat, pieces, pitch), pieces, strict=True):
        place.copy_(piece)
    return flat


def _lie_in_order(whole: Any, axis: int) -> bool:
    return bool(whole.is_contiguous()) and math.prod(whole.shape[:axis]) == 1


def _move(group: Group, call: Call, x: Any, agreed: Arrival, largest: ArraySpec) -> Any:
    kind, size, dtype = call.kind, group.size, torch_dtype(largest.dtype)
    result = cuda.empty(agreed.spec.shape if agreed.spec else [0], dtype, group.device)
    if kind is Kind.broadcast:
        options = distributed.BroadcastOptions()
        options.rootRank = call.root
        group.run("broadcast", [_bytes(result if x is None else result.copy_(x))], options)
        return result

    places: dict[int, Any] = {}  # By sender.
    if kind is Kind.scatter:
        places = {call.root: result}
    elif agreed.spec:
        places = dict(enumerate(cut_at(result, call.join_axis, [0, *accumulate(agreed.counts)])))
    # NCCL's all_gather takes only equal pieces, so the shorter ones are padded.
    pitch = math.prod(largest.shape) if kind is Kind.all_gather else None
    count = sum(pitch or place.numel() for place in places.values())
    is_direct = count == result.numel() and (
        kind not in JOINED or not places or _lie_in_order(result, call.join_axis)
    )
    target = result if is_direct else cuda.empty([count], dtype, group.device)

    if pitch:
        source = x if x.numel() == pitch else _packed(group, [x], dtype, pitch)
        group.run("_allgather_base", _bytes(target), _bytes(source))
    else:
        pieces: dict[int, Any] = {}  # By receiver.
        if x is not None:
            pieces = dict(enumerate(pieces_of(x, call, size))) if kind in CUT else {call.root: x}
        is_ready = x is not None and _lie_in_order(x, call.axis)
        source = x if is_ready else _packed(group, list(pieces.values()), dtype)
        received, sent = (
            [side[rank].nbytes if rank in side else 0 for rank in range(size)]
            for side in (places, pieces)
        )
        everything = distributed.AllToAllOptions()
        group.run("alltoall_base", _bytes(target), _bytes(source), received, sent, everything)
    if not is_direct:
        wanted = list(places.values())
        for place, piece in zip(wanted, _places(target, wanted, pitch), strict=True):
            place.copy_(piece)
    return result if agreed.spec else None


def _reduce(group: Group, call: Call, x: Any) -> Any:
    """The result, perhaps still in float32."""
    carry = torch.float32 if x.dtype in (torch.float16, torch.bfloat16) else x.dtype
    if call.kind is Kind.reduce_scatter:
        pieces: list[Any] = pieces_of(x, call, group.size)
        pitch = max(piece.numel() for piece in pieces)
        is_ready = x.dtype == carry and x.numel() == pitch * group.size
        is_ready = is_ready and _lie_in_order(x, call.axis)
        source = _flat(x) if is_ready else _packed(group, pieces, carry, pitch)
        padded = cuda.empty([pitch], carry, group.device)
        options = distributed.ReduceScatterOptions()
        options.reduceOp = _OPS[call.op]
        group.run("_reduce_scatter_base", padded, source, options)
        total = _places(padded, [pieces[group.rank]])[0]
    else:
        total = copy_on(group.device, x, carry)
        if call.kind is Kind.reduce:
            method, options = "reduce", distributed.ReduceOptions()
            options.rootRank = call.root
        else:
            method, options = "allreduce", distributed.AllreduceOptions()
        options.reduceOp = _OPS[call.op]
        group.run(method, [_flat(total)], options)
    if call.op is Op.mean:  # Given a plain number, CUDA would multiply by its rounded inverse.
        overwrite(total, total / total.new_full((), group.size))
    return total if call.out else None
