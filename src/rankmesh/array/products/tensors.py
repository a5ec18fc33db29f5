"""Products over chosen axes of two arrays, which do not broadcast."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from rankmesh.array.dispatch import implements
from rankmesh.array.distribution import Cuts
from rankmesh.array.flat import reshaped
from rankmesh.array.operands import is_split
from rankmesh.array.products.calls import Call, taking_plain_arrays
from rankmesh.array.products.contraction import Labels, Term, contract
from rankmesh.array.products.matrices import conjugate
from rankmesh.array.sharded import ShardedArray, deliver
from rankmesh.array.shards import Shard
from rankmesh.buffers.dtypes import DType

Axes = int | tuple[Sequence[int], Sequence[int]]


def _paired(name: str, a: Shard, b: Shard, axes: Any) -> tuple[Term, Term, Labels, DType]:
    """The arguments for `contract`."""
    if not np.iterable(axes):
        if operator.index(axes) < 0:
            raise ValueError(f"axes must not be negative, and is {axes}")
        axes = range(-axes, 0), range(axes)
    of_a, of_b = (
        normalize_axis_tuple(each, len(x.shape)) for each, x in zip(axes, (a, b), strict=True)
    )
    if [a.shape[axis] for axis in of_a] != [b.shape[axis] for axis in of_b]:
        raise ValueError(
            f"{name} needs equal inner lengths, and has axes {of_a} of shape {a.shape} and "
            f"axes {of_b} of shape {b.shape}"
        )
    left = tuple(range(len(a.shape)))
    right = tuple(of_a[of_b.index(i)] if i in of_b else ~i for i in range(len(b.shape)))
    outer = tuple(label for label in (*left, *right) if label not in of_a)
    function = np.matmul if of_a else np.multiply
    dtype = function(np.zeros((1, 1), a.dtype), np.zeros((1, 1), b.dtype)).dtype
    return Term(a, left), Term(b, right), outer, dtype


@taking_plain_arrays
def tensordot(x1: Any, x2: Any, /, *, axes: Axes = 2) -> ShardedArray:
    """The sum of products over the last `axes` of `x1` and the first of `x2`, or over two lists."""
    with Call("tensordot", x1, x2, axes=axes) as call:
        arguments = _paired("tensordot", call.operands[0], call.operands[1], axes)
    return ShardedArray(contract(*arguments, call.tag))


@implements(np.tensordot, np.linalg.tensordot)
def _tensordot(a: Any, b: Any, axes: Axes = 2) -> ShardedArray:
    return tensordot(a, b, axes=axes)  # NumPy's gives a 0-d array too.


def _along_last_axis(name: str, x1: Any, x2: Any, axis: int, out: Any) -> Any:
    with Call(name, x1, x2) as call:
        a, b = call.operands
        if a.shape and b.shape:
            arguments = _paired(name, a, b, (-1, max(axis, -len(b.shape))))
    if a.shape and b.shape:
        return deliver(contract(*arguments, call.tag), out, "no")
    return np.multiply(ShardedArray(a), ShardedArray(b), out=out)


@implements(np.dot)
@taking_plain_arrays
def dot(a: Any, b: Any, out: Any = None) -> Any:
    """The sum of products over the last axis of `a` and the last but one of `b`."""
    return _along_last_axis("dot", a, b, -2, out)


@implements(np.inner)
@taking_plain_arrays
def inner(a: Any, b: Any, /) -> Any:
    """The sum of products over the last axis of both."""
    return _along_last_axis("inner", a, b, -1, None)


def _flat(source: Shard) -> Shard:
    return source if len(source.shape) == 1 else ShardedArray(source).reshape(-1)._shard


@implements(np.vdot)
@taking_plain_arrays
def vdot(a: Any, b: Any, /) -> Any:
    """The dot product of the flattened arrays, with `a` conjugated."""
    with Call("vdot", a, b) as call:
        x, y = call.operands
        if np.prod(x.shape) != np.prod(y.shape):
            raise ValueError(f"vdot needs arrays of equal size, not shapes {x.shape} and {y.shape}")
    if x.shape != y.shape:
        x, y = _flat(x), _flat(y)
    return deliver(
        contract(*_paired("vdot", conjugate(x), y, [range(len(x.shape))] * 2), call.tag), None
    )


@implements(np.outer)
@taking_plain_arrays
def outer(a: Any, b: Any, out: Any = None) -> ShardedArray:
    """The matrix of all products of an element of `a` and one of `b`."""
    with Call("outer", a, b) as call:
        x, y = call.operands
    product = contract(*_paired("outer", _flat(x), _flat(y), 0), call.tag)
    result: ShardedArray = deliver(product, out, "same_kind")
    return result


@implements(np.kron)
@taking_plain_arrays
def kron(a: Any, b: Any) -> Any:
    """The Kronecker product."""
    with Call("kron", a, b) as call:
        ndim = max(len(each.shape) for each in call.operands)
        x, y = (each.view((None,) * (ndim - len(each.shape))) for each in call.operands)
        left, right, _, dtype = _paired("kron", x, y, 0)
    labels = tuple(label for pair in zip(left.labels, right.labels, strict=True) for label in pair)
    # Either operand may be tiny, so the cut follows the longest axis of both.
    lengths = [n for pair in zip(x.shape, y.shape, strict=True) for n in pair]
    cuts: Cuts = {None: int(np.argmax(lengths))} if ndim and (is_split(x) or is_split(y)) else {}
    blocks = contract(
        left, right, labels, dtype, call.tag, x.ranks.distribute(tuple(lengths), cuts)
    )
    shape = tuple(m * n for m, n in zip(x.shape, y.shape, strict=True))
    result = x.ranks.distribute(shape, {name: axis // 2 for name, axis in cuts.items()})
    return deliver(reshaped(blocks, result, call.tag) if ndim else blocks, None)
