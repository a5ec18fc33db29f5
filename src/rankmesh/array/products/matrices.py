"""Products of stacks of matrices and vectors."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from rankmesh.array.dispatch import implements
from rankmesh.array.products.calls import Call, taking_plain_arrays
from rankmesh.array.products.contraction import Labels, Term, contract
from rankmesh.array.sharded import ShardedArray, deliver
from rankmesh.array.shards import Shard


def conjugate(source: Shard) -> Shard:
    if source.dtype.kind != "c":
        return source
    return source._replace(local=np.asarray(source.local.conj()))


def _stacked(
    call: Call, name: str, cores: tuple[str, str], axis: int | None, dtype: Any, casting: Any
) -> tuple[Term, Term, Labels, Any]:
    """The arguments for `contract`, given the letters of each operand's last axes."""
    (a, b), terms = call.operands, []
    for shard, core in zip(call.operands, cores, strict=True):
        if len(shard.shape) < len(core):
            raise ValueError(f"{name} needs more axes than shapes {a.shape} and {b.shape} have")
        labels: list[Any] = list(range(len(core) - len(shard.shape), 0))
        place = len(labels) if axis is None else normalize_axis_index(axis, len(shard.shape))
        terms.append(Term(shard, (*labels[:place], *core, *labels[place:])))
    if terms[0].lengths["k"] != terms[1].lengths["k"]:
        raise ValueError(f"{name} needs equal inner lengths, and has {a.shape} and {b.shape}")
    stacks = [[n for k, n in each.lengths.items() if isinstance(k, int)] for each in terms]
    outer = (*range(-len(np.broadcast_shapes(*stacks)), 0), *"".join(cores).replace("k", ""))
    samples = [np.zeros((1, 1), each.dtype) for each in (a, b)]
    return terms[0], terms[1], outer, np.matmul(*samples, dtype=dtype, casting=casting).dtype


def product(x1: Any, x2: Any, dtype: Any = None, casting: Any = "same_kind") -> Shard:
    with Call("matmul", x1, x2, dtype=dtype) as call:
        a, b = call.operands
        cores = "ik" if len(a.shape) > 1 else "k", "kj" if len(b.shape) > 1 else "k"
        arguments = _stacked(call, "@", cores, None, dtype, casting)
    return contract(*arguments, call.tag)


def _vector_product(
    name: str, cores: tuple[str, str], x1: Any, x2: Any, axis: int | None, dtype: Any, casting: Any
) -> Shard:
    with Call(name, x1, x2, axis=axis, dtype=dtype) as call:
        a, b, labels, wanted = _stacked(call, name, cores, axis, dtype, casting)
    first = a._replace(shard=conjugate(a.shard)) if cores[0] == "k" else a
    return contract(first, b, labels, wanted, call.tag)


@taking_plain_arrays
def matmul(x1: Any, x2: Any, /) -> ShardedArray:
    """The matrix product, of vectors, matrices or stacks of them that broadcast."""
    return ShardedArray(product(x1, x2))


@taking_plain_arrays
def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> ShardedArray:
    """The dot products of the vectors along `axis`, with those of `x1` conjugated."""
    return ShardedArray(_vector_product("vecdot", ("k", "k"), x1, x2, axis, None, "same_kind"))


@implements(np.matmul, np.linalg.matmul)
def _matmul(
    x1: Any, x2: Any, /, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind"
) -> Any:
    return deliver(product(x1, x2, dtype, casting), out, casting)


def _register(name: str, cores: tuple[str, str], *originals: Any) -> None:
    @implements(*originals)
    def vector_product(
        x1: Any,
        x2: Any,
        /,
        out: Any = None,
        *,
        axis: int | None = None,
        keepdims: bool = False,
        dtype: Any = None,
        casting: Any = "same_kind",
    ) -> Any:
        if (axis is not None or keepdims) and cores[0] != cores[1]:
            raise TypeError(f"{name} takes neither axis nor keepdims")
        result = _vector_product(name, cores, x1, x2, axis, dtype, casting)
        if keepdims:
            place = (-1 if axis is None else axis) % (len(result.shape) + 1)
            result = result.view((*[slice(None)] * place, None))
        return deliver(result, out, casting)


_register("vecdot", ("k", "k"), np.vecdot, np.linalg.vecdot)
if hasattr(np, "matvec"):  # From NumPy 2.2 on.
    _register("matvec", ("ik", "k"), np.matvec)
    _register("vecmat", ("k", "kj"), np.vecmat)
